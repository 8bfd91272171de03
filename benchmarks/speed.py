"""Time pnps beside stock `transformers` in one run, for docs/explanation/performance.md.

    python benchmarks/speed.py DIRECTORY DETECTOR... [--image-count 48] [--stock float32 bfloat16]

The pipelines take turns on copies of the images that no cache has seen, and the median of the
rounds is reported. The first detector is also timed on 12-megapixel JPEGs and on single images.
Processor time depends less on other processes than wall-clock time, so ratios use it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from uuid import uuid4

import numpy as np
from PIL import Image
from stock import build_stock_pipeline

from pnps import Detector
from pnps.images import find_images

ROUND_COUNT, LATENCY_IMAGE_COUNT = 3, 15


def copy_with_new_hashes(sources, count, directory):
    """Return the paths of `count` copies of `sources`, with unique bytes after the image data."""
    paths = []
    for source in (sources[index % len(sources)] for index in range(count)):
        paths.append(Path(directory, f"{uuid4()}{source.suffix}"))
        paths[-1].write_bytes(source.read_bytes() + uuid4().bytes)
    return paths


def write_large_jpeg(sources, path):
    """Write a 12-megapixel mosaic, which has the detail and file size of a camera's photograph."""
    mosaic = Image.new("RGB", (4000, 3000))
    for index in range(108):
        tile = Image.open(sources[index % len(sources)]).resize((334, 334))
        mosaic.paste(tile, (334 * (index % 12), 334 * (index // 12)))
    mosaic.save(path, quality=90)
    return path


def measure_seconds(function, *arguments):
    """Return the wall-clock and processor seconds of one call."""
    start = np.array([time.perf_counter(), time.process_time()])
    function(*arguments)
    return np.array([time.perf_counter(), time.process_time()]) - start


def compare_rates(pipelines, image_count, directory):
    """Print the rate of each of `pipelines`, which maps names to (function, sources)."""
    timings = {name: [] for name in pipelines}
    for count in [2] + [image_count // ROUND_COUNT] * ROUND_COUNT:  # The first is a warm-up.
        for name, (function, sources) in pipelines.items():
            paths = copy_with_new_hashes(sources, count, directory)
            timings[name].append(measure_seconds(function, paths) / count)
    medians = {name: np.median(rounds[1:], axis=0) for name, rounds in timings.items()}
    baseline_name = next(iter(medians))
    for name, (wall_seconds, processor_seconds) in medians.items():
        print(
            f"{name}: {1 / wall_seconds:.1f} images/s, {1e3 * processor_seconds:.1f} processor ms "
            f"an image, {medians[baseline_name][1] / processor_seconds:.2f} x {baseline_name}"
        )


def print_process_cost(name, *arguments):
    """Print the wall-clock time and peak memory of a Python process with `arguments`."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"The command {arguments} failed with wait status {status}.")
    print(f"{name}: {time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB")


def run_benchmark(arguments, directory):
    sources = list(map(Path, find_images([arguments.directory])))
    # A child inherits its parent's peak memory, so these run before any model is loaded.
    [path] = copy_with_new_hashes(sources, 1, directory)
    print_process_cost("first result", "-m", "pnps", "score", arguments.detectors[0], path)
    print_process_cost("first stock embedding", Path(__file__).with_stem("stock"), "float32", path)
    pipelines = {f"stock {x}": (build_stock_pipeline(x), sources) for x in arguments.stock}
    for name in arguments.detectors:
        pipelines[name] = Detector.load(name, device="cpu").predict, sources
    predict = pipelines[arguments.detectors[0]][0]
    pipelines["12 megapixels"] = predict, [write_large_jpeg(sources, directory / "large.jpg")]
    compare_rates(pipelines, arguments.image_count, directory)
    paths = copy_with_new_hashes(sources, LATENCY_IMAGE_COUNT, directory)
    latency = np.median([measure_seconds(predict, path)[0] for path in paths])
    print(f"latency of one image: {1e3 * latency:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory")
    parser.add_argument("detectors", nargs="+")
    parser.add_argument("--image-count", type=int, default=48)
    parser.add_argument("--stock", nargs="*", default=["float32"], choices=["float32", "bfloat16"])
    with tempfile.TemporaryDirectory() as directory:
        run_benchmark(parser.parse_args(), Path(directory))


if __name__ == "__main__":
    main()
