"""Grad-CAM (Selvaraju et al., 2017) of a class's prompts, on the last patch tokens."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor

from pnps.encoders.towers import VisionTower
from pnps.prompts import (
    Descriptions,
    EncodeTexts,
    build_negative_prompt,
    build_plain_prompt,
    build_positive_prompts,
)

_RIVAL_COUNT, _SIBLING_COUNT = 6, 3
_BLUR_SIGMA = 0.8  # In patches. It evens out the few tokens in which a ViT keeps global state.


def compute_prompt_directions(
    descriptions: Descriptions, ranking: Sequence[int], encode_texts: EncodeTexts
) -> dict[str, Tensor]:
    """Return (d,) directions from other classes' prompts to those of the class `ranking[0]`.

    Without that contrast, a prompt's cosine mostly measures "a photo", and marks the background.
    """
    (own, *others), classes = ranking, descriptions.classes
    pairs = zip(build_positive_prompts(descriptions), classes, strict=True)
    prompts = [texts or [build_plain_prompt(entry.words)] for texts, entry in pairs]

    def subtract_means(texts: list[str], other_texts: list[str]) -> Tensor:
        return encode_texts(texts).mean(0) - encode_texts(other_texts).mean(0)

    def list_negatives(a: int, b: int) -> list[str]:
        count = len(classes[b].features)
        return [build_negative_prompt(descriptions, a, b, index) for index in range(count)]

    rival_prompts = [text for other in others[:_RIVAL_COUNT] for text in prompts[other]]
    positive = subtract_means(prompts[own], rival_prompts or ["a photo of something"])
    group = classes[own].group.casefold()
    siblings = [x for x in others if classes[x].features and classes[x].group.casefold() == group]
    if not siblings or not classes[own].features:
        return {"positive": positive}
    negative = subtract_means(  # The two sides of Eq. 8.
        [text for other in siblings[:_SIBLING_COUNT] for text in list_negatives(own, other)],
        [text for other in siblings[:_SIBLING_COUNT] for text in list_negatives(other, own)],
    )
    return {"all": (positive + negative) / 2, "positive": positive, "negative": negative}


def compute_grad_cam(
    tower: VisionTower, pixels: Tensor, compute_targets: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return (k, grid, grid) maps for the (k,) targets of the embedding of (H, W, 3) `pixels`."""
    # The last layer from which patches reach the embedding. CLIP reads only its class token.
    layer = tower.get_submodule(
        f"blocks.{len(tower.blocks) - 1}.norm1" if tower.is_clip else "norm"
    )
    outputs: list[Tensor] = []
    hook = layer.register_forward_hook(lambda *args: outputs.append(args[2].requires_grad_()))
    with hook, torch.enable_grad():
        targets = compute_targets(tower(pixels[None], ())["embedding"][0])
        gradients = [torch.autograd.grad(x, outputs, retain_graph=True)[0] for x in targets]
    grid = tower.config.size // tower.config.patch_size
    tokens = outputs[0].detach()[0, -(grid**2) :]
    weights = torch.cat(gradients)[:, -(grid**2) :].mean(1)
    # Unlike a convolution's, a token's channels have no natural zero, so the mean is subtracted.
    return (weights @ (tokens - tokens.mean(0)).T).unflatten(1, (grid, grid))


def normalize_heatmap(values: np.ndarray) -> np.ndarray:
    """Return the positive part of the blurred (grid, grid) `values`, with a maximum of 1."""
    positive = gaussian_filter(values, _BLUR_SIGMA).clip(0)
    return positive / max(positive.max(), 1e-30)
