"""Fit a state's scorer and calibrator from its stored features. Every operation ends here."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from pnps.calibration import ConformalCalibrator
from pnps.calibration.groups import (
    ImageGroups,
    detect_groups,
    detect_unlabelled_groups,
    select_duplicate_feature,
)
from pnps.detector.defects import refresh_patch_memory
from pnps.detector.image_set import ImageSet
from pnps.detector.settings import Settings
from pnps.detector.state import DetectorState
from pnps.detector.summary import summarise_fit
from pnps.encoders import DEFAULT_BACKBONE, FeatureExtractor, resolve_device
from pnps.errors import PnpsError
from pnps.estimator import CalibrationSet, Estimator, FitResult, fit_calibrator
from pnps.estimator.adaptation import Adaptation
from pnps.estimator.tuning import ValidatedScorer
from pnps.features import Features, TextEmbeddings, TextEncoder, TrainingSet
from pnps.images import find_class_index, get_sample_photographs
from pnps.prompts import (
    build_plain_prompt,
    build_plain_prompts,
    build_positive_prompts,
    encode_prompts,
    is_placeholder_name,
)
from pnps.scorers.adapted import AdaptedScorer
from pnps.scorers.average import AverageScorer
from pnps.scorers.ensemble import ScorerEnsemble
from pnps.scorers.hybrid import HybridScorer
from pnps.scorers.paper import PaperScorer
from pnps.scorers.pipeline import ScorerPipeline, add_transform_outputs
from pnps.scorers.words import WordMatcher, build_vocabulary_prompts

_logger = logging.getLogger(__name__)


def get_text_encoder(state: DetectorState) -> TextEncoder | None:
    """Return the first backbone if it encodes texts."""
    encoder = state.encoders.get("backbone")
    return encoder if isinstance(encoder, TextEncoder) else None


def has_small_backbone(state: DetectorState) -> bool:
    """Return whether `fast` chose, as the only encoder, the one that fine-tuning starts from."""
    return (
        state.settings.fast
        and state.settings.backbone == DEFAULT_BACKBONE
        and "classifier" not in state.encoders
        and get_text_encoder(state) is None
        and state.encoders["backbone"].input_size == state.settings.auto.small_image_size
    )


def get_base_scorer(state: DetectorState) -> Any:
    """Return the scorer without its transforms and its adaptation."""
    scorer = state.scorer.scorer
    return scorer.base if isinstance(scorer, AdaptedScorer) else scorer


def detect_image_groups(images: ImageSet) -> ImageGroups:
    """Return the groups of `images`, within their classes."""
    vectors = select_duplicate_feature(images.features)
    return detect_groups(vectors, images.labels.numpy(), images.group_ids)


def detect_calibration_groups(state: DetectorState) -> np.ndarray:
    """Return the group of each calibration image."""
    images, training = state.calibration, state.training
    vectors, references = (select_duplicate_feature(x.features) for x in (images, training))
    return detect_unlabelled_groups(vectors, images.group_ids, references, training.labels.numpy())


def build_training_set(state: DetectorState, images: ImageSet) -> tuple[TrainingSet, np.ndarray]:
    """Return `images` as a training set for the state's classes, and their finer groups."""
    groups, blocks = detect_image_groups(images)
    classes, settings = torch.arange(len(state.classes)), state.settings
    columns = images.features, images.labels, torch.tensor(blocks), classes
    return TrainingSet(*columns, settings.seed, resolve_device(settings.device)), groups


def refit_state(state: DetectorState, extractor: FeatureExtractor) -> DetectorState:
    """Return `state` with its scorer, calibrator, adaptation and summary fitted anew."""
    state = refresh_patch_memory(state, extractor)
    settings, scorer, texts = state.settings, _build_unfitted_scorer(state), None
    transforms = {name: x for name, x in state.scorer.transforms.items() if name != "words"}
    if scorer is None and (texts := _encode_texts(state)):
        transforms["words"] = WordMatcher(features=["backbone.embedding"]).fit_texts(texts)
    state = replace(
        state, scorer=ScorerPipeline(transforms, scorer, state.scorer.classifier_columns)
    )
    _check_classes(state, has_texts=texts is not None or scorer is not None)
    images = state.training + (
        ImageSet() if "outliers" in settings.auto.without else state.outliers
    )
    required_names = scorer.required_features if scorer else ()
    features = prepare_features(state, extractor, images, required_names)
    is_overconfident = "classifier" in state.encoders and not len(state.calibration)
    if scorer is None:
        # The classifier has seen the training images, so they cannot calibrate its outputs.
        prefix = "classifier." if is_overconfident and "backbone" in state.encoders else "\0"
        names = (x for x in features if not (features.is_lazy(x) or x.startswith(prefix)))
        features = _select_classifier_columns(features.select_names(names), state)
    training_set, groups = build_training_set(state, replace(images, features=features))
    training_set = replace(training_set, texts=texts, device=extractor.device)
    seen_hashes = set(state.fine_tuning_hashes)
    is_eligible = torch.tensor(
        [x not in seen_hashes for x in images.content_hashes], dtype=torch.bool
    )
    calibration_set = _build_calibration_set(state, extractor, required_names)
    result = _build_estimator(state, extractor, scorer).fit(
        training_set, groups, calibration_set, is_eligible
    )
    if is_overconfident and "backbone" not in state.encoders:
        result = replace(result, scores=replace(result.scores, is_exact=False))
    summary = summarise_fit(result, state.training, state.classes, settings.false_alarm_rate)
    summary = summary.model_copy(update={"adaptation": state.summary.adaptation})
    return _apply_result(replace(state, summary=summary), extractor, result, images)


