"""From the arguments of `Detector.fit` to a fitted state."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from pnps.detector import defects
from pnps.detector.fast import select_fast_encoder
from pnps.detector.fine_tuning import add_fine_tuned_encoder
from pnps.detector.image_set import ImageSet, embed_image_set
from pnps.detector.learning import (
    build_training_set,
    detect_image_groups,
    get_text_encoder,
    refit_state,
    resolve_class_rates,
)
from pnps.detector.settings import Settings
from pnps.detector.state import DetectorState, split_backbone_names
from pnps.encoders import (
    DEFAULT_BACKBONE,
    Embedder,
    FeatureExtractor,
    load_classifier,
    load_encoder,
)
from pnps.encoders.feature_cache import is_patch_feature
from pnps.errors import PnpsError
from pnps.estimator.cross_validation import count_class_folds, plan_folds
from pnps.estimator.members import FINE_TUNED_ENCODER
from pnps.features import Encoder
from pnps.images import (
    LabelledImages,
    PixelRanges,
    UnreadableImageError,
    decode_image,
    infer_pixel_ranges,
    load_labelled_images,
    read_class_names,
)
from pnps.prompts import (
    ClassDescription,
    Descriptions,
    check_llm,
    clean_name,
    describe_classes,
    read_descriptions,
)
from pnps.scorers.attention import AttentionPooling
from pnps.scorers.pipeline import ScorerPipeline, add_transform_outputs

_ATTENTION_FOLD_COUNT = 5
# With two images a class, attention gains nothing.
_MIN_ATTENTION_FOLDS = 3
_CLASSIFIER_SAMPLE_COUNT = 4


@dataclass(frozen=True)
class FitInputs:
    """The arguments of `Detector.fit` that say what the classes and the models are."""

    train: Any = None
    labels: Any = None
    groups: Any = None
    classes: Any = None
    descriptions: str | os.PathLike[str] | Descriptions | None = None
    llm: str | None = None
    context: str | None = None
    classifier: Any = None
    transform: Any = None
    class_names: Any = None
    encoder: Encoder | None = None
    scorer: Any = None
    embedder: Embedder | None = None


def build_extractor(state: DetectorState, device: str) -> FeatureExtractor:
    """Return the extractor for the state's encoders."""
    return FeatureExtractor(state.encoders, state.pixel_ranges, device)


def list_stored_features(encoders: Mapping[str, Encoder]) -> list[str]:
    """Return the names of the encoders' features that are small enough to save for each image."""
    names = (
        f"{name}.{kind}" for name, encoder in encoders.items() for kind in encoder.feature_names
    )
    return [name for name in names if not is_patch_feature(name)]


def embed_new_images(
    state: DetectorState, extractor: FeatureExtractor, images: LabelledImages
) -> tuple[ImageSet, dict[str, str]]:
    """Return `images` with the features that `state` stores, and the images that were skipped."""
    names = {*list_stored_features(state.encoders), *state.scorer.required_features}
    image_set, skipped = embed_image_set(extractor, images, sorted(names))
    features = image_set.features
    for transform in state.scorer.transforms.values():
        # Patches are not saved, so what a transform computes from them is.
        if any(map(is_patch_feature, transform.required_features)):
            features = add_transform_outputs(transform, features)
    return replace(image_set, features=features), skipped


def prepare_state(inputs: FitInputs, settings: Settings) -> tuple[DetectorState, LabelledImages]:
    """Return an unfitted state with embedded images and descriptions, and its readable images."""
    if (inputs.train is None) == (inputs.classes is None):
        raise PnpsError("Pass either training images or class names, and not both.")
    given = inputs.descriptions
    given = given if isinstance(given, Descriptions | None) else read_descriptions(Path(given))
    if inputs.llm:
        check_llm(inputs.llm)
    images, pixel_ranges, encoders, settings = _load_images_and_encoders(inputs, settings)
    resolve_class_rates(settings, images.classes)
    columns = range(len(images.classes)) if "classifier" in encoders else ()
    transforms = (
        {"defects": defects.build_patch_memory(encoders)} if settings.detect_defects else {}
    )
    scorer = ScorerPipeline(transforms, inputs.scorer, columns)
    state = DetectorState(settings, encoders, pixel_ranges, Descriptions(classes=()), scorer)
    extractor, class_means = build_extractor(state, settings.device), None
    if len(images.sources):
        names = [*list_stored_features(encoders), *_list_training_patches(state, images)]
        names += [name for memory in transforms.values() for name in memory.required_features]
        training, skipped = embed_image_set(extractor, images, names, inputs.embedder)
        state = replace(state, training=training).update_summary(skipped=skipped)
        if transforms:
            state = defects.add_to_patch_memory(state, training, detect_image_groups(training)[1])
        if "backbone" in encoders and len(training.labels.unique()) == len(images.classes):
            embeddings = training.features["backbone.embedding"]
            sums = torch.zeros(len(images.classes), embeddings.shape[1])
            sums.index_add_(0, training.labels, embeddings)
            class_means = sums / training.labels.bincount()[:, None]
    is_written = bool(given or inputs.llm)
    class_means = None if is_written else class_means
    descriptions = describe_state_classes(state, images.classes, given, class_means, inputs)
    state = replace(state, descriptions=descriptions, scores_with_descriptions=class_means is None)
    return state, images


