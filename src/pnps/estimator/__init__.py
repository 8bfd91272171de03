"""From `Features` and labels to a fitted scorer and its calibrator. It opens no file."""

from pnps.estimator.estimator import (
    CalibrationScores,
    CalibrationSet,
    Estimator,
    FitResult,
    fit_calibrator,
)
from pnps.estimator.settings import AutoSettings

__all__ = [
    "AutoSettings",
    "CalibrationScores",
    "CalibrationSet",
    "Estimator",
    "FitResult",
    "fit_calibrator",
]
