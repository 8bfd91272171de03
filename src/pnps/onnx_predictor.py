"""The `Predictor` for a file that `pnps export` wrote. It imports no torch."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from pnps.calibration import ConformalCalibrator, ResultBuilder, validate_false_alarm_rate
from pnps.errors import PnpsError, require_extra
from pnps.images import PixelRanges, UnreadableImageError, decode_image, iterate_images, read_bytes
from pnps.images.decoding import copy_source, read_image_size
from pnps.images.pixels import apply_preprocessing
from pnps.images.remote import prefetch_downloads
from pnps.results import Result, Results
from pnps.results.overlay import resize_anomaly_map
from pnps.results.reasons import describe_result

EXPORT_VERSION = 1
_MAX_WORKERS = 16


def create_session(model: str | bytes, purpose: str) -> Any:
    """Return a session that runs `model`, a path or its content, on the calling thread."""
    require_extra("export", purpose, "onnxruntime")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it during the import.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


class OnnxPredictor:
    """`OnnxPredictor(path)` scores images with an export. An invalid file raises `PnpsError`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            self._session = create_session(os.fspath(path), "Running an ONNX file")
            entries = self._session.get_modelmeta().custom_metadata_map
            if (version := entries.get("export_version")) != str(EXPORT_VERSION):
                raise ValueError(f"its export_version is {version}, expected {EXPORT_VERSION}")
            self._metadata = metadata = {key: json.loads(value) for key, value in entries.items()}
            self.classes, self.detector_id = tuple(metadata["classes"]), metadata["detector_id"]
            self.calibrator = ConformalCalibrator.from_json(metadata["calibrator"])
            self.pixel_ranges = PixelRanges(**metadata["pixel_ranges"])
        except PnpsError, MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
            cause = " ".join(str(error).rpartition(" : ")[2].split())
            raise PnpsError(
                f"{path} is not a readable export ({cause}). Write it with this version's "
                "`pnps export`."
            ) from error
        self._output_names = [output.name for output in self._session.get_outputs()]
        self.has_anomaly_maps = "anomaly_map" in self._output_names
        self.calibration_group_count = self.calibrator.group_count * self.calibrator.is_exact

    def get_false_alarm_rate(self, false_alarm_rate: float | None = None) -> float:
        """Validate and return `false_alarm_rate`, or return the rate chosen at `export`."""
        if false_alarm_rate is None:
            return self._metadata["false_alarm_rate"]
        return validate_false_alarm_rate(false_alarm_rate)

    def threshold(self, rate: float | None = None) -> float:
        """Return the `ood_score` above which an image is flagged."""
        return self.calibrator.get_threshold(self.get_false_alarm_rate(rate))

    def guarantees(self, rate: float | None = None) -> bool:
        """Return whether the calibration scores guarantee `rate`, or the export's own rate."""
        return self.calibrator.guarantees_rate(self.get_false_alarm_rate(rate))

    def predict(
        self, images: Any, false_alarm_rate: float | None = None, **options: bool
    ) -> Results:
        """Return the results of `stream` as a list. It is safe to call from several threads."""
        return Results(self.stream(images, false_alarm_rate, **options))

    def stream(
        self,
        images: Any,
        false_alarm_rate: float | None = None,
        *,
        return_anomaly_maps: bool = False,
        return_reasons: bool = False,
    ) -> Iterator[Result]:
        """Yield one result per image, in order and in constant memory. See `Detector.predict`."""
        rate, ranges = self.get_false_alarm_rate(false_alarm_rate), self.pixel_ranges
        builder, metadata = ResultBuilder(self.classes, self.calibrator, rate), self._metadata

        def score_image(source: Any) -> Result:
            path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
            try:
                if isinstance(source, UnreadableImageError):
                    raise source
                source = read_bytes(source) if path is not None else source
                image = decode_image(source, size=metadata["decode_size"], ranges=ranges)
            except UnreadableImageError as error:
                return Result(path, error=str(error))
            feed = {k: apply_preprocessing(image, v)[None] for k, v in metadata["inputs"].items()}
            outputs = dict(zip(self._output_names, self._session.run(None, feed), strict=True))
            row = (outputs[name].item() for name in ("label", "confidence", "ood_score"))
            result = builder.build_result(path, *row)
            if return_anomaly_maps and self.has_anomaly_maps:
                size = read_image_size(source, ranges) or image.size
                anomaly_map = resize_anomaly_map(outputs["anomaly_map"][0], size)
                result = replace(result, anomaly_map=anomaly_map)
            if return_reasons:
                values = outputs.get("contributions", [[]])[0]
                terms = zip(metadata["contributions"], values, strict=True)
                result = replace(result, reason=describe_result(result, dict(terms)))
            return result

        def map_sources(sources: Iterator[Any]) -> Iterator[Result]:
            worker_count = min(os.process_cpu_count() or 1, _MAX_WORKERS)
            with ThreadPoolExecutor(worker_count, "pnps") as executor:
                yield from executor.map(score_image, sources, buffersize=3 * worker_count)

        sources = (copy_source(source, ranges) for source in iterate_images(images))
        return map_sources(prefetch_downloads(sources, read_bytes))
