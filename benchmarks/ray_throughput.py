"""Images a second through `pnps score --ray`, against plain `pnps score` on the same cores.

python benchmarks/ray_throughput.py DETECTOR DIRECTORY
python benchmarks/ray_throughput.py DETECTOR DIRECTORY --driver

Each command runs on a few images and then on all of them, each time with an empty cache. The
difference leaves start-up out, and needs a minute or more of images. `--driver` measures
what a row costs the driver, with actors that return immediately.
"""

import argparse
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import torch

from pnps import Detector, distributed
from pnps.distributed import scoring
from pnps.images import find_images
from pnps.results.writers import write_results


def run_command(
    detector: str, paths: list[str], flags: list[str], work_directory: Path
) -> tuple[float, bytes]:
    """Return the command's duration and rows. Its cache has only the built engine."""
    cache = Path(tempfile.mkdtemp(dir=work_directory))
    (cache / "engines").symlink_to(work_directory / "engines")
    command = [sys.executable, "-m", "pnps", "score", detector, *paths, *flags]
    start = time.perf_counter()
    process = subprocess.run(
        command, capture_output=True, env=os.environ | {"PNPS_CACHE": str(cache)}
    )
    if process.returncode > 1:
        sys.exit(process.stderr.decode())
    return time.perf_counter() - start, process.stdout


def compare_rates(detector: str, directory: str, work_directory: Path) -> None:
    paths, cores = list(find_images([directory])), torch.get_num_threads()
    sample_paths = paths[: 8 * cores]
    if len(paths) < 4 * len(sample_paths):
        sys.exit(f"{directory} has too few images to time: give at least {4 * len(sample_paths)}.")
    (work_directory / "engines").mkdir()
    rates, rows = [], []
    for name, flags in [("score", []), ("score --ray", ["--ray"])]:
        run_command(
            detector, sample_paths, flags, work_directory
        )  # Builds the engine, and brings the libraries into memory.
        short, _ = run_command(detector, sample_paths, flags, work_directory)
        long, output = run_command(detector, [directory], flags, work_directory)
        rates.append((len(paths) - len(sample_paths)) / (long - short))
        rows.append(output)
        print(
            f"{name:12} {rates[-1]:7.1f} images a second "
            f"({len(sample_paths)} in {short:.1f} s, {len(paths)} in {long:.1f} s)"
        )
    print(f"On {cores} cores Ray has {rates[1] / rates[0]:.0%} of the plain rate.")
    if rows[0] != rows[1]:
        sys.exit("The rows differ.")
    print("The rows are the same.")


def start_mock_actor(*_: object) -> object:
    """Return a mock of an actor's function, whose rows compress like real ones."""

    def sample_float() -> float:
        return float(torch.tensor(random.random()))

    numbers = [sample_float() for _ in range(5000)]

    def sample_cells() -> tuple[object, ...]:
        confidence, score, p_value = random.choices(numbers, k=3)
        return f"class_{random.randrange(100)}", confidence, score > 0.95, score, p_value, None

    return lambda rows: [
        r._replace(file_version=random.randbytes(8).hex(), cells=sample_cells()) for r in rows
    ]


def measure_cpu_seconds(items: Iterable[object]) -> float:
    """Return the processor seconds of all threads that consuming `items` takes."""
    start = time.process_time()
    deque(items, maxlen=0)
    return time.process_time() - start


def measure_driver_costs(directory: str, images: str, work_directory: Path, count: int) -> None:
    def print_cost(step: str, seconds: float, rows: int) -> None:
        print(f"{step:32} {1e6 * seconds / rows:6.1f} microseconds a row")

    def generate_paths(rows: int) -> Iterable[str]:
        return (f"/data/photographs/2026/{n // 1000:06}/image_{n:012}.jpg" for n in range(rows))

    def get_peak_memory() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB.

    os.environ["PNPS_CACHE"] = str(work_directory)
    print_cost(
        "list", measure_cpu_seconds(find_images([images])), sum(1 for _ in find_images([images]))
    )
    detector = Detector.load(directory, device="cpu")
    with (
        distributed.connect(device="cpu") as ray,
        patch.object(scoring, "_start_actor", start_mock_actor),
    ):
        sample = list(islice(distributed.stream(ray, detector, generate_paths(20_000)), 20_000))
        before = get_peak_memory()
        print_cost(
            "send, receive, cache",
            measure_cpu_seconds(distributed.stream(ray, detector, generate_paths(count))),
            count,
        )
        growth = get_peak_memory() - before
        print(f"{'memory':32} {before / 1e6:6.0f} MB, and {growth / 1e6:.0f} MB more")
    print(
        f"{'cache':32} {detector.extractor.cache.get_usage()['parts'][1] / count:6.1f} bytes a row"
    )
    for name in ("out.csv", "out.parquet"):
        print_cost(
            f"write {name}",
            measure_cpu_seconds(
                map(write_results, [sample], [work_directory / name], strict=False)
            ),
            len(sample),
        )
        print(f"{name:32} {(work_directory / name).stat().st_size / len(sample):6.1f} bytes a row")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("detector")
    parser.add_argument("directory")
    parser.add_argument("--driver", type=int, nargs="?", const=250_000, metavar="ROWS")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        if arguments.driver:
            measure_driver_costs(
                arguments.detector, arguments.directory, Path(work_directory), arguments.driver
            )
        else:
            compare_rates(arguments.detector, arguments.directory, Path(work_directory))


if __name__ == "__main__":
    main()
