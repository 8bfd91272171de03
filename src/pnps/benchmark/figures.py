"""The paper's figures, drawn with matplotlib."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from pnps import prompts
from pnps.benchmark.methods.detectors import fit_detector
from pnps.benchmark.rows import Row
from pnps.benchmark.runs import Run
from pnps.benchmark.task import MEAN
from pnps.escaping import escape_control_characters
from pnps.storage import write_atomically

_COLORS = {"plain": "#7f7f7f", "positive": "#0072b2", "negative": "#d55e00"}
_STYLE: Any = {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}
_STYLE |= {"font.size": 9, "text.parse_math": False}  # A class name may contain a dollar sign.
_MAX_CLASSES, _MAX_IMAGES_PER_CLASS, _MAX_NEGATIVE_PROMPTS = 10, 40, 4


def draw_figures(directory: Path, rows: Sequence[Row], runs: Sequence[Run]) -> None:
    """Write `TASK-NAME.png` for each study that has figures."""
    first_runs = {(run.task.name, run.entry.study): run for run in reversed(runs)}
    for (task, study), run in first_runs.items():
        means = [
            row for row in rows if (row["task"], row["study"], row["set"]) == (task, study, MEAN)
        ]
        if study == "ablation":
            _draw_ablation(directory, task, means)
        elif study in ("features", "shots"):
            _draw_curves(directory, task, study, means)
        elif study == "prompts":
            trial, labels = run.create_trial(), torch.tensor(run.true_labels)
            detector, vectors = fit_detector(trial), trial.images.vectors[: len(labels)]
            _draw_match(directory, run, detector, vectors, labels)
            _draw_tsne(directory, run, detector.base_scorer, vectors, labels)


def compute_mean_cosines(vectors: Tensor, labels: Tensor, bank: prompts.Prompts) -> list[float]:
    """Return the images' mean cosine to their own class's plain, positive and negative prompts."""
    owners = bank.pairs[:, 0]
    negative = torch.zeros_like(bank.plain).index_add_(0, owners, bank.negative.mean(1))
    negative /= owners.bincount(minlength=len(negative))[:, None]
    centers = bank.plain, bank.positive.mean(1), negative
    return [(vectors * center[labels]).sum(1).nanmean().item() for center in centers]


@contextmanager
def _open_figure(directory: Path, task: str, name: str, title: str, *size: Any) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = Figure(size, dpi=110, layout="constrained")
        figure.suptitle(escape_control_characters(f"{task}: {title}"))
        yield figure
        figure.savefig(buffer := io.BytesIO(), format="png")
    with write_atomically(directory / f"{task}-{name}.png") as path:
        Image.open(buffer).convert("RGB").save(path, "PNG", optimize=True)


def _get_errors(rows: list[Row], key: str) -> list[float]:
    return [row["spread"].get(key, float("nan")) for row in rows]


def _draw_ablation(directory: Path, task: str, rows: list[Row]) -> None:
    titles = {"auroc": "AUROC ↑", "aupr": "AUPR ↑", "fpr95": "FPR95 ↓"}
    names = [row["variant"] for row in rows]
    colors = [_COLORS["plain" if index else "positive"] for index in range(len(rows))]
    with _open_figure(directory, task, "ablation", "the paper's method, ablated", 9, 3) as figure:
        for axes, key in zip(figure.subplots(1, 3, sharey=True), titles, strict=True):
            errors = _get_errors(rows, key) if rows[0]["spread"] else None
            bars = axes.barh(names, [row[key] for row in rows], xerr=errors, color=colors)
            axes.bar_label(bars, fmt="%.1f", padding=3)
            axes.set(xlabel=titles[key], xlim=(0, 118), xticks=range(0, 101, 25))
        axes.invert_yaxis()


def _draw_curves(directory: Path, task: str, study: str, rows: list[Row]) -> None:
    with _open_figure(
        directory, task, study, f"AUROC by the number of {study}", 4.4, 3.2
    ) as figure:
        axes = figure.subplots(subplot_kw={"xscale": "log" if study == "shots" else "linear"})
        for method in dict.fromkeys(row["method"] for row in rows):
            points = [row for row in rows if row["method"] == method]
            counts, values = [int(x["variant"]) for x in points], [x["auroc"] for x in points]
            axes.errorbar(counts, values, _get_errors(points, "auroc"), marker="o", label=method)
        axes.minorticks_off()
        axes.set_xticks(counts, list(map(str, counts)))
        low, high = axes.get_ylim()
        margin = max(0, 5 - (high - low)) / 2  # On a shorter axis, noise would look like a trend.
        axes.set(xlabel=f"{study} a class", ylabel="AUROC", ylim=(low - margin, high + margin))
        axes.legend()


def _draw_match(directory: Path, run: Run, detector: Any, vectors: Tensor, labels: Tensor) -> None:
    """Draw Figure 1 for the task's first test image, which avoids a selection bias."""
    classes, encode, label = (
        detector.descriptions,
        detector.text_encoder.encode_texts,
        int(labels[0]),
    )
    bank = prompts.encode_prompts(classes, encode, detector.settings.prompts)
    siblings = [b for a, b in bank.pairs.tolist() if a == label][:_MAX_NEGATIVE_PROMPTS]
    kinds = {prompts.build_plain_prompts(classes)[label]: "plain"}
    kinds |= dict.fromkeys(prompts.build_positive_prompts(classes)[label], "positive")
    kinds |= {prompts.build_negative_prompt(classes, label, b, 0): "negative" for b in siblings}
    names = [textwrap.fill(escape_control_characters(text), 42) for text in kinds]
    title = "the match to its own class's prompts, untuned"
    with _open_figure(directory, run.task.name, "match", title, 10, 3.4) as figure:
        left, middle, right = figure.subplots(1, 3)
        left.imshow(run.extractor.load_pixels(run.testing.paths[0], "backbone"))
        left.set_axis_off()
        cosines, colors = (
            (encode([*kinds]) @ vectors[0]).numpy(),
            [_COLORS[x] for x in kinds.values()],
        )
        middle.bar_label(middle.barh(names, cosines, color=colors), fmt="%.3f", padding=3)
        middle.set(xlabel="cosine, this image", xmargin=0.3)
        middle.invert_yaxis()
        means = compute_mean_cosines(vectors, labels, bank)
        right.bar_label(right.bar(list(_COLORS), means, color=_COLORS.values()), fmt="%.3f")
        right.set(ylabel="mean cosine, all known test images", ymargin=0.15)