def describe_state_classes(
    state: DetectorState,
    names: Collection[str],
    given: Descriptions | None,
    class_means: torch.Tensor | None = None,
    inputs: FitInputs | None = None,
) -> Descriptions:
    """Complete the descriptions of `names`. Without a text encoder, they hold only the names."""
    inputs = inputs or FitInputs()
    if (encoder := get_text_encoder(state)) is not None:
        return describe_classes(
            list(names),
            encoder.encode_texts,
            state.settings.prompts,
            class_means=class_means,
            given=given,
            llm=inputs.llm,
            context=inputs.context,
            require_features=state.settings.method == "paper",
        )
    if inputs.llm or inputs.descriptions:
        raise PnpsError(
            f"Descriptions need a text encoder, and backbone={state.settings.backbone!r} has none. "
            "Use a CLIP or SigLIP backbone, or leave out descriptions and llm."
        )
    return Descriptions(classes=tuple(ClassDescription(name=x, words=clean_name(x)) for x in names))


def fit_state(
    inputs: FitInputs,
    settings: Settings,
    outliers: LabelledImages | None,
    calibration: LabelledImages | None,
) -> DetectorState:
    """Return the fitted state. Every cheap check comes before the embedding."""
    from pnps.detector.editing import with_calibration_images

    if outliers is not None and settings.method == "paper":
        raise PnpsError("method='paper' cannot learn from outliers. Use method='auto'.")
    state, images = prepare_state(inputs, settings)
    is_default = settings.method == "auto" and inputs.scorer is None and len(state.training) > 0
    training_skipped = state.summary.skipped

    def embed_and_refit(state: DetectorState) -> DetectorState:
        extractor, skipped = build_extractor(state, settings.device), dict(training_skipped)
        if outliers is not None:
            outlier_set, skipped_outliers = embed_new_images(state, extractor, outliers)
            state, skipped = replace(state, outliers=outlier_set), skipped | skipped_outliers
        if calibration is not None:
            state = with_calibration_images(state, extractor, calibration)
            skipped |= state.summary.skipped
        return refit_state(state, extractor).update_summary(skipped=skipped)

    state = embed_and_refit(_add_attention(state) if is_default else state)
    if is_default and (extended := add_fine_tuned_encoder(state, images)):
        extended = embed_and_refit(extended)
        is_used = any(x.startswith(FINE_TUNED_ENCODER) for x in extended.scorer.required_features)
        state = extended if is_used else state
    return state.record_operation("fit", state.training + state.outliers + state.calibration)


def _load_images_and_encoders(
    inputs: FitInputs, settings: Settings
) -> tuple[LabelledImages, PixelRanges, dict[str, Encoder], Settings]:
    def load_images(class_names: Any) -> LabelledImages:
        if inputs.train is None:
            return LabelledImages((), (), tuple(read_class_names(inputs.classes)))
        return load_labelled_images(
            inputs.train,
            inputs.labels,
            inputs.groups,
            class_names=class_names,
            default_class="good" if settings.detect_defects else None,
        )

    class_names = None if inputs.class_names is None else read_class_names(inputs.class_names)
    images = load_images(class_names)
    pixel_ranges = infer_pixel_ranges(images.sources)
    backbones, settings = _load_backbones(inputs, settings, images, pixel_ranges)
    encoders = {f"backbone{index + 1 if index else ''}": x for index, x in enumerate(backbones)}
    if inputs.classifier is not None:
        encoders["classifier"], images = _load_classifier(inputs, images, pixel_ranges, class_names)
    elif inputs.transform is not None:
        raise PnpsError(
            "transform is the classifier's preprocessing. Pass classifier too, or neither."
        )
    if not encoders:
        raise PnpsError(
            f"backbone={settings.backbone!r} needs a classifier. Pass one, or a backbone."
        )
    return images, pixel_ranges, encoders, settings


