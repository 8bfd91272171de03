"""Print a detector's expected performance, and the problems in its input."""

from collections.abc import Collection, Mapping
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from rich.padding import Padding
from rich.table import Table

from pnps.cli.failures import EXIT_UNREADABLE_IMAGES
from pnps.cli.predictor_warnings import warn_if_unguaranteed
from pnps.cli.terminal import (
    create_table,
    create_text,
    format_count,
    format_percent,
    print_result,
    print_status,
    print_warning,
)

if TYPE_CHECKING:
    from pnps.detector import Detector
    from pnps.detector.summary import AdaptationSummary

_MAX_LISTED_FILES, _MAX_LISTED_CLASSES = 20, 10
_ADAPTATION_OUTCOMES = {
    "adapted": "The detector learnt from them.",
    "no_ood_found": "That is too few to learn from.",
    "possible_shift": "They may be known classes under other conditions, so nothing was learnt. "
    "Look at them with `pnps discover`. Only if all are known, run `pnps calibrate` on them.",
}


def print_summary(detector: Detector, directory: Path) -> None:
    """Print the result of a fit or a refit, and exit with status 1 if it skipped files."""
    summary, lines, image_count = detector.summary, {}, len(detector.get_images())
    source = format_count(image_count, "image") if image_count else "their names"
    classes = format_count(len(detector.classes), "class")
    print_result(f"Saved {directory}: {classes}, from {source}.", "bold")
    used = {name.partition(".")[0] for name in detector.scorer.required_features}
    lines["Encoders"] = ", ".join(
        f"{x.get_state().config.get('checkpoint', {}).get('name', name)} at {x.input_size} px"
        for name, x in detector.extractor.encoders.items()
        if name in used
    )
    if summary.accuracy is not None:
        lines["Accuracy"] = f"{summary.accuracy:.1f}%, in cross-validation"
    if interval := summary.auroc_interval:
        lines["Expected AUROC"] = "{:.0f} to {:.0f}, on new classes like yours".format(*interval)
    if detector.guarantees():
        lines["False alarms"] = format_guarantee(detector)
    if "classifier" in detector.extractor.encoders:
        origin = "from the backbone alone" if detector.guarantees() else "not guaranteed"
        lines["Threshold"] = (
            "from the calibration images, with the classifier's outputs"
            if len(detector.get_images("calibration"))
            else f"{origin}, since the classifier has seen the training images: see --calibration"
        )
    if summary.adaptation and len(detector.history) == 1 + summary.adaptation.changed:
        lines["Adaptation"] = format_adaptation(summary.adaptation)
    grid = Table.grid("", "", padding=(0, 2))
    grid.columns[1].overflow = "fold"
    for name, line in lines.items():
        grid.add_row(create_text(name, "bold"), create_text(line))
    print_result(Padding.indent(grid, 2))
    if len(summary.classes) > 1:
        counts = summary.classes.items()
        print_class_table({k: (v.image_count, v.correct_count, v.flagged_count) for k, v in counts})
    class_rates = detector.settings.class_false_alarm_rates
    suspects = [f"{path}: more like {name}" for path, name in summary.suspect_labels.items()]
    _warn_with_list("Correct these probably wrong labels with `pnps add`", suspects)
    _warn_with_list("Keep one label for each of these images", [*map(", ".join, summary.conflicts)])
    for rate in sorted({detector.get_false_alarm_rate(), *class_rates.values()}):
        warn_if_unguaranteed(detector, rate)
    exit_if_skipped(summary.skipped)


def print_class_table(counts: Mapping[str, tuple[int, int, int]]) -> None:
    """Print the worst classes, from their numbers of images, correct labels and false alarms."""
    table = create_table("class", "images", "accuracy % (95% CI)", "false alarms % (95% CI)")
    rows = sorted(counts.items(), key=lambda row: (row[1][1] - row[1][2]) / row[1][0])
    for name, (total, *parts) in rows[:_MAX_LISTED_CLASSES]:
        cells = (
            "{:.1f} ({:.0f} to {:.0f})".format(100 * x / total, *compute_interval(x, total))
            for x in parts
        )
        table.add_row(create_text(name), f"{total:,}", *cells)
    if len(rows) > _MAX_LISTED_CLASSES:
        table.caption = f"The {_MAX_LISTED_CLASSES} worst of {len(rows):,} classes."
    print_result(Padding(table, (1, 0), expand=False))


def compute_interval(count: int, total: int) -> list[float]:
    """Return the 95% confidence interval of `count / total`, in percent."""
    from pnps.metrics import compute_wilson_interval

    return [100 * bound for bound in compute_wilson_interval(count, total)]


def format_guarantee(detector: Detector) -> str:
    """Return the false-alarm rate, and the images for which it holds."""
    images = format_count(len(detector.calibrator.scores), "image")
    rate = format_percent(detector.get_false_alarm_rate())
    return f"about {rate} of images like the {images} that set the threshold"


def format_adaptation(adaptation: AdaptationSummary) -> str:
    """Return the estimated OOD fraction, and whether the detector changed."""
    images = format_count(adaptation.image_count, "image")
    outcome = _ADAPTATION_OUTCOMES[adaptation.outcome]
    return f"An estimated {adaptation.estimated_ood_fraction:.0%} of {images} are OOD. {outcome}"


def exit_if_skipped(skipped: Mapping[str, str]) -> None:
    """If there are `skipped` files, list them with their causes and exit with status 1."""
    if skipped:
        lines = [f"{path}: {cause}" for path, cause in skipped.items()]
        _warn_with_list(f"Skipped {format_count(len(skipped), 'file')}", lines)
        raise typer.Exit(EXIT_UNREADABLE_IMAGES)


def _warn_with_list(heading: str, lines: Collection[str]) -> None:
    if lines:
        print_warning(f"{heading}:")
    for line in islice(lines, _MAX_LISTED_FILES):
        print_status(f"  {line}")
    if len(lines) > _MAX_LISTED_FILES:
        print_status(f"  and {len(lines) - _MAX_LISTED_FILES:,} more")
