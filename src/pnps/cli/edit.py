"""The commands that modify a saved detector."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pnps.cli import advice, options
from pnps.cli.predictor_warnings import warn_if_unguaranteed
from pnps.cli.terminal import format_count, print_result
from pnps.errors import PnpsError

if TYPE_CHECKING:
    from pnps.detector import Detector

_OptionalPaths = Annotated[
    list[str] | None, Argument(metavar="PATH...", help="Images or directories.")
]


def add(
    directory: options.DetectorPath,
    name: Annotated[str | None, Argument(metavar="CLASS", help="A new or a known class.")] = None,
    paths: _OptionalPaths = None,
    labels: Annotated[
        str | None,
        Option(metavar="TABLE|DIRECTORY", help="In place of CLASS: images labelled as for `fit`."),
    ] = None,
    device: options.Device = None,
    backbone: options.MovedBackbone = None,
) -> None:
    """Add classes or images to a detector, or relabel its images."""
    if (name is None) == (labels is None):
        raise PnpsError("Pass either CLASS with its images, or --labels, and not both.")
    if name and not paths and os.path.lexists(name):
        raise PnpsError(f"CLASS is the path {name}. Pass the class name first, or use --labels.")
    with _edit_detector(directory, device, backbone) as detector:
        detector.add(name, paths, labels=labels)
    advice.print_summary(detector, directory)


def remove(
    directory: options.DetectorPath,
    paths: _OptionalPaths = None,
    names: Annotated[
        list[str] | None, Option("--class", metavar="NAME", help="A class to remove. Repeatable.")
    ] = None,
    device: options.Device = None,
    backbone: options.MovedBackbone = None,
) -> None:
    """Remove classes or images from a detector. The image files need not exist."""
    if not paths and not names:
        raise PnpsError("There is nothing to remove. Pass --class NAME, or the paths of images.")
    with _edit_detector(directory, device, backbone) as detector:
        if paths:
            detector.remove_images(paths)
        for name in names or ():
            detector.remove_class(name)
    advice.print_summary(detector, directory)


def rename(
    directory: options.DetectorPath,
    old_name: Annotated[str, Argument(metavar="OLD_NAME", help="A class of the detector.")],
    new_name: Annotated[str, Argument(metavar="NEW_NAME", help="A name that no class has.")],
    backbone: options.MovedBackbone = None,
) -> None:
    """Rename a class. No prediction changes."""
    with _edit_detector(directory, "cpu", backbone) as detector:
        detector.rename_class(old_name, new_name)
    print_result(f"Saved {directory}: renamed {detector.history[-1].detail}.", "bold")


def calibrate(
    directory: options.DetectorPath,
    paths: options.Paths,
    device: options.Device = None,
    backbone: options.MovedBackbone = None,
) -> None:
    """Set the threshold from images of the known classes that were not in training."""
    with _edit_detector(directory, device, backbone) as detector:
        detector.calibrate(paths)
    images = format_count(len(detector.get_images("calibration")), "image")
    print_result(f"Saved {directory}: calibrated on {images}.", "bold")
    if detector.guarantees():
        print_result(f"False alarms: {advice.format_guarantee(detector)}.")
    warn_if_unguaranteed(detector)
    advice.exit_if_skipped(detector.summary.skipped)


def adapt(
    directory: options.DetectorPath,
    paths: options.Paths,
    device: options.Device = None,
    backbone: options.MovedBackbone = None,
) -> None:
    """Learn from unlabelled images, known and OOD mixed."""
    with _edit_detector(directory, device, backbone) as detector:
        adaptation = detector.adapt_to_images(paths).summary.adaptation
    assert adaptation is not None
    print_result(
        f"Saved {directory}." if adaptation.changed else f"{directory} is unchanged.", "bold"
    )
    print_result(advice.format_adaptation(adaptation))
    advice.exit_if_skipped(detector.summary.skipped)


def migrate(directory: options.DetectorPath, backbone: options.MovedBackbone = None) -> None:
    """Save a detector of an earlier release in the current format."""
    from pnps.detector.serialization import lock_detector
    from pnps.manifest import FORMAT_VERSION

    with lock_detector(directory):
        options.load_detector(directory, "cpu", backbone).save(directory)
    print_result(f"Saved {directory} in format {FORMAT_VERSION}.", "bold")


@contextmanager
def _edit_detector(
    directory: Path, device: options.DeviceName | None, backbone: str | None
) -> Iterator[Detector]:
    """Lock and load the detector in `directory`, and save it if the block modifies it."""
    from pnps.detector.serialization import lock_detector

    with lock_detector(directory):
        detector = options.load_detector(directory, device, backbone)
        history = detector.history
        yield detector
        if detector.history != history:
            detector.save(directory)
