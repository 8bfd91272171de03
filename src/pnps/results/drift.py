"""The drift test: whether more images are flagged than the false-alarm rate explains.

The calibration set is a sample too. A threshold that is the k-th highest of n calibration scores
has a true false-alarm rate of Beta(k, n + 1 - k), whatever the scores' distribution, so the number
of flagged known images is beta-binomial. The test assumes independent images.
"""

import math
from bisect import bisect_left
from collections import Counter, deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pnps.results.predictor import Predictor
from pnps.results.result import Result

SIGNIFICANCE_LEVEL = 0.01
MIN_RATE_RATIO = 1.5
"""Drift also needs this many times the expected flags, since in a large run any excess is
significant."""
STOREY_CUTOFF = 0.2
"""The estimate's variance is proportional to cutoff / (1 - cutoff), and dominates its error for a
few hundred images. This has half the standard deviation of the usual 0.5."""


def compute_drift_p_value(
    flag_count: int, image_count: int, group_count: int, rate: float
) -> float:
    """Return the probability that at least `flag_count` of `image_count` known images are flagged.

    That happens when fewer than k of the highest `flag_count` + k - 1 pooled scores are calibration
    scores: a hypergeometric sum of at most k terms, whatever `image_count` is.
    """
    if not flag_count:
        return 1.0
    # With too few groups for `rate`, the threshold is at least the highest calibration score.
    rank = max(1, int((np.arange(1, group_count + 1) / (group_count + 1) <= rate).sum()))
    draw_count = flag_count + rank - 1
    start = max(0, draw_count - image_count)
    log_first_term = (
        _compute_log_binomial(group_count, start)
        + _compute_log_binomial(image_count, draw_count - start)
        - _compute_log_binomial(group_count + image_count, draw_count)
    )
    j = np.arange(start, rank - 1, dtype=np.float64)
    ratios = (group_count - j) * (draw_count - j) / ((j + 1) * (image_count - draw_count + j + 1))
    return min(1.0, float(np.exp(np.append(log_first_term, np.log(ratios)).cumsum()).sum()))


def _compute_log_binomial(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def compute_drift_limit(image_count: int, group_count: int, rate: float) -> int | None:
    """Return the highest flag count that is not drift, or None without calibration groups."""
    if not group_count:
        return None

    def is_significant(flag_count: int) -> bool:
        p_value = compute_drift_p_value(flag_count, image_count, group_count, rate)
        return p_value <= SIGNIFICANCE_LEVEL

    first_significant = bisect_left(range(image_count + 1), True, key=is_significant)
    return max(first_significant - 1, int(MIN_RATE_RATIO * rate * image_count))


def estimate_ood_fraction(p_values: ArrayLike, cutoff: float = STOREY_CUTOFF) -> float:
    """Estimate the fraction of OOD images from their p-values (Storey, Taylor and Siegmund, 2004).

    Known images have uniform p-values, and few OOD images have one above `cutoff`. Those that do
    make the estimate low.
    """
    is_high = np.asarray(p_values) > cutoff
    return _estimate_from_counts(int(is_high.sum()), is_high.size, cutoff)


def _estimate_from_counts(high_count: int, count: int, cutoff: float) -> float:
    return max(0.0, 1 - (high_count + 1) / (count * (1 - cutoff))) if count else 0.0


@dataclass(frozen=True)
class Statistics:
    """The counts and the drift test of a run, as `score --statistics-file` writes them."""

    detector_id: str
    false_alarm_rate: float
    image_count: int
    known_count: int
    unknown_count: int
    """The flagged images, without the unreadable ones."""
    unreadable_count: int
    drift_detected: bool
    drift_limit: int | None
    """The highest `unknown_count` that is not drift. None without calibration groups."""
    drift_p_value: float | None
    estimated_ood_fraction: float | None
    """None if no result has a p-value."""


class DriftMonitor:
    """Counts a predictor's results in constant memory: the last `window_size`, or all for 0."""

    def __init__(
        self, predictor: Predictor, false_alarm_rate: float | None = None, window_size: int = 0
    ) -> None:
        self._detector_id = predictor.detector_id
        self._group_count = predictor.calibration_group_count
        self._rate = predictor.get_false_alarm_rate(false_alarm_rate)
        self._window: deque[list[str]] = deque(maxlen=window_size)
        self._counts: Counter[str] = Counter()

    def add_result(self, result: Result) -> None:
        """Count `result`, and drop the oldest result of a full window."""
        keys, p_value = [get_status(result)], result.p_value
        # A class with a higher false-alarm rate of its own is tested at the common rate.
        if keys == ["unknown"] and (p_value is None or p_value <= self._rate):
            keys.append("flag")
        if p_value is not None:
            keys.append("high_p_value" if p_value > STOREY_CUTOFF else "low_p_value")
        if self._window and len(self._window) == self._window.maxlen:
            self._counts.subtract(self._window[0])
        self._window.append(keys)
        self._counts.update(keys)

    def compute_statistics(self) -> Statistics:
        """Run the drift test on the results counted so far."""
        counts = self._counts
        readable_count = counts["known"] + counts["unknown"]
        p_value_count = counts["high_p_value"] + counts["low_p_value"]
        sample = (readable_count, self._group_count, self._rate)
        limit = compute_drift_limit(*sample)
        ood_fraction = _estimate_from_counts(counts["high_p_value"], p_value_count, STOREY_CUTOFF)
        return Statistics(
            detector_id=self._detector_id,
            false_alarm_rate=self._rate,
            image_count=readable_count + counts["unreadable"],
            known_count=counts["known"],
            unknown_count=counts["unknown"],
            unreadable_count=counts["unreadable"],
            drift_detected=limit is not None and counts["flag"] > limit,
            drift_limit=limit,
            drift_p_value=None if limit is None else compute_drift_p_value(counts["flag"], *sample),
            estimated_ood_fraction=ood_fraction if p_value_count else None,
        )


def get_status(result: Result) -> str:
    """Return "known", "unknown" or "unreadable"."""
    return "unreadable" if result.error is not None else "unknown" if result.unknown else "known"