def recalibrate_state(state: DetectorState, extractor: FeatureExtractor) -> DetectorState:
    """Return `state` with its threshold set from its calibration images. No scorer is refitted."""
    state = refresh_patch_memory(state, extractor)
    scorer, images = get_base_scorer(state), state.training + state.outliers
    groups = np.arange(len(images))
    training_set = TrainingSet(
        Features({}), images.labels, torch.tensor(groups), torch.arange(len(state.classes))
    )
    calibration_set = _build_calibration_set(state, extractor, scorer.required_features)
    estimator = _build_estimator(state, extractor, scorer)
    result = estimator.calibrate_scorer(
        ValidatedScorer(scorer), training_set, groups, calibration_set
    )
    return _apply_result(state, extractor, result, images)


def readapt_state(state: DetectorState, extractor: FeatureExtractor) -> DetectorState:
    """Return `state` adapted to its unlabelled images, from its base scorer and base scores."""
    scorer, scores = get_base_scorer(state), state.base_scores
    if len(state.unlabelled):
        adaptation = build_adaptation(state, extractor, state.unlabelled)
        # After `add`, the images that were OOD may all be known.
        if adaptation.assess_images()[0] != "no_ood_found":
            scorer, scores = adaptation.fit_scorer()
    pipeline = ScorerPipeline(state.scorer.transforms, scorer, state.scorer.classifier_columns)
    return replace(state, scorer=pipeline, calibrator=fit_calibrator(state.calibrator, scores))


def build_adaptation(
    state: DetectorState, extractor: FeatureExtractor, unlabelled: ImageSet
) -> Adaptation:
    """Return the adaptation of the state's base scorer to the `unlabelled` images."""
    scorer, known = get_base_scorer(state), state.training + state.calibration
    features = prepare_features(state, extractor, unlabelled, scorer.required_features)
    threshold = fit_calibrator(state.calibrator, state.base_scores).get_threshold(0.05)
    return Adaptation(scorer, state.base_scores, known.features, known.labels, features, threshold)


def prepare_features(
    state: DetectorState, extractor: FeatureExtractor, images: ImageSet, names: tuple[str, ...]
) -> Features:
    """Return the stored features of `images`, the transforms' outputs, and lazily `names`."""
    features = images.features
    for transform in state.scorer.transforms.values():
        features = add_transform_outputs(transform, features)
    return replace(images, features=features).attach_loaders(extractor, names).features


def _apply_result(
    state: DetectorState, extractor: FeatureExtractor, result: FitResult, images: ImageSet
) -> DetectorState:
    # The estimator numbers calibration images after the outliers, which are not known images.
    def renumber_rows(rows: torch.Tensor) -> torch.Tensor:
        return torch.where(rows < len(images), rows, rows - len(images) + len(state.training))

    known = state.training + state.calibration
    names = tuple(map(known.get_name, renumber_rows(result.gross_outlier_rows).tolist()))
    if names:
        _logger.warning(
            "%d of the images are unlike all known images, so they do not set the threshold: %s%s. "
            "Remove them if they are mistakes.",
            len(names),
            ", ".join(names[:20]),
            ", ..." * (len(names) > 20),
        )
    state = replace(
        state.update_summary(gross_outliers=names),
        scorer=ScorerPipeline(
            state.scorer.transforms, result.scorer, state.scorer.classifier_columns
        ),
        calibrator=result.calibrator,
        base_scores=replace(result.scores, rows=renumber_rows(result.scores.rows)),
    )
    return readapt_state(state, extractor)


