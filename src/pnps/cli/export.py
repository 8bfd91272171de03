"""`pnps export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from pnps.cli import options
from pnps.cli.predictor_warnings import warn_if_unguaranteed
from pnps.cli.terminal import print_result


def export(
    detector_directory: options.DetectorPath,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT.onnx", help="The file to write.")
    ],
    false_alarm_rate: options.FalseAlarmRate = None,
    precision: options.Precision = None,
    backbone: options.MovedBackbone = None,
) -> None:
    """Write one ONNX file, which runs without torch or pnps."""
    from pnps.export import export as export_detector

    detector = options.load_detector(detector_directory, "cpu", backbone)
    export_detector(
        detector, output, false_alarm_rate=false_alarm_rate, precision=precision or "auto"
    )
    print_result(f"Saved {output} ({output.stat().st_size / 1e6:,.1f} MB).", "bold")
    warn_if_unguaranteed(detector, false_alarm_rate)
