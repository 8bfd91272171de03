"""The public class: encoders plus an estimator, saved and loaded."""

from pnps.detector.detector import Detector
from pnps.detector.evaluation import Evaluation, evaluate
from pnps.detector.settings import Settings
from pnps.detector.summary import Summary

__all__ = ["Detector", "Evaluation", "Settings", "Summary", "evaluate"]
