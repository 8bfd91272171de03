"""Training graphs, built once and stored in compact types."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from pnps.graph.edges import find_intra_modal_neighbours
from pnps.graph.model import GraphModel
from pnps.graph.nodes import GraphBatch, downsample_patches

MASKED_LOGIT = -1e4
KNOWN_VIEW, NEAR_OOD_VIEW, FAR_OOD_VIEW = range(3)
MAX_MASKED_CLASSES = 20


@dataclass(frozen=True)
class GraphExamples:
    """The graphs of n images in three views, which mask classes from the logits and the prompts.

    The known view masks none. The near-OOD view masks the image's class, and the far-OOD view also
    a random number of the most probable other classes.
    """

    patches: Tensor  # (n, M, w) float16
    prompts: Tensor  # (n, 3, T, w) float16
    neighbours: Tensor  # (n, 3, M + T, K) int16
    class_masks: Tensor  # (n, 3, C), true for a masked class
    base_logits: Tensor  # (n, C, 2)
    labels: Tensor  # (n,)

    def get_graphs(self, rows: Tensor, views: Tensor, device: str = "cpu") -> GraphBatch:
        """Return the images at `rows`, each in the view that `views` gives."""
        return GraphBatch(
            self.patches[rows].to(device).float(),
            self.prompts[rows, views].to(device).float(),
            self.neighbours[rows, views].to(device).long(),
        )


def build_examples(
    model: GraphModel,
    patches: Tensor,  # (n, M, d)
    prompts: Tensor,  # (C·N + P·N, d)
    base_logits: Tensor,  # (n, C, 2)
    labels: Tensor,  # (n,)
    generator: torch.Generator,
) -> GraphExamples:
    """Build the views. `prompts` and `base_logits` come from models fitted without the images."""
    logits = base_logits[..., 0]
    ranks = logits.scatter(1, labels[:, None], torch.inf).argsort(1, descending=True).argsort(1)
    counts = torch.randint(2, MAX_MASKED_CLASSES + 1, (len(labels), 1), generator=generator)
    counts = counts.clamp(max=max(logits.shape[1] - model.candidate_count, 1))
    masks = [ranks < count for count in (0, 1, counts)]
    candidates = [model.select_candidates(logits.masked_fill(mask, MASKED_LOGIT)) for mask in masks]
    if model.head.vig_only:
        candidates = [labels[:, None]] * len(masks)
    patches = downsample_patches(patches, model.settings.max_grid_size)
    edges = find_intra_modal_neighbours(patches, model.sizes.k_patch)
    views = [model.build_graphs(patches, prompts, classes, edges) for classes in candidates]
    return GraphExamples(
        views[0].patches.half(),
        torch.stack([view.prompts.half() for view in views], 1),
        torch.stack([view.neighbours.short() for view in views], 1),
        torch.stack(masks, 1),
        base_logits,
        labels,
    )


def concatenate_examples(parts: Iterator[GraphExamples], image_count: int) -> GraphExamples:
    """Copy `parts` into preallocated tensors of `image_count` rows.

    A list of the parts would fragment the heap between the large temporaries that built them,
    and peak memory would grow severalfold.
    """
    first_part = next(parts)
    columns = [
        value.new_empty(image_count, *value.shape[1:]) for value in vars(first_part).values()
    ]
    start = 0
    for part in chain([first_part], parts):
        for column, values in zip(columns, vars(part).values(), strict=True):
            column[start : start + len(values)] = values
        start += len(part.labels)
    return GraphExamples(*columns)
