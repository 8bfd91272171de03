import pytest
import torch

from pnps.alignment import Alignment
from tests.alignment.synthetic_task import EMBEDDING, SyntheticTask


@pytest.mark.parametrize(("image_count", "fraction"), [(0, 0.75), (6, 0.75), (54, 0.25)])
def test_the_initial_image_matrix_subtracts_part_of_the_mean_cosine(image_count, fraction):
    task = SyntheticTask(dimension=96)
    prompts, images = task.prompts.positive, task.sample_images([2] * 9).features[EMBEDDING]
    matrix = Alignment(96).initialise_image_matrix(prompts, image_count).image_matrix
    cosines = images @ prompts.flatten(0, 1).T
    expected = cosines - fraction * cosines.mean(1, keepdim=True)
    actual = images @ matrix.T @ prompts.flatten(0, 1).T
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.005)


def test_one_class_is_not_centred():
    task = SyntheticTask([[0]])
    alignment = Alignment(24).initialise_image_matrix(task.prompts.positive)
    assert torch.equal(alignment.image_matrix, torch.eye(24))
