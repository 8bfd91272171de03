"""The statistics of a fit, and the record of a detector's operations."""

from collections import defaultdict
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict

from pnps.detector.image_set import ImageSet
from pnps.estimator import FitResult
from pnps.estimator.expectation import estimate_detection


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class HistoryEntry(_Record):
    """One operation that changed a detector."""

    operation: str
    """The command's name."""
    time: str
    version: str
    images_hash: str
    image_count: int
    detail: str = ""

    @classmethod
    def create(cls, operation: str, images: ImageSet, detail: str = "") -> HistoryEntry:
        """Return the entry for an operation on `images` that is happening now."""
        return cls(
            operation=operation,
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            version=version("pnps"),
            images_hash=images.compute_hash(),
            image_count=len(images),
            detail=detail,
        )


class ClassStatistics(_Record):
    """Counts of one class's held-out training images."""

    image_count: int
    correct_count: int
    flagged_count: int


class AdaptationSummary(_Record):
    """The outcome of the latest `adapt`."""

    image_count: int
    estimated_ood_fraction: float
    """From 0 to 1."""
    outcome: Literal["adapted", "no_ood_found", "possible_shift"]

    @property
    def changed(self) -> bool:
        """Whether the detector learnt from the images."""
        return self.outcome == "adapted"


class Summary(_Record):
    """The statistics of a fit, in percent. One that the data cannot give is None."""

    accuracy: float | None = None
    """The cross-validated accuracy."""
    classes: dict[str, ClassStatistics] = {}
    hidden_auroc: float | None = None
    """The AUROC when classes are held out in turn, and their images are taken as OOD."""
    auroc_interval: tuple[float, float] | None = None
    """Where the AUROC on new classes of the same kind is expected to lie."""
    hidden_caught: float | None = None
    """The percentage of those images that is flagged at the false-alarm rate."""
    signals: dict[str, float] = {}
    """Each ensemble member's share of the score, largest first."""
    suspect_labels: dict[str, str] = {}
    """Training images whose label looks wrong, with the more probable class."""
    gross_outliers: tuple[str, ...] = ()
    """Images that are too unlike the known ones to set the threshold."""
    conflicts: tuple[tuple[str, ...], ...] = ()
    """Paths of one image that has several labels."""
    skipped: dict[str, str] = {}
    """Files that the latest operation left out, with the cause."""
    adaptation: AdaptationSummary | None = None


def summarise_fit(
    result: FitResult, training: ImageSet, classes: tuple[str, ...], rate: float
) -> Summary:
    """Return what cross-validation says about `result`, whose first rows are `training`'s."""
    validation, statistics = result.validation, {}
    labels = training.labels[validation.rows]
    is_correct = validation.predicted == labels
    if has_statistics := validation.is_exact and len(labels) > 0:
        thresholds = [result.calibrator.get_threshold(rate, c) for c in range(len(classes))]
        is_flagged = validation.scores > torch.tensor(thresholds)[validation.predicted]
        counts = [
            x.bincount(minlength=len(classes)).tolist()
            for x in (labels, labels[is_correct], labels[is_flagged])
        ]
        statistics = {
            name: ClassStatistics(image_count=total, correct_count=correct, flagged_count=flagged)
            for name, total, correct, flagged in zip(classes, *counts, strict=True)
            if total
        }
    shares = sorted(validation.member_shares.items(), key=lambda item: -item[1])
    auroc, interval, caught = estimate_detection(validation.hidden_rounds, len(classes), rate)
    suspects = sorted(validation.suspect_labels.items())
    return Summary(
        accuracy=100 * is_correct.float().mean().item() if has_statistics and classes[1:] else None,
        classes=statistics,
        hidden_auroc=auroc,
        auroc_interval=interval,
        hidden_caught=caught,
        signals={name: 100 * share for name, share in shares if share > 0},
        suspect_labels={training.get_name(row): classes[label] for row, label in suspects},
        conflicts=_find_conflicts(training),
    )


def _find_conflicts(training: ImageSet) -> tuple[tuple[str, ...], ...]:
    rows_by_hash, labels = defaultdict(list), training.labels.tolist()
    for row, content_hash in enumerate(training.content_hashes):
        rows_by_hash[content_hash or row].append(row)
    conflicts = (rows for rows in rows_by_hash.values() if len({labels[row] for row in rows}) > 1)
    return tuple(tuple(map(training.get_name, rows)) for rows in conflicts)
