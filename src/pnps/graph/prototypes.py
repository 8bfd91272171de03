"""Class means of pooled patches, compared by cosine after whitening. The paper has no such term."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize


class WhitenedPrototypes(nn.Module):
    """Maps pooled patches (b, d) to (b, C) whitened cosines. All are zero until `fit`."""

    def __init__(self, class_count: int, dimension: int) -> None:
        super().__init__()
        self.centre: Tensor = nn.Buffer(torch.zeros(dimension))
        self.whitening_matrix: Tensor = nn.Buffer(torch.eye(dimension))
        self.class_means: Tensor = nn.Buffer(torch.zeros(class_count, dimension))
        self.empty_class_mask: Tensor = nn.Buffer(torch.zeros(class_count, dtype=torch.bool))

    def forward(self, pooled: Tensor) -> Tensor:
        cosines = self._whiten_vectors(pooled) @ self.class_means.T
        # A class without images ties with the nearest class, so that its prompts decide.
        return torch.where(self.empty_class_mask, cosines.amax(1, keepdim=True), cosines)

    def fit(self, pooled: Tensor, labels: Tensor) -> Self:
        """Fit the class means and the within-class whitening in place."""
        counts = labels.bincount(minlength=len(self.class_means))[:, None]
        sums = torch.zeros_like(self.class_means).index_add(0, labels, pooled)
        means = sums / counts.clamp(min=1)
        covariance = compute_shrunk_covariance((pooled - means[labels]).double())
        variances, axes = torch.linalg.eigh(covariance)
        self.whitening_matrix = (axes * variances.clamp(min=1e-12).rsqrt()).float().contiguous()
        # With one class, centring would reduce its mean to the zero vector.
        if counts.count_nonzero() > 1:
            self.centre = pooled.mean(0)
        self.class_means = self._whiten_vectors(means) * (counts > 0)
        self.empty_class_mask = counts[:, 0] == 0
        return self

    def _whiten_vectors(self, pooled: Tensor) -> Tensor:
        return normalize((pooled - self.centre) @ self.whitening_matrix, dim=-1)


def compute_shrunk_covariance(residuals: Tensor) -> Tensor:
    """Return the (d, d) Ledoit-Wolf covariance of centred `residuals`, shrunk by at least 1%."""
    from sklearn.covariance import ledoit_wolf_shrinkage, shrunk_covariance

    shrinkage = ledoit_wolf_shrinkage(residuals.numpy(), True) if len(residuals) > 1 else 1
    covariance = (residuals.T @ residuals / len(residuals)).numpy()
    return torch.from_numpy(shrunk_covariance(covariance, min(max(shrinkage, 0.01), 1)))
