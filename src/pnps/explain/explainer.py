"""Compute the parts of an explanation."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pnps.detector import Detector
from pnps.encoders.preprocessing import scale_preprocessing
from pnps.encoders.vision_language import VisionLanguageEncoder
from pnps.errors import PnpsError
from pnps.explain.explanation import Explanation, Feature, Neighbour
from pnps.explain.grad_cam import compute_grad_cam, compute_prompt_directions, normalize_heatmap
from pnps.images import ImageSource, UnreadableImageError, decode_image, read_bytes
from pnps.images.pixels import apply_preprocessing
from pnps.prompts.names import is_non_visual_name

_PICTURE_SIZE, _THUMBNAIL_SIZE, _NEIGHBOUR_COUNT = 448, 256, 6
_SHOWN_CLASS_COUNT, _COMPARED_CLASS_COUNT = 2, 7
_MIN_SAME_IMAGE_COSINE = 0.95  # Two engines' embeddings of one image agree to 0.997.


def explain(
    detector: Detector, image: ImageSource, false_alarm_rate: float | None = None
) -> Explanation:
    """Explain one image's result. For many images, an `Explainer` is faster.

    Args:
        detector: A fitted detector.
        image: A path, bytes, a PIL image or an array.
        false_alarm_rate: A rate in place of the detector's own.

    Returns:
        The explanation of the result that `detector.predict` gives.

    Raises:
        PnpsError: `image` is not one readable image, or the rate is invalid.
    """
    return Explainer(detector)(image, false_alarm_rate)


class Explainer:
    """A callable `explain` for one detector, which loads the float32 tower for Grad-CAM once."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self._encoder_name = min(detector.extractor.encoders)  # The first backbone, if any.
        self._encoder: Any = detector.extractor.encoders[self._encoder_name]
        self._embedding_name = f"{self._encoder_name}.embedding"

    @torch.inference_mode(False)  # The caller's mode would disable Grad-CAM's gradients.
    @torch.no_grad()
    def __call__(self, image: ImageSource, false_alarm_rate: float | None = None) -> Explanation:
        """Return the explanation of `image`, with the arguments and errors of `explain`."""
        detector, scorer = self.detector, self.detector.scorer
        rate = detector.get_false_alarm_rate(false_alarm_rate)
        path = os.fspath(image) if isinstance(image, str | os.PathLike) else None
        try:
            content = image if path is None else read_bytes(path)
            picture = self._load_thumbnail(content, _PICTURE_SIZE)
        except UnreadableImageError as error:
            raise PnpsError(
                f"{path or 'The image'} cannot be read ({error}). Pass one image."
            ) from None
        (result,) = detector.predict([content], rate, return_anomaly_maps=True)
        names = {*scorer.required_features, self._embedding_name}
        (batch,) = detector.extractor.extract_features([content], names)[0].iterate_batches(1)
        batch, embedding = scorer.transform_features(batch), batch[self._embedding_name][0]
        ranking = scorer(batch).logits[0].argsort(descending=True, stable=True).tolist()
        terms = {name: x.item() for name, x in scorer.compute_contributions(batch).items() if x}
        maps = {} if result.anomaly_map is None else {"anomaly": result.anomaly_map}
        if not maps and (maps := self._compute_heatmaps(content, ranking)):
            preprocessing = scale_preprocessing(self._encoder.get_preprocessing(), _PICTURE_SIZE)
            if preprocessing["resize"] != "squash":
                picture = Image.fromarray(apply_preprocessing(picture, preprocessing))
        label = detector.classes.index(result.label or "")
        return Explanation(
            result=replace(result, path=path, anomaly_map=None),
            false_alarm_rate=detector.calibrator.get_class_rate(rate, label),
            threshold=detector.calibrator.get_threshold(rate, label),
            known_scores=detector.calibrator.get_reference(rate, label).scores,
            features=detect_features(detector, embedding, ranking),
            signals=dict(sorted(terms.items(), key=lambda item: -item[1])),
            neighbours=self._find_neighbours(embedding),
            maps=maps,
            picture=picture,
        )

    @cached_property
    def _tower(self) -> Any:
        return self._encoder.build_module()

    def _compute_heatmaps(self, content: ImageSource, ranking: list[int]) -> dict[str, np.ndarray]:
        encoder, descriptions = self._encoder, self.detector.descriptions
        words = descriptions.classes[ranking[0]].words
        if not isinstance(encoder, VisionLanguageEncoder) or is_non_visual_name(words):
            return {}
        alignment = getattr(self.detector.base_scorer, "alignment", None)
        project_texts = alignment.project_texts if alignment else torch.clone
        project_images = alignment.project_images if alignment else torch.clone
        directions = compute_prompt_directions(
            descriptions, ranking, lambda texts: project_texts(encoder.encode_texts(texts))
        )
        matrix = torch.stack(list(directions.values()))
        pixels = torch.tensor(self.detector.extractor.load_pixels(content, self._encoder_name))
        maps = compute_grad_cam(self._tower, pixels, lambda x: matrix @ project_images(x))
        return dict(zip(directions, map(normalize_heatmap, maps.numpy()), strict=True))

    def _find_neighbours(self, embedding: Tensor) -> tuple[Neighbour, ...]:
        if not len(training := self.detector.get_images()):
            return ()
        name, neighbours = self._embedding_name, []
        stored = training.features[name]
        cosines, rows = (stored @ embedding).topk(min(_NEIGHBOUR_COUNT, len(training)))
        for cosine, row in zip(cosines.tolist(), rows.tolist(), strict=True):
            # A detector stores no pixels, so the file must still hold the training image.
            path, label = training.paths[row], self.detector.classes[training.labels[row]]
            current = self.detector.extractor.extract_features([path] * bool(path), [name])[0][name]
            is_same = len(current) and current[0] @ stored[row] >= _MIN_SAME_IMAGE_COSINE
            picture = self._load_thumbnail(path, _THUMBNAIL_SIZE) if is_same else None
            neighbours.append(Neighbour(path, label, cosine, picture))
        return tuple(neighbours)

    def _load_thumbnail(self, source: ImageSource, size: int) -> Image.Image:
        picture = decode_image(source, size=size, ranges=self.detector.pixel_ranges)
        picture.thumbnail((size, size))
        return picture


def detect_features(
    detector: Detector, embedding: Tensor, ranking: Sequence[int]
) -> tuple[Feature, ...]:
    """Test each phrase without its class's name, which would otherwise decide the outcome."""
    classes, training = detector.descriptions.classes, detector.get_images()
    pairs = [(x, phrase) for x in ranking[:_COMPARED_CLASS_COUNT] for phrase in classes[x].features]
    if detector.text_encoder is None or not pairs:
        return ()
    prompts = [f"a photo of something which has {phrase}" for _, phrase in pairs]
    texts, features = detector.text_encoder.encode_texts(prompts), []
    # The mean is subtracted because some images match every text better than others do.
    for (label, phrase), direction in zip(pairs, texts - texts.mean(0), strict=True):
        if label in ranking[:_SHOWN_CLASS_COUNT]:
            threshold, is_own = 0.0, training.labels == label
            if is_own.any() and not is_own.all():
                cosines = training.features["backbone.embedding"] @ direction
                own, others = cosines[is_own].mean().item(), cosines[~is_own].mean().item()
                threshold = (own + others) / 2 if own > others else 0.0
            is_present = bool(embedding @ direction > threshold)
            features.append(Feature(classes[label].name, phrase, is_present))
    return tuple(features)