def _load_backbones(
    inputs: FitInputs, settings: Settings, images: LabelledImages, pixel_ranges: PixelRanges
) -> tuple[list[Encoder], Settings]:
    names, is_custom = split_backbone_names(settings.backbone), inputs.encoder or inputs.scorer
    is_supported = len(images.sources) and settings.method == "auto" and is_custom is None
    if settings.detect_defects and not is_supported:
        raise PnpsError(
            "detect_defects=True requires training images and method='auto', with no custom "
            "encoder or scorer. Pass images of good parts, and leave out the other options."
        )
    is_implied = settings.detect_defects is None and len(images.classes) == 1 and names
    needs_texts = bool(inputs.descriptions or inputs.llm)
    if is_supported and (settings.detect_defects or is_implied):
        return defects.load_backbones(settings, images, pixel_ranges, needs_texts)
    if inputs.encoder is not None:
        return [inputs.encoder], settings
    if settings.fast and is_supported and names == [DEFAULT_BACKBONE] and not needs_texts:
        return [select_fast_encoder(images, pixel_ranges, settings)], settings
    return [
        load_encoder(x, precision=settings.precision, fast=settings.fast) for x in names
    ], settings


def _load_classifier(
    inputs: FitInputs, images: LabelledImages, pixel_ranges: PixelRanges, class_names: Any
) -> tuple[Encoder, LabelledImages]:
    """Return the classifier, and `images` with their classes in the order of its logits."""
    if inputs.train is None:
        raise PnpsError(
            "classifier needs training images of its classes. Pass them in place of classes."
        )

    def decode_readable(source: Any) -> Any:
        with suppress(UnreadableImageError):
            return decode_image(source, ranges=pixel_ranges)

    samples = list(
        islice(filter(None, map(decode_readable, images.sources)), _CLASSIFIER_SAMPLE_COUNT)
    )
    classifier: Any = load_classifier(
        inputs.classifier,
        transform=inputs.transform,
        class_names=class_names,
        sample_images=samples,
    )
    if class_names is not None:
        return classifier, images
    if classifier.class_names is None:
        raise PnpsError(
            "The classifier does not name its classes, so the order of its logits is unknown. "
            "Pass class_names (--class-names) in that order."
        )
    names = [images.classes[label] for label in images.labels]
    relabelled = load_labelled_images(
        [str(index) for index in range(len(names))], names, class_names=classifier.class_names
    )
    return classifier, replace(images, labels=relabelled.labels, classes=relabelled.classes)


def _list_training_patches(state: DetectorState, images: LabelledImages) -> list[str]:
    settings, encoder = state.settings, state.encoders.get("backbone")
    if state.scorer.scorer is not None:
        return [name for name in state.scorer.scorer.required_features if is_patch_feature(name)]
    count, class_count = len(images.sources), len(images.classes)
    # At its default size, the cache holds the patches of `most_images` images and no more.
    can_attend = (
        class_count > 1
        and _MIN_ATTENTION_FOLDS * class_count / 2 <= count <= settings.auto.most_images
    )
    is_needed = settings.method == "paper" or (settings.auto.attention and can_attend)
    return (
        ["backbone.patches"] if is_needed and encoder and "patches" in encoder.feature_names else []
    )


def _add_attention(state: DetectorState) -> DetectorState:
    """Train attention pooling, if two classes or more, and most, have images in enough folds."""
    if "backbone.patches" not in state.training.features or len(state.classes) == 1:
        return state
    training_set = build_training_set(state, state.training)[0]
    folds = plan_folds(training_set, fold_count=_ATTENTION_FOLD_COUNT).folds
    counts = count_class_folds(training_set.labels, folds)
    if (counts >= _MIN_ATTENTION_FOLDS).sum() < max(2, int((counts > 0).sum()) / 2):
        return state
    attention, pooled = build_attention().cross_fit(training_set, folds.clamp_min(0))
    transforms = {**state.scorer.transforms, "attention": attention}
    return replace(
        state,
        scorer=ScorerPipeline(transforms, None, state.scorer.classifier_columns),
        training=replace(state.training, features=state.training.features | pooled),
    )


def build_attention() -> AttentionPooling:
    """Return the unfitted attention pooling of the first backbone."""
    return AttentionPooling(
        features=["backbone.embedding", "backbone.patches"], output="backbone.pooled"
    )
