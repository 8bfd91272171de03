"""Soft OOD labels for unlabelled images, by iterated leave-one-group-out kernel regression."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

# Chosen on clothing, grocery, eurosat and tissue. A lower ridge ranks a little better, but learns
# small differences between the training images and the unlabelled ones as OOD.
_RIDGE = 0.8
_SCORE_DEVIATIONS_PER_LABEL = 10.0
_EXPLORATION_STEPS, _PRIOR_IMAGE_COUNT = 3, 4
_FULL_GAIN_CLASS_COUNT, _MIN_KEPT_FLAGS, _UNANCHORED_GAIN = 8, 0.8, 0.3
TAIL_P_VALUE = 0.2
# The mean and the variance of max(0, 1 - p / TAIL_P_VALUE) for uniform p-values.
_TAIL_MEAN, _TAIL_VARIANCE = TAIL_P_VALUE / 2, TAIL_P_VALUE / 3 - TAIL_P_VALUE**2 / 4


class Reference(NamedTuple):
    """Known images with a held-out base score."""

    scores: Tensor
    labels: Tensor
    """The predicted classes, or -1 for synthetic scores, which no regression changes."""
    rows: Tensor | None
    """Among the regression's images, or None for synthetic scores."""


class Propagation(NamedTuple):
    """The outcome for N images, of which the last m are unlabelled."""

    weights: Tensor  # (N,) of the regression, in units of the score
    predictions: Tensor  # (N,) leave-one-group-out, in units of the score
    base_p_values: Tensor  # (m,)
    p_values: Tensor  # (m,) after the exploration steps


