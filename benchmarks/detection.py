"""Measure a default fit on whole tasks.

    python benchmarks/detection.py TASK... [--seeds 1] [--shots N] [--set fine_tune=false]

A task has train/CLASS, test/CLASS and ood/SET. --shots 0 fits on the class names alone.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np

from pnps import Detector, evaluate
from pnps.images import find_images


def fit_detector(task, shots, **changes):
    """Fit on all training images, on `shots` random ones a class, or on the names."""
    directories = sorted((task / "train").iterdir())
    if shots is None:
        return Detector.fit(task / "train", **changes)
    if shots == 0:
        return Detector.fit(classes=[path.name for path in directories], **changes)
    random = np.random.default_rng(changes["seed"])
    images = {path.name: random.permutation(list(find_images([path]))) for path in directories}
    pairs = [(str(path), name) for name, paths in images.items() for path in paths[:shots]]
    return Detector.fit(pairs, **changes)


def measure_fit(task, shots, **changes):
    """Return the AUROC, FPR95, accuracy, false alarms, share caught and processor seconds."""
    start = time.process_time()
    detector = fit_detector(task, shots, **changes)
    seconds = time.process_time() - start
    result = evaluate(detector, task / "test", sorted((task / "ood").iterdir()))
    caught = np.mean([entry.caught for entry in result.unknown.values()])
    print(
        f"  {list(detector.extractor.encoders)}, expected AUROC {detector.summary.auroc_interval}"
    )
    return (
        result.mean.auroc,
        result.mean.fpr95,
        result.accuracy,
        result.false_alarms,
        caught,
        seconds,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--shots", type=int)
    parser.add_argument("--set", action="append", default=[], metavar="SETTING=JSON")
    arguments, rows = parser.parse_args(), []
    changes = {key: json.loads(value) for key, value in (x.split("=", 1) for x in arguments.set)}
    line = (
        "{:10} {:.1f} / {:.1f}, accuracy {:.1f}, false alarms {:.1f}, caught {:.0f}, fit {:.0f} s"
    )
    for task in arguments.tasks:
        seeds = range(arguments.seeds)
        rows.append(
            np.mean([measure_fit(task, arguments.shots, seed=x, **changes) for x in seeds], 0)
        )
        print(line.format(task.name, *rows[-1]), flush=True)
    print(line.format("mean", *np.mean(rows, 0)))


if __name__ == "__main__":
    main()
