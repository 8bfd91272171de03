"""Linear layers in int8, on torch's oneDNN kernels or as ONNX operators.

Each input channel is centred and rescaled first, which moves outliers into the weights
(SmoothQuant, Xiao et al., 2023). After a layer norm the input range is static. Elsewhere each token
has its own range. No scale depends on another image.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

type Weights = dict[str, Tensor]

# Without VNNI, two products are summed in 16 bits, which 8-bit weights could overflow. Using
# 7 bits on every processor keeps their results close.
_MAX_WEIGHT = 63
# Float32 has a spacing of 1 here, so adding this to x leaves round(x) + 128 in the lowest byte.
_ROUNDING_OFFSET = torch.tensor(1.5 * 2**23 + 128)
# Torch would convert Python numbers to tensors in every call.
_HALF, _STEP_COUNT = torch.tensor(0.5), torch.tensor(254.0)


@cache
def has_int8() -> bool:
    """Return whether the processor has AVX2 and torch's private oneDNN operators work."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    ones = torch.ones(4, 4)
    try:
        torch.ops.mkldnn._linear_pointwise(ones, ones, ones[0], "none", [], "")
        weights = {"weight": ones.to(torch.int8), "scale": ones[0], "bias": ones[0]}
        return bool((Int8Linear(weights)(ones.clone()) == 5).all())
    except AttributeError, RuntimeError, TypeError:
        return False


@torch.no_grad()
def measure_inputs(layers: Mapping[str, nn.Module], run_model: Callable[[], object]) -> Weights:
    """Return each layer's (3, inputs) mean, standard deviation and maximum absolute deviation."""
    moments: dict[str, list[Tensor]] = {}

    def record_input(name: str, _: nn.Module, arguments: tuple[Tensor]) -> None:
        x = arguments[0].flatten(0, -2)
        batch_moments = [x.mean(0), x.square().mean(0), x.amin(0), x.amax(0)]
        moments.setdefault(name, []).append(torch.stack(batch_moments))

    hooks = [
        layer.register_forward_pre_hook(partial(record_input, name))
        for name, layer in layers.items()
    ]
    run_model()
    for hook in hooks:
        hook.remove()
    statistics = {}
    for name, batches in moments.items():
        means, squares, minima, maxima = torch.stack(batches).unbind(1)
        mean = means.mean(0)
        deviation = (squares.mean(0) - mean**2).clamp_min(0).sqrt()
        max_deviation = torch.maximum(maxima.amax(0) - mean, mean - minima.amin(0))
        statistics[name] = torch.stack([mean, deviation, max_deviation]).half()
    return statistics


def quantize_linear(weight: Tensor, bias: Tensor, statistics: Tensor, is_static: bool) -> Weights:
    """Return the tensors of an `Int8Linear`, which multiplies (input - `mean`) / `unit`."""
    mean, deviation, max_deviation = statistics.float()
    # Smoothing by standard deviations has a third less error than smoothing by maxima.
    spread = deviation + 0.1 * deviation.median() + 1e-6
    unit = (spread / weight.square().mean(0).sqrt().clamp_min(1e-6)).sqrt()
    if is_static:
        unit = unit * (max_deviation / unit).max().clamp_min(1e-6) / 127
    smoothed = weight * unit
    scale = smoothed.abs().amax(1).clamp_min(1e-12) / _MAX_WEIGHT
    integers = (smoothed / scale[:, None]).round()
    tensors = {"weight": integers.to(torch.int8), "scale": scale, "bias": bias + weight @ mean}
    tensors |= {"mean": mean, "unit": unit}
    return tensors if is_static else tensors | {"sums": integers.sum(1) * scale}


class Int8Linear(nn.Module):
    """Applies the tensors of `quantize_linear`.

    `mean` and `unit` are absent where the preceding layer norm applies them; the input is then
    clamped and rounded in place. Otherwise it is overwritten only with `inplace`, which keeps the
    activations in the L2 cache. A static layer applies GELU with the approximation `gelu`, if any.
    """

    def __init__(self, tensors: Weights, inplace: bool = True, gelu: str | None = None) -> None:
        super().__init__()
        self.inplace, self.gelu, self.is_folded = inplace, gelu, "unit" not in tensors
        self.scale, self.bias, self.sums = tensors["scale"], tensors["bias"], tensors.get("sums")
        if not self.is_folded:
            self.gain, self.shift = 1 / tensors["unit"], -tensors["mean"] / tensors["unit"]
        self._pack_weight(tensors["weight"])

    def forward(self, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        if not self.is_folded:
            x = (x.mul_(self.gain) if self.inplace else x * self.gain).add_(self.shift)
        if self.sums is None:
            return self._multiply_integers(x.clamp_(-128, 127), self.bias, dtype)
        low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
        midpoint, step = (high + low) * _HALF, (high - low).clamp_min_(1e-12) / _STEP_COUNT
        y = self._multiply_integers(x.sub_(midpoint).mul_(step.reciprocal()), None, dtype)
        return y.mul_(step).add_(self.bias).addcmul_(midpoint, self.sums)

    def _pack_weight(self, weight: Tensor) -> None:
        self.packed = torch.ops.onednn.qlinear_prepack(weight, None)
        self.zero_points = torch.zeros(len(weight), dtype=torch.int64)

    def _multiply_integers(self, x: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        unsigned = x.add_(_ROUNDING_OFFSET).view(torch.int32).to(torch.uint8)
        post_op = "gelu" if self.gelu else "none", list[float](), self.gelu or ""
        operands = unsigned, 1.0, 128, self.packed, self.scale, self.zero_points, bias
        return torch.ops.onednn.qlinear_pointwise.default(*operands, 1.0, 0, dtype, *post_op)


class OnnxInt8Linear(Int8Linear):
    """Uses the same integers and scales. It can only be traced: in torch its products are zero."""

    def _pack_weight(self, weight: Tensor) -> None:
        self.packed = nn.Buffer(weight.T.contiguous())
        self.input_scale, self.zero_points = torch.ones(()), torch.tensor(128, dtype=torch.uint8)

    def _multiply_integers(self, x: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        from torch.onnx.ops import symbolic

        operands = x, self.input_scale, self.zero_points
        unsigned = symbolic("QuantizeLinear", operands, dtype=torch.uint8, shape=x.shape)
        operands = unsigned, self.packed, self.zero_points
        shape = (*x.shape[:-1], len(self.scale))
        y = symbolic("MatMulInteger", operands, dtype=torch.int32, shape=shape).to(dtype)
        y = y * self.scale if bias is None else y * self.scale + bias
        return functional.gelu(y, approximate=self.gelu) if self.gelu else y
