"""Adapt a calibrated scorer to unlabelled images, known and OOD mixed."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from pnps.calibration.folds import assign_folds
from pnps.calibration.groups import detect_groups, select_duplicate_feature
from pnps.errors import PnpsError
from pnps.estimator.estimator import CalibrationScores
from pnps.estimator.propagation import TAIL_P_VALUE, LabelPropagator, Propagation, Reference
from pnps.features import Features
from pnps.scorers.adapted import AdaptedScorer, OodRegressor
from pnps.scorers.pipeline import score_features

type Outcome = Literal["adapted", "no_ood_found", "possible_shift"]

SAMPLE_WEIGHTS = "sample_weights"
"""The feature that says how many of the user's images a retained unlabelled image stands for."""
MAX_RETAINED_IMAGES = 2000
_MAX_KNOWN_IMAGES = 2000
_PROJECTION_WIDTH = 1024
_FOLD_COUNT = 10
_MIN_REFERENCE_SCORES, _SYNTHETIC_SCORE_COUNT = 10, 500
# Standard deviations of the excess of low p-values, under the base score and after a regression.
# The regression also detects harmless differences: sets with no OOD image reached 1.4 and 4.1.
_MIN_EVIDENCE = (2.6, 5.0)
# Paintings of known classes had a known fraction of 0, an evenness of 0.87 and a confidence of
# 1.00. New classes reached an evenness of 0.78 and a confidence of 0.92, never both.
_MIN_KNOWN_FRACTION, _LOW_KNOWN_FRACTION, _SHIFT_EVENNESS, _SHIFT_CONFIDENCE = 0.06, 0.3, 0.75, 0.95


