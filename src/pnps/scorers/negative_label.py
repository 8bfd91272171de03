"""Class names against words for everything else, after NegLabel (Jiang et al., 2024)."""

from typing import Self

import torch
from torch import Tensor

from pnps.features import Features, TrainingSet
from pnps.scorers.base import LogitScorer
from pnps.scorers.words import WORD_INDICES, WORD_PROBABILITIES, compute_word_usage

_SYNONYM_COSINE, _LOOKALIKE_SYNONYM_COSINE = 0.9, 0.97
_USAGE_PENALTY, _SYNONYM_PENALTY = 1 / 60, 10.0


class NegativeLabelScorer(LogitScorer):
    """logit_c = the similarity to class c's prompt - the soft maximum over the other words.

    `similarity` is "cosines" or "matches" (see `WordMatcher`). Synonyms of a class are excluded,
    and words that the training images match are penalised. It needs no training image.
    """

    type_name = "negative_label"
    default_config = {"similarity": "cosines", "inverse_temperature": 100.0}

    @property
    def required_features(self) -> tuple[str, ...]:
        """The similarities to the classes and to the best words, and those words."""
        names = (f"{owner}.{self.config['similarity']}" for owner in ("classes", "words"))
        return (*names, WORD_INDICES, WORD_PROBABILITIES)

    def fit(self, training_set: TrainingSet) -> Self:
        """Return a scorer with a penalty for each word."""
        is_synonym = find_synonyms(training_set)
        known = training_set.features.select_rows(training_set.labels >= 0)
        usage = compute_word_usage(known, len(is_synonym)) * len(is_synonym)
        penalties = _USAGE_PENALTY * usage.log1p() + _SYNONYM_PENALTY * is_synonym
        return self.with_tensors(classes=training_set.classes, penalties=penalties)

    def compute_logits(self, features: Features) -> Tensor:
        """Return the (b, C) margins over the other words."""
        classes, words, indices, _ = (features[name] for name in self.required_features)
        scale = self.config["inverse_temperature"]
        # The least similar of the best words bounds those beyond, even if all best are synonyms.
        words = torch.maximum(words - self["penalties"][indices.long()], words.amin(1, True) - 0.05)
        return classes[:, self["classes"]] - (scale * words).logsumexp(1, True) / scale


def find_synonyms(training_set: TrainingSet) -> Tensor:
    """Return a (V,) mask of the words that are taken for other names of a class."""
    texts = training_set.texts
    assert texts is not None
    nearest = (texts.words @ texts.plain[training_set.classes].T).amax(1)
    limits = torch.full_like(nearest, max(_SYNONYM_COSINE, nearest.median().item()))
    limits[len(limits) - texts.lookalike_count :].clamp_min_(_LOOKALIKE_SYNONYM_COSINE)
    return nearest > limits
