"""`Result`, its writers, the drift test and the `Predictor` protocol. No torch is imported."""

from pnps.results.drift import DriftMonitor, Statistics, compute_drift_limit, estimate_ood_fraction
from pnps.results.overlay import render_overlay
from pnps.results.predictor import Predictor
from pnps.results.result import COLUMNS, Result, Results

__all__ = [
    "COLUMNS",
    "DriftMonitor",
    "Predictor",
    "Result",
    "Results",
    "Statistics",
    "compute_drift_limit",
    "estimate_ood_fraction",
    "render_overlay",
]
