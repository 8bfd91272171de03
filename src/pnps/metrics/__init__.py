"""Detection metrics and confidence intervals."""

from pnps.metrics.detection import (
    DetectionMetrics,
    average_metrics,
    compute_detection_metrics,
    compute_roc_curve,
    compute_wilson_interval,
)

__all__ = [
    "DetectionMetrics",
    "average_metrics",
    "compute_detection_metrics",
    "compute_roc_curve",
    "compute_wilson_interval",
]
