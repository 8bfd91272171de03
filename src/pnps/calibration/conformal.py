"""The conformal threshold: from held-out scores of known images to p-values."""

import math
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from statistics import NormalDist
from typing import Any, Protocol, Self

import numpy as np

_MIN_GROUPS_FOR_T_BOUND = 3
_TOLERANCE = 1e-9


def count_required_groups(false_alarm_rate: float) -> int:
    """Return the fewest calibration groups with which a p-value can reach the rate: 19 for 5%."""
    return math.ceil(1 / false_alarm_rate - _TOLERANCE) - 1


@cache
def compute_t_quantile(tail_probability: float, degrees_of_freedom: int) -> float:
    """Return `scipy.stats.t.isf` of the arguments, since the light install has no SciPy."""
    # With t = sqrt(df) / tan(angle), the angle's density is proportional to sin(angle)^(df - 1).
    angles = np.linspace(0, math.pi, 200_001)
    masses = np.sin((angles[1:] + angles[:-1]) / 2) ** (degrees_of_freedom - 1)
    angle = np.interp(tail_probability * masses.sum(), np.append(0, masses.cumsum()), angles)
    return math.sqrt(degrees_of_freedom) / math.tan(angle)


class Calibrator(Protocol):
    """Maps OOD scores to p-values. A `label` is the predicted class's index."""

    def fit(self, scores: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Self:
        """Return a new calibrator fitted on (n,) held-out scores of known images."""

    def compute_p_values(
        self, scores: np.ndarray, rate: float, label: int | None = None
    ) -> np.ndarray:
        """Return the p-values of `scores`, or NaN where `rate` is not guaranteed."""

    def get_threshold(self, rate: float, label: int | None = None) -> float:
        """Return the score above which an image is flagged."""


@dataclass(frozen=True, eq=False)
class ConformalCalibrator:
    """Hierarchical conformal p-values (Lee, Barber and Willett, 2023): each group has weight 1.

    With G groups, p = (1 + the weight of the calibration scores that are at least as high) /
    (G + 1). If `class_conditional` is set, an image is compared with the calibration images that
    were predicted as the same class, provided that they are enough for the rate.
    """

    fallback_threshold: float = 0.0
    """The threshold at a rate of 5%, for fewer than three groups."""
    class_conditional: bool = False
    class_rates: dict[int, float] = field(default_factory=dict)
    """False-alarm rates that replace `rate` for some labels."""
    is_exact: bool = True
    """False if the scores are only estimates of new images' scores: they guarantee no rate."""
    fallback_deviation: float = 0.0
    """The standard deviation that moves `fallback_threshold` to other rates."""
    scores: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    """(n,), ascending."""
    labels: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    groups: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    def fit(self, scores: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Self:
        """Return a copy with (n,) held-out `scores`, their predicted `labels` and `groups`."""
        order = np.argsort(scores, kind="stable")
        return replace(
            self,
            scores=np.asarray(scores, np.float32)[order],
            labels=np.asarray(labels, np.int64)[order],
            groups=np.asarray(groups, np.int64)[order],
        )

    @cached_property
    def group_count(self) -> int:
        """The number of calibration groups."""
        return len(np.unique(self.groups))

    def guarantees_rate(self, rate: float, label: int | None = None) -> bool:
        """Return whether the scores are exact, and from enough groups for `rate`."""
        required_count = count_required_groups(self.get_class_rate(rate, label))
        return self.is_exact and self.group_count >= required_count

    def get_class_rate(self, rate: float, label: int | None) -> float:
        """Return the false-alarm rate of `label`, which is `rate` unless it has its own."""
        return rate if label is None else self.class_rates.get(label, rate)

    def get_reference(self, rate: float, label: int | None = None) -> ConformalCalibrator:
        """Return the calibration set with which an image predicted as `label` is compared."""
        if label is not None and (self.class_conditional or label in self.class_rates):
            subset = self._class_subsets.get(label)
            if subset and subset.guarantees_rate(self.get_class_rate(rate, label)):
                return subset
        return self

    @cached_property
    def p_value_table(self) -> np.ndarray:
        """(n + 1,): entry i is the p-value of a score that exceeds exactly i calibration scores."""
        _, inverse, sizes = np.unique(self.groups, return_inverse=True, return_counts=True)
        tail_weights = np.append(np.cumsum(1 / sizes[inverse][::-1])[::-1], 0)
        return (1 + tail_weights.round(9)) / (self.group_count + 1)

    def compute_p_values(
        self, scores: np.ndarray, rate: float, label: int | None = None
    ) -> np.ndarray:
        """Return the p-values of `scores`, or NaN where `rate` is not guaranteed."""
        if not self.guarantees_rate(rate, label):
            return np.full(np.shape(scores), np.nan)
        reference = self.get_reference(rate, label)
        ranks = np.searchsorted(reference.scores, np.asarray(scores, np.float32))
        return reference.p_value_table[ranks]

    def get_threshold(self, rate: float, label: int | None = None) -> float:
        """Return the score above which an image is flagged: where p <= rate, if guaranteed."""
        reference, rate = self.get_reference(rate, label), self.get_class_rate(rate, label)
        scores, group_count = reference.scores, reference.group_count
        if group_count >= count_required_groups(rate):
            first_flagged = np.count_nonzero(reference.p_value_table > rate)
            return float(scores[np.clip(first_flagged, 1, len(scores)) - 1])
        if group_count < _MIN_GROUPS_FOR_T_BOUND:
            shift = NormalDist().inv_cdf(1 - rate) - NormalDist().inv_cdf(0.95)
            return max(
                [self.fallback_threshold + self.fallback_deviation * shift, *scores.tolist()]
            )
        # Student's prediction bound is exact only for normally distributed scores.
        deviation = scores.std(ddof=1) * math.sqrt(1 + 1 / group_count)
        quantile = compute_t_quantile(rate, group_count - 1)
        return float(max(scores.mean() + quantile * deviation, scores[-1]))

    def to_json(self) -> dict[str, Any]:
        """Return JSON values from which `from_json` rebuilds the calibrator exactly."""
        return {
            "fallback_threshold": self.fallback_threshold,
            "class_conditional": self.class_conditional,
            "fallback_deviation": self.fallback_deviation,
            "is_exact": self.is_exact,
            "class_rates": sorted(map(list, self.class_rates.items())),
        } | {name: getattr(self, name).tolist() for name in ("scores", "labels", "groups")}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        """Rebuild a calibrator from the values of `to_json`."""
        unfitted = cls(
            values["fallback_threshold"],
            values["class_conditional"],
            dict(values["class_rates"]),
            values["is_exact"],
            values["fallback_deviation"],
        )
        return unfitted.fit(values["scores"], values["labels"], values["groups"])

    @cached_property
    def _class_subsets(self) -> dict[int, ConformalCalibrator]:
        masks = {label: self.labels == label for label in np.unique(self.labels).tolist()}
        return {
            label: ConformalCalibrator().fit(self.scores[m], self.labels[m], self.groups[m])
            for label, m in masks.items()
        }
