"""Attention pooling whose probes learn which patches separate the user's classes.

The backbone pools its patches to match a caption, so a shelf counts as much as the product on it.
"""

from math import gcd
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize
from torch.optim.adam import adam

from pnps.features import Features, TrainingSet
from pnps.progress import track_progress
from pnps.scorers.base import TensorComponent

_HEAD_COUNT = 12
_MAX_CLASSES, _MAX_IMAGES, _MAX_PATCH_BYTES = 128, 1600, 500_000_000
_EPOCH_COUNT, _MIN_STEPS, _TRAINING_BATCH_SIZE, _BATCH_SIZE = 3, 50, 16, 32
_PROBE_LEARNING_RATE, _CLASS_LEARNING_RATE, _LOGIT_SCALE = 0.2, 1e-3, 12.0
_ADAM_DEFAULTS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}


class _Adam:
    """Adam for one tensor. `torch.optim.Adam` imports the compiler, a fifth of a warm fit."""

    def __init__(self, parameter: Tensor, learning_rate: float) -> None:
        self.parameter, self.learning_rate = parameter.requires_grad_(), learning_rate
        moments = [torch.zeros_like(parameter)], [torch.zeros_like(parameter)]
        self.state: Any = *moments, [], [torch.zeros(())]

    def update_parameter(self, rate_factor: float) -> None:
        """Apply the parameter's gradient, and clear it."""
        assert self.parameter.grad is not None
        options: Any = {"lr": rate_factor * self.learning_rate, **_ADAM_DEFAULTS}
        adam(
            [self.parameter],
            [self.parameter.grad],
            *self.state,
            amsgrad=False,
            maximize=False,
            **options,
        )
        self.parameter.grad = None


class AttentionPooling(TensorComponent):
    """Maps an embedding and its patches to normalize(pooled patches + weight * embedding)."""

    type_name = "attention_pooling"
    default_config = {"embedding_weight": 0.7}

    @torch.no_grad()
    def cross_fit(self, training_set: TrainingSet, folds: Tensor) -> tuple[Self, Features]:
        """Return the fitted transform, and each image's output from probes that have not seen it.

        One set of probes learns without each fold. New images get the mean of the sets.
        """
        features = training_set.features.select_names(self.required_features)
        patch_name = self.required_features[1]
        first = features.select_rows(torch.arange(1))[patch_name]
        # The probes serve all classes alike, so the largest ones are enough.
        largest = training_set.count_images().argsort(descending=True, stable=True)[:_MAX_CLASSES]
        rows = torch.isin(training_set.labels, largest).nonzero()[:, 0]
        max_count = min(_MAX_IMAGES, _MAX_PATCH_BYTES // first.nbytes)
        rows = rows[training_set.select_rows(rows).sample_rows(max_count)]
        patches = first.new_empty(len(rows), *first.shape[1:])
        for part in torch.arange(len(rows)).split(_BATCH_SIZE):
            patches[part] = features.select_rows(rows[part])[patch_name]
        folds = folds.unique(return_inverse=True)[1]
        is_training = folds[rows, None] != torch.arange(int(folds.max()) + 1)
        probes = self._train_probes(training_set.select_rows(rows), patches, is_training)
        del patches
        outputs, parts = [], folds.split(_BATCH_SIZE)
        batches = track_progress(
            features.iterate_batches(_BATCH_SIZE), "Pooling patches", len(parts)
        )
        for batch, part in zip(batches, parts, strict=True):
            outputs.append(self._pool(probes, *batch.values())[torch.arange(len(part)), part])
        pooled = Features({self.config["output"]: torch.cat(outputs)})
        return self.with_tensors(probes=probes.mean(0)), pooled

    def forward(self, features: Features) -> dict[str, Tensor]:
        """Return the (b, d) pooled vectors under the name `config["output"]`."""
        embeddings, patches = (features[name] for name in self.required_features)
        return {self.config["output"]: self._pool(self["probes"][None], embeddings, patches)[:, 0]}

    def _pool(self, probes: Tensor, embeddings: Tensor, patches: Tensor) -> Tensor:
        """Return (b, F, d) outputs of (F, H, d) probes, each of which pools d / H channels."""
        set_count, head_count, _ = probes.shape
        weights = (probes.transpose(0, 1).flatten(0, 1) @ patches.mT).softmax(-1)
        slices = patches.unflatten(-1, (head_count, -1)).transpose(1, 2)
        pooled = (weights.unflatten(1, (head_count, set_count)) @ slices).transpose(1, 2).flatten(2)
        weighted = self.config["embedding_weight"] * embeddings[:, None]
        return normalize(normalize(pooled, dim=-1) + weighted, dim=-1)

    def _train_probes(self, sample: TrainingSet, patches: Tensor, is_training: Tensor) -> Tensor:
        """Return (F, H, d) probes. Set f trains a cosine classifier on `is_training[:, f]`."""
        count, patch_count, width = patches.shape
        embeddings = sample.features[self.required_features[0]]
        labels = sample.labels.unique(return_inverse=True)[1]
        generator = torch.Generator().manual_seed(sample.seed)
        probes = torch.zeros(is_training.shape[1], gcd(_HEAD_COUNT, width), width)
        mean_patches = torch.stack([image.float().mean(0, keepdim=True) for image in patches])
        initial = self._pool(probes[:1], embeddings, mean_patches)
        weights = normalize(is_training.float(), p=1, dim=0)
        centres = weights.T @ initial[:, 0]
        sums = torch.zeros(int(labels.max()) + 1, *centres.shape)
        classes = normalize(
            sums.index_add_(0, labels, weights[..., None] * (initial - centres)), dim=-1
        )
        step_count = max(_MIN_STEPS, _EPOCH_COUNT * count // _TRAINING_BATCH_SIZE)
        epochs = range(step_count * _TRAINING_BATCH_SIZE // count + 1)
        order = torch.cat([torch.randperm(count, generator=generator) for _ in epochs])
        optimisers = _Adam(probes, _PROBE_LEARNING_RATE), _Adam(classes, _CLASS_LEARNING_RATE)
        batches = order.split(_TRAINING_BATCH_SIZE)[:step_count]
        for step, rows in enumerate(track_progress(batches, "Training attention", step_count)):
            half = torch.randperm(patch_count, generator=generator)[: -(-patch_count // 2)]
            with torch.enable_grad():
                pooled = self._pool(probes, embeddings[rows], patches[rows[:, None], half].float())
                offsets = normalize(pooled - centres, dim=-1)
                cosines = torch.einsum("bfd,cfd->bcf", offsets, normalize(classes, dim=-1))
                targets = labels[rows, None].expand_as(is_training[rows])
                losses = cross_entropy(_LOGIT_SCALE * cosines, targets, reduction="none")
                (losses * is_training[rows]).mean().backward()
            for optimiser in optimisers:
                optimiser.update_parameter(1 - step / step_count)
        return probes.detach()
