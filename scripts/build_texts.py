"""Encode the fixed word lists with the default backbone, which saves minutes on a first run.

    python scripts/build_texts.py

Each embedding ships as int8 offsets from the mean, which keeps its cosine above 0.9999.
"""

import torch
from safetensors.torch import save_file

from pnps.encoders import DEFAULT_BACKBONE, load_encoder
from pnps.encoders.vision_language import SHIPPED_DIRECTORY, compute_text_id
from pnps.prompts import build_attribute_prompts
from pnps.scorers.words import build_vocabulary_prompts


def main() -> None:
    texts = sorted({*build_attribute_prompts(), *build_vocabulary_prompts()})
    encoder = load_encoder(DEFAULT_BACKBONE)
    encoder.has_shipped_texts = False
    embeddings = encoder.encode_texts(texts)
    centre = embeddings.mean(0)
    steps = (embeddings - centre).abs().amax(1) / 127
    offsets = ((embeddings - centre) / steps[:, None]).round().to(torch.int8)
    ids = torch.tensor([compute_text_id(text) for text in texts])
    tensors = {"ids": ids, "offsets": offsets, "steps": steps, "centre": centre}
    save_file(tensors, SHIPPED_DIRECTORY / "texts.safetensors")


if __name__ == "__main__":
    main()
