"""The result for one image, and a list of results."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np

from pnps.errors import PnpsError

COLUMNS = ("path", "label", "confidence", "unknown", "ood_score", "p_value", "error")
"""The fields of `Result` that every output format has, in order."""


@dataclass(frozen=True, slots=True)
class Result:
    """The prediction for one image, or the error that prevented it."""

    path: str | None = None
    """None for an in-memory image."""
    label: str | None = None
    """The nearest known class, also for a flagged image."""
    confidence: float | None = None
    """The label's probability among the known classes."""
    unknown: bool = True
    """True for a flagged image, and for an unreadable one, so that a check of it fails closed."""
    ood_score: float | None = None
    """Higher means more likely out of distribution."""
    p_value: float | None = None
    """The fraction of known images that score as high. None if the rate is not guaranteed."""
    error: str | None = None
    """Why the image is unreadable. None for a readable image."""
    anomaly_map: np.ndarray | None = field(default=None, compare=False, repr=False, kw_only=True)
    """float32 (height, width), over the whole upright image. Normal regions are below 1."""
    reason: str | None = field(default=None, compare=False, kw_only=True)
    """A sentence that explains the result."""

    def __post_init__(self) -> None:
        if self.error is not None:
            object.__setattr__(self, "unknown", True)


class Results(list[Result]):
    """A list of results, in input order."""

    def to_dataframe(self) -> Any:
        """Convert the results to a table.

        Returns:
            A pandas DataFrame with the columns of `pnps score`. `unknown` is True where `error`
            is set.

        Raises:
            PnpsError: pandas is not installed.
        """
        try:
            import pandas
        except ImportError:
            raise PnpsError("to_dataframe requires pandas: run pip install pandas.") from None
        float_types = dict.fromkeys(["confidence", "ood_score", "p_value"], "float64")
        frame = pandas.DataFrame(map(attrgetter(*COLUMNS), self), columns=list(COLUMNS))
        return frame.astype(float_types | {"unknown": "boolean"})
