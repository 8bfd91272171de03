"""`pnps demo`: the whole workflow, on images that scikit-learn and pnps ship."""

import itertools
import shutil
from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Option

from pnps.cli import options
from pnps.cli.terminal import format_count, print_result

# The number of images of each digit, from zero up, in each directory.
_IMAGE_COUNTS = {
    "train": [20] * 4,
    "test": [10] * 4,
    "new": [0] * 4 + [30],
    "later": [0] * 4 + [10],
}
_DIGITS = ("zero", "one", "two", "three", "four")
_DEFAULT_DIRECTORY = Path("pnps-demo")


def demo(
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIRECTORY", help="A suffix is added if it exists.")
    ] = _DEFAULT_DIRECTORY,
    backbone: options.Backbone = None,
    device: options.Device = None,
) -> None:
    """Fit, score, discover a class and add it, on sample images."""
    from pnps.detector import Detector
    from pnps.report import ScoreReport

    settings = options.load_settings(None, backbone=backbone, device=device, fine_tune=False)
    root = _create_directory(output if output.name else output / _DEFAULT_DIRECTORY)
    write_samples(root)
    print_result("1. fit: the handwritten digits zero to three, 20 images each (train/)", "bold")
    detector = Detector.fit(root / "train", settings=settings)
    known = detector.predict(root / "test")
    correct_count = sum(result.label == Path(str(result.path)).parent.name for result in known)
    print_result(f"   {correct_count} of {len(known)} other images (test/) get the correct label.")

    print_result("2. score: a digit that it does not know, and photographs (new/)", "bold")
    discovery = detector.discover_classes(root / "new")
    flagged = Counter(_get_content(result.path) for result in discovery.results if result.unknown)
    for content, total in Counter(_get_content(x.path) for x in discovery.results).items():
        print_result(f"   {flagged[content]} of {total} {content}s are flagged as unknown.")
    report = ScoreReport(detector, detector_path=root / "detector")
    for result in discovery.results:
        report.add(result)
    report.write(root / "report.html", discovery)
    discovery.write_csv(root / "clusters.csv")

    print_result(f"3. discover: {format_count(len(discovery.clusters), 'cluster')}", "bold")
    if discovery.clusters:
        cluster = max(discovery.clusters, key=lambda cluster: len(cluster.indices))
        paths = [discovery.results[index].path for index in cluster.indices]
        [(name, count)] = Counter(map(_get_content, paths)).most_common(1)
        print_result(f"   The largest has {len(paths)} images, of which {count} are {name}s.")
        print_result(f"4. add: that cluster as {name!r}, in place of {cluster.name!r}", "bold")
        before = sum(result.unknown for result in detector.predict(root / "later"))
        after = detector.add(name, paths).predict(root / "later")
        count = sum((result.label, result.unknown) == ("four", False) for result in after)
        print_result(f"5. score again: {len(after)} further fours (later/)", "bold")
        print_result(f"   {before} were unknown before, and {count} are now accepted as 'four'.")
    detector.save(root / "detector")

    print_result()
    print_result(f"The images, the detector and report.html are in {root}.", "cyan")
    print_result("For your own images, start with: pnps fit train/ -o detector", "cyan")
    false_alarms = format_count(sum(result.unknown for result in known), "false alarm")
    print_result(
        f"In all, it caught {flagged.total()} of {len(discovery.results)} unknown images, "
        f"{false_alarms} in {len(known)}.",
        "bold",
    )


def write_samples(root: Path) -> None:
    """Write train/ and test/ with a directory per class, and the unlabelled new/ and later/."""
    import numpy as np
    from PIL import Image
    from sklearn.datasets import load_digits

    from pnps.images import get_sample_photographs

    digits, random = load_digits(), np.random.default_rng(0)
    rows = [iter(random.permutation(np.flatnonzero(digits.target == x))) for x in range(5)]
    for split, counts in _IMAGE_COUNTS.items():
        for name, digit_rows, count in zip(_DIGITS, rows, counts, strict=False):
            directory = root / split / (name if split in ("train", "test") else "")
            directory.mkdir(parents=True, exist_ok=True)
            for row in itertools.islice(digit_rows, count):
                pixels = 255 - digits.images[row] * 255 / 16  # The values are ink, from 0 to 16.
                Image.fromarray(pixels.round().astype(np.uint8)).save(
                    directory / f"{name}-{row}.png"
                )
    for path in get_sample_photographs().values():
        shutil.copyfile(path, root / "new" / f"photograph-{path.name}")


def _create_directory(path: Path) -> Path:
    """Create the first of PATH, PATH-2, PATH-3 and so on that is absent or empty."""
    numbered = (Path(f"{path}-{number}") for number in itertools.count(2))
    paths = itertools.chain([path], numbered)
    path = next(x for x in paths if not x.exists() or (x.is_dir() and not any(x.iterdir())))
    path.mkdir(parents=True, exist_ok=True)
    return path


def _get_content(path: str | None) -> str:
    return Path(str(path)).name.partition("-")[0]
