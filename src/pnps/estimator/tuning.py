"""Fit the default ensemble: cross-validate it, drop suspect images, and learn its weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pnps.calibration.contamination import find_gross_outliers
from pnps.estimator.cross_validation import EnsembleValidator, FoldPlan, FoldResult
from pnps.estimator.members import MemberPrior, build_ensemble
from pnps.estimator.settings import AutoSettings
from pnps.estimator.weights import WeightLearner, compute_scores
from pnps.features import TrainingSet
from pnps.scorers.average import AverageScorer
from pnps.scorers.ensemble import EnsembleWeights, ScorerEnsemble

_WEIGHT_FOLD_COUNT = 5
_TUNED_WEIGHT, _MAX_EXTRA_ERROR_RATE = 0.5, 0.05
# A label is suspect where another class is this many times more probable, or half the
# number of classes times, since a wrong label is then one of many improbable ones.
_SUSPECT_ODDS = 5.0
_MIN_IMAGES_TO_DOUBT_LABELS = 4
# Leaving out fewer images changes the others' logits too little to cross-validate again.
_MAX_NEGLIGIBLE_FRACTION = 0.02


def _create_empty_rows() -> Tensor:
    return torch.empty(0, dtype=torch.int64)


@dataclass(frozen=True)
class ValidatedScorer:
    """A scorer that is fitted on all images, and what cross-validation found."""

    scorer: Any
    rows: Tensor = field(default_factory=_create_empty_rows)
    """The known training images that were held out."""
    scores: Tensor = field(default_factory=lambda: torch.empty(0))
    predicted: Tensor = field(default_factory=_create_empty_rows)
    is_exact: bool = False
    """Whether `scores` were computed as a new image's are, so that they can guarantee a rate."""
    member_shares: dict[str, float] = field(default_factory=dict)
    hidden_rounds: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """For each round with hidden classes, the scores of the known and of the hidden images."""
    suspect_labels: dict[int, int] = field(default_factory=dict)
    """The more probable class of each row whose label looks wrong."""


@dataclass(frozen=True)
class EnsembleEvidence:
    """An ensemble with fitted members, and all that its weights are learnt from."""

    ensemble: ScorerEnsemble
    learner: WeightLearner
    labels: Tensor
    plan: FoldPlan
    is_trusted: Tensor
    """(n,) False for images that the members were not fitted on."""
    held_out: FoldResult | None = None
    hidden_rounds: Sequence[FoldResult] = ()
    suspect_labels: dict[int, int] = field(default_factory=dict)

    def fit_weights(self, mask: Tensor) -> tuple[EnsembleWeights, Tensor]:
        """Return the weights and the members' shares, from the trusted images in `mask`."""
        results = [*filter(None, [self.held_out]), *self.hidden_rounds]
        held_out, *rounds = (x.select_rows((mask & self.is_trusted)[x.rows]) for x in results)
        return self.learner.fit_weights(held_out, self.labels, rounds)


def tune_ensemble(
    training_set: TrainingSet,
    plan: FoldPlan,
    settings: AutoSettings,
    has_class_names: bool,
    is_trusted: Tensor | None = None,
) -> ValidatedScorer:
    """Return the default ensemble for `training_set`, whose classes all have images or none has."""
    ensemble, priors = build_ensemble(training_set, has_class_names, settings.without)
    trust = _compute_trust(training_set, ensemble.member_names, priors, plan)
    learner = WeightLearner(priors, trust, training_set.class_count, settings, plan.is_sparse)
    labels, uses_names = training_set.labels, torch.tensor([x.uses_names for x in priors])
    is_trusted = torch.ones_like(labels, dtype=torch.bool) if is_trusted is None else is_trusted
    validator = EnsembleValidator(
        ensemble, uses_names, training_set, plan, torch.ones_like(is_trusted)
    )
    validator = validator.without_rows((~is_trusted).nonzero()[:, 0])
    held_out, rounds, suspects = validator.hold_out_folds(), [], {}
    if held_out is not None and not plan.is_sparse:
        weights = learner.fit_weights(held_out, labels, [])[0]
        known = held_out.select_rows(held_out.is_known)
        suspects = _find_suspect_labels(weights, known, labels)
        outliers = known.rows[find_gross_outliers(compute_scores(weights, known)[0].numpy())]
        validator = validator.without_rows(torch.tensor([*suspects, *outliers], dtype=torch.int64))
        if (~validator.is_trusted).float().mean() > _MAX_NEGLIGIBLE_FRACTION:
            held_out = validator.hold_out_folds() or held_out
        rounds = validator.hide_classes() if any(x.is_tunable for x in priors) else []
    fitted = ensemble.fit(training_set.select_rows(validator.is_trusted))
    parts = validator.is_trusted, held_out, rounds, suspects
    return weigh_ensemble(EnsembleEvidence(fitted, learner, labels, plan, *parts))


