"""Measure the activation statistics that ship for the default backbone's int8 engine.

    python scripts/build_statistics.py IMAGENET_TRAIN

IMAGENET_TRAIN has a directory for each class. Increment `ENGINE_VERSION` after running this.
"""

import random
import sys
from pathlib import Path

from safetensors.torch import save_file

from pnps.encoders import DEFAULT_BACKBONE, load_encoder
from pnps.encoders.vision_language import PROMPT_SUFFIXES, SHIPPED_DIRECTORY
from pnps.images import get_sample_photographs


def main(train_directory: Path) -> None:
    directories = random.Random(0).sample(sorted(train_directory.iterdir()), 72)
    paths = [min(directory.iterdir()) for directory in directories]
    names = [directory.name.partition("_")[2].replace("_", " ") for directory in directories]
    texts = [f"a photo of a {name}{PROMPT_SUFFIXES[i % 3]}" for i, name in enumerate(names)]
    encoder = load_encoder(DEFAULT_BACKBONE, precision="float32")
    statistics = {
        "vision": encoder.measure_image_statistics([*paths, *get_sample_photographs().values()]),
        "text": encoder.measure_text_statistics(texts + names[:18]),
    }
    for modality, tensors in statistics.items():
        save_file(tensors, SHIPPED_DIRECTORY / f"{modality}-statistics.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
