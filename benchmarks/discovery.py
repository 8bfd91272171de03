"""Measure `discover` and `add --labels` on classes that are held out of a task's training set.

    python benchmarks/discovery.py path/to/clothing [--held-out 3] [--draws 8]

`discover` sees the held-out classes' training images, and the known classes' test images. The
suggested labels are added unreviewed. An image of a held-out class's test set then counts as
accepted if it is not flagged, and has the name of the cluster with most images of its class.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np

from pnps import Detector


def measure_draw(task: Path, held_out: list[str], known: list[str]) -> tuple[int, float]:
    """Print one draw's clusters, and return their number and the percentage accepted."""
    paths = [path for name in known for path in sorted((task / "train" / name).iterdir())]
    detector = Detector.fit(paths, [path.parent.name for path in paths], fine_tune=False)
    discovery = detector.discover_classes(
        [*(task / "train" / name for name in held_out), *(task / "test" / name for name in known)]
    )
    counts = Counter((Path(x.path).parent.name, x.label) for x in discovery.rows.values())
    detector.add(labels=discovery)
    print(discovery)
    percentages = []
    for name in held_out:
        label = max(discovery.classes, key=lambda x: counts[name, x], default=None)
        # A cluster that has two classes counts only for the larger one.
        is_owner = counts[name, label] == max(counts[x, label] for x in held_out + known) > 0
        results = detector.predict(task / "test" / name)
        percentages.append(
            100 * is_owner * np.mean([x.label == label and not x.unknown for x in results])
        )
        flagged_count = sum(count for (truth, _), count in counts.items() if truth == name)
        print(
            f"  {name}: {flagged_count} flagged, {counts[name, label]} in {label!r}; of new images "
            f"{percentages[-1]:.0f}% accepted under it, "
            f"{np.mean([x.unknown for x in results]):.0%} flagged"
        )
    return len(discovery.clusters), float(np.mean(percentages))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", type=Path, help="a directory with train/ and test/")
    parser.add_argument("--held-out", type=int, default=3, help="the number of held-out classes")
    parser.add_argument("--draws", type=int, default=8)
    options = parser.parse_args()
    classes, rows = sorted(path.name for path in (options.task / "train").iterdir()), []
    for seed in range(options.draws):
        names = np.random.default_rng(seed).permutation(classes).tolist()
        rows.append(
            measure_draw(options.task, names[: options.held_out], names[options.held_out :])
        )
    cluster_counts, percentages = zip(*rows, strict=True)
    print(f"Clusters: {cluster_counts}. Accepted: {np.mean(percentages):.1f}%.")


if __name__ == "__main__":
    main()
