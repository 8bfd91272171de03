"""The isotropic Vision GNN (Han et al., 2022) of Eq. 15."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, gelu


def compute_neighbour_maximum(
    nodes: Tensor,  # (b, V, w)
    neighbours: Tensor,  # (b, V, K)
) -> Tensor:
    """Return the (b, V, w) maximum of each channel over each node's neighbours."""
    return embedding(_flatten_indices(neighbours), nodes.flatten(0, 1)).amax(2)


def gather_neighbour_maximum(nodes: Tensor, neighbours: Tensor) -> Tensor:
    """Return `compute_neighbour_maximum`, with a backward pass that touches only the argmax.

    On the CPU, torch vectorises maximum and not argmax. So the low mantissa bits of each value
    hold its node index. Values that agree to about four digits may be ordered wrongly.
    """
    node_count = nodes.shape[1]
    index_mask = (1 << (node_count - 1).bit_length()) - 1
    indices = torch.arange(node_count, dtype=torch.int32, device=nodes.device)[:, None]
    tagged = (nodes.detach().float().view(torch.int32) & ~index_mask).bitwise_or_(indices)
    values = tagged.view(torch.float32).flatten(0, 1)
    first_rows, *other_rows = _flatten_indices(neighbours).flatten(0, 1).T.contiguous()
    maximum = values.index_select(0, first_rows)
    buffer = torch.empty_like(maximum)
    for rows in other_rows:
        torch.maximum(maximum, torch.index_select(values, 0, rows, out=buffer), out=maximum)
    return nodes.gather(1, (maximum.view(torch.int32) & index_mask).long().view(nodes.shape))


def _flatten_indices(neighbours: Tensor) -> Tensor:
    offsets = torch.arange(neighbours.shape[0], device=neighbours.device) * neighbours.shape[1]
    return neighbours + offsets[:, None, None]


class ViGBlock(nn.Module):
    """A max-relative graph convolution and a feed-forward layer, each with a residual.

    Layer norm replaces ViG's batch norm, whose statistics would mix patches, prompts and padding.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        # These keys are part of the saved format.
        self.layers = nn.ModuleDict(
            {
                "graph_norm": nn.LayerNorm(width),
                "graph_input": nn.Linear(width, width),
                "graph_hidden": nn.Linear(2 * width, 2 * width),
                "graph_output": nn.Linear(2 * width, width),
                "ffn_norm": nn.LayerNorm(width),
                "ffn_hidden": nn.Linear(width, 4 * width),
                "ffn_output": nn.Linear(4 * width, width),
            }
        )

    def forward(self, nodes: Tensor, neighbours: Tensor) -> Tensor:
        """Return `nodes` (b, V, w) after one round of message passing."""
        layers = self.layers
        inputs = layers["graph_input"](layers["graph_norm"](nodes))
        aggregate = gather_neighbour_maximum if self.training else compute_neighbour_maximum
        messages = torch.cat([inputs, aggregate(inputs, neighbours) - inputs], -1)
        nodes = nodes + layers["graph_output"](gelu(layers["graph_hidden"](messages)))
        return nodes + layers["ffn_output"](gelu(layers["ffn_hidden"](layers["ffn_norm"](nodes))))


def pool_patches(nodes: Tensor, patch_count: int) -> Tensor:  # (b, V, w)
    """Return the (b, w) mean of the patch nodes, without the prompt nodes (Eq. 16)."""
    return nodes[:, :patch_count].mean(1)
