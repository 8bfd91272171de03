"""The protocol of everything that maps images to results."""

from collections.abc import Iterator
from typing import Any, Protocol

from pnps.images import PixelRanges
from pnps.results.result import Result, Results


class Predictor(Protocol):
    """Maps images to results. A `false_alarm_rate` of None selects the rate chosen at `fit`."""

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the logits."""

    @property
    def detector_id(self) -> str:
        """A hash of the detector's content."""

    @property
    def calibration_group_count(self) -> int:
        """The number of independent groups of images in the calibration set."""

    @property
    def has_anomaly_maps(self) -> bool:
        """Whether `return_anomaly_maps=True` fills `Result.anomaly_map`."""

    @property
    def pixel_ranges(self) -> PixelRanges:
        """The ranges with which images of more than 8 bits are decoded."""

    def get_false_alarm_rate(self, false_alarm_rate: float | None = None) -> float:
        """Validate and return `false_alarm_rate`, or return the rate chosen at `fit`."""

    def threshold(self, rate: float | None = None) -> float:
        """Return the `ood_score` above which an image is flagged."""

    def guarantees(self, rate: float | None = None) -> bool:
        """Return whether there are enough calibration groups for `rate`."""

    def predict(
        self,
        images: Any,
        false_alarm_rate: float | None = None,
        *,
        return_anomaly_maps: bool = False,
        return_reasons: bool = False,
    ) -> Results:
        """Return one result for each image, in input order. It is thread-safe.

        The keywords request `Result.anomaly_map` and `Result.reason`. A predictor that cannot
        compute one of them leaves it None.
        """

    def stream(
        self,
        images: Any,
        false_alarm_rate: float | None = None,
        *,
        return_anomaly_maps: bool = False,
        return_reasons: bool = False,
    ) -> Iterator[Result]:
        """Yield the results of `predict` one at a time, in constant memory."""
