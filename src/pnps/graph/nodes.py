"""The nodes of an image's graph (Eq. 12), at the ViG's width."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, normalize


@dataclass(frozen=True)
class GraphBatch:
    """A batch of graphs with M patch nodes and then T prompt nodes."""

    patches: Tensor  # (b, M, w)
    prompts: Tensor  # (b, T, w)
    neighbours: Tensor  # (b, M + T, K)


def build_prompt_table(class_count: int, feature_count: int, pairs: Tensor) -> Tensor:
    """Return the (C, T) indices of each class's prompt nodes (Eq. 12), padded with -1.

    They index all positive prompts, followed by all negative prompts.
    """
    classes = torch.cat([torch.arange(class_count), pairs[:, 0]]).repeat_interleave(feature_count)
    rows = classes.argsort(stable=True).split(classes.bincount().tolist())
    return nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=-1)


def downsample_patches(patches: Tensor, max_grid_size: int | None) -> Tensor:
    """Average a square grid of `patches` (b, M, d) down to at most `max_grid_size` nodes a side."""
    if max_grid_size is None:
        return patches
    side = math.isqrt(patches.shape[1])
    if side > max_grid_size and side**2 == patches.shape[1]:
        grid = patches.unflatten(1, (side, side)).permute(0, 3, 1, 2)
        patches = avg_pool2d(grid, math.ceil(side / max_grid_size), ceil_mode=True).flatten(2).mT
    return normalize(patches, dim=-1)


class NodeProjection(nn.Module):
    """A fixed projection onto the patches' principal axes, applied once for all epochs."""

    def __init__(self, dimension: int, width: int) -> None:
        super().__init__()
        self.patch_mean: Tensor = nn.Buffer(torch.zeros(dimension))
        self.prompt_mean: Tensor = nn.Buffer(torch.zeros(dimension))
        self.prompt_scale: Tensor = nn.Buffer(torch.ones(()))
        self.axes: Tensor = nn.Buffer(torch.zeros(dimension, width))

    def fit(self, patches: Tensor, prompts: Tensor) -> None:
        """Fit the axes on a sample of `patches` (m, d), and standardise each modality."""
        self.patch_mean, self.prompt_mean = patches.mean(0), prompts.mean(0)
        centred = patches - self.patch_mean
        variances, axes = torch.linalg.eigh((centred.T @ centred / len(centred)).double())
        rank = min(self.axes.shape)
        self.axes[:, :rank] = axes[:, -rank:] / variances[-rank:].mean().clamp(min=1e-12).sqrt()
        deviation = ((prompts - self.prompt_mean) @ self.axes).square().mean().sqrt()
        self.prompt_scale = 1 / deviation.clamp(min=0.01)

    def project_patches(self, patches: Tensor) -> Tensor:
        """Map `patches` (..., d) to (..., w)."""
        return patches @ self.axes - self.patch_mean @ self.axes

    def project_prompts(self, prompts: Tensor) -> Tensor:
        """Map `prompts` (..., d) to (..., w)."""
        return (prompts - self.prompt_mean) @ self.axes * self.prompt_scale
