"""`pnps info`."""

import json
from contextlib import suppress

from pnps.cli import options
from pnps.cli.terminal import format_count, print_result
from pnps.errors import PnpsError


def info(directory: options.DetectorPath, as_json: options.Json = False) -> None:
    """Show a detector's id, classes, settings and history."""
    from pnps.manifest import read_info

    values = read_info(directory)
    if values["detector_id"] is None:
        with suppress(
            PnpsError
        ):  # Format 1 gets its id in the migration, which needs the backbone.
            values["detector_id"] = options.load_detector(directory, "cpu", None).detector_id
    if as_json:
        print(json.dumps(values, indent=2))
        return
    print_result(
        f"Detector {values['detector_id'] or directory}, format {values['format']}", "bold"
    )
    for section in ("classes", "image_counts", "settings"):
        print_result(f"{section.replace('_', ' ').capitalize()}:", "bold")
        for name, value in values[section].items():
            print_result(f"  {name}: {json.dumps(value)}")
    print_result("History:", "bold")
    for entry in values["history"]:
        images = format_count(entry["image_count"], "image")
        print_result("  {time}  pnps {version}  {operation}, {}  {detail}".format(images, **entry))
