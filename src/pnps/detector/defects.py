"""Choose the encoder for defect detection, and keep the patch memory in step with the images."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Resampling
from torch import Tensor

from pnps.calibration.contamination import find_gross_outliers
from pnps.calibration.folds import assign_folds
from pnps.detector.image_set import ImageSet
from pnps.detector.settings import Settings
from pnps.detector.state import DetectorState, split_backbone_names
from pnps.encoders import DEFAULT_BACKBONE, FeatureExtractor, load_encoder
from pnps.errors import PnpsError
from pnps.features import Encoder
from pnps.images import LabelledImages, PixelRanges
from pnps.images.decoding import read_image_size
from pnps.images.pixels import build_preprocessing
from pnps.prompts.names import is_non_visual_name
from pnps.scorers.patch_memory import FOLD_COUNT, PATCH_DISTANCES, PatchMemory
from pnps.scorers.pipeline import ScorerPipeline

DEFECT_BACKBONE = "facebook/dinov2-small"
_SIZE_STEP, _MIN_SIZE, _MAX_SIZE, _REDUCTION = 112, 224, 672, 2.0
_SIZE_SAMPLE_COUNT = 9
# Stored distances are recomputed once the number of training images changes by this factor.
_MAX_STALE_RATIO = 1.25


def load_backbones(
    settings: Settings, images: LabelledImages, ranges: PixelRanges, needs_texts: bool
) -> tuple[list[Encoder], Settings]:
    """Return the backbones, of which the last sees the whole image, and the resolved settings.

    `needs_texts` keeps the default backbone where defect detection would otherwise replace it.
    """
    names, is_requested = split_backbone_names(settings.backbone), settings.detect_defects
    is_default, size = names in ([], [DEFAULT_BACKBONE]), settings.defect_image_size
    is_inspection = is_requested or is_non_visual_name(images.classes[0])
    if is_inspection and is_default and len(images.classes) == 1 and not needs_texts:
        names = []

    def load_backbone(name: str, image_size: int | None = None) -> Any:
        options: Any = {"precision": settings.precision, "fast": settings.fast}
        return load_encoder(name, image_size=image_size, **options)

    is_listed, names = DEFECT_BACKBONE in names, [x for x in names if x != DEFECT_BACKBONE]
    encoders = list(map(load_backbone, names))
    kinds = encoders[-1].feature_names if encoders else ()
    if is_default or is_listed or (is_requested and "layer_patches" not in kinds):
        size = size or choose_image_size(images, ranges)
        names.append(DEFECT_BACKBONE)
        encoders.append(load_backbone(DEFECT_BACKBONE, size))
    elif not any(kind.endswith("patches") for kind in kinds):
        return encoders, settings.changed(detect_defects=False)
    elif size:
        encoders[-1] = load_backbone(names[-1], size)
    state, size = encoders[-1].get_state(), encoders[-1].input_size
    config = {**state.config, "preprocessing": build_preprocessing(size, False, Resampling.BICUBIC)}
    encoders[-1] = encoders[-1].from_state(replace(state, config=config))
    return encoders, settings.changed(
        backbone=",".join(names), detect_defects=True, defect_image_size=size
    )


def choose_image_size(images: LabelledImages, ranges: PixelRanges) -> int:
    """Return the input side that reduces the median image by about `_REDUCTION`, in limits."""
    indices = range(0, len(images.sources), len(images.sources) // _SIZE_SAMPLE_COUNT + 1)
    sizes = filter(None, (read_image_size(images.sources[index], ranges) for index in indices))
    sides = [(width * height) ** 0.5 for width, height in sizes]
    steps = int(np.median(sides or 0) / _REDUCTION / _SIZE_STEP)
    return min(max(steps * _SIZE_STEP, _MIN_SIZE), _MAX_SIZE)


def build_patch_memory(encoders: dict[str, Encoder]) -> PatchMemory:
    """Return an empty memory for the patches of the last backbone."""
    name = [name for name in encoders if name.startswith("backbone")][-1]
    return PatchMemory(features=[f"{name}.{encoders[name].feature_names[-1]}"])


def add_to_patch_memory(state: DetectorState, added: ImageSet, groups: np.ndarray) -> DetectorState:
    """Return `state` with the `added` images in its memory. `groups` are its training images'."""
    memory, training = state.scorer.transforms["defects"], state.training
    image_ids = _get_image_ids(training)
    folds = memory.get_folds(image_ids)
    if not (rows := (folds < 0).nonzero()[:, 0].tolist()):
        return state
    # A single group is split, since the distances would otherwise have no scale.
    groups = groups if len(set(groups)) > 1 else np.arange(len(groups))
    new_folds = assign_folds(training.labels[rows].numpy(), groups[rows], FOLD_COUNT, 0)
    new_folds = (new_folds + len(memory["image_ids"])) % FOLD_COUNT
    group_folds = {group: k for group, k in zip(groups, folds.tolist(), strict=True) if k >= 0}
    folds = torch.tensor(list(map(group_folds.get, groups[rows], new_folds, strict=True)))
    added_rows = {content_hash: row for row, content_hash in enumerate(added.content_hashes)}
    source_rows = torch.tensor([added_rows[training.content_hashes[row]] for row in rows])
    features = added.features.select_rows(source_rows)
    memory = memory.add_images(features, image_ids[rows], folds, state.settings.seed)
    distances = memory.compute_held_out_distances(features, image_ids[rows])
    if len(rows) < len(training):
        distances = training.features[PATCH_DISTANCES].index_copy(0, torch.tensor(rows), distances)
    else:
        memory.config["scored_count"] = len(rows)
    return _replace_memory(replace(state, training=_with_distances(training, distances)), memory)


def refresh_patch_memory(state: DetectorState, extractor: FeatureExtractor) -> DetectorState:
    """Return `state` without removed images' patches, and with its maps' scale set anew."""
    if not state.scorer.has_anomaly_maps:
        return state
    memory = state.scorer.transforms["defects"].keep_images(_get_image_ids(state.training))
    counts = sorted([len(state.training), memory.config["scored_count"]])
    if counts[1] > _MAX_STALE_RATIO * counts[0]:
        memory.config["scored_count"] = len(state.training)
        for name in ("training", "outliers", "calibration", "unlabelled"):
            images = getattr(state, name).attach_loaders(extractor, memory.required_features)
            # Without the files or their cached patches, the earlier memory's distances stay.
            with suppress(PnpsError):
                if len(images):
                    ids = _get_image_ids(images)
                    distances = memory.compute_held_out_distances(images.features, ids)
                    changes: Any = {name: _with_distances(images, distances)}
                    state = replace(state, **changes)
    peaks = (state.calibration or state.training).features[PATCH_DISTANCES].amax((1, 2))
    peaks = peaks[~torch.from_numpy(find_gross_outliers(peaks.log().numpy()))]
    scale = peaks.quantile(1 - state.settings.false_alarm_rate, interpolation="higher")
    memory.config["map_scale"] = scale.item()
    return _replace_memory(state, memory)


def _get_image_ids(images: ImageSet) -> Tensor:
    return torch.tensor([int(x[:15], 16) for x in images.content_hashes], dtype=torch.int64)


def _with_distances(images: ImageSet, distances: Tensor) -> ImageSet:
    return replace(images, features=images.features | {PATCH_DISTANCES: distances})


def _replace_memory(state: DetectorState, memory: PatchMemory) -> DetectorState:
    transforms, columns = state.scorer.transforms, state.scorer.classifier_columns
    pipeline = ScorerPipeline({**transforms, "defects": memory}, state.scorer.scorer, columns)
    return replace(state, scorer=pipeline)
