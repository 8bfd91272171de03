"""Groups of related images, folds, and the conformal threshold. This package imports no torch."""

from pnps.calibration.conformal import Calibrator, ConformalCalibrator, count_required_groups
from pnps.calibration.result_builder import ResultBuilder, validate_false_alarm_rate

__all__ = [
    "Calibrator",
    "ConformalCalibrator",
    "ResultBuilder",
    "count_required_groups",
    "validate_false_alarm_rate",
]
