"""Within-class whitening: a metric in which what varies within a class counts for little."""

from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pnps.features import Features, TrainingSet
from pnps.scorers.base import TensorComponent
from pnps.scorers.words import compute_word_usage

_MIN_IMAGES_PER_CLASS = 1.5
_TOTAL_COVARIANCE_SHRINKAGE = 0.8
# A direction counts half once classes differ along it this many times more than on average.
_DISCRIMINANT_DAMPING = 1.9
_WORDS_PER_CLASS, _MAX_WORDS = 30, 1000


class Whitening(TensorComponent):
    """Centres one feature, and scales its shrunk within-class covariance to I / e.

    The shrinkage is fixed, because Ledoit and Wolf's estimate shrinks too little when images
    come in bursts. `tap` selects one row of a `layers` feature. With `discriminant`, the output
    keeps the directions of the class means and of the words that the training images match: a new
    class differs along those, and a new image of a known class mostly along others.
    """

    type_name = "whitening"
    default_config = {"tap": None, "shrinkage": 0.5, "discriminant": False}

    def fit(self, training_set: TrainingSet) -> Self:
        """Return the transform for the labelled images of `training_set`."""
        known = training_set.select_rows(training_set.labels >= 0)
        values, shrinkage = self._read_feature(known.features), self.config["shrinkage"]
        centre, means = values.mean(0), known.compute_class_means(values)
        residuals = values - means[known.labels]
        if len(values) < _MIN_IMAGES_PER_CLASS * known.class_count or not _has_variance(
            residuals, values
        ):
            residuals, shrinkage = values - centre, _TOTAL_COVARIANCE_SHRINKAGE
        if not _has_variance(residuals, values):
            return self.with_tensors(centre=centre, matrix=torch.eye(len(centre)))
        whitening = self.with_tensors(centre=centre, **fit_whitening_matrix(residuals, shrinkage))
        if not self.config["discriminant"]:
            return whitening
        assert known.texts is not None
        usage = compute_word_usage(known.features, len(known.texts.words))
        word_count = min(len(usage), _MAX_WORDS, _WORDS_PER_CLASS * (known.class_count + 1))
        words = known.texts.words[usage.topk(word_count).indices]
        offsets = [words - words.mean(0)] + ([means - centre] if known.class_count > 1 else [])
        scaled = [
            normalize(whitening.whiten_offsets(x)) / (len(x) * len(offsets)) ** 0.5 for x in offsets
        ]
        matrix = whitening.whiten_offsets(torch.eye(len(centre)))
        return self.with_tensors(centre=centre, matrix=matrix @ _fit_projection(torch.cat(scaled)))

    def forward(self, features: Features) -> dict[str, Tensor]:
        """Return the whitened feature under the name `config["output"]`."""
        offsets = self._read_feature(features) - self["centre"]
        return {self.config["output"]: self.whiten_offsets(offsets)}

    def whiten_offsets(self, offsets: Tensor) -> Tensor:
        """Apply the whitening matrix to (b, e) differences."""
        if "matrix" in self.tensor_names:
            return offsets @ self["matrix"]
        return (offsets - (offsets @ self["factor"].T) @ self["factor"]) * self["scale"]

    def _read_feature(self, features: Features) -> Tensor:
        values = features[self.required_features[0]]
        return values if self.config["tap"] is None else values[:, self.config["tap"]]


def fit_whitening_matrix(residuals: Tensor, shrinkage: float) -> dict[str, Tensor]:
    """Return the inverse square root of (1 - shrinkage) e Σ + shrinkage tr(Σ) I.

    For (n, e) `residuals` with n far below e, it is `scale` (I - `factor`ᵀ `factor`), which is
    several times faster to compute and to apply than a dense `matrix`.
    """
    count, width = residuals.shape
    ridge = shrinkage * residuals.square().sum() / count
    rows = residuals * ((1 - shrinkage) * width / count / ridge).sqrt()
    if 2 * count < width:
        eigenvalues, eigenvectors = torch.linalg.eigh(rows @ rows.T)
        roots = (1 + eigenvalues.clamp_min(0)).sqrt()
        factor = (eigenvectors * (roots * (1 + roots)).rsqrt()).T @ rows
        return {"factor": factor, "scale": ridge.rsqrt()}
    identity = torch.eye(width)
    cholesky = torch.linalg.cholesky(rows.T @ rows + identity)
    return {
        "matrix": torch.linalg.solve_triangular(cholesky, identity, upper=False).T * ridge.rsqrt()
    }


def _fit_projection(directions: Tensor) -> Tensor:
    """Return (e, r) coordinates of S (S + damping I / e)⁻¹, where S is the directions' scatter."""
    count, width = directions.shape
    basis = torch.linalg.qr(directions.T).Q if count < width else torch.eye(width)
    scatter = (coordinates := directions @ basis).T @ coordinates
    damped = scatter + _DISCRIMINANT_DAMPING / width * torch.eye(len(scatter))
    return basis @ torch.linalg.solve(damped, scatter)


def _has_variance(residuals: Tensor, values: Tensor) -> bool:
    return bool(residuals.square().mean() > 1e-11 * values.square().mean())
