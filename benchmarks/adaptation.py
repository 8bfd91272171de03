"""Measure `adapt`: half of a task's test images are the unlabelled set, and the other half measure.

    python benchmarks/adaptation.py TASK... [--fractions 0,0.15,0.4] [--only SET] [--names-only]

The unlabelled set is every second file of test/, plus as many of every second file of ood/ as
give each fraction, drawn equally from the OOD sets.
"""

import argparse
import copy
import random
import time
from pathlib import Path

import numpy as np

from pnps import Detector, evaluate
from pnps.images import find_images


def measure_detector(detector, known, unknown):
    """Return the AUROC, FPR95, false alarms and TPR, and each set's AUROC."""
    result = evaluate(detector, known, unknown)
    caught = np.mean([entry.caught for entry in result.unknown.values()])
    figures = result.mean.auroc, result.mean.fpr95, result.false_alarms, caught
    return figures, {name: round(x.metrics.auroc, 1) for name, x in result.unknown.items()}


def measure_task(task, arguments):
    """Yield the name, figures and notes of the detector before, and after each adaptation."""
    known = list(find_images([task / "test"]))
    ood = {path.name: list(find_images([path])) for path in sorted((task / "ood").iterdir())}
    held_out = known[1::2], {name: paths[1::2] for name, paths in ood.items()}
    if arguments.names_only:
        detector = Detector.fit(classes=sorted(path.name for path in (task / "train").iterdir()))
    else:
        detector = Detector.fit(task / "train", fine_tune=None if arguments.fine_tune else False)
    yield "before", *measure_detector(detector, *held_out)
    sources = [paths[::2] for name, paths in ood.items() if arguments.only in (None, name)]
    for fraction in map(float, arguments.fractions.split(",")):
        count = round(fraction / (1 - fraction) * len(known[::2]) / len(sources))
        sampled = [random.Random(0).sample(paths, min(count, len(paths))) for paths in sources]
        start = time.perf_counter()
        adapted = copy.copy(detector).adapt_to_images(known[::2] + sum(sampled, []))  # noqa: RUF017
        seconds = time.perf_counter() - start
        figures, by_set = measure_detector(adapted, *held_out)
        unlabelled = 100 * np.mean([result.unknown for result in adapted.predict(known[::2])])
        notes = f"{adapted.summary.adaptation} false alarms in the set {unlabelled:.1f}"
        yield f"{fraction:.0%} OOD", figures, f"{by_set} {notes}; {seconds:.1f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--fractions", default="0,0.15,0.4")
    parser.add_argument("--only", help="the one OOD set that the unlabelled set draws from")
    parser.add_argument("--names-only", action="store_true")
    parser.add_argument("--fine-tune", action="store_true", help="allow fine-tuning, as by default")
    arguments, rows = parser.parse_args(), {}
    line = "{:10} {:8} {:.1f} / {:.1f}, false alarms {:.1f}, TPR {:.0f}"
    for task in arguments.tasks:
        for name, figures, notes in measure_task(task, arguments):
            rows.setdefault(name, []).append(figures)
            print(line.format(task.name, name, *figures), notes, flush=True)
    for name, figures in rows.items():
        print(line.format("mean", name, *np.mean(figures, 0)))


if __name__ == "__main__":
    main()