@dataclass(frozen=True)
class Adaptation:
    """The adaptation of `scorer` to `unlabelled`, which has the feature `SAMPLE_WEIGHTS`."""

    scorer: Any
    scores: CalibrationScores
    """Their rows index `known`."""
    known: Features
    known_labels: Tensor
    unlabelled: Features
    threshold: float
    """The base threshold at a rate of 5%, from which scores are synthesised if there are none."""

    @torch.no_grad()
    def assess_images(self) -> tuple[Outcome, float]:
        """Return whether the images can be learnt from, and their estimated OOD fraction."""
        *_, base, last = self._propagation
        known_fraction = self._propagator.estimate_known_fraction(last)
        evidence = self._propagator.compute_evidence(
            self._reference, self.known_labels[self._known_rows]
        )
        if all(x < minimum for x, minimum in zip(evidence, _MIN_EVIDENCE, strict=False)):
            return "no_ood_found", self._estimate_ood_fraction(base)
        # A change of camera affects every class alike, and leaves the classifier confident.
        confidences, labels = self._output.logits[last < TAIL_P_VALUE / 2].softmax(1).max(1)
        signs = [
            known_fraction < _LOW_KNOWN_FRACTION,
            self._compute_evenness(labels) > _SHIFT_EVENNESS,
            self._output.logits.shape[1] > 1 and confidences.median() > _SHIFT_CONFIDENCE,
        ]
        is_shift = known_fraction < _MIN_KNOWN_FRACTION or sum(map(bool, signs)) >= 2
        return "possible_shift" if is_shift else "adapted", self._estimate_ood_fraction(last)

    @torch.no_grad()
    def fit_scorer(self) -> tuple[AdaptedScorer, CalibrationScores]:
        """Return the adapted scorer, and calibration scores from runs without their images."""
        weights, predictions, *_ = self._propagation
        kernel, known_count = self._kernel, len(self._known_rows)
        corrections = predictions - kernel @ weights
        corrections[:known_count] = 0
        tensors = {"centres": self._points, "weights": weights, "corrections": corrections}
        regressor = self._regressor.with_tensors(**self._regressor.get_state().tensors, **tensors)
        scorer, rows = AdaptedScorer(self.scorer, regressor), self._reference.rows
        if rows is None:
            return scorer, self.scores
        batches = self.known.select_names(regressor.required_features).select_rows(self.scores.rows)
        shifts = torch.cat([regressor(batch) for batch in batches.iterate_batches(512)])
        positions = torch.isin(self.scores.rows, self._known_rows).nonzero()[:, 0]
        groups = self._propagator.groups
        folds = assign_folds(
            self.known_labels[self.scores.rows[positions]].numpy(),
            groups[rows].numpy(),
            _FOLD_COUNT,
            0,
        )
        for fold in set(folds.tolist()):
            is_held_out = torch.from_numpy(folds == fold)
            if (~is_held_out).sum() < 2:
                continue
            mask = torch.isin(groups, groups[rows[is_held_out]])
            renumbered = (~mask).cumsum(0)[rows[~is_held_out]] - 1
            reference = Reference(
                self._reference.scores[~is_held_out],
                self._reference.labels[~is_held_out],
                renumbered,
            )
            fold_weights = self._propagator.without_rows(mask).propagate_labels(reference).weights
            shifts[positions[is_held_out]] = kernel[rows[is_held_out]][:, ~mask] @ fold_weights
        return scorer, replace(self.scores, scores=self.scores.scores + shifts)

    @cached_property
    def _output(self) -> Any:
        return score_features(self.scorer, self.unlabelled)

    @cached_property
    def _known_rows(self) -> Tensor:
        """The known images that the regression uses, preferring those with a held-out score."""
        if (self.scores.rows < 0).any():
            raise PnpsError(
                "This detector was migrated from format 1, which does not say which images set its "
                "threshold. Run `pnps calibrate` or fit again, and then adapt."
            )
        priorities = torch.rand(self.known.image_count, generator=torch.Generator().manual_seed(0))
        priorities[self.scores.rows] += 1
        return priorities.argsort(descending=True)[:_MAX_KNOWN_IMAGES].sort().values

    @cached_property
    def _reference(self) -> Reference:
        is_used = torch.isin(self.scores.rows, self._known_rows)
        if is_used.sum() >= _MIN_REFERENCE_SCORES:
            rows = torch.searchsorted(self._known_rows, self.scores.rows[is_used])
            return Reference(self.scores.scores[is_used], self.scores.predicted[is_used], rows)
        normal = torch.special.ndtri(
            (torch.arange(_SYNTHETIC_SCORE_COUNT) + 0.5) / _SYNTHETIC_SCORE_COUNT
        )
        return Reference(
            self.threshold + normal - normal.quantile(0.95), torch.full((len(normal),), -1), None
        )

    @cached_property
    def _images(self) -> Features:
        """The features on which the kernel is defined. Encoders that saw labels are left out."""
        names = [x for x in self.unlabelled if x.endswith((".embedding", ".pooled", ".layers"))]
        names = [x for x in names if x.startswith("backbone")] or names
        names = [x for x in names if x.replace(".embedding", ".pooled") not in set(names) - {x}]
        parts = [
            self.known.select_rows(self._known_rows),
            self.unlabelled.select_names(sorted(names)),
        ]
        return Features.concatenate(parts).select_names(sorted(names))

    @cached_property
    def _regressor(self) -> OodRegressor:
        tensors = {
            f"mean_{index}": values.mean(0) for index, values in enumerate(self._images.values())
        }
        width = sum(mean.numel() for mean in tensors.values())
        if min(width, self._images.image_count) > 2 * _PROJECTION_WIDTH:
            generator = torch.Generator().manual_seed(0)
            tensors["projection"] = torch.randn(width, _PROJECTION_WIDTH, generator=generator)
        return OodRegressor(tensors, features=list(self._images))

    @cached_property
    def _points(self) -> Tensor:
        return self._regressor.embed_features(self._images)

    @cached_property
    def _kernel(self) -> Tensor:
        return self._regressor.compute_kernel(self._points @ self._points.T)

    @cached_property
    def _propagator(self) -> LabelPropagator:
        vectors, known_count = select_duplicate_feature(self._images), len(self._known_rows)
        given = torch.full((self.known.image_count,), -1).index_put(
            (self.scores.rows,), self.scores.groups
        )
        sizes = Counter(self.scores.groups.tolist())
        ids = [str(x) if sizes[x] > 1 else "" for x in given[self._known_rows].tolist()]
        known = detect_groups(
            vectors[:known_count], self.known_labels[self._known_rows].numpy(), ids
        )
        labels = self._output.logits.argmax(1)
        unlabelled = detect_groups(vectors[known_count:], labels.numpy())
        groups = torch.cat(
            [torch.tensor(known.blocks), known_count + torch.tensor(unlabelled.blocks)]
        )
        return LabelPropagator.create(
            self._kernel, groups, self._output.scores, labels, self.unlabelled[SAMPLE_WEIGHTS]
        )

    @cached_property
    def _propagation(self) -> Propagation:
        return self._propagator.propagate_labels(self._reference)

    def _estimate_ood_fraction(self, p_values: Tensor) -> float:
        weights = self.unlabelled[SAMPLE_WEIGHTS]
        return max(
            0.0,
            1 - float(weights[p_values > TAIL_P_VALUE].sum() / weights.sum()) / (1 - TAIL_P_VALUE),
        )

    def _compute_evenness(self, labels: Tensor) -> float:
        """Return about 1 if `labels` are spread over the classes as the known images are."""
        counts, known = labels.bincount().float(), self.known_labels[self.known_labels >= 0]
        class_count = self._output.logits.shape[1]
        if class_count < 3 or len(labels) < 2:
            return 0.0
        expected = (known.bincount() / len(known)).square().sum() if len(known) else 1 / class_count
        collisions = (counts * (counts - 1)).sum() / (len(labels) * (len(labels) - 1))
        return float(expected / collisions.clamp_min(1e-9))


def sample_unlabelled_rows(weights: Tensor, p_values: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Return at most `MAX_RETAINED_IMAGES` rows, and their new `weights`.

    This is priority sampling (Duffield et al., 2007). It favours low `p_values`, so that a rare
    OOD class survives in a large set, and the weights keep every share unbiased.
    """
    if len(weights) <= MAX_RETAINED_IMAGES:
        return torch.arange(len(weights)), weights
    importances = weights / (p_values + 0.01).sqrt()
    uniform = 1 - torch.rand(len(weights), generator=torch.Generator().manual_seed(seed))
    priorities, order = (importances / uniform).sort(descending=True)
    rows = order[:MAX_RETAINED_IMAGES].sort().values
    return rows, weights[rows] / (importances[rows] / priorities[MAX_RETAINED_IMAGES]).clamp_max(1)
