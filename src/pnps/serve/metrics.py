"""The Prometheus metrics of one application."""

import math
from collections.abc import Iterable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, generate_latest

from pnps.escaping import escape_surrogates
from pnps.results import Result
from pnps.results.drift import get_status
from pnps.serve.deployment import Deployment

_POSITIVE_BUCKETS = (0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 10, 30, 100)
_SCORE_BUCKETS = sorted([0, *_POSITIVE_BUCKETS, *(-bound for bound in _POSITIVE_BUCKETS)])
_P_VALUE_BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1)
_GAUGES = {
    "queued_requests": "Requests in progress.",
    "queued_images": "Images waiting or being scored.",
    "ood_threshold": "The ood_score above which an image is flagged.",
    "drift_window_images": "Readable images in the drift window.",
    "drift_detected": "1 if the drift window has more flags than false alarms explain.",
    "drift_p_value": "The p-value of the drift test.",
    "estimated_ood_fraction": "The estimated fraction of OOD images in the drift window.",
}


class Metrics:
    """The collectors, in a registry of their own so that a process can have several servers."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        options: dict[str, Any] = {"namespace": "pnps", "registry": self._registry}
        self._results = Counter("results", "Scored images.", ["label", "status"], **options)
        self._scores = Histogram("ood_score", "OOD scores.", buckets=_SCORE_BUCKETS, **options)
        self._p_values = Histogram("p_value", "P-values.", buckets=_P_VALUE_BUCKETS, **options)
        self._detector = Info("detector", "The detector in use.", **options)
        self._gauges = {name: Gauge(name, text, **options) for name, text in _GAUGES.items()}
        self.latency = Histogram(
            "request_duration_seconds", "The duration of /predict.", ["status_code"], **options
        )
        self.reloads = Counter("reloads", "Reload attempts.", ["outcome"], **options)
        for outcome in ("success", "failure"):  # An alert on increase() needs the initial zero.
            self.reloads.labels(outcome)

    def record_results(self, results: Iterable[Result]) -> None:
        """Count `results`, and add their scores and p-values to the histograms."""
        for result in results:
            self._results.labels(escape_surrogates(result.label or ""), get_status(result)).inc()
            if result.ood_score is not None:
                self._scores.observe(result.ood_score)
            if result.p_value is not None:
                self._p_values.observe(result.p_value)

    def render_text(self, deployment: Deployment, request_count: int, image_count: int) -> bytes:
        """Return the text exposition, given the number of queued requests and images."""
        statistics = deployment.drift_monitor.compute_statistics()
        self._detector.info({"detector_id": statistics.detector_id})
        values = {
            "queued_requests": request_count,
            "queued_images": image_count,
            "ood_threshold": deployment.threshold,
            "drift_window_images": statistics.known_count + statistics.unknown_count,
            "drift_detected": statistics.drift_detected,
            "drift_p_value": statistics.drift_p_value,
            "estimated_ood_fraction": statistics.estimated_ood_fraction,
        }
        for name, value in values.items():
            self._gauges[name].set(math.nan if value is None else value)
        return generate_latest(self._registry)
