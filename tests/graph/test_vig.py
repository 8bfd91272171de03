import pytest
import torch
from torch.nn import GELU, Sequential

from pnps.graph.vig import (
    ViGBlock,
    compute_neighbour_maximum,
    gather_neighbour_maximum,
    pool_patches,
)


def create_graph(count, width=6, k=3):
    generator = torch.Generator().manual_seed(0)
    # Distinct integers, so that the index in the low mantissa bits changes no order.
    values = torch.randperm(2 * count * width, generator=generator) - count * width
    nodes = values.float().view(2, count, width) / count
    return nodes, torch.randint(count, (2, count, k), generator=generator)


@pytest.mark.parametrize("maximum", [compute_neighbour_maximum, gather_neighbour_maximum])
@pytest.mark.parametrize("count", [1, 8, 9, 260])
def test_maximum_and_its_gradient_match_a_loop(maximum, count):
    nodes, neighbours = create_graph(count)
    expected, expected_gradient = torch.zeros_like(nodes), torch.zeros_like(nodes)
    for b in range(2):
        for i, indices in enumerate(neighbours[b]):
            expected[b, i], argmax = nodes[b, indices].max(0)
            expected_gradient[b, indices[argmax], torch.arange(6)] += 1
    result = maximum(nodes.requires_grad_(), neighbours)
    assert torch.equal(result, expected)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), nodes)[0], expected_gradient)


@pytest.mark.parametrize("training", [True, False])
def test_block_is_a_max_relative_convolution(training):
    nodes, neighbours = create_graph(7)
    torch.manual_seed(0)
    block = ViGBlock(6).train(training)
    layers = block.layers
    encode = Sequential(layers["graph_norm"], layers["graph_input"])
    update = Sequential(layers["graph_hidden"], GELU(), layers["graph_output"])
    feed_forward = Sequential(
        layers["ffn_norm"], layers["ffn_hidden"], GELU(), layers["ffn_output"]
    )
    result = block(nodes, neighbours)
    for b in range(2):
        for i in range(7):
            centre = encode(nodes[b, i])
            relative = torch.stack([encode(nodes[b, j]) - centre for j in neighbours[b, i]])
            middle = nodes[b, i] + update(torch.cat([centre, relative.amax(0)]))
            torch.testing.assert_close(result[b, i], middle + feed_forward(middle))


def test_pooling_leaves_the_prompt_nodes_out():
    assert pool_patches(torch.tensor([[[1.0], [3.0], [100.0]]]), patch_count=2).item() == 2
