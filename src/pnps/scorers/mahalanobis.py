"""The Mahalanobis distance to each class mean (Lee et al., 2018)."""

from typing import Self

import torch
from torch import Tensor

from pnps.features import Features, TrainingSet
from pnps.scorers.base import LogitScorer, compute_squared_distances


class MahalanobisScorer(LogitScorer):
    """logit_c = -mean over features of ½ log(|z - μ_c|² + epsilon), for whitened features z.

    The logarithm keeps one distant feature from dominating the others.
    """

    type_name = "mahalanobis"
    default_config = {"epsilon": 1e-3}

    def fit(self, training_set: TrainingSet) -> Self:
        """Return a scorer with the class means of each feature."""
        values = (training_set.features[name] for name in self.required_features)
        means = map(training_set.compute_class_means, values)
        return self.with_tensors(**{f"means_{index}": mean for index, mean in enumerate(means)})

    def compute_logits(self, features: Features) -> Tensor:
        """Return (b, C) negative log distances."""
        distances = []
        for index, name in enumerate(self.required_features):
            means = self[f"means_{index}"]
            distances.append(
                compute_squared_distances(features[name], means, means.square().sum(1))
            )
        return -0.5 * (torch.stack(distances) + self.config["epsilon"]).log().mean(0)
