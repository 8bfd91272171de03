"""The explanation of one result, and its text."""

import base64
import html
import io
import os
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL.Image import Image

from pnps.errors import PnpsError
from pnps.escaping import escape_control_characters
from pnps.results import Result
from pnps.results.reasons import describe_result
from pnps.storage import write_atomically

_MAX_SIGNALS = 6


@dataclass(frozen=True)
class Feature:
    """A phrase from a class's description, and whether the backbone detects it in the image."""

    label: str
    phrase: str
    present: bool


@dataclass(frozen=True)
class Neighbour:
    """A training image, and the cosine between its embedding and the explained image's."""

    path: str
    """Empty for an image that was passed in memory."""
    label: str
    similarity: float
    picture: Image | None
    """None if there is no file, or if the file now holds another image."""


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """Why one image got its result. Print it, `save` it, or end a notebook cell with it."""

    result: Result
    false_alarm_rate: float
    threshold: float
    known_scores: np.ndarray
    """The calibration scores that set `threshold`."""
    features: tuple[Feature, ...]
    """Those of the nearest class, followed by those of the runner-up."""
    signals: dict[str, float]
    """The terms of `ood_score`, largest first."""
    neighbours: tuple[Neighbour, ...]
    maps: dict[str, np.ndarray]
    """The `anomaly` map, or Grad-CAM for `all`, `positive` and `negative` prompts, or nothing."""
    picture: Image
    """The part of the image that the maps cover."""

    def __repr__(self) -> str:
        return self.text

    @property
    def text(self) -> str:
        """The explanation as lines of plain text."""
        lines = self.format_summary()
        for heading, rows in self.format_features().items():
            lines += ["", heading, *(f"  {word:5}  {phrase}" for word, phrase in rows)]
        lines += ["", "Signals (plus pushes towards unknown)"] * bool(self.signals)
        lines += [f"  {value:+7.2f}  {name}" for name, value in self.summarise_signals().items()]
        lines += ["", "Most similar training images"] * bool(self.neighbours)
        for item in self.neighbours:
            note = "" if item.picture else " (moved or changed)" if item.path else "(in memory)"
            lines.append(f"  {item.similarity:.2f}  {item.label}  {item.path}{note}")
        return "\n".join(map(escape_control_characters, lines))

    def format_summary(self) -> list[str]:
        """Return the headline, the reason, the score's comparison and the threshold's rule."""
        result, score, threshold = self.result, self.result.ood_score or 0.0, self.threshold
        digits = next((n for n in range(2, 9) if round(score, n) != round(threshold, n)), 2)
        return [
            f"Unknown. The nearest known class is {result.label}."
            if result.unknown
            else f"Known: {result.label}, with confidence {result.confidence:.0%}.",
            describe_result(result, self.signals),
            f"Its score, {score:.{digits}f}, is {'above' if result.unknown else 'not above'} "
            f"the threshold, {threshold:.{digits}f}.",
            "That threshold is a default rule: too few known images calibrate it."
            if result.p_value is None
            else f"The detector flags the top {100 * self.false_alarm_rate:g}% of known images.",
        ]

    def format_features(self) -> dict[str, list[tuple[str, str]]]:
        """Return ("has" or "lacks", phrase) rows under a heading for each class."""
        return {
            f"Features of {label}{'' if label == self.result.label else ', the runner-up'}": [
                ("has" if item.present else "lacks", item.phrase) for item in features
            ]
            for label, features in groupby(self.features, lambda item: item.label)
        }

    def summarise_signals(self) -> dict[str, float]:
        """Return the signals of largest magnitude, and the sum of the others."""
        signals = self.signals
        if len(weak := sorted(signals, key=lambda name: -abs(signals[name]))[_MAX_SIGNALS:]) < 2:
            return signals
        strong = {name: value for name, value in signals.items() if name not in weak}
        return strong | {f"the other {len(weak)}": sum(signals[name] for name in weak)}

    def draw(self) -> Image:
        """Return the explanation as an RGB image."""
        from pnps.explain.figure import draw_explanation

        return draw_explanation(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the figure.

        Args:
            path: A file name that ends in .png.

        Raises:
            PnpsError: `path` has another suffix, is an image in the figure, or is not writable.
        """
        if (target := Path(path)).suffix.lower() != ".png":
            raise PnpsError(f"The figure is a PNG file, and the path is {path}. End it with .png.")
        shown_paths = filter(None, [self.result.path, *(item.path for item in self.neighbours)])
        if any(Path(other).resolve() == target.resolve() for other in shown_paths):
            raise PnpsError(f"{path} is one of the images in the figure. Choose another path.")
        try:
            with write_atomically(target) as temporary_path:
                self.draw().save(temporary_path, "PNG")
        except OSError as error:
            raise PnpsError(
                f"{path} cannot be written ({error.strerror}). Choose another path."
            ) from None

    def _repr_html_(self) -> str:
        self.draw().save(buffer := io.BytesIO(), "JPEG", quality=90, subsampling=0)
        source = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        text = html.escape(self.text)
        return (
            f'<img src="{source}" alt="{text.splitlines()[0]}" style="width:100%;max-width:900px">'
            f"<details><summary>As text</summary><pre>{text}</pre></details>"
        )
