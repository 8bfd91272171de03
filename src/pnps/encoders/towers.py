"""The vision and text towers of CLIP and SigLIP, for every engine and device."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from pnps.encoders.engines import Engine
from pnps.encoders.int8 import Weights
from pnps.encoders.tower_layers import (
    Block,
    LayerNorm,
    Linear,
    OneDnnLinear,
    TransformerConfig,
    apply_activation,
)


def get_tapped_blocks(depth: int) -> tuple[int, int, int]:
    """Return the indices of the blocks whose outputs `compute_layer_statistics` takes."""
    return math.ceil(depth / 2) - 1, math.ceil(3 * depth / 4) - 1, max(depth - 2, 0)


def compute_layer_statistics(block_outputs: Sequence[Tensor], final_tokens: Tensor) -> Tensor:
    """Return the (b, 4, width) feature `layers` from (b, tokens, width) hidden states.

    It holds the mean token after half and after three quarters of the blocks, the logarithm of the
    tokens' standard deviation before the last block, and the unit mean token after the final norm.
    """
    half, three_quarters, penultimate = block_outputs
    variance = (penultimate - penultimate.mean(1, keepdim=True)).square().mean(1)
    final_mean = functional.normalize(final_tokens.mean(1), dim=-1)
    log_deviation = 0.5 * (variance + 1e-6).log()
    return torch.stack([half.mean(1), three_quarters.mean(1), log_deviation, final_mean], 1)


class _Tower(nn.Module):
    def __init__(self, config: TransformerConfig, weights: Weights, engine: Engine) -> None:
        super().__init__()
        self.config, self.is_clip = config, config.family == "clip"
        self.positions = nn.Buffer(weights["positions"])
        names = (f"blocks.{index}" for index in range(config.depth))
        self.blocks = nn.ModuleList(Block(weights, name, config, engine) for name in names)
        self.norm = LayerNorm(weights, "norm", config.epsilon)


class TextTower(_Tower):
    """Maps texts to (b, d) unit vectors."""

    def __init__(self, config: TransformerConfig, weights: Weights, engine: Engine) -> None:
        super().__init__(config, weights, engine)
        self.tokens = nn.Buffer(weights["tokens"])
        self.projection = Linear(weights, "projection")

    def forward(self, token_ids: Tensor, end_indices: Tensor) -> Tensor:
        """Encode (b, T) `token_ids`, whose end tokens are at the (b,) `end_indices`."""
        return self.encode_embeddings(self.tokens[token_ids], end_indices)

    def encode_embeddings(self, x: Tensor, end_indices: Tensor) -> Tensor:
        """Encode (b, T, width) token embeddings `x`, which prompt learning optimises."""
        x = x + self.positions[: x.shape[1]]
        for block in self.blocks:
            x = block(x, causal=self.is_clip)
        x = x[torch.arange(len(x)), end_indices] if self.is_clip else x[:, -1]
        return functional.normalize(self.projection(self.norm(x)).float(), dim=-1)


class _AttentionPooling(nn.Module):
    """SigLIP's pooling head."""

    def __init__(self, config: TransformerConfig, weights: Weights) -> None:
        super().__init__()
        self.activation = config.activation
        self.probes = nn.Buffer(weights["probes"])
        self.pool_values = nn.Buffer(weights["pool_values"])
        self.pool_out = Linear(weights, "pool_out")
        self.pool_norm = LayerNorm(weights, "pool_norm", config.epsilon)
        self.pool_fc1, self.pool_fc2 = Linear(weights, "pool_fc1"), Linear(weights, "pool_fc2")

    def forward(self, x: Tensor) -> Tensor:
        pooled = (self.probes @ x.mT).softmax(-1) @ x
        values = (pooled.transpose(0, 1) @ self.pool_values.mT).transpose(0, 1)
        y = self.pool_out(values.flatten(1))
        hidden = apply_activation(self.pool_fc1(self.pool_norm(y)), self.activation)
        return y + self.pool_fc2(hidden)


class VisionTower(_Tower):
    """Maps images to `embedding` (b, d), `layers` (b, 4, width) and `patches` (b, M, d).

    Embeddings and patches have unit length. A SigLIP patch is the value and output projection of
    the pooling attention applied to that token, without the head's residual MLP. A CLIP patch
    follows the last block's value path, the final norm and the projection.
    """

    def __init__(self, config: TransformerConfig, weights: Weights, engine: Engine) -> None:
        super().__init__(config, weights, engine)
        linear_class = OneDnnLinear if engine == "int8" else Linear
        self.stem, self.values = linear_class(weights, "stem"), linear_class(weights, "values")
        if self.is_clip:
            self.class_token = nn.Buffer(weights["class_token"])
            self.stem_norm = LayerNorm(weights, "stem_norm", config.epsilon)
            self.values_norm = LayerNorm(weights, "values_norm", config.epsilon)
            self.projection = Linear(weights, "projection")
        else:
            self.head = _AttentionPooling(config, weights)

    def forward(
        self, pixels: Tensor, feature_names: Collection[str] = ("patches",)
    ) -> dict[str, Tensor]:
        """Encode (b, size, size, 3) `pixels` from 0 to 255. `patches` is computed on request."""
        x, tapped_blocks, tapped = (
            self._embed_pixels(pixels),
            get_tapped_blocks(len(self.blocks)),
            {},
        )
        for index, block in enumerate(self.blocks):
            block_input, x = x, block(x)
            if index in tapped_blocks:
                tapped[index] = x
        x = self.norm(x)
        embedding = self.projection(x[:, 0]) if self.is_clip else self.head(x)
        features = {
            "embedding": functional.normalize(embedding.float(), dim=-1),
            "layers": compute_layer_statistics([tapped[index] for index in tapped_blocks], x),
        }
        if "patches" in feature_names:
            patches = self.values(self.values_norm(block_input[:, 1:]) if self.is_clip else x)
            patches = self.projection(self.norm(patches)) if self.is_clip else patches
            features["patches"] = functional.normalize(patches.float(), dim=-1)
        return features

    def _embed_pixels(self, pixels: Tensor) -> Tensor:
        patch_size = self.config.patch_size
        side = self.config.size // patch_size
        x = pixels[:, : side * patch_size, : side * patch_size].to(self.positions) / 127.5 - 1
        x = x.reshape(-1, side, patch_size, side, patch_size * 3).transpose(2, 3)
        x = self.stem(x.reshape(-1, side * side, patch_size * patch_size * 3))
        if not self.is_clip:
            return x + self.positions
        class_token = self.class_token.expand(x.shape[0], 1, -1)
        return self.stem_norm(torch.cat([class_token, x], 1) + self.positions)