def _draw_tsne(directory: Path, run: Run, scorer: Any, vectors: Tensor, labels: Tensor) -> None:
    """Draw Figure 3: some classes' test images and prompts, after phase 2."""
    from sklearn.manifold import TSNE

    classes = labels.unique()[:_MAX_CLASSES]
    rows = torch.cat([(labels == label).nonzero()[:_MAX_IMAGES_PER_CLASS, 0] for label in classes])
    positive, negative, pairs = scorer.get_tuned_prompts()
    is_shown, count = torch.isin(pairs[:, 0], classes), positive.shape[1]
    texts = torch.cat([negative[is_shown], positive[classes]]).flatten(0, 1)
    # Without separate centering, the t-SNE shows only the gap between images and texts.
    parts = scorer.alignment.project_images(vectors[rows]).detach(), texts
    centered = torch.cat([normalize(part - part.mean(0)) for part in parts])
    tsne = TSNE(perplexity=min(30, len(centered) / 4), random_state=run.seed)
    points = tsne.fit_transform(centered.numpy())
    series = {
        "image": (labels[rows], "o", 12, "none"),
        "negative prompt": (pairs[is_shown, 0].repeat_interleave(count), "X", 36, "k"),
        "positive prompt": (classes.repeat_interleave(count), "*", 130, "k"),
    }
    title = "t-SNE of test images and tuned prompts"
    with _open_figure(directory, run.task.name, "tsne", title, 7.5, 5.2) as figure:
        axes = figure.subplots()
        palette = {label: f"C{index}" for index, label in enumerate(classes.tolist())}
        handles = [axes.scatter([], [], color=color, marker="s") for color in palette.values()]
        for owners, marker, size, edge in series.values():
            (x, y), points = points[: len(owners)].T, points[len(owners) :]
            colors = [palette[label] for label in owners.tolist()]
            axes.scatter(x, y, size, colors, marker=marker, edgecolors=edge, linewidths=0.5)
            handles.append(axes.scatter([], [], size, "k", marker=marker))
        names = [escape_control_characters(run.task.train.classes[label]) for label in palette]
        figure.legend(handles, [*names, *series], loc="outside right center")
        axes.set_axis_off()
