from dataclasses import astuple

import numpy as np
import pytest
from scipy.stats import binomtest

from pnps.errors import PnpsError
from pnps.metrics import (
    DetectionMetrics,
    average_metrics,
    compute_detection_metrics,
    compute_roc_curve,
    compute_wilson_interval,
)


def compute_average_precision(negatives, positives):
    scores = np.concatenate([negatives, positives])
    return np.mean([(positives >= score).sum() / (scores >= score).sum() for score in positives])


def compute_fpr95(negatives, positives):
    threshold = max(s for s in positives if 20 * (positives >= s).sum() >= 19 * len(positives))
    return (negatives >= threshold).mean()


@pytest.mark.parametrize("decimals", [0, 1, 9], ids=["many ties", "some ties", "no ties"])
@pytest.mark.parametrize("counts", [(1, 1), (20, 20), (7, 300), (400, 33)])
def test_metrics_match_their_definitions(decimals, counts):
    random = np.random.default_rng(0)
    known, unknown = (random.normal(i, 1, n).round(decimals) for i, n in enumerate(counts))
    expected = [
        (np.sign(unknown[:, None] - known).mean() + 1) / 2,
        compute_average_precision(-unknown, -known),
        compute_average_precision(known, unknown),
        compute_fpr95(-unknown, -known),
        compute_fpr95(known, unknown),
    ]
    actual = astuple(compute_detection_metrics(known, unknown))
    assert actual == pytest.approx(100 * np.array(expected))
    thresholds = [np.inf, *sorted({*known, *unknown}, reverse=True)]
    curve = [[(scores >= t).mean() for t in thresholds] for scores in (known, unknown)]
    np.testing.assert_allclose(compute_roc_curve(known, unknown), curve)


def test_the_two_fpr95_definitions_differ():
    # Accepting 1 to 19 accepts one unknown of four. Flagging all four flags 11 to 20.
    result = compute_detection_metrics(range(1, 21), [10.5, 19.5, 30, np.inf])
    assert (result.fpr95, result.fpr95_openood) == (25, 50)


def test_constant_score_is_at_chance_level():
    assert astuple(compute_detection_metrics([1, 1, 1], [1])) == (50, 75, 25, 100, 100)


def test_average_metrics():
    metrics = [DetectionMetrics(1, 2, 3, 4, 5), DetectionMetrics(3, 4, 5, 6, 9)]
    assert average_metrics(metrics) == DetectionMetrics(2, 3, 4, 5, 7)
    with pytest.raises(PnpsError):
        average_metrics([])


@pytest.mark.parametrize("scores", [([], [1]), ([1], []), ([np.nan], [1])])
def test_empty_or_nan_scores_are_rejected(scores):
    with pytest.raises(PnpsError):
        compute_detection_metrics(*scores)


@pytest.mark.parametrize("counts", [(0, 1), (0, 40), (3, 40), (40, 40), (500, 10_000)])
def test_wilson_interval_matches_scipy(counts):
    expected = binomtest(*counts).proportion_ci(method="wilson")
    assert compute_wilson_interval(*counts) == pytest.approx(tuple(expected), abs=1e-12)


def test_wilson_interval_without_trials_or_with_invalid_counts():
    assert compute_wilson_interval(0, 0) == (0, 1)
    with pytest.raises(ValueError, match="successes=3 and total=2"):
        compute_wilson_interval(3, 2)
