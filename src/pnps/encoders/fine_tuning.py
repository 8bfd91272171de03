"""Fine-tune a small vision transformer on the user's classes, with a cosine classifier."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import normalize

from pnps.progress import track_progress

_BATCH_SIZE = 16
_LEARNING_RATE, _LAYER_DECAY, _HEAD_LEARNING_RATE, _LOGIT_SCALE = 3e-5, 0.9, 1e-3, 12.0
_MIN_CROP_AREA, _MAX_ROTATION, _MAX_LOG_CONTRAST = 0.6, math.radians(10), 0.2
_SYMMETRY_SAMPLE_SIZE = 32
# Of a transformed image's mean cosine to its class mean, relative to the original's.
_MIN_SYMMETRY = 0.8


class Symmetries(NamedTuple):
    """The transforms that leave the classes as they are, as satellite images and slides allow."""

    flips: bool
    quarter_turns: bool


@torch.inference_mode(False)
@torch.enable_grad()
def fine_tune_module(
    module: Any, pixels: Tensor, labels: Tensor, size: int, step_count: int, seed: int
) -> None:
    """Train the blocks of a `LibraryModule` in place, on its device.

    `pixels` are (n, H, W, 3) uint8, somewhat larger than the module's input `size`. Every label
    from 0 to the highest has an image.
    """
    generator, device = torch.Generator().manual_seed(seed), next(module.parameters()).device
    pixels, labels = pixels.to(device).permute(0, 3, 1, 2), labels.to(device)

    def embed_images(images: Tensor) -> Tensor:
        return module(images.permute(0, 2, 3, 1), ())["embedding"]

    def resize_images(images: Tensor) -> Tensor:
        return functional.interpolate(images.float(), size, mode="bilinear", antialias=True)

    with torch.no_grad():
        embeddings = torch.cat([embed_images(resize_images(x)) for x in pixels.split(_BATCH_SIZE)])
        centre, one_hot = embeddings.mean(0), functional.one_hot(labels).float()
        head = normalize(one_hot.T @ normalize(embeddings - centre))
        rows = torch.randperm(len(labels), generator=generator)[:_SYMMETRY_SAMPLE_SIZE]
        sample = resize_images(pixels[rows])
        variants = (
            embeddings[rows],
            embed_images(sample.flip(3)),
            embed_images(sample.rot90(1, (2, 3))),
        )
        original, *others = ((normalize(x - centre) * head[labels[rows]]).sum() for x in variants)
        symmetries = Symmetries(*(bool(x > _MIN_SYMMETRY * original) for x in others))
    groups = [
        {"params": list(block.parameters()), "lr": _LEARNING_RATE * _LAYER_DECAY**depth}
        for depth, block in enumerate(reversed(module.blocks))
    ]
    module.requires_grad_(False)
    for block in module.blocks:
        block.requires_grad_()
    groups.append({"params": [head.requires_grad_()], "lr": _HEAD_LEARNING_RATE})
    optimiser = torch.optim.AdamW(groups, fused=True)
    rates: Any = [group["lr"] for group in groups]
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, rates, step_count + 1, pct_start=0.15, cycle_momentum=False
    )
    # Each class is drawn equally often, however few images it has.
    weights = 1 / labels.bincount()[labels].cpu()
    for _ in track_progress(range(step_count), "Fine-tuning a small encoder", step_count):
        rows = torch.multinomial(weights, min(_BATCH_SIZE, len(weights)), generator=generator)
        embeddings = embed_images(augment_images(pixels[rows], size, symmetries, generator))
        logits = _LOGIT_SCALE * normalize(embeddings - centre) @ normalize(head).T
        optimiser.zero_grad()
        functional.cross_entropy(logits, labels[rows]).backward()
        optimiser.step()
        schedule.step()


def augment_images(
    images: Tensor, size: int, symmetries: Symmetries, generator: torch.Generator
) -> Tensor:
    """Return (b, 3, size, size) random crops, rotations and contrasts of (b, 3, H, W) `images`."""
    area, tilt, x, y, contrast, flip, turns = torch.rand(7, len(images), generator=generator).to(
        images.device
    )
    side = (_MIN_CROP_AREA + (1 - _MIN_CROP_AREA) * area).sqrt()
    angle = (2 * tilt - 1) * _MAX_ROTATION + symmetries.quarter_turns * (
        4 * turns
    ).floor() * math.pi / 2
    width = torch.where(symmetries.flips & (flip < 0.5), -side, side)
    top = width * angle.cos(), -width * angle.sin(), (2 * x - 1) * (1 - side)
    bottom = side * angle.sin(), side * angle.cos(), (2 * y - 1) * (1 - side)
    matrices = torch.stack(top + bottom, 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrices, [len(images), 3, size, size], align_corners=False)
    crops = functional.grid_sample(
        images.float(), grid, padding_mode="reflection", align_corners=False
    )
    means, gains = (
        crops.mean((1, 2, 3), keepdim=True),
        ((2 * contrast - 1) * _MAX_LOG_CONTRAST).exp(),
    )
    return ((crops - means) * gains.view(-1, 1, 1, 1) + means).clamp(0, 255)
