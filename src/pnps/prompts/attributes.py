"""Features without an LLM: select the built-in attributes that distinguish each class."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

import torch
from torch import Tensor

from pnps.prompts.descriptions import ClassDescription
from pnps.prompts.grouping import group_indices
from pnps.prompts.templates import normalize_feature

# Scores are in standard deviations of one class's similarities to all attributes.
_SIBLING_WEIGHT = 0.5  # At 1, an attribute that matches no class can have the highest score.
_NAME_WEIGHT = 0.5
_REDUNDANCY_PENALTY = 2.0
_REUSE_PENALTY = 1000.0
# Some attributes are near every name: 14 of CIFAR-100's selected "a glowing light". So the mean
# name is subtracted, shrunk for few classes, where it is informative ("fur" for cat and dog).
_MEAN_PSEUDO_COUNT = 10


@cache
def load_attributes() -> tuple[str, ...]:
    """Return the built-in, model-written phrases that complete "which has ..."."""
    lines = files(__package__).joinpath("attributes.txt").read_text("utf-8").splitlines()
    return tuple(line for line in lines if line and not line.startswith("#"))


def build_attribute_prompts() -> list[str]:
    """Return one prompt for each built-in attribute. They do not depend on the classes."""
    return [f"a photo of something which has {attribute}" for attribute in load_attributes()]


def score_attributes(
    directions: Tensor,  # (A, d) centred unit attribute embeddings
    name_embeddings: Tensor,  # (C, d), zero for a class without words
    class_means: Tensor | None,  # (C, d)
    groups: Sequence[str],
) -> Tensor:
    """Return (C, A): each attribute's similarity to each class, minus that to its siblings."""
    has_words = name_embeddings.any(dim=1, keepdim=True)
    mean_name = name_embeddings.sum(dim=0) / (has_words.sum() + _MEAN_PSEUDO_COUNT)
    scores = _standardize_rows((name_embeddings - mean_name) * has_words @ directions.T)
    if class_means is not None:
        scores = _standardize_rows(class_means @ directions.T) + _NAME_WEIGHT * scores
    for members in group_indices(group.casefold() for group in groups):
        sibling_mean = (scores[members].sum(dim=0) - scores[members]) / max(len(members) - 1, 1)
        scores[members] -= _SIBLING_WEIGHT * sibling_mean
    return scores


def _standardize_rows(rows: Tensor) -> Tensor:
    return (rows - rows.mean(dim=1, keepdim=True)) / rows.std(dim=1, keepdim=True).clamp(min=1e-9)


def select_features(
    classes: Sequence[ClassDescription],
    scores: Tensor,  # (C, A)
    directions: Tensor,  # (A, d)
    target_counts: Sequence[int],
) -> list[tuple[str, ...]]:
    """Extend each class's features to its target count, round-robin by descending best score.

    Siblings, and classes with equal words, share an attribute only once all attributes are used.
    """
    attributes = load_attributes()
    index_by_key = {normalize_feature(phrase): index for index, phrase in enumerate(attributes)}
    similarity = (directions @ directions.T).clamp(min=0).fill_diagonal_(torch.inf)
    features: list[tuple[str, ...]] = [() for _ in classes]
    selected: list[list[int]] = [[] for _ in classes]
    uses_by_group: dict[str, Counter[int]] = defaultdict(Counter)
    uses_by_words: dict[str, Counter[int]] = defaultdict(Counter)

    def add_feature(c: int, feature: str) -> None:
        features[c] += (feature,)
        if (index := index_by_key.get(normalize_feature(feature))) is not None:
            selected[c].append(index)
            uses_by_group[classes[c].group.casefold()][index] += 1
            uses_by_words[classes[c].words][index] += 1

    for c, entry in enumerate(classes):
        for feature in entry.features:
            add_feature(c, feature)
    order = scores.amax(dim=1).argsort(descending=True, stable=True).tolist()
    for count in range(max(target_counts)):
        for c in (c for c in order if len(features[c]) == count < target_counts[c]):
            penalized = scores[c].clone()
            uses = uses_by_group[classes[c].group.casefold()] + uses_by_words[classes[c].words]
            penalized[list(uses)] -= _REUSE_PENALTY * torch.tensor(list(uses.values()))
            if selected[c]:
                penalized -= _REDUNDANCY_PENALTY * similarity[selected[c]].amax(dim=0)
            add_feature(c, attributes[int(penalized.argmax())])
    return features
