"""Score each image with a scorer that was fitted without it and its group."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pnps.calibration.folds import assign_folds
from pnps.features import TrainingSet
from pnps.progress import track_progress
from pnps.scorers.ensemble import ScorerEnsemble
from pnps.scorers.pipeline import score_features

# More folds bring the calibrated scorers closer to the deployed one, which has all the images.
_FOLD_COUNTS_BY_MAX_IMAGES = ((400, 20), (1500, 10), (float("inf"), 5))
_MAX_HIDDEN_ROUNDS, _MIN_HIDDEN_ROUNDS, _HIDDEN_ROUND_IMAGE_BUDGET = 7, 4, 5000
_MAX_HIDDEN_QUERIES = 1000
_SHORTLIST_SIZE = 16
_BATCH_SIZE = 512
# A scorer that is not the ensemble may be slow to fit, so folds stop at this many scores.
_SUFFICIENT_SCORE_COUNT = 300


@dataclass(frozen=True)
class FoldResult:
    """The member logits of n images that the members were not fitted on."""

    rows: Tensor  # (n,) in the training set
    is_known: Tensor  # (n,) whether the image's class was among the members' classes
    classes: Tensor  # (n, S) the most probable classes, numbered as in the training set
    member_logits: Tensor  # (n, S, K)

    def select_rows(self, mask: Tensor) -> FoldResult:
        """Return the images in the (n,) `mask`."""
        return FoldResult(*(column[mask] for column in vars(self).values()))


@dataclass(frozen=True)
class FoldPlan:
    """Which images are held out together."""

    folds: Tensor  # (n,), with -1 for an image that is never held out
    is_sparse: bool
    """Whether most classes have one group, so that holding it out leaves the class no image."""


def plan_folds(
    training_set: TrainingSet, is_eligible: Tensor | None = None, fold_count: int | None = None
) -> FoldPlan:
    """Assign the images in the mask `is_eligible` to folds that keep their groups whole."""
    labels = training_set.labels
    is_eligible = torch.ones_like(labels, dtype=torch.bool) if is_eligible is None else is_eligible
    fold_count = fold_count or next(k for n, k in _FOLD_COUNTS_BY_MAX_IMAGES if len(labels) <= n)
    folds = torch.full_like(labels, -1)
    eligible = labels[is_eligible].numpy(), training_set.groups[is_eligible].numpy()
    folds[is_eligible] = torch.from_numpy(assign_folds(*eligible, fold_count, training_set.seed))
    is_spare = count_class_folds(labels + 1, folds)[labels + 1] > 1
    is_sparse = bool(is_spare[labels >= 0].float().mean() < 0.5)
    return FoldPlan(folds.masked_fill(~is_spare & (not is_sparse or labels < 0), -1), is_sparse)


def count_class_folds(labels: Tensor, folds: Tensor) -> Tensor:
    """Return the (C,) number of folds in which each class has images."""
    return torch.stack([labels, folds]).unique(dim=1)[0].bincount() if len(labels) else labels


def cross_validate_scorer(
    scorer: Any, training_set: TrainingSet, plan: FoldPlan
) -> tuple[Tensor, Tensor, Tensor]:
    """Return held-out rows of known images, with their scores and predicted labels."""
    columns = [(training_set.labels[:0], torch.empty(0), training_set.labels[:0])]
    for fold in [] if plan.is_sparse else plan.folds[plan.folds >= 0].unique().tolist():
        rows = ((plan.folds == fold) & (training_set.labels >= 0)).nonzero()[:, 0]
        if len(rows) and sum(len(column[0]) for column in columns) < _SUFFICIENT_SCORE_COUNT:
            fitted = scorer.fit(training_set.select_rows(plan.folds != fold))
            logits, scores = score_features(fitted, training_set.features.select_rows(rows))
            columns.append((rows, scores, logits.argmax(1)))
    rows, scores, predicted = map(torch.cat, zip(*columns, strict=True))
    return rows, scores, predicted


@dataclass(frozen=True)
class EnsembleValidator:
    """Cross-validates an ensemble's members. Only images in `is_trusted` are fitted on."""

    ensemble: ScorerEnsemble
    uses_names: Tensor  # (K,) whether the member can score a class that has no image
    training_set: TrainingSet
    plan: FoldPlan
    is_trusted: Tensor

    def hold_out_folds(self) -> FoldResult | None:
        """Return each eligible image's logits with all classes present, or None if none has any."""
        folds, all_classes = (
            self.plan.folds,
            torch.ones(self.training_set.class_count, dtype=torch.bool),
        )
        indices = folds[folds >= 0].unique().tolist()
        steps = track_progress(indices, "Cross-validating", len(indices))
        results = [
            x for k in steps if (x := self._evaluate_fold(folds == k, folds == k, all_classes))
        ]
        columns = zip(*(vars(result).values() for result in results), strict=True)
        return FoldResult(*map(torch.cat, columns)) if results else None

    def hide_classes(self) -> list[FoldResult]:
        """Return rounds in which some classes are hidden, so that their images are OOD."""
        labels, folds, class_count = (
            self.training_set.labels,
            self.plan.folds,
            self.training_set.class_count,
        )
        budget = max(_MIN_HIDDEN_ROUNDS, _HIDDEN_ROUND_IMAGE_BUDGET // len(labels))
        round_count = min(class_count, _MAX_HIDDEN_ROUNDS, budget) if class_count > 1 else 0
        generator = torch.Generator().manual_seed(self.training_set.seed)
        turns = torch.randperm(class_count, generator=generator) % max(round_count, 1)
        stride = min(5 if (folds >= 0).float().mean() > 0.5 else 2, int(folds.max()) + 1)
        results = []
        for turn in track_progress(range(round_count), "Hiding classes", round_count):
            is_held_out = (folds >= 0) & (folds % stride == turn % stride)
            is_hidden = (labels >= 0) & (turns[labels] == turn) & (folds >= 0)
            share = _MAX_HIDDEN_QUERIES / (is_held_out | is_hidden).sum()
            is_query = (is_held_out | is_hidden) & (
                torch.rand(len(labels), generator=generator) < share
            )
            result = self._evaluate_fold(is_held_out, is_query & self.is_trusted, turns != turn)
            if result and result.is_known.any() and not result.is_known.all():
                results.append(result)
        return results

    def _evaluate_fold(
        self, is_held_out: Tensor, is_query: Tensor, class_mask: Tensor
    ) -> FoldResult | None:
        fold_set = self.training_set.select_rows(~is_held_out & self.is_trusted).select_classes(
            class_mask
        )
        has_images = fold_set.count_images() > 0
        if not has_images.any() or not is_query.any():
            return None
        fitted, rows = self.ensemble.fit(fold_set), is_query.nonzero()[:, 0]
        class_indices, classes, logits = class_mask.nonzero()[:, 0], [], []
        queries = self.training_set.features.select_names(fitted.required_features).select_rows(
            rows
        )
        for batch in queries.iterate_batches(_BATCH_SIZE):
            values = fitted.compute_member_logits(batch)
            if not has_images.all():
                values = self._impute_logits(values, has_images)
            centred = values - values.mean(1, keepdim=True)
            support = (centred / centred.norm(dim=1, keepdim=True).clamp_min(1e-6)).sum(-1)
            columns = support.topk(min(_SHORTLIST_SIZE, len(class_indices))).indices
            classes.append(class_indices[columns])
            logits.append(values.gather(1, columns[..., None].expand(-1, -1, values.shape[2])))
        labels = self.training_set.labels[rows]
        return FoldResult(
            rows, (labels >= 0) & class_mask[labels], torch.cat(classes), torch.cat(logits)
        )

    def _impute_logits(self, values: Tensor, has_images: Tensor) -> Tensor:
        """Give a class with no image the logit that a true class with one image mostly exceeds.

        That is about the best of every 25 other classes. The scores are then only estimates.
        """
        rank = 1 + int(has_images.sum()) // 25
        imputed = values[:, has_images].topk(rank, dim=1).values[:, -1:]
        return torch.where(has_images[:, None] | self.uses_names, values, imputed)

    def without_rows(self, rows: Tensor) -> EnsembleValidator:
        """Return a validator that does not fit on `rows`, unless that would empty their class."""
        is_trusted, labels = self.is_trusted.index_fill(0, rows, False), self.training_set.labels
        remaining = self.training_set.select_rows(is_trusted).count_images()
        is_depleted = 2 * remaining <= self.training_set.count_images()
        return replace(self, is_trusted=is_trusted | ((labels >= 0) & is_depleted[labels]))
