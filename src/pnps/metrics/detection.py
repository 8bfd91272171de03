"""OOD detection metrics and confidence intervals. A higher score means more likely unknown."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from pnps.errors import PnpsError


@dataclass(frozen=True)
class DetectionMetrics:
    """The metrics of one set of unknown images, in percent."""

    auroc: float
    aupr: float
    """Average precision with known images as positives, as in the paper."""
    aupr_unknown: float
    """Average precision with unknown images as positives."""
    fpr95: float
    """Unknown images accepted when 95% of known ones are, as in the paper."""
    fpr95_openood: float
    """Known images flagged when 95% of unknown ones are, as in OpenOOD and pytorch-ood."""


def compute_detection_metrics(
    known_scores: ArrayLike, unknown_scores: ArrayLike
) -> DetectionMetrics:
    """Compare one set of unknown images with the known ones."""
    from sklearn.metrics import auc, average_precision_score, roc_curve

    is_unknown, ranks = _rank_scores(known_scores, unknown_scores)
    directions = (~is_unknown, -ranks), (is_unknown, ranks)
    curves = [roc_curve(*direction, drop_intermediate=False)[:2] for direction in directions]
    precisions = [average_precision_score(*direction) for direction in directions]
    fractions = [auc(*curves[1]), *precisions, *(fpr[tpr >= 0.95][0] for fpr, tpr in curves)]
    return DetectionMetrics(*(100 * float(fraction) for fraction in fractions))


def average_metrics(metrics: Iterable[DetectionMetrics]) -> DetectionMetrics:
    """Return the unweighted mean over unknown sets or seeds."""
    if not (rows := [astuple(row) for row in metrics]):
        raise PnpsError("metrics is empty: give at least one set of unknown images.")
    return DetectionMetrics(*np.mean(rows, axis=0).tolist())


def compute_roc_curve(known: ArrayLike, unknown: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the flagged fractions of known and of unknown images, by decreasing threshold."""
    from sklearn.metrics import roc_curve

    return roc_curve(*_rank_scores(known, unknown), drop_intermediate=False)[:2]


def compute_wilson_interval(successes: int, total: int) -> tuple[float, float]:
    """Return the 95% Wilson interval of `successes / total`, or (0, 1) if `total` is 0."""
    if not 0 <= successes <= total:
        raise ValueError(f"Expected 0 <= successes <= total, got {successes=} and {total=}.")
    z = NormalDist().inv_cdf(0.975)
    center = (successes + z**2 / 2) / (total + z**2)
    radius = z * (successes * (total - successes) / (total or 1) + z**2 / 4) ** 0.5 / (total + z**2)
    return center - radius if successes else 0.0, center + radius if successes < total else 1.0


def _rank_scores(known: ArrayLike, unknown: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return labels and dense ranks, because scikit-learn rejects infinite scores."""
    arrays = [np.asarray(scores, dtype=np.float64).ravel() for scores in (known, unknown)]
    for name, scores in zip(("known", "unknown"), arrays, strict=True):
        if scores.size == 0:
            raise PnpsError(f"There are no {name} images to measure. Give at least one.")
        if np.isnan(scores).any():
            raise PnpsError(f"Some scores of {name} images are NaN. Exclude those images.")
    ranks = np.unique(np.concatenate(arrays), return_inverse=True)[1]
    return np.arange(ranks.size) >= arrays[0].size, ranks
