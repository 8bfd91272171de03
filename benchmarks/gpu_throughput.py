"""Measure the images a second that `score` reads from files and scores on a GPU.

    python benchmarks/gpu_throughput.py DETECTOR DIRECTORY [--image-count 20000]

The baseline is what a user would write: `transformers` in float16, behind a `DataLoader` on all
cores. Both decode copies of the same files that no cache has seen, and both start their workers
within the measured time. The encoder alone, on pixels that are on the device, is the upper bound.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from speed import copy_with_new_hashes
from torch.utils.data import DataLoader
from transformers import AutoImageProcessor, AutoModel

from pnps import Detector
from pnps.images import find_images

BATCH_SIZE = 128


def load_batch(processor, paths):
    images = [Image.open(path).convert("RGB") for path in paths]
    return processor(images, return_tensors="pt").pixel_values.half()


@torch.inference_mode()
def measure_rate(process_paths, sources, image_count):
    """Return the images a second of `process_paths`, after a warm-up on other copies."""
    with tempfile.TemporaryDirectory() as directory:
        process_paths(copy_with_new_hashes(sources, min(image_count, 2 * BATCH_SIZE), directory))
        paths = copy_with_new_hashes(sources, image_count, directory)
        start = time.perf_counter()
        process_paths(paths)
        return image_count / (time.perf_counter() - start)


def compare_pipelines(detector, sources, image_count):
    encoder, device = detector.extractor.encoders["backbone"], detector.extractor.device
    directory = encoder.checkpoint.get_directory()
    collate = partial(load_batch, AutoImageProcessor.from_pretrained(directory))
    model = AutoModel.from_pretrained(directory, dtype=torch.float16).vision_model.to(device)
    pixels = torch.from_numpy(detector.extractor.load_pixels(sources[0], "backbone")).to(device)

    def run_data_loader(paths):
        options = {"num_workers": os.process_cpu_count(), "pin_memory": device == "cuda"}
        for batch in DataLoader(paths, BATCH_SIZE, collate_fn=collate, **options):
            model(pixel_values=batch.to(device, non_blocking=True)).pooler_output.cpu()

    def run_encoder(paths):
        for batch in pixels.expand(len(paths), -1, -1, -1).split(BATCH_SIZE):
            encoder.encode_images(batch, ["embedding"])["embedding"].cpu()

    baseline = measure_rate(run_data_loader, sources, image_count)
    print(f"DataLoader, float16: {baseline:.1f} images/s")
    for name, process_paths in {"score": detector.predict, "encoder alone": run_encoder}.items():
        rate = measure_rate(process_paths, sources, image_count)
        print(f"{name}: {rate:.1f} images/s, {rate / baseline:.2f} x DataLoader")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("detector", help="one with a CLIP or SigLIP backbone")
    parser.add_argument("directory")
    parser.add_argument("--device", default="cuda", choices=["cuda", "mps", "cpu"])
    parser.add_argument("--image-count", type=int, default=20_000)
    arguments = parser.parse_args()
    sources = list(map(Path, find_images([arguments.directory])))
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["PNPS_CACHE"] = cache_directory
        detector = Detector.load(arguments.detector, device=arguments.device)
        compare_pipelines(detector, sources, arguments.image_count)


if __name__ == "__main__":
    main()
