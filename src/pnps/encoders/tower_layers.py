"""The layers of the CLIP and SigLIP towers, each built from named weights."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from pnps.encoders.engines import INT8_LAYERS, Engine
from pnps.encoders.int8 import Weights
from pnps.encoders.workers import run_on_idle_cores

GELU_APPROXIMATIONS = {"gelu": "none", "gelu_pytorch_tanh": "tanh", "quick_gelu": None}


@dataclass(frozen=True)
class TransformerConfig:
    """The architecture of one tower."""

    family: Literal["clip", "siglip"]
    depth: int
    head_count: int
    activation: str
    epsilon: float
    size: int
    """The side of an image in pixels, or the length of a text in tokens."""
    patch_size: int = 0


class Linear(nn.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        super().__init__()
        self.weight = nn.Buffer(weights[f"{name}.weight"])
        self.bias = nn.Buffer(weights[f"{name}.bias"])

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class OneDnnLinear(Linear):
    """A float32 layer of the int8 engine, twice as fast as torch's default on AMD processors."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


class Float16Linear(Linear):
    """Multiplies in float16. The residual stream can exceed that range, and stays in float32."""

    def __init__(self, weights: Weights, name: str) -> None:
        super().__init__(weights, name)
        self.half()

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.half())


class LayerNorm(Linear):
    def __init__(self, weights: Weights, name: str, epsilon: float) -> None:
        super().__init__(weights, name)
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)


def apply_activation(x: Tensor, activation: str) -> Tensor:
    """Apply the activation function that `transformers` calls `activation`."""
    gelu = GELU_APPROXIMATIONS[activation]
    return functional.gelu(x, approximate=gelu) if gelu else x * torch.sigmoid(1.702 * x)


class Block(nn.Module):
    """A pre-norm transformer block whose four linear layers run on `engine`."""

    def __init__(
        self, weights: Weights, name: str, config: TransformerConfig, engine: Engine
    ) -> None:
        super().__init__()
        self.head_count, self.activation, self.engine = config.head_count, config.activation, engine
        self.norm1 = LayerNorm(weights, f"{name}.norm1", config.epsilon)
        self.norm2 = LayerNorm(weights, f"{name}.norm2", config.epsilon)
        self.has_bfloat16_attention = engine in INT8_LAYERS and _has_bfloat16()
        gelu = GELU_APPROXIMATIONS[config.activation]
        self.has_fused_gelu = engine in INT8_LAYERS and gelu is not None
        self.qkv = _build_linear(weights, f"{name}.qkv", engine)
        self.out = _build_linear(weights, f"{name}.out", engine)
        self.fc1 = _build_linear(weights, f"{name}.fc1", engine, gelu)
        self.fc2 = _build_linear(weights, f"{name}.fc2", engine)

    def forward(self, x: Tensor, causal: bool = False) -> Tensor:
        """Transform (b, tokens, width) `x`."""
        if self.engine == "int8" and self.has_fused_gelu:
            # Integer sums are exact, and every other sum stays within one token or one head.
            return run_on_idle_cores(partial(self._transform_tokens, x, causal))
        return self._transform_tokens(x, causal)

    def _transform_tokens(self, x: Tensor, causal: bool) -> Tensor:
        y = self.norm1(x)
        is_bfloat16 = self.has_bfloat16_attention and self.engine == "int8"
        y = self.qkv(y, torch.bfloat16) if is_bfloat16 else self.qkv(y)
        y = y.unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        q, k, v = y.contiguous() if is_bfloat16 else y  # The fused kernel needs no copy.
        y = self._compute_attention(q, k, v, causal).transpose(1, 2).flatten(2)
        x = x + self.out(y.to(x) if is_bfloat16 else y)
        y = self.fc1(self.norm2(x))
        return x + self.fc2(y if self.has_fused_gelu else apply_activation(y, self.activation))

    def _compute_attention(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        if causal or not self.has_bfloat16_attention:
            return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=1.0)
        if self.engine == "int8":  # On a CPU this is twice as fast in bfloat16 as the fused kernel.
            return (q @ k.mT).softmax(-1) @ v
        # ONNX Runtime has no bfloat16 products on a CPU. Rounding alike keeps the scores closer.
        logits = _round_to_bfloat16(_round_to_bfloat16(q) @ _round_to_bfloat16(k).mT)
        return _round_to_bfloat16(_round_to_bfloat16(logits.softmax(-1)) @ _round_to_bfloat16(v))


def _build_linear(
    weights: Weights, name: str, engine: Engine, gelu: str | None = None
) -> nn.Module:
    if engine not in INT8_LAYERS:
        return (Float16Linear if engine == "float16" else Linear)(weights, name)
    keys = [key for key in weights if key.startswith(f"{name}.")]
    return INT8_LAYERS[engine](
        {key.removeprefix(f"{name}."): weights[key] for key in keys}, gelu=gelu
    )


def _round_to_bfloat16(x: Tensor) -> Tensor:
    return x.bfloat16().float()


def _has_bfloat16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    is_enabled = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_enabled and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
