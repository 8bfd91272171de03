import pytest
import torch

from pnps.estimator.expectation import estimate_detection

# In 6 of the 8 pairs the hidden image scores higher, and one hidden image exceeds every known one.
ROUND = torch.tensor([0.0, 1, 2, 3]), torch.tensor([1.5, 9])


def test_auroc_and_share_caught_come_from_the_hidden_images():
    auroc, (low, high), caught = estimate_detection([ROUND], 4, 0.05)
    assert (auroc, caught) == (pytest.approx(75), pytest.approx(50))
    assert 50 < low < auroc < high < 100


def test_interval_narrows_with_more_classes():
    few, many = (estimate_detection([ROUND], count, 0.05)[1] for count in (3, 100))
    assert few[0] < many[0] < many[1] < few[1]


def test_rounds_without_hidden_images_give_no_estimate():
    assert estimate_detection([(ROUND[0], torch.empty(0))], 4, 0.05) == (None, None, None)
