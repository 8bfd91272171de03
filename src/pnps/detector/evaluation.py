"""Measure a detector on images whose truth is known."""

import logging
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pnps.detector.detector import Detector
from pnps.detector.editing import are_class_indices, find_training_duplicates, has_removed_class
from pnps.detector.fitting import list_stored_features
from pnps.detector.image_set import embed_image_set
from pnps.detector.masks import match_masks, pair_maps_with_masks
from pnps.errors import PnpsError
from pnps.images import LabelledImages, collect_images, find_class_index, load_labelled_images
from pnps.metrics import DetectionMetrics, average_metrics, compute_detection_metrics
from pnps.metrics.segmentation import PixelMetrics, compute_pixel_metrics
from pnps.results import Result, Results

_UNLABELLED = "\0"

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class UnknownSet:
    """The metrics of one set of OOD images."""

    results: Results
    metrics: DetectionMetrics
    caught: float
    """The percentage that is flagged at the detector's threshold."""


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`, in percent. The results hold the readable images only."""

    known: Results
    truth: tuple[str | None, ...]
    """Each known image's class, or None if the images have no labels."""
    unknown: dict[str, UnknownSet]
    mean: DetectionMetrics
    accuracy: float | None
    accuracy_by_class: dict[str, tuple[int, int]]
    """The number of correct labels, and of images."""
    false_alarms: float
    false_alarms_by_class: dict[str, tuple[int, int]]
    """The number of flagged images, and of images."""
    training_duplicates: tuple[str, ...]
    """Known images that duplicate a training image, and so inflate the metrics."""
    unreadable: Results
    pixels: PixelMetrics | None = None
    """Over the known images and all unknown sets, if there are masks."""


def evaluate(
    detector: Detector,
    known: Any,
    unknown: Any,
    false_alarm_rate: float | None = None,
    mask_directory: Any = None,
) -> Evaluation:
    """Measure `detector`.

    Args:
        detector: The detector.
        known: Images of its classes, labelled as for `fit`. Without labels there is no accuracy.
        unknown: One set of OOD images, a list of directories that are each a set, or a dictionary
            from names to sets.
        false_alarm_rate: A rate in place of the detector's own.
        mask_directory: A defect mask for each unknown image, with its name, for pixel metrics.

    Returns:
        The metrics of each set, and their mean.

    Raises:
        PnpsError: A set is empty or unreadable, or `known` has a class that the detector lacks.
    """
    rate, unreadable = detector.get_false_alarm_rate(false_alarm_rate), Results()
    known_images = load_labelled_images(known, default_class=_UNLABELLED, held_out=True)
    labels = known_images.classes
    if are_class_indices(labels, detector.classes) and not has_removed_class(detector.history):
        labels = tuple(detector.classes[int(label)] for label in labels)
    names = [_resolve_class(detector, name) for name in labels]
    unknown_images = {
        name: collect_images(x, held_out=True) for name, x in _name_sets(unknown).items()
    }
    pixels = None
    if mask_directory is not None:
        if not detector.has_anomaly_maps:
            raise PnpsError("mask_directory requires anomaly maps. Fit with --detect-defects.")
        paths = [path for images in unknown_images.values() for path in images.paths]
        masks = [None] * len(known_images.sources) + match_masks(paths, mask_directory)
        maps = pair_maps_with_masks(detector, [*known_images.sources, *paths], masks)
        pixels = compute_pixel_metrics(maps)
    feature_names = {
        *list_stored_features(detector.extractor.encoders),
        *detector.scorer.required_features,
    }

    def score_images(images: LabelledImages) -> tuple[Results, Any]:
        image_set, skipped = embed_image_set(
            detector.extractor, images, sorted(feature_names), absolute=False
        )
        unreadable.extend(Result(path, error=cause) for path, cause in skipped.items())
        return detector.predict_features(
            image_set.features, [x or None for x in image_set.paths], rate
        ), image_set

    results, image_set = score_images(known_images)
    rows = find_training_duplicates(detector.get_images(), image_set).nonzero()[:, 0].tolist()
    if duplicates := tuple(map(image_set.get_name, rows)):
        _logger.warning(
            "%d of the %d known images are training images or near-duplicates of them, such as %s, "
            "so the metrics are inflated. Evaluate on other images.",
            *(len(duplicates), len(results), duplicates[0]),
        )
    unknown_sets = {}
    for name, images in unknown_images.items():
        ood = score_images(images)[0]
        scores: Any = ([x.ood_score for x in side] for side in (results, ood))
        metrics = compute_detection_metrics(*scores)
        unknown_sets[name] = UnknownSet(ood, metrics, _compute_percentage([x.unknown for x in ood]))
    truth = tuple(names[label] for label in image_set.labels.tolist())
    pairs = [
        (name, result) for name, result in zip(truth, results, strict=True) if name is not None
    ]
    totals = Counter(name for name, _ in pairs)
    correct = Counter(name for name, result in pairs if result.label == name)
    flagged = Counter(name for name, result in pairs if result.unknown)
    return Evaluation(
        known=results,
        truth=truth,
        unknown=unknown_sets,
        mean=average_metrics(entry.metrics for entry in unknown_sets.values()),
        accuracy=100 * correct.total() / len(pairs) if pairs else None,
        accuracy_by_class={name: (correct[name], total) for name, total in totals.items()},
        false_alarms=_compute_percentage([result.unknown for result in results]),
        false_alarms_by_class={name: (flagged[name], total) for name, total in totals.items()},
        training_duplicates=duplicates,
        unreadable=unreadable,
        pixels=pixels,
    )


def _name_sets(unknown: Any) -> dict[str, Any]:
    sets = [unknown] if isinstance(unknown, str | os.PathLike) else unknown
    if isinstance(sets, list | tuple | dict) and not sets:
        raise PnpsError("unknown is empty. Pass a directory of OOD images.")
    if isinstance(sets, dict):
        return sets
    is_path_list = isinstance(sets, list | tuple) and all(
        isinstance(x, str | os.PathLike) for x in sets
    )
    if not is_path_list or (
        len(sets) > 1 and all(Path(x).is_file() and Path(x).suffix != ".csv" for x in sets)
    ):
        return {"unknown": sets}
    counts = Counter(Path(path).name for path in sets)
    return {Path(x).name if counts[Path(x).name] == 1 and Path(x).name else str(x): x for x in sets}


def _resolve_class(detector: Detector, name: str) -> str | None:
    if name == _UNLABELLED:
        return None
    if (index := find_class_index(detector.classes, name)) is None:
        raise PnpsError(
            f"known has the class {name!r}, which the detector does not have. "
            "Move it to the unknown images, or correct its name."
        )
    return detector.classes[index]


def _compute_percentage(flags: list[bool]) -> float:
    return 100 * sum(flags) / len(flags)
