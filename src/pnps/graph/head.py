"""f(G) of Eq. 17: the class logits of a graph."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from pnps.graph.nodes import GraphBatch
from pnps.graph.vig import ViGBlock, pool_patches

# Used with one image a class. Chosen on held-out training images of four tasks.
UNFITTED_BASE_WEIGHTS = (1.0, 5.0)


class GraphHead(nn.Module):
    """A weighted sum of the base logits, minus a penalty that the ViG computes.

    The ViG may lower a logit but not raise it, since it otherwise raises those of far-OOD images.
    With `vig_only`, as in the paper, its output is the logit and the base logits are ignored.
    """

    def __init__(
        self, class_count: int, width: int, layer_count: int, prompt_count: int, *, vig_only: bool
    ) -> None:
        super().__init__()
        self.vig_only = vig_only
        self.base_weights: Tensor = nn.Buffer(torch.tensor(UNFITTED_BASE_WEIGHTS))
        self.offset: Tensor = nn.Buffer(torch.zeros(()))
        # The penalty starts near zero, and the gain lets it grow within a few hundred steps.
        self.penalty_bias: Tensor = nn.Buffer(torch.tensor(-2.0))
        self.readout_gain: Tensor = nn.Buffer(torch.tensor(4.0))
        # A prompt's position tells the ViG its candidate class, and whether it is negative.
        self.position_embeddings = nn.Parameter(torch.randn(prompt_count, width) / 2)
        self.blocks = nn.ModuleList(ViGBlock(width) for _ in range(layer_count))
        self.norm = nn.LayerNorm(width)
        self.class_readout = nn.Parameter(torch.zeros(class_count, width))
        self.shared_readout = nn.Parameter(torch.zeros(width))

    def forward(self, graphs: GraphBatch, base_logits: Tensor) -> Tensor:
        """Return (b, C) logits. `base_logits` (b, C, 2) holds Eq. 4 and the whitened cosine."""
        return self.combine_logits(self.compute_vig_logits(graphs), base_logits)

    def compute_vig_logits(self, graphs: GraphBatch) -> Tensor:
        """Return the (b, C) linear readout of the ViG (Eq. 15) after pooling (Eq. 16)."""
        prompts = graphs.prompts + self.position_embeddings[: graphs.prompts.shape[1]]
        nodes = torch.cat([graphs.patches, prompts], 1)
        for block in self.blocks:
            nodes = block(nodes, graphs.neighbours)
        pooled = self.norm(pool_patches(nodes, graphs.patches.shape[1]))
        return self.readout_gain * pooled @ (self.class_readout + self.shared_readout).T

    def combine_logits(self, vig_logits: Tensor, base_logits: Tensor) -> Tensor:
        """Return f(G) from `vig_logits` (b, C) and `base_logits` (b, C, 2)."""
        if self.vig_only:
            return vig_logits
        penalty = softplus(self.penalty_bias - vig_logits)
        return base_logits @ self.base_weights + self.offset - penalty
