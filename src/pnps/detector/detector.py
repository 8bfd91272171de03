"""The public class."""

import logging
import os
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import numpy as np

from pnps.calibration import ConformalCalibrator, validate_false_alarm_rate
from pnps.detector import editing, serialization
from pnps.detector.adapting import adapt_state
from pnps.detector.fitting import FitInputs, build_extractor, fit_state
from pnps.detector.image_set import ImageSet
from pnps.detector.learning import get_base_scorer, get_text_encoder
from pnps.detector.migration import migrate_format_1
from pnps.detector.prediction import PredictionRunner
from pnps.detector.settings import Settings
from pnps.detector.state import DetectorState
from pnps.detector.summary import HistoryEntry, Summary
from pnps.encoders import Device, Embedder, FeatureExtractor
from pnps.errors import PnpsError
from pnps.features import ComponentState, Encoder, Features, Scorer, TextEncoder
from pnps.images import (
    LabelledImages,
    PixelRanges,
    collect_images,
    iterate_images,
    load_labelled_images,
)
from pnps.images.finding import exists
from pnps.manifest import translate_read_errors
from pnps.progress import track_progress
from pnps.prompts import Descriptions
from pnps.results import Result, Results
from pnps.scorers.pipeline import ScorerPipeline, score_features

type PathLike = str | os.PathLike[str]

_logger = logging.getLogger(__name__)


