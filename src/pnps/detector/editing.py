"""The operations that change a fitted detector. Each returns a new state."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pnps.calibration import count_required_groups
from pnps.calibration.groups import find_near_duplicates, select_duplicate_feature
from pnps.detector.defects import add_to_patch_memory
from pnps.detector.fitting import describe_state_classes, embed_new_images
from pnps.detector.image_set import ImageSet
from pnps.detector.learning import (
    detect_calibration_groups,
    detect_image_groups,
    get_base_scorer,
    prepare_features,
    recalibrate_state,
    refit_state,
)
from pnps.detector.settings import Settings
from pnps.detector.state import DetectorState
from pnps.detector.summary import HistoryEntry
from pnps.encoders import FeatureExtractor
from pnps.errors import PnpsError
from pnps.images import LabelledImages, find_class_index
from pnps.images.finding import exists
from pnps.images.limits import check_classes, check_name
from pnps.manifest import IMAGE_SET_NAMES
from pnps.prompts import clean_name
from pnps.scorers.pipeline import ScorerPipeline, score_features

_logger = logging.getLogger(__name__)


def find_training_duplicates(training: ImageSet, images: ImageSet) -> Tensor:
    """Return a mask of the `images` that duplicate a training image, or share its group id."""
    vectors = select_duplicate_feature(images.features), select_duplicate_feature(training.features)
    is_duplicate = find_near_duplicates(*vectors, training.labels.numpy())
    group_ids = set(training.group_ids) - {""}
    return torch.from_numpy(
        is_duplicate | np.array([x in group_ids for x in images.group_ids], bool)
    )


def with_calibration_images(
    state: DetectorState, extractor: FeatureExtractor, images: LabelledImages
) -> DetectorState:
    """Return `state` with `images` as its calibration images, less duplicates of training ones."""
    calibration, skipped = embed_new_images(state, extractor, images)
    is_duplicate = find_training_duplicates(state.training, calibration)
    if is_duplicate.all():
        raise PnpsError(
            "Every calibration image is a training image or a near-duplicate of one, which would "
            "set the threshold too low. Pass other images of the known classes."
        )
    names = map(calibration.get_name, is_duplicate.nonzero()[:, 0].tolist())
    skipped |= dict.fromkeys(
        names, "it is a training image, a near-duplicate of one, or in its group"
    )
    calibration = calibration.select_rows(~is_duplicate)
    state = replace(state, calibration=calibration, calibrated_class_count=len(state.classes))
    return state.update_summary(skipped=skipped)


def calibrate_state(
    state: DetectorState, extractor: FeatureExtractor, images: LabelledImages
) -> DetectorState:
    """Return `state` with its threshold set from the known `images`."""
    updated, rate = (
        with_calibration_images(state, extractor, images),
        state.settings.false_alarm_rate,
    )
    group_count = len(np.unique(detect_calibration_groups(updated)))
    current_count = state.calibrator.group_count * state.calibrator.is_exact
    if group_count < min(current_count, required_count := count_required_groups(rate)):
        raise PnpsError(
            f"The calibration images are {group_count} separate groups, and would replace the "
            f"{current_count} that set the threshold now. Pass at least {required_count} images "
            f"for false_alarm_rate={rate:g}."
        )
    # With its first calibration images, the classifier's outputs can join the score.
    is_refitted = "classifier" in state.encoders and not len(state.calibration)
    result = (refit_state if is_refitted else recalibrate_state)(updated, extractor)
    result = result.update_summary(skipped=updated.summary.skipped)
    return result.record_operation("calibrate", result.calibration)


def are_class_indices(names: Sequence[str], classes: Sequence[str]) -> bool:
    """Return whether the labels `names` are indices into `classes`, none of which is a number."""
    in_range = all(name.isdecimal() and int(name) < len(classes) for name in names)
    return in_range and not any(map(str.isdecimal, classes))


def resolve_integer_labels(state: DetectorState, images: LabelledImages) -> LabelledImages:
    """Return `images` with names for class indices. Only a classifier rules out new classes."""
    if not are_class_indices(images.classes, state.classes):
        return images
    if "classifier" not in state.encoders or has_removed_class(state.history):
        raise PnpsError(
            f"The label {images.classes[0]} may be a class index or a new class. Label the images "
            f"with names, such as {state.classes[0]!r}, or add one named class at a time."
        )
    return replace(images, classes=tuple(state.classes[int(name)] for name in images.classes))


def has_removed_class(history: Sequence[HistoryEntry]) -> bool:
    """Return whether a class was removed, which shifts the indices of the later ones."""
    return any(entry.operation == "remove" and entry.detail for entry in history)


def add_images(
    state: DetectorState, extractor: FeatureExtractor, images: LabelledImages
) -> DetectorState:
    """Return `state` refitted with `images`, whose classes may be new or known."""
    names, indices = list(state.classes), []
    for name in images.classes:
        _check_class_name(name)
        if (index := find_class_index(names, name)) is None:
            if "classifier" in state.encoders:
                raise PnpsError(
                    f"The detector keeps its classifier's labels, and {name!r} is not one of them. "
                    "Train the classifier on that class, and fit again."
                )
            names.append(name)
        elif not len(images.sources):
            raise PnpsError(
                f"The detector already has the class {names[index]!r}. Pass images to add to it."
            )
        indices.append(len(names) - 1 if index is None else index)
    check_classes(len(names), "The detector")
    added, skipped = ImageSet(), dict[str, str]()
    if len(images.sources):
        added, skipped = embed_new_images(state, extractor, images)
        added = replace(added, labels=torch.tensor(indices)[added.labels])
        state = _merge_images(state, added, names)
        if state.scorer.has_anomaly_maps:
            state = add_to_patch_memory(state, added, detect_image_groups(state.training)[1])
    if len(names) > len(state.classes):
        state = replace(
            state, descriptions=describe_state_classes(state, names, state.descriptions)
        )
    counts = state.training.labels.bincount(minlength=len(names))
    state = refit_state(state, extractor).update_summary(skipped=skipped)
    detail = ", ".join(f"{names[index]} ({counts[index]})" for index in dict.fromkeys(indices))
    return state.record_operation("add", added, detail)


def _merge_images(state: DetectorState, added: ImageSet, names: list[str]) -> DetectorState:
    """Append `added` to the training images. One that is already there gets its new label."""
    training = state.training
    matches = match_images(training, added)
    labels = torch.where(matches >= 0, added.labels[matches], training.labels)
    if rows := (labels != training.labels).nonzero()[:, 0].tolist():
        changes = (
            f"{training.get_name(x)} from {names[training.labels[x]]} to {names[labels[x]]}"
            for x in rows[:10]
        )
        _logger.warning(
            "Relabelled %d images: %s%s.", len(rows), "; ".join(changes), "; ..." * (len(rows) > 10)
        )
    is_new = match_images(added, training) < 0
    # The stored rows stay, because their features were computed without their own labels.
    state = replace(state, training=replace(training, labels=labels) + added.select_rows(is_new))
    calibration = state.calibration.select_rows(
        ~find_training_duplicates(state.training, state.calibration)
    )
    if dropped_count := len(state.calibration) - len(calibration):
        _logger.warning(
            "%d calibration images are now training images, so they no longer calibrate.",
            dropped_count,
        )
    outliers, unlabelled = (
        x.select_rows(match_images(x, added) < 0) for x in (state.outliers, state.unlabelled)
    )
    return replace(state, calibration=calibration, outliers=outliers, unlabelled=unlabelled)


def match_images(images: ImageSet, others: ImageSet) -> Tensor:
    """Return the row in `others` that is the same image as each of `images`, or -1."""
    rows = {
        content_hash: row for row, content_hash in enumerate(others.content_hashes) if content_hash
    }
    matches = torch.tensor([rows.get(x, -1) for x in images.content_hashes], dtype=torch.int64)
    if len(images) and len(others):
        # Pixels that were saved in another lossless format, or migrated without a hash.
        vectors = [select_duplicate_feature(x.features) for x in (images, others)]
        exact = {vector.tobytes(): row for row, vector in enumerate(vectors[1])}
        paths = {path: row for row, path in enumerate(others.paths) if path}
        for row in (matches < 0).nonzero()[:, 0].tolist():
            matches[row] = exact.get(vectors[0][row].tobytes(), -1)
            other = paths.get(images.paths[row], -1)
            if other >= 0 and not (images.content_hashes[row] and others.content_hashes[other]):
                matches[row] = other
    return matches


def remove_class(state: DetectorState, extractor: FeatureExtractor, name: str) -> DetectorState:
    """Return `state` refitted without the class `name`."""
    index = get_class_index(state, name)
    if len(state.classes) == 1:
        raise PnpsError(
            f"{name!r} is the detector's only class. Add another first, or fit a new detector."
        )
    calibration, training, name = state.calibration, state.training, state.classes[index]
    if len(calibration):
        features = prepare_features(
            state, extractor, calibration, get_base_scorer(state).required_features
        )
        is_removed = score_features(state.scorer, features).logits.argmax(1) == index
        calibration = calibration.select_rows(~is_removed)
        if count := int(is_removed.sum()):
            _logger.warning("Dropped %d calibration images that are predicted as %r.", count, name)
    removed, training = (
        training.select_rows(mask) for mask in (training.labels == index, training.labels != index)
    )
    entries = tuple(x for i, x in enumerate(state.descriptions.classes) if i != index)
    columns = [x for i, x in enumerate(state.scorer.classifier_columns) if i != index]
    state = replace(
        state,
        settings=_rename_class_rate(state, index, None),
        descriptions=state.descriptions.model_copy(update={"classes": entries}),
        training=replace(training, labels=training.labels - (training.labels > index).long()),
        calibration=calibration,
        calibrated_class_count=state.calibrated_class_count
        - (index < state.calibrated_class_count),
        scorer=ScorerPipeline(state.scorer.transforms, state.scorer.scorer, columns),
    )
    return refit_state(state, extractor).record_operation("remove", removed, name)


def remove_images(
    state: DetectorState,
    extractor: FeatureExtractor,
    images: LabelledImages | None,
    paths: list[str],
) -> DetectorState:
    """Return `state` refitted without `images`, and without the images at or below `paths`."""
    given = ImageSet() if images is None else embed_new_images(state, extractor, images)[0]
    image_sets: dict[str, ImageSet] = {name: getattr(state, name) for name in IMAGE_SET_NAMES}
    ancestors = {x: _list_ancestors(x) for entry in image_sets.values() for x in entry.paths if x}
    stored_paths, targets = set().union(*ancestors.values()), set(map(os.path.realpath, paths))
    # A stored path names one row, so a copy of that image under its correct label stays.
    is_unlisted = [not x or os.path.realpath(x) not in stored_paths for x in given.paths]
    given = given.select_rows(torch.tensor(is_unlisted, dtype=torch.bool))
    changes, removed = {}, ImageSet()
    for set_name, image_set in image_sets.items():
        is_listed = [not targets.isdisjoint(ancestors.get(x, ())) for x in image_set.paths]
        mask = torch.tensor(is_listed, dtype=torch.bool) | (match_images(image_set, given) >= 0)
        changes[set_name] = image_set.select_rows(~mask)
        removed += image_set.select_rows(mask)
    mistyped = [x for x in paths if os.path.realpath(x) not in stored_paths and not exists(x)]
    if mistyped or not len(removed):
        example = next(iter(mistyped or paths), "the given images")
        raise PnpsError(f"The detector has no image that matches {example}. Check the path.")
    if emptied := set(state.training.labels.tolist()) - set(changes["training"].labels.tolist()):
        name = state.classes[min(emptied)]
        raise PnpsError(
            f"That would remove every image of {name!r}. Remove the class with --class instead."
        )
    return refit_state(replace(state, **changes), extractor).record_operation("remove", removed)  # type: ignore[arg-type]


def _list_ancestors(path: str) -> set[str]:
    absolute = Path(os.path.realpath(path))
    return set(map(str, [absolute, *absolute.parents]))


def rename_class(state: DetectorState, old_name: str, new_name: str) -> DetectorState:
    """Return `state` with a class renamed. No prediction changes."""
    index, entries = get_class_index(state, old_name), list(state.descriptions.classes)
    _check_class_name(new_name)
    if (
        find_class_index([x for i, x in enumerate(state.classes) if i != index], new_name)
        is not None
    ):
        raise PnpsError(
            f"The detector already has the class {new_name!r}. Choose another new_name, or merge "
            "the classes by adding the images of one to the other."
        )
    old, summary = entries[index], state.summary
    words = (clean_name(new_name) if old.words == clean_name(old.name) else "") or old.words
    entries[index] = old.model_copy(update={"name": new_name, "words": words})
    descriptions = state.descriptions.model_copy(update={"classes": tuple(entries)})
    state = replace(
        state, settings=_rename_class_rate(state, index, new_name), descriptions=descriptions
    )
    renamed = {old.name: new_name}
    return state.update_summary(
        classes={renamed.get(name, name): value for name, value in summary.classes.items()},
        suspect_labels={
            path: renamed.get(name, name) for path, name in summary.suspect_labels.items()
        },
        skipped={},
    ).record_operation("rename", ImageSet(), f"{old.name} to {new_name}")


def get_class_index(state: DetectorState, name: str) -> int:
    """Return the index of the class `name` in any spelling, or raise `PnpsError`."""
    if (index := find_class_index(state.classes, str(name))) is None:
        examples = ", ".join(map(repr, state.classes[:10]))
        raise PnpsError(
            f"The detector has no class {name!r}. Choose one of its classes, such as {examples}."
        )
    return index


def _check_class_name(name: object) -> None:
    if not isinstance(name, str) or not name.strip():
        raise PnpsError(f"The class name is {name!r}. Pass a name that is not empty.")
    check_name(name, "The class name")


def _rename_class_rate(state: DetectorState, index: int, new_name: str | None) -> Settings:
    rates = state.settings.class_false_alarm_rates.items()
    pairs = (
        (new_name if find_class_index(state.classes, x) == index else x, rate) for x, rate in rates
    )
    return state.settings.changed(class_false_alarm_rates={x: rate for x, rate in pairs if x})
