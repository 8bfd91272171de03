"""All of phase 3 as one module: patches, prompts and phase 2's logits in, class logits out."""

import torch
from torch import Tensor, nn

from pnps.graph.edges import build_neighbour_table, find_intra_modal_neighbours
from pnps.graph.head import GraphHead
from pnps.graph.nodes import GraphBatch, NodeProjection, build_prompt_table, downsample_patches
from pnps.graph.prototypes import WhitenedPrototypes
from pnps.graph.settings import GraphSettings
from pnps.prompts import Prompts


class GraphModel(nn.Module):
    """Builds each image's graph, and classifies it."""

    def __init__(self, prompts: Prompts, settings: GraphSettings, seed: int = 0) -> None:
        super().__init__()
        class_count, feature_count, dimension = prompts.positive.shape
        self.settings, self.sizes = settings, settings.resolve_sizes(class_count)
        self.candidate_count = min(settings.candidates, class_count)
        self.prompt_table = nn.Buffer(build_prompt_table(class_count, feature_count, prompts.pairs))
        self.projection = NodeProjection(dimension, settings.width)
        self.prototypes = WhitenedPrototypes(class_count, dimension)
        prompt_count = self.candidate_count * self.prompt_table.shape[1]
        vig_only = settings.prompt_nodes == "as_written"
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.head = GraphHead(
                class_count, settings.width, self.sizes.layers, prompt_count, vig_only=vig_only
            )

    def forward(
        self,
        patches: Tensor,  # (b, M, d)
        prompts: Tensor,  # (C·N + P·N, d): positive and then negative, after W^T
        aligned_logits: Tensor,  # (b, C), from Eq. 4
    ) -> Tensor:
        nodes = downsample_patches(patches, self.settings.max_grid_size)
        graphs = self.build_graphs(nodes, prompts, self.select_candidates(aligned_logits))
        cosines = self.prototypes(patches.mean(1))
        return self.head(graphs, torch.stack([aligned_logits, cosines], -1))

    def select_candidates(self, aligned_logits: Tensor) -> Tensor | None:
        """Return the (b, k) predicted classes whose prompts are nodes, or None for no prompts."""
        if self.settings.prompt_nodes != "predicted":
            return None
        return aligned_logits.topk(self.candidate_count).indices

    def build_graphs(
        self, patches: Tensor, prompts: Tensor, classes: Tensor | None, edges: Tensor | None = None
    ) -> GraphBatch:
        """Join each image's downsampled `patches` to the prompts of its `classes` (b, k).

        `edges` holds the neighbours among the patches, if they are already computed.
        """
        if edges is None:
            edges = find_intra_modal_neighbours(patches.detach(), self.sizes.k_patch)
        nodes = self.projection.project_patches(patches)
        if classes is None:
            return GraphBatch(nodes, nodes[:, :0], edges.clamp(min=0))
        rows = self.prompt_table[classes].flatten(1)
        prompts = prompts[rows.clamp(min=0)]
        neighbours = build_neighbour_table(edges, patches.detach(), prompts, rows >= 0, self.sizes)
        return GraphBatch(nodes, self.projection.project_prompts(prompts), neighbours)

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the model's own tensors, not copies, under their keys in the saved format."""
        head = self.head
        tensors = {
            "patch_mean": self.projection.patch_mean,
            "prompt_mean": self.projection.prompt_mean,
            "prompt_scale": self.projection.prompt_scale,
            "axes": self.projection.axes,
            "prototype_centre": self.prototypes.centre,
            "whitening_matrix": self.prototypes.whitening_matrix,
            "class_means": self.prototypes.class_means,
            "empty_class_mask": self.prototypes.empty_class_mask,
            "base_weights": head.base_weights,
            "offset": head.offset,
            "penalty_bias": head.penalty_bias,
            "readout_gain": head.readout_gain,
            "position_embeddings": head.position_embeddings,
            "class_readout": head.class_readout,
            "shared_readout": head.shared_readout,
        } | head.norm.state_dict(prefix="readout_norm.")
        for index, block in enumerate(head.blocks):
            tensors |= block.layers.state_dict(prefix=f"blocks.{index}.")  # type: ignore[union-attr]
        return tensors
