"""Compare the light install on an export with `pnps score` on its detector.

python benchmarks/export_agreement.py DETECTOR detector.onnx LIGHT/bin/pnps PATH...
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image


class Run(NamedTuple):
    rows: list[dict[str, str]]
    wall_seconds: float
    cpu_seconds: float


def run_score(command: list[str], paths: list[str], cache_directory: str) -> Run:
    """Run `command` on `paths`, with its cache in `cache_directory`."""
    environment = os.environ | {"PNPS_CACHE": cache_directory}
    if command[0] != sys.executable:
        environment.pop("PYTHONPATH", None)
    start_time, start_cpu_time = time.perf_counter(), sum(os.times()[2:4])
    output = subprocess.check_output([*command, *paths], env=environment, text=True)
    seconds = time.perf_counter() - start_time, sum(os.times()[2:4]) - start_cpu_time
    return Run(list(csv.DictReader(output.splitlines())), *seconds)


def measure_command(name: str, command: list[str], paths: list[str]) -> list[dict[str, str]]:
    """Print the start-up time and the speed of `command`, and return its rows for `paths`."""
    with tempfile.TemporaryDirectory() as directory:
        for colour in ("black", "white"):  # The first run converts the weights.
            Image.new("RGB", (640, 480), colour).save(path := str(Path(directory, "image.jpg")))
            first = run_score(command, [path], directory)
        run = run_score(command, paths, directory)
    speed = (len(run.rows) - 1) / (run.cpu_seconds - first.cpu_seconds)
    print(
        f"{name}: one image in {first.wall_seconds:.2f} s ({first.cpu_seconds:.2f} CPU s), then "
        f"{speed:.1f} images a CPU second; all in {run.cpu_seconds:.1f} CPU s"
    )
    return run.rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("detector", "model", "light_command"):
        parser.add_argument(name)
    parser.add_argument("paths", nargs="+")
    arguments = parser.parse_args()
    commands = {
        "score": [sys.executable, "-m", "pnps", "score", "--device", "cpu", arguments.detector],
        "light": [arguments.light_command, "score", arguments.model],
    }
    tables = [measure_command(name, command, arguments.paths) for name, command in commands.items()]
    for column in ("unknown", "label"):
        matches = [a[column] == b[column] for a, b in zip(*tables, strict=True)]
        print(f"same {column}: {sum(matches)} of {len(matches)} ({np.mean(matches):.2%})")
    expected, actual = (np.array([float(row["ood_score"]) for row in rows]) for rows in tables)
    print(f"deviation of ood_score: {np.std(actual - expected):.2g}, against {expected.std():.2g}")


if __name__ == "__main__":
    main()
