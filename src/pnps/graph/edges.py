"""The edges of the multi-modal graph (Eq. 13, 14).

The nodes are M patches and then T prompts. All are unit vectors, so the nearest by Euclidean
distance are those with the largest dot product. The index -1 means that a neighbour is missing.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from pnps.graph.settings import GraphSizes

MASKED_SIMILARITY = -9.0  # below any cosine


def find_intra_modal_neighbours(
    nodes: Tensor,  # (b, V, d)
    k: int,
    node_mask: Tensor | None = None,  # (b, V), false for padding
) -> Tensor:
    """Return the (b, V, ≤k) indices of each node's `k` nearest other nodes (Eq. 13)."""
    mask = ~torch.eye(nodes.shape[1], device=nodes.device).bool()
    if node_mask is not None:
        mask = mask & node_mask[:, None]
    return _find_top_k((nodes @ nodes.mT).masked_fill(~mask, MASKED_SIMILARITY), k)


def find_inter_modal_neighbours(
    patches: Tensor,  # (b, M, d)
    prompts: Tensor,  # (b, T, d)
    k: int,
    prompt_mask: Tensor,  # (b, T), false for padding
) -> tuple[Tensor, Tensor]:
    """Return each patch's `k` nearest prompts, and each prompt's `k` nearest patches (Eq. 14)."""
    similarities = patches @ prompts.mT
    masked = similarities.masked_fill(~prompt_mask[:, None], MASKED_SIMILARITY)
    return _find_top_k(masked, k), _find_top_k(similarities.mT, k)


def build_neighbour_table(
    patch_neighbours: Tensor,  # (b, M, K), from `find_intra_modal_neighbours`
    patches: Tensor,  # (b, M, d)
    prompts: Tensor,  # (b, T, d)
    prompt_mask: Tensor,  # (b, T), false for padding
    sizes: GraphSizes,
) -> Tensor:
    """Return all three kinds of edge as (b, M + T, K) node indices.

    A node with fewer than K neighbours repeats its first, which changes no maximum.
    """

    def offset_indices(indices: Tensor) -> Tensor:
        return torch.where(indices < 0, indices, indices + patches.shape[1])

    to_prompts, to_patches = find_inter_modal_neighbours(
        patches, prompts, sizes.k_cross, prompt_mask
    )
    prompt_neighbours = find_intra_modal_neighbours(prompts, sizes.k_text, prompt_mask)
    blocks = [
        torch.cat([offset_indices(to_prompts), patch_neighbours], -1),
        torch.cat([to_patches, offset_indices(prompt_neighbours)], -1),
    ]
    width = max(block.shape[-1] for block in blocks)
    table = torch.cat([pad(block, (0, width - block.shape[-1]), value=-1) for block in blocks], 1)
    return torch.where(table < 0, table[..., :1], table)


def _find_top_k(similarities: Tensor, k: int) -> Tensor:
    values, indices = similarities.topk(min(k, similarities.shape[-1]))
    return indices.masked_fill(values <= MASKED_SIMILARITY, -1)
