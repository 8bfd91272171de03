"""Choose the encoder for `fast=True`, by cross-validation on a sample of the training images."""

import logging
from dataclasses import replace

import numpy as np

from pnps.detector.image_set import embed_image_set
from pnps.detector.learning import refit_state
from pnps.detector.settings import Settings
from pnps.detector.state import DetectorState
from pnps.encoders import DEFAULT_BACKBONE, FeatureExtractor, load_encoder
from pnps.errors import PnpsError
from pnps.features import Encoder
from pnps.images import LabelledImages, PixelRanges
from pnps.images.memory import LazySequence
from pnps.prompts import ClassDescription, Descriptions, clean_name
from pnps.scorers.pipeline import ScorerPipeline

_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE, _MAX_CLASS_COUNT = 100, 400, 40
# In points of hidden-class AUROC and of accuracy.
_MAX_LOSSES = np.array([1.5, 3.0])

_logger = logging.getLogger(__name__)


def select_fast_encoder(images: LabelledImages, ranges: PixelRanges, settings: Settings) -> Encoder:
    """Return the small encoder at its first size that does about as well as the default backbone.

    Without one, or with too few images to compare, it is that backbone with a smaller input.
    """
    sample, precision = _sample_images(images, settings.seed), settings.precision
    entries = (ClassDescription(name=name, words=clean_name(name)) for name in sample.classes)
    descriptions, settings = (
        Descriptions(classes=tuple(entries)),
        settings.model_copy(update={"class_false_alarm_rates": {}}),
    )

    def cross_validate_encoder(encoder: Encoder) -> np.ndarray:
        """Return the AUROC and the accuracy, each NaN if the sample cannot give it."""
        extractor = FeatureExtractor({"backbone": encoder}, ranges, settings.device)
        training, _ = embed_image_set(extractor, sample, ["backbone.embedding", "backbone.layers"])
        state = DetectorState(
            settings, extractor.encoders, ranges, descriptions, ScorerPipeline({}, None)
        )
        summary = refit_state(replace(state, training=training), extractor).summary
        return np.array([summary.hidden_auroc, summary.accuracy], float)

    sizes, expected = settings.auto.fast_image_sizes, None
    try:
        for size in sorted(sizes) if len(sample.labels) >= _MIN_SAMPLE_SIZE else ():
            small = load_encoder(settings.auto.small_encoder, precision=precision, image_size=size)
            if expected is None:
                expected = cross_validate_encoder(
                    load_encoder(DEFAULT_BACKBONE, precision=precision)
                )
            if (expected - cross_validate_encoder(small) <= _MAX_LOSSES).all():
                return small
    except PnpsError as error:
        _logger.warning("fast=True keeps the backbone, and compares no other encoder. %s", error)
    return load_encoder(DEFAULT_BACKBONE, precision=precision, fast=True)


def _sample_images(images: LabelledImages, seed: int) -> LabelledImages:
    """Return at most `_MAX_SAMPLE_SIZE` images, divided equally among a sample of the classes."""
    random, labels = np.random.default_rng(seed), np.array(images.labels)
    classes = np.sort(random.permutation(np.unique(labels))[:_MAX_CLASS_COUNT])
    quota = _MAX_SAMPLE_SIZE // len(classes)
    samples = [random.permutation(np.flatnonzero(labels == label))[:quota] for label in classes]
    rows = np.sort(np.concatenate(samples)).tolist()
    return LabelledImages(
        LazySequence(images.sources.__getitem__, rows),
        tuple(classes.searchsorted(labels[rows]).tolist()),
        tuple(images.classes[label] for label in classes),
        images.groups and tuple(images.groups[row] for row in rows),
        paths=tuple(images.paths[row] for row in rows),
    )
