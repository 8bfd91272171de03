"""Draw an explanation. Coordinates are hundredths of an inch from the top left corner."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from pnps.escaping import escape_control_characters
from pnps.results.overlay import render_overlay

if TYPE_CHECKING:
    from pnps.explain.explanation import Explanation

_KNOWN_COLOUR, _UNKNOWN_COLOUR, _GREY = "#17785a", "#c2410c", "#5f6b7c"
_WIDTH, _MARGIN, _ROW_HEIGHT = 1000, 32, 22


def draw_explanation(explanation: Explanation) -> Image.Image:
    """Return the summary, the maps, the features, the signals and the neighbours as one image."""
    rows = [
        row
        for heading, features in explanation.format_features().items()
        for row in [(heading, None), *features]
    ]
    signals, neighbours = explanation.summarise_signals(), explanation.neighbours
    neighbours_top = 490 + _ROW_HEIGHT * max(len(rows), len(signals) + 1)
    height = neighbours_top + 205 * bool(neighbours)
    figure = Figure((_WIDTH / 100, height / 100), dpi=150, facecolor="white")

    def add_text(x: float, y: float, text: str, max_length: int, **style: Any) -> None:
        text = escape_control_characters(text)
        text = text if len(text) <= max_length else f"{text[: max_length - 1]}…"
        style.setdefault("size", 9.5)
        figure.text(x / _WIDTH, 1 - y / height, text, parse_math=False, **style)

    def add_axes(x: float, y: float, width: float, axes_height: float) -> Axes:
        box = x / _WIDTH, 1 - (y + axes_height) / height, width / _WIDTH, axes_height / height
        return figure.add_axes(box, frameon=False, xticks=[], yticks=[])

    colour = _UNKNOWN_COLOUR if explanation.result.unknown else _KNOWN_COLOUR
    headline, reason, *details = explanation.format_summary()
    add_text(_MARGIN, 50, headline, 66, size=16, weight="bold", color=colour)
    add_text(_MARGIN, 82, reason, 152, size=8.5)
    for index, line in enumerate(details):
        add_text(_MARGIN, 112 + _ROW_HEIGHT * index, line, 90)
    _draw_scores(add_axes(700, 112, 240, 36), explanation, colour)
    for index, (title, picture) in enumerate(_render_panels(explanation).items()):
        add_text(_MARGIN + 237 * index, 190, title, 28, weight="bold")
        add_axes(_MARGIN + 237 * index, 200, 225, 225).imshow(picture)
    for index, (word, phrase) in enumerate(rows):
        y = 465 + _ROW_HEIGHT * index
        add_text(_MARGIN, y, word, 52, weight="normal" if phrase else "bold")
        add_text(_MARGIN + 50, y, phrase or "", 54, color=_GREY if word == "lacks" else "black")
    if signals:
        left = 506 if rows else _MARGIN
        add_text(left, 465, "Signals (plus pushes towards unknown)", 60, weight="bold")
        _draw_signals(add_axes(left + 190, 472, 270, _ROW_HEIGHT * len(signals)), signals)
    if neighbours:
        add_text(_MARGIN, neighbours_top, "Most similar training images", 60, weight="bold")
    for index, item in enumerate(neighbours):
        x, y = _MARGIN + 158 * index, neighbours_top + 10
        add_axes(x, y, 146, 146).imshow(item.picture or Image.new("RGB", (1, 1), "#e9edf2"))
        add_text(x + 45, y + 78, "" if item.picture else "no file", 10, color=_GREY)
        add_text(x, y + 164, f"{item.similarity:.2f}  {item.label}", 21)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    return Image.frombytes("RGBA", size, pixels).convert("RGB")


def render_heatmap(picture: Image.Image, heatmap: np.ndarray) -> Image.Image:
    """Blend the grey `picture` with `heatmap`, from 0 to 1, whose colours rise in lightness."""
    levels = np.array(Image.fromarray(heatmap).resize(picture.size)).clip(0, 1)
    opacity, grey = (0.3 + 0.4 * levels)[..., None], np.array(picture.convert("L"))[..., None]
    colours = 255 * colormaps["inferno"](levels)[..., :3]
    return Image.fromarray((opacity * colours + (1 - opacity) * 0.8 * grey).astype(np.uint8))


def _render_panels(explanation: Explanation) -> dict[str, Image.Image]:
    panels = {"The image": (picture := explanation.picture)}
    for name, values in explanation.maps.items():
        if name == "anomaly":
            panels["Where it is anomalous"] = render_overlay(picture, values)
        else:
            panels[f"Match to {name} prompts"] = render_heatmap(picture, values)
    return panels


def _draw_scores(axes: Axes, explanation: Explanation, colour: str) -> None:
    """Draw the calibration scores' histogram, with the threshold and this image's score."""
    score, threshold = explanation.result.ood_score or 0.0, explanation.threshold
    edges = np.histogram_bin_edges([score, threshold, *explanation.known_scores], 36)
    axes.stairs(np.histogram(explanation.known_scores, edges)[0], edges, fill=True, color="#b4bfcd")
    axes.axvline(threshold, color="black", linewidth=0.8)
    style: Any = {"transform": axes.get_xaxis_transform(), "color": colour, "clip_on": False}
    axes.plot(score, 0, "o", **style)
    axes.text(score, -0.5, "this image", ha="center", size=7.5, **style)
    axes.text(threshold, 1.1, "threshold", ha="center", size=7.5, **style | {"color": _GREY})


def _draw_signals(axes: Axes, signals: dict[str, float]) -> None:
    values, rows = list(signals.values()), -np.arange(len(signals))
    colours = [_UNKNOWN_COLOUR if value > 0 else _KNOWN_COLOUR for value in values]
    axes.bar_label(axes.barh(rows, values, 0.6, color=colours), fmt="%+.2f", padding=3, size=8.5)
    axes.set_yticks(rows, list(signals), size=9.5, parse_math=False)
    axes.tick_params(length=0)
    axes.axvline(0, color=_GREY, linewidth=0.6)
    limit = 1.6 * max(map(abs, values))
    axes.set(xlim=(-limit, limit), ylim=(0.5 - len(values), 0.5))
