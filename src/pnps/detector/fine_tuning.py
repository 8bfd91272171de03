"""Decide whether a fine-tuned small encoder would help a detector, and add it."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnps.calibration.folds import assign_folds
from pnps.detector.learning import build_training_set, has_small_backbone
from pnps.detector.state import DetectorState
from pnps.encoders import DEFAULT_BACKBONE, FeatureExtractor, load_encoder
from pnps.encoders.fine_tuning import fine_tune_module
from pnps.encoders.preprocessing import scale_preprocessing
from pnps.errors import PnpsError
from pnps.estimator import Estimator
from pnps.estimator.members import FINE_TUNED_ENCODER
from pnps.features import TrainingSet
from pnps.images import LabelledImages, decode_image
from pnps.images.memory import LazySequence
from pnps.images.pixels import apply_preprocessing

_MIN_IMAGES_PER_CLASS, _MAX_CLASSES, _MAX_IMAGES = 15, 64, 5000
# Above this there is nothing to gain.
_MAX_HIDDEN_AUROC = 97.0
# The frozen encoder errs 1.2 times as often as the backbone on eurosat and tissue, where
# fine-tuning helps, and 4 times as often on clothing, where it hurts.
_MAX_ERROR_RATIO, _ERROR_MARGIN = 1.5, 0.03
_HELD_OUT_FOLDS, _FOLD_COUNT, _MIN_HELD_OUT_GROUPS = (1, 4, 7), 10, 40
_MAX_TRIAL_IMAGES, _MAX_TRAINING_IMAGES, _STATISTICS_IMAGE_COUNT = 500, 1000, 16
_SOURCE_SCALE = 1.25

_logger = logging.getLogger(__name__)


def add_fine_tuned_encoder(state: DetectorState, images: LabelledImages) -> DetectorState | None:
    """Return the fitted `state` with the encoder and its features, or None if it would not help.

    `images` are those that `state.training` was embedded from. The caller refits the state.
    """
    settings, is_forced = state.settings, state.settings.fine_tune is True
    if settings.fine_tune is False or not (is_forced or _may_benefit(state)):
        return None
    training_set, groups = build_training_set(state, state.training)
    folds = assign_folds(
        training_set.labels.numpy(), training_set.groups.numpy(), _FOLD_COUNT, settings.seed
    )
    is_held_out = torch.from_numpy(np.isin(folds, _HELD_OUT_FOLDS))
    if len(np.unique(groups[is_held_out])) < _MIN_HELD_OUT_GROUPS and not is_forced:
        return None
    try:
        frozen: Any = load_encoder(
            settings.auto.small_encoder,
            precision=settings.precision,
            image_size=settings.auto.small_image_size,
        )
    except PnpsError as error:
        if is_forced:
            raise
        _logger.warning("Fine-tuning is skipped. %s", error)
        return None
    # With the backbone's kind of resize, an export can derive this encoder's input from `image`.
    resize = next(iter(state.encoders.values())).get_preprocessing()["resize"]
    config = {**frozen.config, "preprocessing": frozen.get_preprocessing() | {"resize": resize}}
    frozen = frozen.from_state(replace(frozen.get_state(), config=config))
    extractor = FeatureExtractor(state.encoders, state.pixel_ranges, settings.device)
    failures = extractor.extract_features(images.sources, ["backbone.embedding"]).failures
    indices = [index for index in range(len(images.sources)) if index not in failures]
    sources = LazySequence(images.sources.__getitem__, indices)

    def extract_features(name: str, encoder: Any, rows: Tensor) -> Any:
        small = FeatureExtractor(
            {**state.encoders, name: encoder}, state.pixel_ranges, settings.device
        )
        selected = LazySequence(sources.__getitem__, rows.tolist())
        return small.extract_features(selected, [f"{name}.embedding", f"{name}.layers"]).features

    if not is_forced:
        rows = training_set.sample_rows(_MAX_TRIAL_IMAGES)
        trial = training_set.select_rows(rows).with_features(
            extract_features("frozen", frozen, rows)
        )
        backbone_error = 1 - (state.summary.accuracy or 0) / 100
        if _compute_error_rate(trial) > _MAX_ERROR_RATIO * backbone_error + _ERROR_MARGIN:
            return None
    names = map(state.training.get_name, range(len(state.training)))
    is_suspect = torch.tensor([name in state.summary.suspect_labels for name in names])
    rows = (~is_held_out & ~is_suspect).nonzero()[:, 0]
    rows = rows[training_set.select_rows(rows).sample_rows(_MAX_TRAINING_IMAGES)]
    encoder = _train_encoder(
        state, frozen, [sources[row] for row in rows.tolist()], training_set.select_rows(rows)
    )
    features = extract_features(FINE_TUNED_ENCODER, encoder, torch.arange(len(sources)))
    return replace(
        state,
        encoders={**state.encoders, FINE_TUNED_ENCODER: encoder},
        training=replace(state.training, features=state.training.features | features),
        # Suspect images count as seen, or they would be overrepresented in the calibration set.
        fine_tuning_hashes=state.training.select_rows(~is_held_out).content_hashes,
    )


def _may_benefit(state: DetectorState) -> bool:
    settings, summary, image_count = state.settings, state.summary, len(state.training)
    return (
        settings.backbone == DEFAULT_BACKBONE
        and list(state.encoders) == ["backbone"]
        and (not settings.fast or has_small_backbone(state))
        and 1 < len(state.classes) <= _MAX_CLASSES
        and _MIN_IMAGES_PER_CLASS * len(state.classes) <= image_count <= _MAX_IMAGES
        and (summary.hidden_auroc or 100) < _MAX_HIDDEN_AUROC
    )


def _compute_error_rate(training_set: TrainingSet) -> float:
    validation = Estimator().fit(training_set, training_set.groups.numpy()).validation
    return (validation.predicted != training_set.labels[validation.rows]).float().mean().item()


def _train_encoder(
    state: DetectorState, frozen: Any, sources: list[Any], sample: TrainingSet
) -> Any:
    size = frozen.input_size
    preprocessing = scale_preprocessing(frozen.get_preprocessing(), round(_SOURCE_SCALE * size))
    images = [decode_image(source, size=2 * size, ranges=state.pixel_ranges) for source in sources]
    pixels = torch.from_numpy(np.stack([apply_preprocessing(x, preprocessing) for x in images]))
    module = frozen.build_trainable_module().to(sample.device)
    labels = sample.labels.unique(return_inverse=True)[1]
    fine_tune_module(
        module, pixels, labels, size, state.settings.auto.fine_tuning_steps, sample.seed
    )
    examples = images[:: max(1, len(images) // _STATISTICS_IMAGE_COUNT)]
    return frozen.with_weights(module.cpu(), np.stack(list(map(frozen.preprocess_image, examples))))
