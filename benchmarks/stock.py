"""Compute image embeddings with stock `transformers`: the baseline of `speed.py`.

python benchmarks/stock.py float32|bfloat16 IMAGE...
"""

import sys
from itertools import batched

import torch
from PIL import Image
from transformers import SiglipImageProcessorPil, SiglipVisionModel

MODEL_NAME, BATCH_SIZE = "google/siglip-base-patch16-224", 8
# The files that a fit has downloaded. An import of pnps would add to the baseline's start-up.
OPTIONS = {"revision": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed", "local_files_only": True}


def build_stock_pipeline(dtype_name):
    """Return a function from image paths to their embeddings, in batches."""
    dtype = getattr(torch, dtype_name)
    processor = SiglipImageProcessorPil.from_pretrained(MODEL_NAME, **OPTIONS)
    model = SiglipVisionModel.from_pretrained(MODEL_NAME, dtype=dtype, **OPTIONS)

    @torch.inference_mode()
    def embed_batch(paths):
        images = [Image.open(path).convert("RGB") for path in paths]
        return model(processor(images, return_tensors="pt").pixel_values.to(dtype)).pooler_output

    return lambda paths: list(map(embed_batch, batched(paths, BATCH_SIZE, strict=False)))


if __name__ == "__main__":
    build_stock_pipeline(sys.argv[1])(sys.argv[2:])
