"""Fit a scorer, and calibrate it on scores that are computed as a new image's are."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnps.calibration import ConformalCalibrator
from pnps.calibration.contamination import find_gross_outliers
from pnps.estimator.cross_validation import FoldPlan, cross_validate_scorer, plan_folds
from pnps.estimator.members import FINE_TUNED_ENCODER
from pnps.estimator.name_threshold import SCORE_DEVIATION, estimate_name_threshold
from pnps.estimator.settings import AutoSettings
from pnps.estimator.tuning import ValidatedScorer, average_validations, tune_ensemble
from pnps.features import ComponentState, Features, TrainingSet
from pnps.scorers.hybrid import HybridScorer
from pnps.scorers.pipeline import score_features

_SLOW_SCORER_FOLD_COUNT = 5
_MIN_SCORES_FOR_ESTIMATE = 3
_COLUMNS = ("rows", "scores", "predicted", "groups")


class CalibrationSet(NamedTuple):
    """Known images that no scorer is fitted on."""

    features: Features
    groups: np.ndarray
    class_count: int
    """They cover this many of the first classes. Later classes were added after them."""


@dataclass(frozen=True)
class CalibrationScores:
    """The n scores that set a threshold."""

    rows: Tensor
    """(n,) in the training set followed by the calibration set, or -1 where that is unknown."""
    scores: Tensor
    predicted: Tensor
    groups: Tensor
    is_exact: bool = False

    @classmethod
    def create_empty(cls) -> CalibrationScores:
        """Return the scores of no image."""
        indices = torch.empty(0, dtype=torch.int64)
        return cls(indices, torch.empty(0), indices, indices)

    def __add__(self, other: CalibrationScores) -> CalibrationScores:
        columns: Any = {x: torch.cat([getattr(self, x), getattr(other, x)]) for x in _COLUMNS}
        return CalibrationScores(**columns, is_exact=self.is_exact and other.is_exact)

    def select_rows(self, rows: Tensor) -> CalibrationScores:
        """Return the scores at `rows`, which holds indices or a mask."""
        return replace(self, **{name: getattr(self, name)[rows] for name in _COLUMNS})

    def get_state(self) -> ComponentState:
        """Return the state from which `from_state` rebuilds the scores."""
        tensors = {name: getattr(self, name) for name in _COLUMNS}
        return ComponentState("calibration_scores", 1, {"is_exact": self.is_exact}, tensors)

    @classmethod
    def from_state(cls, state: ComponentState) -> CalibrationScores:
        """Rebuild the scores."""
        return cls(**{**state.tensors, **state.config})


@dataclass(frozen=True)
class FitResult:
    """A fitted scorer, its calibrator, and the evidence behind them."""

    scorer: Any
    calibrator: ConformalCalibrator
    validation: ValidatedScorer
    scores: CalibrationScores
    gross_outlier_rows: Tensor
    """In the training set followed by the calibration set. They do not set the threshold."""


@dataclass(frozen=True)
class Estimator:
    """Fits `scorer`, or else the default ensemble, and calibrates it."""

    scorer: Any = None
    settings: AutoSettings = field(default_factory=AutoSettings)
    calibrator: ConformalCalibrator = field(default_factory=ConformalCalibrator)
    false_alarm_rate: float = 0.05
    has_class_names: bool = True
    """False where the names are numbers or ids, which a text encoder cannot use."""
    load_ood_features: Callable[[tuple[str, ...]], Features] | None = None
    """Returns named features of unrelated images, which set a threshold if nothing else can."""
    replaces_backbone: bool = False
    """Whether a fine-tuned encoder scores alone, instead of in an average with the backbone."""

    @torch.no_grad()
    def fit(
        self,
        training_set: TrainingSet,
        groups: np.ndarray,
        calibration_set: CalibrationSet | None = None,
        is_eligible: Tensor | None = None,
    ) -> FitResult:
        """Return the scorer for `training_set` and its calibrator.

        Args:
            training_set: Its `groups` are held out whole.
            groups: (n,) the finer groups that each count once towards a guarantee.
            calibration_set: Images that set the threshold in place of held-out training images.
            is_eligible: (n,) False for images that the fine-tuned encoder was trained on. Their
                features are overconfident, so they do not set the threshold.
        """
        if is_eligible is None:
            is_eligible = torch.ones_like(training_set.labels, dtype=torch.bool)
        validation = self._fit_scorer(training_set, is_eligible)
        return self.calibrate_scorer(validation, training_set, groups, calibration_set)

    @torch.no_grad()
    def calibrate_scorer(
        self,
        validation: ValidatedScorer,
        training_set: TrainingSet,
        groups: np.ndarray,
        calibration_set: CalibrationSet | None,
    ) -> FitResult:
        """Return the result for a fitted scorer. The arguments are those of `fit`."""
        scores = self._collect_scores(
            validation, training_set, torch.tensor(groups), calibration_set
        )
        is_outlier = torch.from_numpy(find_gross_outliers(scores.scores.numpy()))
        outlier_rows = scores.rows[is_outlier]
        scores = scores.select_rows(~is_outlier)
        calibrator = replace(self.calibrator, fallback_threshold=0.0)
        is_relative = isinstance(validation.scorer, HybridScorer)
        if len(scores.scores) < _MIN_SCORES_FOR_ESTIMATE and not is_relative:
            threshold, deviation = self._estimate_threshold(validation.scorer, training_set)
            calibrator = replace(
                calibrator, fallback_threshold=threshold, fallback_deviation=deviation
            )
        calibrator = fit_calibrator(calibrator, scores)
        return FitResult(validation.scorer, calibrator, validation, scores, outlier_rows)

    def _fit_scorer(self, training_set: TrainingSet, is_eligible: Tensor) -> ValidatedScorer:
        if self.scorer is not None:
            plan = plan_folds(training_set, fold_count=_SLOW_SCORER_FOLD_COUNT)
            with torch.enable_grad():  # The scorer may learn by gradient descent.
                held_out = cross_validate_scorer(self.scorer, training_set, plan)
                return ValidatedScorer(self.scorer.fit(training_set), *held_out, is_exact=True)
        has_images = training_set.count_images() > 0
        if not has_images.any():
            no_folds = FoldPlan(training_set.labels, is_sparse=False)
            return tune_ensemble(training_set, no_folds, self.settings, has_class_names=True)
        if has_images.all():
            return self._tune_ensembles(training_set, is_eligible)
        subsets = [
            training_set.select_classes(has_images),
            training_set.select_rows(training_set.labels[:0]).select_classes(~has_images),
        ]
        sides = [
            self.fit(subset, subset.groups.numpy(), None, is_eligible[: len(subset.labels)])
            for subset in subsets
        ]
        thresholds = torch.tensor(
            [x.calibrator.get_threshold(self.false_alarm_rate) for x in sides]
        )
        class_order = (~has_images).int().argsort(stable=True).argsort()
        return ValidatedScorer(
            HybridScorer([side.scorer for side in sides], class_order, thresholds)
        )

    def _tune_ensembles(self, training_set: TrainingSet, is_eligible: Tensor) -> ValidatedScorer:
        """Tune the ensemble on all images, and a fine-tuned encoder's own on the eligible ones."""
        features, labels = training_set.features, training_set.labels
        tuned_names = [name for name in features if name.startswith(f"{FINE_TUNED_ENCODER}.")]
        frozen_set = training_set.with_features(
            features.select_names(x for x in features if x not in tuned_names)
        )
        frozen = tune_ensemble(
            frozen_set, plan_folds(frozen_set), self.settings, self.has_class_names
        )
        if not tuned_names or not frozen.is_exact:
            return frozen
        tuned_set = replace(training_set, features=features.select_names(tuned_names), texts=None)
        is_trusted = ~torch.isin(
            torch.arange(len(labels)), torch.tensor(list(frozen.suspect_labels))
        )
        tuned = tune_ensemble(
            tuned_set, plan_folds(tuned_set, is_eligible), self.settings, False, is_trusted
        )
        average = average_validations(frozen, tuned, labels)
        if average is frozen or not self.replaces_backbone:
            return average
        return replace(
            tuned, hidden_rounds=frozen.hidden_rounds, suspect_labels=frozen.suspect_labels
        )

    def _collect_scores(
        self,
        validation: ValidatedScorer,
        training_set: TrainingSet,
        groups: Tensor,
        calibration_set: CalibrationSet | None,
    ) -> CalibrationScores:
        rows, labels = validation.rows, training_set.labels
        held_out = CalibrationScores(
            rows, validation.scores, validation.predicted, groups[rows], validation.is_exact
        )
        is_covered = labels[rows].bincount(minlength=training_set.class_count) > 0
        if calibration_set is None:
            # A class that cannot be held out counts as the highest score, if it is rare enough.
            rows = ((labels >= 0) & ~is_covered[labels]).nonzero()[:, 0]
            is_rare = len(rows) <= self.false_alarm_rate / 2 * len(labels)
            if not (is_rare and is_covered.any() and training_set.count_images().all()):
                return replace(held_out, is_exact=False)
            highest = validation.scores.max().expand(len(rows))
            return held_out + CalibrationScores(rows, highest, labels[rows], groups[rows], True)
        features, own_groups, class_count = calibration_set
        logits, scores = score_features(validation.scorer, features)
        own_rows, own_ids = (
            len(labels) + x for x in (torch.arange(len(scores)), torch.tensor(own_groups))
        )
        result = CalibrationScores(own_rows, scores, logits.argmax(1), own_ids, True)
        # Classes that were added later join with as many held-out scores as the others have.
        quota = -(-len(scores) // max(class_count, 1))
        for label in range(class_count, training_set.class_count):
            result += held_out.select_rows((labels[rows] == label).nonzero()[:quota, 0])
        return replace(result, is_exact=result.is_exact and bool(is_covered[class_count:].all()))

    def _estimate_threshold(self, scorer: Any, training_set: TrainingSet) -> tuple[float, float]:
        """Return a threshold for want of calibration scores, and the scores' deviation if known."""
        if self.scorer is None and not len(training_set.labels):
            return estimate_name_threshold(training_set), SCORE_DEVIATION
        if self.load_ood_features is None:
            return float("nan"), 0.0
        features = self.load_ood_features(scorer.required_features)
        return score_features(scorer, features).scores.quantile(0.1).item(), 0.0


def fit_calibrator(
    calibrator: ConformalCalibrator, scores: CalibrationScores
) -> ConformalCalibrator:
    """Return `calibrator` fitted on `scores`."""
    columns = scores.scores.numpy(), scores.predicted.numpy(), scores.groups.numpy()
    return replace(calibrator, is_exact=scores.is_exact).fit(*columns)
