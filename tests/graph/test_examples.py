import pytest
import torch
from torch.nn.functional import normalize

from pnps.graph import GraphModel, GraphSettings
from pnps.graph.examples import build_examples
from pnps.graph.nodes import NodeProjection, downsample_patches
from tests.alignment.synthetic_task import PATCHES, SyntheticTask


def test_ood_views_mask_the_true_class_and_the_far_view_the_most_probable_classes():
    task = SyntheticTask([[index] for index in range(6)], feature_count=1)
    model = GraphModel(task.prompts, GraphSettings(width=24))
    model.projection.axes.copy_(torch.eye(24))
    patches, prompts = task.sample_images([1]).features[PATCHES], task.prompts.positive[:, 0]
    base_logits = torch.tensor([5.0, 4, 3, 2, 1, 0])[None, :, None].expand(1, 6, 2)
    generator = torch.Generator().manual_seed(0)  # draws more than the maximum of 4 classes
    examples = build_examples(model, patches, prompts, base_logits, torch.tensor([1]), generator)
    assert examples.class_masks[0].tolist() == [[0] * 6, [0, 1, 0, 0, 0, 0], [1, 1, 1, 1, 0, 0]]
    expected = prompts[torch.tensor([[0, 1], [0, 2], [4, 5]])]
    torch.testing.assert_close(examples.prompts[0].float(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("side", [4, 5])
def test_downsampling_averages_square_blocks(side):
    grid = torch.randn(side, side, 3, generator=torch.Generator().manual_seed(0))
    starts = range(0, side, 2)
    blocks = [grid[y : y + 2, x : x + 2].mean((0, 1)) for y in starts for x in starts]
    nodes = downsample_patches(grid.view(1, -1, 3), max_grid_size=3)[0]
    torch.testing.assert_close(nodes, normalize(torch.stack(blocks)))


def test_the_projection_standardises_each_modality():
    task = SyntheticTask()
    patches, prompts = task.sample_images([9] * 6).features[PATCHES], task.prompts.negative
    projection = NodeProjection(24, 4)
    projection.fit(patches.flatten(0, 1), prompts.flatten(0, 1))
    for nodes in (projection.project_patches(patches), projection.project_prompts(prompts)):
        assert nodes.mean((0, 1)).abs().max() < 1e-4
        assert nodes.square().mean() == pytest.approx(1, rel=1e-3)