@dataclass(frozen=True)
class LabelPropagator:
    """Regresses on N images: known ones with the label 0, followed by m unlabelled ones."""

    inverse: Tensor  # (N, N) of the regularised kernel matrix
    groups: Tensor  # (N,) left out together
    scores: Tensor  # (m,) of the unlabelled images, from the base scorer
    labels: Tensor  # (m,) their predicted classes
    sample_weights: Tensor  # (m,) how many of the user's images each stands for

    @classmethod
    def create(cls, kernel: Tensor, *columns: Tensor) -> LabelPropagator:
        """Return the propagator for an (N, N) `kernel` matrix and the other fields."""
        regularised = kernel + _RIDGE * torch.eye(len(kernel))
        return cls(torch.cholesky_inverse(torch.linalg.cholesky(regularised)), *columns)

    def without_rows(self, mask: Tensor) -> LabelPropagator:
        """Return the propagator without the known images in `mask`, by a Schur complement."""
        columns = self.inverse[:, mask]
        inverse = self.inverse - columns @ torch.linalg.solve(columns[mask], columns.T)
        return replace(self, inverse=inverse[~mask][:, ~mask], groups=self.groups[~mask])

    def propagate_labels(self, reference: Reference) -> Propagation:
        """Alternate between p-values and regression.

        While exploring, the label is 1 - p, so that any region where unlabelled images outnumber
        known ones gains score, as in AdaDetect (Marandon et al., 2024). The final label is 0
        unless the false discovery rate is below a half, so that known unlabelled images teach the
        regression what is not OOD.
        """
        if reference.rows is None:
            return self._propagate_without_known_images(reference)
        p_values = [compute_p_values(reference.scores, self.scores)]
        for step in range(_EXPLORATION_STEPS + 1):
            targets = 1 - p_values[-1]
            if step == _EXPLORATION_STEPS:
                targets = (1 - 2 * self._compute_q_values(p_values[-1])).clamp_min(0)
            weights, predictions = self._fit_regression(reference, targets)
            p_values.append(compute_p_values(*self._shift_scores(reference, predictions)))
        gain = self._choose_gain(reference, predictions)
        return Propagation(gain * weights, gain * predictions, p_values[0], p_values[-2])

    def compute_evidence(self, reference: Reference, known_labels: Tensor) -> list[float]:
        """Return the excess of low p-values among the unlabelled images, in standard deviations.

        The first is the base score's. A second is that of a regression onto one constant target,
        which needs no held-out score, and so compares with all images that have `known_labels`.
        """
        evidence = [self._compute_tail_excess(reference, reference.scores, self.scores)]
        if reference.rows is not None:
            predictions = self._fit_regression(reference, torch.ones_like(self.scores))[1]
            labels = known_labels.index_put((reference.rows,), reference.labels)
            rows = (labels >= 0).nonzero()[:, 0]
            known = Reference(torch.zeros(len(rows)), labels[rows], rows)
            scores = replace(self, scores=0 * self.scores)._shift_scores(known, predictions)
            evidence.append(self._compute_tail_excess(known, *scores))
        return evidence

    def estimate_known_fraction(self, p_values: Tensor) -> float:
        """Return Storey's estimate: twice the share of images whose p-value exceeds a half."""
        weights = self.sample_weights
        return min(1.0, 2 * float((weights[p_values > 0.5].sum() + weights.min()) / weights.sum()))

    def _compute_q_values(self, p_values: Tensor) -> Tensor:
        """Return the lowest false discovery rate at which each image is flagged."""
        ordered, order = p_values.sort()
        shares = self.sample_weights[order].cumsum(0) / self.sample_weights.sum()
        rates = self.estimate_known_fraction(p_values) * ordered / shares
        return rates.flip(0).cummin(0).values.flip(0)[order.argsort()]

    def _propagate_without_known_images(self, reference: Reference) -> Propagation:
        """Regress so that the lower-scoring images gain nothing, since no image anchors them."""
        base = p_values = compute_p_values(reference.scores, self.scores)
        is_typical = self.scores <= self.scores.median()
        unit = self._fit_regression(reference, torch.ones_like(self.scores))
        for _ in range(_EXPLORATION_STEPS):
            targets = _UNANCHORED_GAIN * (1 - 2 * self._compute_q_values(p_values)).clamp_min(0)
            weights, predictions = self._fit_regression(reference, targets)
            offset = (predictions / unit[1])[-len(base) :][is_typical].mean()
            weights, predictions = weights - offset * unit[0], predictions - offset * unit[1]
            p_values = compute_p_values(reference.scores, self.scores + predictions[-len(base) :])
        return Propagation(weights, predictions, base, p_values)

    def _fit_regression(self, reference: Reference, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights and held-out predictions for the unlabelled images' `targets`."""
        targets = torch.cat([torch.zeros(len(self.groups) - len(targets)), targets])
        targets *= _SCORE_DEVIATIONS_PER_LABEL * reference.scores.std()
        weights = self.inverse @ targets
        residuals = weights / self.inverse.diagonal()
        for rows, block in self._group_blocks:
            residuals[rows] = block @ weights[rows]
        return weights, targets - residuals

    def _choose_gain(self, reference: Reference, predictions: Tensor) -> float:
        """Return the factor on `predictions`, lowered until they unflag few unlabelled images."""
        # Among many classes each has few unlabelled images, so the predictions are noisier.
        maximum = min(
            1.0, max(0.5, (_FULL_GAIN_CLASS_COUNT / len(reference.labels.unique())) ** 0.25)
        )

        def count_flags(gain: float) -> Tensor:
            known_scores = reference.scores + gain * predictions[reference.rows]
            scores = self.scores + gain * predictions[-len(self.scores) :]
            return self.sample_weights[scores > known_scores.quantile(0.98)].sum()

        gains = (maximum, maximum / 2, maximum / 4, 0.0)
        return next(x for x in gains if count_flags(x) >= _MIN_KEPT_FLAGS * count_flags(0))

    def _shift_scores(self, reference: Reference, predictions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the reference's and the unlabelled images' scores with `predictions` added."""
        scores = self.scores + predictions[-len(self.scores) :]
        # A known class that is merely frequent among the unlabelled images gains nothing.
        shifts = predictions[reference.rows]
        means = self._compute_class_means(reference, shifts, shifts.mean(), 1)
        return reference.scores + shifts - means[reference.labels], scores - means[self.labels]

    def _compute_tail_excess(
        self, reference: Reference, known_scores: Tensor, scores: Tensor
    ) -> float:
        """Compare low p-values with those of known images in the same class proportions."""
        shares = self.sample_weights / self.sample_weights.sum()
        tails, known_tails = (
            (1 - compute_p_values(known_scores, x) / TAIL_P_VALUE).clamp_min(0)
            for x in (scores, known_scores)
        )
        means = self._compute_class_means(reference, known_tails, _TAIL_MEAN, _PRIOR_IMAGE_COUNT)
        counts = reference.labels[reference.labels >= 0].bincount(minlength=len(means))
        # A class with more low p-values has a larger variance, as a Poisson count has.
        variances = _TAIL_VARIANCE * (means / _TAIL_MEAN).clamp_min(1)
        variance = shares.square() @ variances[self.labels]
        if counts.any():
            class_shares = self.labels.bincount(shares, len(means))
            variance += class_shares.square() @ (variances / (counts + _PRIOR_IMAGE_COUNT))
        return float(shares @ (tails - means[self.labels]) / variance.sqrt())

    def _compute_class_means(
        self, reference: Reference, values: Tensor, prior: Tensor | float, prior_count: int
    ) -> Tensor:
        """Return the mean of the reference's `values` in each class, shrunk towards `prior`."""
        size, is_real = (
            int(max(self.labels.max(), reference.labels.max())) + 1,
            reference.labels >= 0,
        )
        labels = reference.labels[is_real]
        sums = torch.zeros(size).index_add_(0, labels, values[is_real])
        return (sums + prior_count * prior) / (labels.bincount(minlength=size) + prior_count)

    @cached_property
    def _group_blocks(self) -> list[tuple[Tensor, Tensor]]:
        groups, counts = self.groups.unique(return_counts=True)
        members = ((self.groups == group).nonzero()[:, 0] for group in groups[counts > 1])
        return [(rows, self.inverse[rows][:, rows].inverse()) for rows in members]


def compute_p_values(reference_scores: Tensor, scores: Tensor) -> Tensor:
    """Return the conformal p-value of each of `scores`."""
    lower_counts = torch.searchsorted(reference_scores.sort().values, scores.contiguous())
    return 1 - lower_counts / (len(reference_scores) + 1)
