"""The protocol of everything that maps features to class logits and an OOD score."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from pnps.features.component import Component
from pnps.features.features import Features

OUTLIER_LABEL = -1


class TextEmbeddings(NamedTuple):
    """Unit text vectors for all C classes of a detector, and for V other words."""

    plain: Tensor
    """(C, d): the prompt that holds only the class name."""
    described: Tensor
    """(C, d): the mean of the positive prompts."""
    words: Tensor
    """(V, d): the vocabulary, followed by `lookalike_count` guessed names of OOD classes."""
    lookalike_count: int = 0


@dataclass(frozen=True)
class TrainingSet:
    """The n labelled images that a scorer may learn from."""

    features: Features
    labels: Tensor
    """(n,) indices into `classes`, or `OUTLIER_LABEL` for an example of an OOD image."""
    groups: Tensor
    """(n,) integers. Images of one group, such as a burst, are held out together."""
    classes: Tensor
    """(C,) indices among the detector's classes. Cross-validation may leave some out."""
    seed: int = 0
    device: str = "cpu"
    """Where gradient descent runs. The features and the fitted scorer are on the CPU."""
    texts: TextEmbeddings | None = None
    """None without a text encoder. Index its classes with `classes`."""

    @property
    def class_count(self) -> int:
        """The number of classes, including those without an image."""
        return len(self.classes)

    def with_features(self, features: Features) -> TrainingSet:
        """Return the same images with other `features`."""
        return replace(self, features=features)

    def select_rows(self, rows: Tensor) -> TrainingSet:
        """Return the images at `rows`, which holds indices or a mask."""
        features, labels, groups = self.features.select_rows(rows), self.labels, self.groups
        return replace(self, features=features, labels=labels[rows], groups=groups[rows])

    def select_classes(self, class_mask: Tensor) -> TrainingSet:
        """Return the outliers and the images of the classes in `class_mask`, renumbered."""
        subset = self.select_rows(torch.cat([class_mask, torch.tensor([True])])[self.labels])
        labels = torch.cat([class_mask.cumsum(0) - 1, torch.tensor([OUTLIER_LABEL])])[subset.labels]
        return replace(subset, labels=labels, classes=self.classes[class_mask])

    def count_images(self) -> Tensor:
        """Return the (C,) number of images in each class."""
        return self.labels[self.labels >= 0].bincount(minlength=self.class_count)

    def compute_class_means(self, values: Tensor) -> Tensor:
        """Return the (C, e) class means of (n, e) `values`, which are 0 for a class of no image."""
        known = self.labels >= 0
        sums = values.new_zeros(self.class_count, values.shape[1])
        sums.index_add_(0, self.labels[known], values[known])
        return sums / self.count_images().clamp_min(1)[:, None]

    def sample_rows(self, max_count: int) -> Tensor:
        """Return at most `max_count` random rows in order, thinning the largest classes first."""
        generator = torch.Generator().manual_seed(self.seed)
        shuffled = torch.randperm(len(self.labels), generator=generator)
        sorted_labels, order = self.labels[shuffled].sort(stable=True)
        ranks = torch.arange(len(order)) - torch.searchsorted(sorted_labels, sorted_labels)
        return shuffled[order][ranks.argsort(stable=True)[:max_count]].sort().values


class ScorerOutput(NamedTuple):
    """A scorer's output for a batch of b images."""

    logits: Tensor
    """(b, C); higher means a better match to the class."""
    scores: Tensor
    """(b,); higher means more likely OOD."""


class Scorer(Component, Protocol):
    """A `torch.nn.Module` that ONNX can export. No output row depends on another row.

    It may also define `compute_contributions(features)`, which returns named (b,) terms of the
    score, and `compute_anomaly_maps(features)`, which returns (b, height, width) values.
    """

    @property
    def required_features(self) -> tuple[str, ...]:
        """The names of the features that `fit` and `forward` read."""

    def fit(self, training_set: TrainingSet) -> Self:
        """Return a new scorer fitted on `training_set`. `self` is unchanged."""

    def forward(self, features: Features) -> ScorerOutput:
        """Score a batch, on the device of its tensors."""
