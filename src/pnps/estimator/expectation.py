"""Predict detection on new classes from the rounds in which known classes were hidden."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

# On the probit scale, from `benchmarks/drawn_tasks.py`. Hidden classes overrate new ones, and the
# margin grows with 1 / sqrt(class count).
_SLOPE, _INTERCEPT, _BASE_MARGIN, _CLASS_MARGIN = 0.7, 0.3, 0.3, 0.5
_MAX_AUROC = 0.9995


def estimate_detection(
    rounds: Sequence[tuple[Tensor, Tensor]], class_count: int, rate: float
) -> tuple[float | None, tuple[float, float] | None, float | None]:
    """Return the AUROC, an interval for it, and the share flagged at `rate`, all in percent.

    `rounds` holds each round's scores of known and of hidden images. Each has its own scale.
    """
    from scipy.special import ndtr, ndtri

    if not (rounds := [(known, hidden) for known, hidden in rounds if len(hidden)]):
        return None, None, None
    # `pnps.metrics` gives the same values, but its import of scikit-learn would slow every fit.
    signs = ((hidden[:, None] - known).sign().double() for known, hidden in rounds)
    aurocs = np.array([(x.mean().item() + 1) / 2 for x in signs])
    centre = _SLOPE * ndtri(min(aurocs.mean(), _MAX_AUROC)) + _INTERCEPT
    margin = _BASE_MARGIN + _CLASS_MARGIN / class_count**0.5
    low, high = np.floor(100 * ndtr(centre - margin)), np.ceil(100 * ndtr(centre + margin))
    caught = np.concatenate([hidden > known.quantile(1 - rate) for known, hidden in rounds])
    return 100 * float(aurocs.mean()), (float(low), float(high)), 100 * float(caught.mean())
