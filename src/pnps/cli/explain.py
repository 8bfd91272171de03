"""`pnps explain`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pnps.cli import options
from pnps.cli.terminal import print_result, print_status


def explain(
    detector_directory: options.DetectorPath,
    image: Annotated[str, Argument(metavar="IMAGE", help="One image file.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="OUT.png", help="Also draw it, with its maps."),
    ] = None,
    false_alarm_rate: options.FalseAlarmRate = None,
    device: options.Device = None,
    backbone: options.MovedBackbone = None,
) -> None:
    """Show why an image got its result."""
    from pnps.explain import Explainer

    detector = options.load_detector(detector_directory, device, backbone)
    explanation = Explainer(detector)(image, false_alarm_rate)
    if output:
        explanation.save(output)
    for index, line in enumerate(explanation.text.split("\n")):
        print_result(line, "" if index else "bold")
    if output:
        print_status(f"Saved {output}.")