def _build_unfitted_scorer(state: DetectorState) -> Any:
    """Return the scorer to fit, or None for the default ensemble."""
    settings, scorer = state.settings, get_base_scorer(state)
    if settings.method == "paper":
        if (encoder := get_text_encoder(state)) is None:
            raise PnpsError(
                f"method='paper' needs a text encoder, and backbone={settings.backbone!r} has "
                "none. Use a CLIP or SigLIP backbone, or method='auto'."
            )
        prompts = encode_prompts(state.descriptions, encoder.encode_texts, settings.prompts)
        return PaperScorer(prompts, settings.alignment, settings.graph)
    return None if isinstance(scorer, ScorerEnsemble | AverageScorer | HybridScorer) else scorer


def resolve_class_rates(settings: Settings, classes: Sequence[str]) -> dict[int, float]:
    """Return `settings.class_false_alarm_rates` by class index, or raise `PnpsError`."""
    class_rates = {}
    for name, rate in settings.class_false_alarm_rates.items():
        if (index := find_class_index(classes, name)) is None:
            raise PnpsError(
                f"class_false_alarm_rates names {name!r}, which is not a class. Correct it."
            )
        class_rates[index] = rate
    return class_rates


def _build_estimator(state: DetectorState, extractor: FeatureExtractor, scorer: Any) -> Estimator:
    settings, class_rates = state.settings, resolve_class_rates(state.settings, state.classes)

    def load_ood_features(names: tuple[str, ...]) -> Features:
        pipeline = state.scorer
        inputs = {
            x for transform in pipeline.transforms.values() for x in transform.required_features
        }
        outputs = {
            x for transform in pipeline.transforms.values() for x in transform.output_features
        }
        sources = list(get_sample_photographs().values())
        features = extractor.extract_features(sources, (inputs | set(names)) - outputs).features
        for transform in pipeline.transforms.values():
            features = add_transform_outputs(transform, features)
        return features

    placeholders = sum(is_placeholder_name(entry.words) for entry in state.descriptions.classes)
    return Estimator(
        scorer,
        settings.auto,
        ConformalCalibrator(0.0, settings.class_conditional, class_rates),
        settings.false_alarm_rate,
        has_class_names=2 * placeholders < len(state.classes),
        load_ood_features=load_ood_features,
        replaces_backbone=has_small_backbone(state),
    )


def _build_calibration_set(
    state: DetectorState, extractor: FeatureExtractor, names: tuple[str, ...]
) -> CalibrationSet | None:
    if not len(images := state.calibration):
        return None
    features = prepare_features(state, extractor, images, names)
    return CalibrationSet(features, detect_calibration_groups(state), state.calibrated_class_count)


def _select_classifier_columns(features: Features, state: DetectorState) -> Features:
    """Leave out logits whose columns are no longer the classes, after a class was removed."""
    if "classifier.logits" in features and features["classifier.logits"].shape[1] != len(
        state.classes
    ):
        return features.select_names(name for name in features if name != "classifier.logits")
    return features


def _check_classes(state: DetectorState, has_texts: bool) -> None:
    counts = state.training.labels.bincount(minlength=len(state.classes)).tolist()
    for entry, count in zip(state.descriptions.classes, counts, strict=True):
        if not count and not has_texts:
            raise PnpsError(
                f"The class {entry.name!r} has no image, and the detector has no text encoder to "
                "read its name. Pass its images, or fit with a CLIP or SigLIP backbone."
            )
        if not count and state.settings.method == "auto" and is_placeholder_name(entry.words):
            raise PnpsError(
                f"The class {entry.name!r} has neither an image nor a name in words. "
                "Pass its images, or set its `words` in a descriptions file."
            )
    if len(state.outliers) and not any(counts):
        raise PnpsError("outliers need training images to be compared with. Pass both, or neither.")


def _encode_texts(state: DetectorState) -> TextEmbeddings | None:
    if (encoder := get_text_encoder(state)) is None:
        return None
    descriptions = state.descriptions
    words = [
        *build_vocabulary_prompts(encoder),
        *map(build_plain_prompt, descriptions.lookalikes),
    ]
    plain = described = encoder.encode_texts(build_plain_prompts(descriptions))
    prompts = build_positive_prompts(descriptions)
    if (
        state.scores_with_descriptions
        and state.settings.alignment.positive_prompts
        and any(prompts)
    ):
        vectors = encoder.encode_texts([prompt for row in prompts for prompt in row])
        parts = zip(vectors.split([len(row) for row in prompts]), plain, strict=True)
        described = normalize(torch.stack([rows.mean(0) if len(rows) else x for rows, x in parts]))
    return TextEmbeddings(
        plain, described, encoder.encode_texts(words), len(descriptions.lookalikes)
    )
