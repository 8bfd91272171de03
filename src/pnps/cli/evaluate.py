"""`pnps evaluate`."""

import json
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option
from typer.core import TyperCommand

from pnps.cli import options
from pnps.cli.advice import compute_interval, exit_if_skipped, print_class_table
from pnps.cli.predictor_warnings import warn_if_unguaranteed
from pnps.cli.terminal import create_table, create_text, format_count, format_percent, print_result
from pnps.escaping import escape_surrogates

if TYPE_CHECKING:
    from pnps.detector import Detector, Evaluation

_HEADINGS = {
    "caught": "caught",
    "auroc": "AUROC",
    "aupr": "AUPR known",
    "aupr_unknown": "AUPR unknown",
    "fpr95": "FPR95 paper",
    "fpr95_openood": "FPR95 OpenOOD",
}
_LEGEND = (
    "In percent. Caught: flagged at the detector's threshold.",
    "AUPR known, AUPR unknown: average precision with that side as the positive class.",
    "FPR95 paper: unknown images accepted when 95% of known ones are.",
    "FPR95 OpenOOD: known images flagged when 95% of unknown ones are.",
)


class EvaluateCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Read `--unknown A B` as `--unknown A --unknown B`."""
        tokens: list[str] = []
        for token in args:
            follows = tokens[-2:-1] == ["--unknown"] or "".join(tokens[-1:]).startswith(
                "--unknown="
            )
            tokens += ["--unknown", token] if follows and not token.startswith("-") else [token]
        return super().parse_args(ctx, tokens)


def evaluate(
    directory: options.DetectorPath,
    known: Annotated[
        str, Option(metavar="DIR", help="Known images: labelled as for `fit`, or one directory.")
    ],
    unknown: Annotated[
        list[str], Option(metavar="DIR...", help="OOD images. Each directory is one set.")
    ],
    mask_directory: Annotated[
        str | None, Option(metavar="DIRECTORY", help="Defect masks, for pixel AUROC and AUPRO.")
    ] = None,
    as_json: options.Json = False,
    report: options.Report = None,
    false_alarm_rate: options.FalseAlarmRate = None,
    device: options.Device = None,
    backbone: options.MovedBackbone = None,
) -> None:
    """Measure a detector on known and unknown images."""
    from pnps.detector import evaluate as evaluate_detector
    from pnps.storage import check_output, replace_together

    if report:
        check_output(report, options.REPORT_SUFFIXES, [known, *unknown])
    detector = options.load_detector(directory, device, backbone)
    warn_if_unguaranteed(detector, false_alarm_rate)
    evaluation = evaluate_detector(detector, known, unknown, false_alarm_rate, mask_directory)
    # A reader that closes the pipe early, such as `head`, must not cancel the report.
    with replace_together(report), suppress(BrokenPipeError):
        if report:
            from pnps.report import write_evaluation

            write_evaluation(detector, evaluation, report, false_alarm_rate)
        metrics = _collect_metrics(detector, evaluation, false_alarm_rate)
        if as_json:
            print(json.dumps(metrics, indent=2), flush=True)
        else:
            _print_unknown_sets(metrics)
            _print_known_classes(metrics)
    exit_if_skipped({str(result.path): str(result.error) for result in evaluation.unreadable})


def _collect_metrics(
    detector: Detector, evaluation: Evaluation, rate: float | None
) -> dict[str, Any]:
    sets = {
        escape_surrogates(name): {"images": len(entry.results), "caught": entry.caught}
        | asdict(entry.metrics)
        for name, entry in evaluation.unknown.items()
    }
    caught = sum(entry.caught for entry in evaluation.unknown.values()) / len(sets)
    return {
        "false_alarm_rate": detector.get_false_alarm_rate(rate),
        "guaranteed": detector.guarantees(rate),
        "known_images": len(evaluation.known),
        "accuracy": evaluation.accuracy,
        "false_alarms": evaluation.false_alarms,
        "accuracy_by_class": _add_intervals(evaluation.accuracy_by_class, "correct"),
        "false_alarms_by_class": _add_intervals(evaluation.false_alarms_by_class, "flagged"),
        "training_duplicates": list(map(escape_surrogates, evaluation.training_duplicates)),
        "unknown": sets,
        "mean": {"caught": caught} | asdict(evaluation.mean),
        "unreadable": {
            escape_surrogates(str(row.path)): row.error for row in evaluation.unreadable
        },
    } | (asdict(evaluation.pixels) if evaluation.pixels else {})


def _add_intervals(counts: dict[str, tuple[int, int]], key: str) -> dict[str, Any]:
    return {
        escape_surrogates(name): {key: x[0], "images": x[1], "interval": compute_interval(*x)}
        for name, x in counts.items()
    }


def _print_unknown_sets(metrics: dict[str, Any]) -> None:
    sets = create_table("unknown set", "images", *_HEADINGS.values())
    for column in sets.columns[1:]:
        column.max_width = len("OpenOOD")
    for name, row in metrics["unknown"].items():
        sets.add_row(
            create_text(name), f"{row['images']:,}", *(f"{row[key]:.1f}" for key in _HEADINGS)
        )
    if len(metrics["unknown"]) > 1:
        sets.add_row("mean", "", *(f"{metrics['mean'][k]:.1f}" for k in _HEADINGS), style="bold")
    print_result(sets)
    if "aupro" in metrics:
        print_result(f"Pixel AUROC {metrics['pixel_auroc']:.1f}, AUPRO {metrics['aupro']:.1f}.")
    for line in ("", *_LEGEND):
        print_result(line, "dim")


def _print_known_classes(metrics: dict[str, Any]) -> None:
    counts = {
        name: (row["images"], row["correct"], metrics["false_alarms_by_class"][name]["flagged"])
        for name, row in metrics["accuracy_by_class"].items()
    }
    if counts:
        print_class_table(counts)
    accuracy = "" if metrics["accuracy"] is None else f"accuracy {metrics['accuracy']:.1f}%, "
    print_result(
        f"{format_count(metrics['known_images'], 'known image')}: {accuracy}false alarms "
        f"{metrics['false_alarms']:.1f}% "
        f"(target {format_percent(metrics['false_alarm_rate'])}).",
        "bold",
    )
