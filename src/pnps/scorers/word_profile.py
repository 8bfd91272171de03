"""Whether an image matches the words that a class's images match. It needs no class name."""

from typing import Self

import torch
from torch import Tensor

from pnps.features import Features, TrainingSet
from pnps.scorers.base import LogitScorer
from pnps.scorers.words import WORD_INDICES, WORD_PROBABILITIES


class WordProfileScorer(LogitScorer):
    """logit_c = Σ_w sqrt(p(w | image) p(w | class c)), which is Bhattacharyya's coefficient."""

    type_name = "word_profile"
    default_config = {"features": [WORD_INDICES, WORD_PROBABILITIES]}

    def fit(self, training_set: TrainingSet) -> Self:
        """Return a scorer with each class's mean distribution over words."""
        known = training_set.select_rows(training_set.labels >= 0)
        assert known.texts is not None
        profiles = torch.zeros(len(known.texts.words), known.class_count)
        cells = known.features[WORD_INDICES].long() * known.class_count + known.labels[:, None]
        profiles.view(-1).index_add_(
            0, cells.flatten(), known.features[WORD_PROBABILITIES].flatten()
        )
        return self.with_tensors(roots=(profiles / known.count_images().clamp_min(1)).sqrt().half())

    def compute_logits(self, features: Features) -> Tensor:
        """Return the (b, C) coefficients."""
        roots = features[WORD_PROBABILITIES].sqrt()
        return (roots[:, None] @ self["roots"][features[WORD_INDICES].long()].to(roots))[:, 0]
