"""Kernel ridge regression onto one-hot labels, which decays to 0 away from the training images."""

from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pnps.features import OUTLIER_LABEL, Features, TrainingSet
from pnps.scorers.base import LogitScorer, compute_squared_distances


class KernelRidgeScorer(LogitScorer):
    """logits = k(x, X) (K + ridge I)⁻¹ Y, on the concatenated features.

    The "cosine" kernel is exp(gamma (cosine - 1)), with the cosine averaged over the features.
    The "rational_quadratic" kernel is 1 / (1 + |x - y|² / (gamma v)), where v is the within-class
    variance. An example of an OOD image has `outlier_target` for every class.
    """

    type_name = "kernel_ridge"
    default_config = {
        "kernel": "cosine",
        "gamma": 3.0,
        "ridge": 0.1,
        "outlier_target": -0.5,
        "max_centres": 5000,
    }

    def fit(self, training_set: TrainingSet) -> Self:
        """Return a scorer whose centres are at most `max_centres` of the training images."""
        count = max(self.config["max_centres"], training_set.class_count + 1)
        sample = training_set.select_rows(training_set.sample_rows(count))
        centres, labels = self.concatenate_features(sample.features), sample.labels
        residuals = (centres - sample.compute_class_means(centres)[labels])[labels >= 0]
        # With one image a class there is no residual, and whitening has set the scale to about 1.
        variance = residuals.square().sum(1).mean()
        variance = variance if variance > 1e-6 else centres.var(0, correction=0).sum() / 4 + 1e-3
        tensors = {"centres": centres, "norms": centres.square().sum(1), "variance": variance}
        gram = self.with_tensors(**tensors).compute_kernel(centres)
        gram.diagonal().add_(self.config["ridge"])
        targets = (labels[:, None] == torch.arange(sample.class_count)).float()
        targets[labels == OUTLIER_LABEL] = self.config["outlier_target"]
        weights = torch.cholesky_solve(targets, torch.linalg.cholesky(gram))
        return self.with_tensors(**tensors, weights=weights)

    def compute_logits(self, features: Features) -> Tensor:
        """Return the (b, C) regression outputs."""
        return self.compute_kernel(self.concatenate_features(features)) @ self["weights"]

    def concatenate_features(self, features: Features) -> Tensor:
        """Return the (b, e) points on which the kernel is defined."""
        parts = [features[name] for name in self.required_features]
        parts = [normalize(part) for part in parts] if self.config["kernel"] == "cosine" else parts
        return torch.cat(parts, 1) / len(parts) ** 0.5

    def compute_kernel(self, points: Tensor) -> Tensor:
        """Return the (b, m) kernel values between `points` and the centres."""
        distances = compute_squared_distances(points, self["centres"], self["norms"])
        if self.config["kernel"] == "cosine":
            return (-0.5 * self.config["gamma"] * distances).exp()
        return 1 / (1 + distances / (self.config["gamma"] * self["variance"]))
