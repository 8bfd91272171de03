"""`adapt`: keep a bounded sample of unlabelled images, and learn from it."""

from dataclasses import replace

import torch

from pnps.detector.editing import match_images
from pnps.detector.fitting import embed_new_images
from pnps.detector.image_set import ImageSet
from pnps.detector.learning import (
    build_adaptation,
    get_base_scorer,
    prepare_features,
    readapt_state,
)
from pnps.detector.state import DetectorState
from pnps.detector.summary import AdaptationSummary
from pnps.encoders import FeatureExtractor
from pnps.errors import PnpsError
from pnps.estimator.adaptation import MAX_RETAINED_IMAGES, SAMPLE_WEIGHTS, sample_unlabelled_rows
from pnps.images import LabelledImages
from pnps.images.memory import LazySequence
from pnps.scorers.pipeline import score_features

_CHUNK_SIZE = 5000
_MIN_IMAGES = 10


def adapt_state(
    state: DetectorState, extractor: FeatureExtractor, images: LabelledImages
) -> DetectorState:
    """Return `state` adapted to the unlabelled `images`, or with only its summary changed."""
    sample, skipped, image_count = ImageSet(), dict(images.skipped), 0
    known = state.training + state.calibration
    # One chunk's features are in memory at a time, however many images there are.
    for start in range(0, len(images.sources), _CHUNK_SIZE):
        rows = range(start, min(start + _CHUNK_SIZE, len(images.sources)))
        chunk = LabelledImages(
            LazySequence(images.sources.__getitem__, rows), paths=images.paths[start : rows.stop]
        )
        image_set, skipped_images = embed_new_images(state, extractor, chunk)
        image_set = image_set.select_rows(match_images(image_set, known) < 0)
        weighted = image_set.features | {SAMPLE_WEIGHTS: torch.ones(len(image_set))}
        sample = _sample_images(state, extractor, sample + replace(image_set, features=weighted))
        skipped, image_count = skipped | skipped_images, image_count + len(image_set)
    if image_count < _MIN_IMAGES:
        raise PnpsError(
            f"There are {image_count} unlabelled images that are not training or calibration "
            f"images. Pass at least {_MIN_IMAGES}, and preferably hundreds."
        )
    outcome, fraction = build_adaptation(state, extractor, sample).assess_images()
    summary = AdaptationSummary(
        image_count=image_count, estimated_ood_fraction=fraction, outcome=outcome
    )
    state = state.update_summary(adaptation=summary, skipped=skipped)
    if not summary.changed:
        return state
    earlier = state.unlabelled.select_rows(match_images(state.unlabelled, sample) < 0)
    state = replace(state, unlabelled=_sample_images(state, extractor, earlier + sample))
    return readapt_state(state, extractor).record_operation("adapt", sample)


def _sample_images(state: DetectorState, extractor: FeatureExtractor, images: ImageSet) -> ImageSet:
    if len(images) <= MAX_RETAINED_IMAGES:
        return images
    scorer, weights = get_base_scorer(state), images.features[SAMPLE_WEIGHTS]
    scores = score_features(
        scorer, prepare_features(state, extractor, images, scorer.required_features)
    ).scores
    order = scores.argsort(descending=True)
    tail_shares = (weights[order].cumsum(0) / weights.sum())[order.argsort()]
    rows, weights = sample_unlabelled_rows(weights, tail_shares, state.settings.seed + len(images))
    sample = images.select_rows(rows)
    return replace(sample, features=sample.features | {SAMPLE_WEIGHTS: weights})
