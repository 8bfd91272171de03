"""One loaded predictor, with the state that a reload replaces along with it."""

import base64
import io
import threading
from collections.abc import Sequence
from dataclasses import replace

from PIL import Image
from starlette.datastructures import UploadFile

from pnps.escaping import escape_surrogates
from pnps.pages import render_page
from pnps.results import DriftMonitor, Predictor, Result
from pnps.results.overlay import decode_with_overlay
from pnps.results.writers import convert_to_row
from pnps.serve.schema import Row

DRIFT_WINDOW_SIZE = 1000
_MAX_OVERLAY_SIDE = 512
# Each request has a thread, and a decoded image can take hundreds of megabytes.
_overlay_semaphore = threading.Semaphore(2)


def render_index_page(deployment: Deployment | None) -> str:
    """Render the upload page. Without `deployment`, it asks for the token and reveals nothing."""
    return render_page("pnps.serve", "index", ["index.js"], served=True, deployment=deployment)


class Deployment:
    """A predictor that is ready for requests. A request uses one deployment from start to end."""

    def __init__(self, predictor: Predictor, false_alarm_rate: float | None) -> None:
        self.predictor, self.rate = predictor, predictor.get_false_alarm_rate(false_alarm_rate)
        # This loads the weights, so that a damaged detector fails here and not in a request.
        predictor.predict([Image.new("RGB", (8, 8))], self.rate)
        self.is_guaranteed = predictor.guarantees(self.rate)
        self.threshold = predictor.threshold(self.rate)
        self.drift_monitor = DriftMonitor(predictor, self.rate, DRIFT_WINDOW_SIZE)
        self.index_page = render_index_page(self)

    def score_files(
        self, files: Sequence[UploadFile], return_anomaly_maps: bool, return_reasons: bool
    ) -> tuple[list[Result], list[Row]]:
        """Return the results of `files`, without their anomaly maps, and the response's rows."""
        stream = self.predictor.stream(
            (upload.file.read() for upload in files),
            self.rate,
            return_anomaly_maps=return_anomaly_maps,
            return_reasons=return_reasons,
        )
        results, rows = [], []
        for upload, result in zip(files, stream, strict=True):
            results.append(replace(result, path=upload.filename, anomaly_map=None))
            row = convert_to_row(results[-1])
            if return_reasons:
                row["reason"] = result.reason and escape_surrogates(result.reason)
            if return_anomaly_maps:
                row["anomaly_overlay"] = self._encode_overlay(upload, result)
            rows.append(Row.model_validate(row))
        return results, rows

    def _encode_overlay(self, upload: UploadFile, result: Result) -> str | None:
        if result.anomaly_map is None:
            return None
        upload.file.seek(0)
        content, ranges = upload.file.read(), self.predictor.pixel_ranges
        with _overlay_semaphore:
            overlay = decode_with_overlay(content, result.anomaly_map, ranges, _MAX_OVERLAY_SIDE)
        overlay.save(buffer := io.BytesIO(), "JPEG", quality=85)
        return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
