"""MaxLogit (Hendrycks et al., 2022), on class logits that another model has computed."""

from typing import Self

from torch import Tensor

from pnps.features import Features, TrainingSet
from pnps.scorers.base import LogitScorer


class MaxLogitScorer(LogitScorer):
    """Passes on the columns of a logits feature that belong to the training set's classes."""

    type_name = "max_logit"

    def fit(self, training_set: TrainingSet) -> Self:
        """Return a scorer for the classes of `training_set`, with logits of unit deviation."""
        logits = training_set.features[self.required_features[0]]
        scale = logits.std(correction=0).clamp_min(1e-12)
        return self.with_tensors(classes=training_set.classes, scale=scale)

    def compute_logits(self, features: Features) -> Tensor:
        """Return the (b, C) scaled logits."""
        return features[self.required_features[0]][:, self["classes"]] / self["scale"]
