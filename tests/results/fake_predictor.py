"""A `Predictor` without a model, whose results follow from an image's mean colour."""

import os
from dataclasses import dataclass, field

import numpy as np

from pnps.images import PixelRanges, UnreadableImageError, decode_image
from pnps.results import Result, Results

REASON = "It is <b>redder</b> than the known images."


@dataclass
class FakePredictor:
    """Flags images whose mean red value is above 128. Their top left quadrant is anomalous."""

    detector_id: str = "0123456789abcdef"
    classes: tuple = ("+ve", "a <i>long</i> class name that needs two lines")
    calibration_group_count: int = 199
    has_anomaly_maps: bool = True
    false_alarm_rate: float = 0.05
    pixel_ranges: PixelRanges = field(default_factory=PixelRanges)

    def get_false_alarm_rate(self, false_alarm_rate=None):
        return false_alarm_rate or self.false_alarm_rate

    def threshold(self, rate=None):
        return 0.0

    def guarantees(self, rate=None):
        return True

    def predict(self, images, false_alarm_rate=None, **options):
        return Results(self.stream(images, false_alarm_rate, **options))

    def stream(
        self, images, false_alarm_rate=None, *, return_anomaly_maps=False, return_reasons=False
    ):
        for image in images:
            path = os.fspath(image) if isinstance(image, str | os.PathLike) else None
            try:
                score = float(np.asarray(decode_image(image))[..., 0].mean() - 128)
            except UnreadableImageError as error:
                yield Result(path, error=str(error))
                continue
            unknown, anomaly_map = score > 0, np.zeros((8, 8), np.float32)
            anomaly_map[:4, :4] = 2 * unknown
            yield Result(
                path,
                self.classes[unknown],
                0.75,
                unknown,
                score,
                0.005 if unknown else 0.6,
                anomaly_map=anomaly_map if return_anomaly_maps else None,
                reason=REASON if return_reasons and unknown else None,
            )
