"""From a label, a confidence and an OOD score to a `Result`, for every `Predictor`."""

from collections.abc import Sequence
from functools import cache, partial
from numbers import Real

import numpy as np

from pnps.calibration.conformal import Calibrator
from pnps.errors import InvalidValueError
from pnps.results import Result


def validate_false_alarm_rate(false_alarm_rate: object) -> float:
    """Return `false_alarm_rate` as a float, or raise `PnpsError` unless it is in (0, 1)."""
    if isinstance(false_alarm_rate, Real) and 0 < (rate := float(false_alarm_rate)) < 1:
        return rate
    raise InvalidValueError(
        f"false_alarm_rate={false_alarm_rate!r} is out of range. Give a number between 0 and 1, "
        "such as 0.05 for 5%."
    )


class ResultBuilder:
    """Applies a calibrator at one false-alarm rate."""

    def __init__(self, classes: Sequence[str], calibrator: Calibrator, rate: float) -> None:
        self.classes, self.calibrator, self.rate = classes, calibrator, rate
        self._get_threshold = cache(partial(calibrator.get_threshold, rate))

    def build_result(self, path: str | None, label: int, confidence: float, score: float) -> Result:
        """Return the result of an image whose predicted class has the index `label`."""
        p_value = float(self.calibrator.compute_p_values(np.asarray(score), self.rate, label))
        return Result(
            path=path,
            label=self.classes[label],
            confidence=confidence,
            unknown=score > self._get_threshold(label),
            ood_score=score,
            p_value=None if np.isnan(p_value) else p_value,
        )
