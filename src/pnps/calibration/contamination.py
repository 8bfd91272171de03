"""Find the calibration images that are too unlike the rest to be known images."""

import numpy as np

_MIN_SCORE_COUNT = 10
_MAX_FRACTION = 0.25
_MIN_DISTANCE, _MIN_GAP = 4.0, 0.5


def find_gross_outliers(scores: np.ndarray) -> np.ndarray:
    """Return a mask of the (n,) `scores` that are far above the others, and apart from them.

    Distances are in robust standard deviations of the upper half of the scores. The gap keeps the
    long but continuous tail of clean scores.
    """
    if len(scores) < _MIN_SCORE_COUNT:
        return np.zeros(len(scores), bool)
    ordered = np.sort(scores)
    lower, median, upper = np.quantile(ordered, [0.2, 0.5, 0.8])
    deviation = max(upper - median, (upper - lower) / 2) / 0.8416
    is_cut = (ordered[1:] > median + _MIN_DISTANCE * deviation) & (
        np.diff(ordered) > _MIN_GAP * deviation
    )
    is_cut[: int((1 - _MAX_FRACTION) * len(scores)) - 1] = False
    return (
        scores > ordered[is_cut.argmax()]
        if deviation > 0 and is_cut.any()
        else np.zeros(len(scores), bool)
    )
