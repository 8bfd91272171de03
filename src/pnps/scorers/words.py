"""Match images to the class names, and to a vocabulary of words for everything else."""

from importlib.resources import files
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pnps.features import Features, TextEmbeddings
from pnps.prompts import build_plain_prompt
from pnps.scorers.base import TensorComponent

WORD_INDICES, WORD_PROBABILITIES = "words.indices", "words.probabilities"
# Directions in which words vary this many times more than on average are damped by half.
_DAMPING = 12.0
# Only the default backbone's word vectors ship. A quarter of the words take half a minute.
_UNSHIPPED_STRIDE = 4


def build_vocabulary_prompts(encoder: object = None) -> list[str]:
    """Return prompts for familiar WordNet nouns of visible things, and for adjectives."""
    lines = files(__package__).joinpath("vocabulary.txt").read_text("utf-8").splitlines()
    stride = 1 if not encoder or getattr(encoder, "has_shipped_texts", False) else _UNSHIPPED_STRIDE
    return [build_plain_prompt(line) for line in lines if not line.startswith("#")][::stride]


class WordMatcher(TensorComponent):
    """Computes each image's "cosines" and "matches" with the classes and its `top_k` best words.

    A match is a centred cosine: it removes what all prompts share, and damps their few broadest
    directions, which puts common and rare words on one scale. Word probabilities are the softmax
    of the matches.
    """

    type_name = "word_matcher"
    default_config = {"top_k": 256, "inverse_temperature": 60.0}

    def __init__(self, tensors: dict[str, Tensor] | None = None, **config: Any) -> None:
        super().__init__(tensors, **config)
        if tensors:
            self.float_words = nn.Buffer(tensors["words"].float(), persistent=False)

    @property
    def output_features(self) -> tuple[str, ...]:
        """The names of the features that `forward` returns, in order."""
        names = [
            f"{owner}.{kind}" for owner in ("words", "classes") for kind in ("cosines", "matches")
        ]
        return (WORD_INDICES, WORD_PROBABILITIES, *names)

    def fit_texts(self, texts: TextEmbeddings) -> Self:
        """Return a matcher for `texts`. It learns nothing from images."""
        centre = texts.words.mean(0)
        variances, axes = torch.linalg.eigh((texts.words - centre).T @ (texts.words - centre))
        metric = (axes / (1 + variances.clamp_min(0) / variances.mean() / _DAMPING)) @ axes.T
        offsets = torch.cat([texts.words, normalize(texts.plain + texts.described)]) - centre
        lengths = ((offsets @ metric) * offsets).sum(1).sqrt().clamp_min(1e-6)
        count = len(texts.words)
        return self.with_tensors(
            words=texts.words.half(),
            centre=centre,
            metric=metric,
            lengths=lengths[:count],
            plain_prompts=texts.plain,
            centred_prompts=offsets[count:] / lengths[count:, None],
        )

    def compute_matches(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (b, V) cosines and matches with all words, in one pass over them."""
        projected = embeddings @ self["metric"]
        # For one image, this order of the factors is nearly three times as fast as the other.
        products = (self.float_words @ torch.cat([embeddings, projected]).T).T
        cosines, matches = products.contiguous().reshape(2, -1, products.shape[1]).unbind()
        return cosines, (matches - projected @ self["centre"][:, None]) / self["lengths"]

    def forward(self, features: Features) -> dict[str, Tensor]:
        """Return (b, k) features of the best words, and (b, C) features of the classes."""
        embeddings = features[self.required_features[0]]
        cosines, matches = self.compute_matches(embeddings)
        probabilities = (self.config["inverse_temperature"] * matches).softmax(1)
        top_matches, indices = matches.topk(min(self.config["top_k"], matches.shape[1]))
        outputs = (
            indices,
            probabilities.gather(1, indices),
            cosines.gather(1, indices),
            top_matches,
            embeddings @ self["plain_prompts"].T,
            embeddings @ self["metric"] @ self["centred_prompts"].T,
        )
        return dict(zip(self.output_features, outputs, strict=True))


def compute_word_usage(features: Features, word_count: int) -> Tensor:
    """Return the (V,) mean probability of each word over the images."""
    usage = torch.zeros(word_count)
    if features.image_count:
        indices, probabilities = features[WORD_INDICES].long(), features[WORD_PROBABILITIES]
        usage.index_add_(0, indices.flatten(), probabilities.flatten() / features.image_count)
    return usage