class Detector:
    """Predicts an image's class, or flags it as out of distribution (OOD).

    Create one with `fit` or `load`. Wherever a method takes images, it takes paths, directories,
    label files, bytes, PIL images, arrays, tensors, datasets, DataFrames and (image, label) pairs.
    A method that changes the detector does so in memory: call `save` afterwards. If it raises, the
    detector is unchanged.
    """

    def __init__(self, state: DetectorState, device: Device = "auto") -> None:
        self._device = device
        self._runner = PredictionRunner(state, build_extractor(state, device))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_detector, (self._state.to_component(), self._device)

    @classmethod
    def fit(
        cls,
        train: Any = None,
        labels: Any = None,
        groups: Any = None,
        *,
        classes: PathLike | Sequence[str] | None = None,
        descriptions: PathLike | Descriptions | None = None,
        llm: str | None = None,
        context: str | None = None,
        outliers: Any = None,
        calibration: Any = None,
        unlabelled: Any = None,
        classifier: Any = None,
        transform: Any = None,
        class_names: PathLike | Sequence[str] | None = None,
        encoder: Encoder | None = None,
        scorer: Scorer | None = None,
        settings: Settings | None = None,
        embedder: Embedder | None = None,
        **changes: Any,
    ) -> Self:
        """Fit a detector on labelled images, or on class names alone.

        Args:
            train: A directory per class, a label file, a dataset, a DataFrame, or images.
            labels: One label per image, or the name of the label column.
            groups: The video, visit or patient of each image, or the name of that column.
            classes: Class names, or a file of them, in place of `train`.
            descriptions: A file from `pnps describe`.
            llm: "PROVIDER/MODEL" of an LLM that describes the classes.
            context: What the images are, for the LLM.
            outliers: Examples of OOD images.
            calibration: Further known images, which set the threshold.
            unlabelled: Images for `adapt_to_images`, which runs after the fit.
            classifier: A trained module, or the name or directory of a timm or `transformers`
                classifier. The detector keeps its predicted labels.
            transform: The classifier's evaluation transform.
            class_names: The classes, in the order of the classifier's logits or integer labels.
            encoder: An instance of a registered `Encoder`, in place of the backbone.
            scorer: An unfitted instance of a registered `Scorer`, in place of the method.
            settings: The settings to start from.
            embedder: `pnps.distributed.embedder(cluster)`, to embed `train` on Ray.
            **changes: Fields of `Settings`, such as `false_alarm_rate`.

        Returns:
            The fitted detector. Its `summary` lists unreadable images and suspect labels.

        Raises:
            PnpsError: An input or a setting is invalid.
        """
        if train is None and "images" in changes:
            train = changes.pop("images")
        settings = (settings or Settings()).changed(**changes)
        outlier_images, calibration_images, unlabelled_images = (
            None if _is_empty(images) else collect_images(images, held_out=True)
            for images in (outliers, calibration, unlabelled)
        )
        models = classifier, transform, class_names, encoder, scorer, embedder
        inputs = FitInputs(train, labels, groups, classes, descriptions, llm, context, *models)
        state = fit_state(inputs, settings, outlier_images, calibration_images)
        detector = cls(state, settings.device)
        if unlabelled_images is not None:
            adapted = adapt_state(state, detector.extractor, unlabelled_images)
            state = adapted.update_summary(skipped=state.summary.skipped | adapted.summary.skipped)
        return detector._replace_state(state)

    @classmethod
    def load(
        cls, folder: PathLike, *, device: Device = "auto", backbone: PathLike | None = None
    ) -> Self:
        """Open a saved detector of any released format.

        Args:
            folder: The detector's directory.
            device: Where to encode images.
            backbone: The new directory of a local backbone that has moved.

        Raises:
            PnpsError: The directory holds no detector, or a damaged or newer one.
        """
        directory, moved = Path(folder), None if backbone is None else os.fspath(backbone)
        with translate_read_errors(directory):
            manifest, tensors = serialization.read_detector(directory)
            if manifest["version"] == 1:
                return cls(migrate_format_1(manifest, tensors, directory, moved), device)
            component = serialization.unflatten_state(manifest["detector"], tensors)
            state = DetectorState.from_component(component, moved)
            vars(state)["detector_id"] = manifest["detector_id"]  # The checksums have covered it.
        return cls(state, device)

    def save(self, folder: PathLike) -> None:
        """Write the detector atomically.

        Args:
            folder: A new directory, or another detector's. If that one has changes that this one
                lacks, it is first copied to a backup beside it.

        Raises:
            PnpsError: The directory holds something else, or cannot be written.
        """
        serialization.write_detector(self._state.to_component(), self.detector_id, Path(folder))

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the logits."""
        return self._state.classes

    @property
    def detector_id(self) -> str:
        """A hash of everything that determines a result."""
        return self._state.detector_id

    @property
    def settings(self) -> Settings:
        """The resolved settings."""
        return self._state.settings

    @property
    def summary(self) -> Summary:
        """The statistics of the latest fit, with its suspect labels and skipped files."""
        return self._state.summary

    @property
    def history(self) -> tuple[HistoryEntry, ...]:
        """The operations that produced the detector, oldest first."""
        return self._state.history

    @property
    def descriptions(self) -> Descriptions:
        """Each class's name, words and visual features."""
        return self._state.descriptions

    @property
    def extractor(self) -> FeatureExtractor:
        """The encoders, with their cache and device."""
        return self._runner.extractor

    @property
    def text_encoder(self) -> TextEncoder | None:
        """The first backbone, if it encodes texts."""
        return get_text_encoder(self._state)

    @property
    def scorer(self) -> ScorerPipeline:
        """The module from the encoders' features to class logits and OOD scores, on the CPU."""
        return self._state.scorer

    @property
    def base_scorer(self) -> Any:
        """The ensemble or the paper's scorer within `scorer`."""
        return get_base_scorer(self._state)

    @property
    def calibrator(self) -> ConformalCalibrator:
        """The calibration scores and the threshold rule."""
        return self._state.calibrator

    @property
    def calibration_group_count(self) -> int:
        """The number of independent groups of images that guarantee the false-alarm rate."""
        return self.calibrator.group_count * self.calibrator.is_exact

    @property
    def pixel_ranges(self) -> PixelRanges:
        """The ranges with which images of more than 8 bits are decoded."""
        return self._state.pixel_ranges

    @property
    def has_anomaly_maps(self) -> bool:
        """Whether `return_anomaly_maps=True` fills `Result.anomaly_map`."""
        return self.scorer.has_anomaly_maps

    def get_images(self, kind: str = "training") -> ImageSet:
        """Return the stored "training", "outliers", "calibration" or "unlabelled" images."""
        return getattr(self._state, kind)

    def get_false_alarm_rate(self, false_alarm_rate: float | None = None) -> float:
        """Validate and return `false_alarm_rate`, or return the rate chosen at `fit`."""
        if false_alarm_rate is None:
            return self.settings.false_alarm_rate
        return validate_false_alarm_rate(false_alarm_rate)

    def threshold(self, rate: float | None = None, label: str | None = None) -> float:
        """Return the `ood_score` above which an image is flagged.

        Args:
            rate: A false-alarm rate in place of the detector's own.
            label: The predicted class, which matters with class-conditional calibration.
        """
        index = None if label is None else editing.get_class_index(self._state, label)
        return self.calibrator.get_threshold(self.get_false_alarm_rate(rate), index)

    def guarantees(self, rate: float | None = None) -> bool:
        """Return whether the calibration scores guarantee `rate`, or the detector's own rate."""
        return self.calibrator.guarantees_rate(self.get_false_alarm_rate(rate))

    def predict(
        self,
        images: Any,
        false_alarm_rate: float | None = None,
        *,
        return_anomaly_maps: bool = False,
        return_reasons: bool = False,
    ) -> Results:
        """Score images. It is safe to call from several threads.

        Args:
            images: One image, or any number.
            false_alarm_rate: A rate in place of the detector's own.
            return_anomaly_maps: Whether to fill `Result.anomaly_map`, if the detector has maps.
            return_reasons: Whether to fill `Result.reason`.

        Returns:
            One result per image, in order. An unreadable image has `error` and `unknown` set.

        Raises:
            PnpsError: `images` has an unsupported type, or the rate is invalid.
        """
        options = {"return_anomaly_maps": return_anomaly_maps, "return_reasons": return_reasons}
        return Results(self.stream(images, false_alarm_rate, **options))

    def stream(
        self,
        images: Any,
        false_alarm_rate: float | None = None,
        *,
        return_anomaly_maps: bool = False,
        return_reasons: bool = False,
    ) -> Iterator[Result]:
        """Yield the results of `predict`, with the same arguments, in constant memory."""
        rate = self.get_false_alarm_rate(false_alarm_rate)
        return self._runner.stream_results(images, rate, return_reasons, return_anomaly_maps)

    def predict_features(
        self, features: Features, paths: Sequence[str | None], false_alarm_rate: float | None = None
    ) -> Results:
        """Return the results for the `scorer.required_features` of the images at `paths`."""
        output, rate = (
            score_features(self.scorer, features),
            self.get_false_alarm_rate(false_alarm_rate),
        )
        return self._runner.build_results(list(paths), output, rate)

    def embed_images(self, images: Any) -> np.ndarray:
        """Compute embeddings, for tools such as cleanlab and FiftyOne.

        Args:
            images: One image, or any number.

        Returns:
            A float32 array with one row per image: the backbones' embeddings, concatenated, or
            the classifier's if there is no backbone.

        Raises:
            PnpsError: An image is unreadable.
        """
        names = [name for name in self.extractor.encoders if name.startswith("backbone")]
        names = [f"{name}.embedding" for name in names or ["classifier"]]
        outcomes, rows = self.extractor.encode_sources(iterate_images(images), names), []
        for index, outcome in enumerate(track_progress(outcomes, "Embedding images", None)):
            if isinstance(outcome, Exception):
                raise PnpsError(f"The image at index {index} is unreadable ({outcome}). Remove it.")
            rows.append(np.concatenate([outcome.arrays[name] for name in names]))
        if not rows:
            raise PnpsError("images is empty. Pass at least one image.")
        return np.stack(rows)

    def calibrate(self, paths: Any, groups: Any = None) -> Self:
        """Set the threshold from known images that were not in training.

        Args:
            paths: The images, which replace earlier calibration images. They need no labels.
            groups: The video, visit or patient of each image.

        Returns:
            This detector.

        Raises:
            PnpsError: The images are training images, or too few to replace the current scores.
        """
        images = collect_images(paths, groups, held_out=True)
        return self._replace_state(editing.calibrate_state(self._state, self.extractor, images))

    def add(
        self, name: str | Any = None, paths: Any = None, *, labels: Any = None, groups: Any = None
    ) -> Self:
        """Add new classes, or more images of known ones. A known image is relabelled.

        Args:
            name: The class of all `paths`. Without it, the images carry labels as for `fit`, and
                those with an empty label are skipped.
            paths: The images. A new class may have none.
            labels: Without `name`: one label per image, or a label file or a directory per class.
            groups: The video, visit or patient of each image.

        Returns:
            This detector.

        Raises:
            PnpsError: A name or an input is invalid.
        """
        if isinstance(name, str):
            images = LabelledImages(()) if _is_empty(paths) else collect_images(paths, groups)
            columns = (
                (0,) * len(images.sources),
                (name,),
                images.groups,
                images.skipped,
                images.paths,
            )
            images = LabelledImages(images.sources, *columns)
        else:
            given = [value for value in (name, paths, labels) if value is not None]
            if len(given) not in (1, 2):
                raise PnpsError(
                    "add needs a class name and its images, or labelled images. Pass one of those."
                )
            images = load_labelled_images(
                given[0], (*given, None)[1], groups, skip_empty_labels=True
            )
            images = editing.resolve_integer_labels(self._state, images)
        return self._replace_state(editing.add_images(self._state, self.extractor, images))

    def remove_class(self, name: str) -> Self:
        """Remove a class, with its training images and the calibration images predicted as it.

        Returns:
            This detector.

        Raises:
            PnpsError: There is no such class, or no other.
        """
        return self._replace_state(editing.remove_class(self._state, self.extractor, name))

    def remove_images(self, images: Any) -> Self:
        """Remove training, outlier, calibration or unlabelled images.

        Args:
            images: They are matched by content or by path, so the files need not exist any more.

        Returns:
            This detector.

        Raises:
            PnpsError: The detector has none of the images, or a class would have none left.
        """
        items = [images] if isinstance(images, str | os.PathLike) else images
        paths: list[str] = []
        if isinstance(items, list | tuple):
            paths = [os.fspath(item) for item in items if isinstance(item, str | os.PathLike)]
            items = [
                x for x in items if not isinstance(x, str | os.PathLike) or exists(os.fspath(x))
            ]
        collected = None if _is_empty(items) else collect_images(items)
        return self._replace_state(
            editing.remove_images(self._state, self.extractor, collected, paths)
        )

    def rename_class(self, old_name: str, new_name: str) -> Self:
        """Rename a class. No prediction changes.

        Returns:
            This detector.

        Raises:
            PnpsError: `old_name` is not a class, or `new_name` is another class.
        """
        return self._replace_state(editing.rename_class(self._state, old_name, new_name))

    def adapt_to_images(self, images: Any) -> Self:
        """Learn from unlabelled images, known and OOD mixed in any proportion.

        Args:
            images: The unlabelled images. A bounded sample is kept with those of earlier calls.

        Returns:
            This detector. `summary.adaptation` has the estimated OOD fraction, and says whether
            the detector changed.

        Raises:
            PnpsError: There are fewer than 10 readable images that the detector has not seen.
        """
        pool = collect_images(images, held_out=True)
        return self._replace_state(adapt_state(self._state, self.extractor, pool))

    def discover_classes(self, images: Any, **options: Any) -> Any:
        """Cluster the flagged images, and suggest a name for each cluster.

        The arguments and the result are those of `pnps.discovery.discover_classes`.
        """
        return import_module("pnps.discovery").discover_classes(self, images, **options)

    @property
    def _state(self) -> DetectorState:
        return self._runner.state

    def _replace_state(self, state: DetectorState) -> Self:
        if skipped := state.summary.skipped:
            examples = "; ".join(f"{path}: {cause}" for path, cause in list(skipped.items())[:20])
            more = "; see summary.skipped" * (len(skipped) > 20)
            _logger.warning(
                "Skipped %d images: %s%s.", len(skipped), examples, more, extra={"skipped": skipped}
            )
        self._runner = PredictionRunner(state, self.extractor)
        return self


def _is_empty(images: Any) -> bool:
    return images is None or (isinstance(images, list | tuple) and not images)


def _unpickle_detector(component: ComponentState, device: Device) -> Detector:
    return Detector(DetectorState.from_component(component), device)