def weigh_ensemble(evidence: EnsembleEvidence) -> ValidatedScorer:
    """Learn the weights, and score each held-out image with weights from the other folds."""
    ensemble, labels, is_exact = evidence.ensemble, evidence.labels, not evidence.plan.is_sparse
    if evidence.held_out is None:
        return ValidatedScorer(ensemble.with_weights(evidence.learner.get_prior_weights()))
    weights, shares = evidence.fit_weights(evidence.is_trusted)
    known = evidence.held_out.select_rows(evidence.held_out.is_known)
    scores, predicted = compute_scores(weights, known)
    weight_folds = evidence.plan.folds % _WEIGHT_FOLD_COUNT
    for fold in weight_folds[known.rows].unique() if is_exact else ():
        mask = weight_folds[known.rows] == fold
        fold_weights = evidence.fit_weights(weight_folds != fold)[0]
        scores[mask], predicted[mask] = compute_scores(fold_weights, known.select_rows(mask))
    hidden_scores = [(compute_scores(weights, x)[0], x) for x in evidence.hidden_rounds]
    suspects = _find_suspect_labels(weights, known, labels) if is_exact else {}
    return ValidatedScorer(
        ensemble.with_weights(weights),
        known.rows,
        scores,
        predicted,
        is_exact,
        dict(zip(ensemble.member_names, shares.tolist(), strict=True)),
        [(s[x.is_known], s[~x.is_known & (labels[x.rows] >= 0)]) for s, x in hidden_scores],
        evidence.suspect_labels | suspects,
    )


def average_validations(
    frozen: ValidatedScorer, tuned: ValidatedScorer, labels: Tensor
) -> ValidatedScorer:
    """Return the average of two ensembles, or `frozen` if `tuned` classifies much worse."""
    positions = torch.full_like(labels, -1).index_put(
        (frozen.rows,), torch.arange(len(frozen.rows))
    )
    is_shared = positions[tuned.rows] >= 0
    rows, positions = tuned.rows[is_shared], positions[tuned.rows[is_shared]]
    errors = [
        (x != labels[rows]).sum() for x in (frozen.predicted[positions], tuned.predicted[is_shared])
    ]
    if not tuned.is_exact or errors[1] > 2 * errors[0] + _MAX_EXTRA_ERROR_RATE * len(rows):
        return frozen
    scorer = AverageScorer([frozen.scorer, tuned.scorer], [1 - _TUNED_WEIGHT, _TUNED_WEIGHT])
    parts = zip(scorer.weights, (frozen, tuned), strict=True)
    return replace(
        frozen,
        scorer=scorer,
        rows=rows,
        scores=scorer.average_values([frozen.scores[positions], tuned.scores[is_shared]]),
        predicted=frozen.predicted[positions],
        member_shares={k: weight * v for weight, x in parts for k, v in x.member_shares.items()},
    )


def _find_suspect_labels(
    weights: EnsembleWeights, known: FoldResult, all_labels: Tensor
) -> dict[int, int]:
    labels, class_count = all_labels[known.rows], len(weights.class_offsets)
    logits = known.member_logits @ weights.logit_weights
    own_logits = logits.masked_fill(known.classes != labels[:, None], -torch.inf).amax(1)
    is_suspect = (logits.amax(1) - own_logits).exp() > max(_SUSPECT_ODDS, class_count / 2)
    is_suspect &= (all_labels + 1).bincount()[labels + 1] >= _MIN_IMAGES_TO_DOUBT_LABELS
    predicted = compute_scores(weights, known)[1]
    return dict(zip(known.rows[is_suspect].tolist(), predicted[is_suspect].tolist(), strict=True))


def compute_name_trust(training_set: TrainingSet) -> float:
    """Return 0.05 to 1. A meaningful name beats the ten best other words on most of its images."""
    known = training_set.select_rows(training_set.labels >= 0)
    if known.texts is None or not len(known.labels):
        return 1.0
    own = known.features["classes.matches"].gather(1, known.classes[known.labels, None])[:, 0]
    win_rate = (own > known.features["words.matches"][:, :10].mean(1)).float().mean().item()
    return min(1.0, max(0.05, (win_rate - 0.25) / 0.25))


def _compute_trust(
    training_set: TrainingSet, names: tuple[str, ...], priors: list[MemberPrior], plan: FoldPlan
) -> Tensor:
    name_trust = compute_name_trust(training_set) if any(x.uses_names for x in priors) else 0.0
    # One image says little about a class's extent, so trusted names lead where data is sparse.
    # The layer distance still tells how far an image is from all training images.
    image_trust = 1 - 0.9 * name_trust * plan.is_sparse
    special = {"profile": max(name_trust, 0.3), "layer_distance": 1.0}
    pairs = zip(names, priors, strict=True)
    return torch.tensor(
        [name_trust if x.uses_names else special.get(k, image_trust) for k, x in pairs]
    )
