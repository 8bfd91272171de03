"""Differentiable towers, and the duration of a pass through one."""

import time
from functools import cache, lru_cache
from typing import Any

import torch

from pnps.encoders import FeatureExtractor, VisionLanguageEncoder
from pnps.errors import PnpsError


@lru_cache(maxsize=1)
def load_tower(extractor: FeatureExtractor, modality: str) -> Any:
    """Return the "vision" or "text" tower on the device. Its blocks use native bfloat16."""
    encoder: Any = extractor.encoders["backbone"]
    device, capabilities = extractor.device, torch.cpu.get_capabilities()
    if not isinstance(encoder, VisionLanguageEncoder):
        raise PnpsError("Gradient methods need a CLIP or SigLIP backbone. Leave them out.")
    tower = (encoder.build_text_tower() if modality == "text" else encoder.build_module()).to(
        device
    )
    is_native = device == "cpu" and (
        capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    )
    is_native = is_native or (device == "cuda" and torch.cuda.is_bf16_supported(False))
    for block in tower.blocks if is_native and encoder.precision != "float32" else ():
        for name in "qkv", "out", "fc1", "fc2":  # The residual stream stays in float32.
            block.get_submodule(name).bfloat16()
        block.forward = torch.autocast(device, torch.bfloat16)(block.forward)
    return tower


@cache
def measure_pass_seconds(extractor: FeatureExtractor, modality: str) -> float:
    """Return the seconds of one input's pass. With frozen weights, both directions cost alike."""
    tower, is_text = load_tower(extractor, modality), modality == "text"
    shape = (8, *tower.positions.shape) if is_text else (2, tower.config.size, tower.config.size, 3)
    inputs = torch.zeros(shape, device=extractor.device, requires_grad=True)
    for _ in range(2):  # The first pass also builds the kernels.
        start, indices = time.perf_counter(), torch.zeros(len(inputs), dtype=torch.int64)
        outputs = (
            tower.encode_embeddings(inputs, indices) if is_text else tower(inputs, ())["embedding"]
        )
        torch.autograd.grad(outputs.sum(), inputs)[0].cpu()  # The copy waits for an accelerator.
    return (time.perf_counter() - start) / (2 * len(inputs))
