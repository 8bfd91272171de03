from copy import deepcopy

import pytest
import torch
from torch import nn

from pnps.encoders import engines, load_encoder
from pnps.encoders.int8 import Int8Linear, OnnxInt8Linear, has_int8, measure_inputs
from pnps.encoders.quantization import list_linear_layers, quantize_blocks


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.rand(16) + 0.5)

    def forward(self, x):
        return x * self.gamma


class Block(nn.Module):
    """With `reuse`, the residual also reads the tensors that a fusion would change."""

    def __init__(self, reuse):
        super().__init__()
        self.reuse, self.norm1, self.norm2 = reuse, nn.LayerNorm(16), nn.LayerNorm(16)
        self.q, self.k, self.fc1 = (nn.Linear(16, 16) for _ in range(3))
        self.activation, self.fc2, self.scale = nn.GELU(), nn.Linear(16, 16, bias=False), Scale()

    def forward(self, x):
        first = self.norm1(x)
        hidden = self.fc1(second := self.norm2(x + self.q(first) * self.k(first)))
        output = self.fc2(activated := self.activation(hidden))
        y = self.scale(output)
        return y + first + second + hidden + activated + output if self.reuse else y


@pytest.mark.skipif(not has_int8(), reason="this processor has no int8 engine")
@pytest.mark.parametrize("reuse", [False, True])
@torch.no_grad()
def test_only_exclusively_read_tensors_are_fused(reuse):
    torch.manual_seed(0)
    reference, x = Block(reuse), torch.randn(4, 50, 16)
    block = deepcopy(reference)
    statistics = measure_inputs(list_linear_layers([block]), lambda: block(x))
    quantize_blocks([block], statistics, lambda: block(x[:1]), Int8Linear)
    assert not list_linear_layers([block])
    assert [isinstance(m, nn.Identity) for m in (block.activation, block.scale)] == [not reuse] * 2
    assert torch.equal(block.norm1.weight, reference.norm1.weight) == reuse
    assert (block(x) - reference(x)).norm() < 0.03 * reference(x).norm()


@pytest.mark.skipif(not has_int8(), reason="this processor has no int8 engine")
def test_static_input_is_rounded_to_even_and_clamped():
    identity = {"weight": torch.eye(8).char(), "scale": torch.ones(8), "bias": torch.zeros(8)}
    x = torch.tensor([[-1e9, -127.5, -1.5, -0.4, 0.5, 2.51, 127.5, 1e9]])
    assert Int8Linear(identity)(x).tolist() == [[-128, -128, -2, 0, 0, 3, 127, 127]]


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_export_is_int8_on_a_processor_without_the_engine(precision, tiny_siglip, monkeypatch):
    monkeypatch.setattr(engines, "has_int8", lambda: False)
    encoder = load_encoder(tiny_siglip, precision=precision)
    layers = [x for x in encoder.build_export_module().modules() if isinstance(x, OnnxInt8Linear)]
    assert (encoder.get_engine(), len(layers)) == ("float32", 16 if precision == "auto" else 0)
