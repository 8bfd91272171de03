"""Phase 1: complete the user's descriptions with an LLM, then with the built-in attributes."""

import difflib
import logging
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pnps.errors import PnpsError
from pnps.prompts.attributes import build_attribute_prompts, score_attributes, select_features
from pnps.prompts.descriptions import ClassDescription, Descriptions
from pnps.prompts.encoding import EncodeTexts
from pnps.prompts.grouping import assign_groups, compute_class_embeddings
from pnps.prompts.names import (
    clean_name,
    generate_placeholder_names,
    is_non_visual_name,
    is_placeholder_name,
    normalize_name,
)
from pnps.prompts.settings import PromptSettings
from pnps.prompts.templates import build_plain_prompt

_log = logging.getLogger(__name__)


def describe_classes(
    names: Sequence[str],
    encode: EncodeTexts,
    settings: PromptSettings,
    *,
    class_means: Tensor | None = None,  # (C, d) mean image embeddings
    given: Descriptions | None = None,
    llm: str | None = None,
    context: str | None = None,
    require_features: bool = True,
) -> Descriptions:
    """Return words, a super-class and N features for each of `names`, in that order.

    Fields of `given` are kept. `llm` (PROVIDER/MODEL) writes the missing ones, with `context` as a
    description of the images, and the built-in attributes fill the rest. If `require_features` is
    false, a single class gets no built-in features, and a non-visual name such as "good" gets
    features only from `given`, or from an `llm` that has a `context`.
    """
    if not names:
        raise PnpsError("There are no classes to describe. Name at least one.")
    result = given or Descriptions(classes=())
    result = result.replace(classes=_match_classes(names, result, settings.features))
    words = [entry.words for entry in result.classes]
    is_excluded = [not require_features and is_non_visual_name(text) for text in words]
    if llm is not None:
        from pnps.prompts.llm.generation import generate_descriptions  # `openai` imports slowly.

        indices = [c for c, text in enumerate(words) if not is_placeholder_name(text)]
        if unnamed_count := len(words) - len(indices):
            _log.warning("%d class names have no words for the LLM: set `words`.", unnamed_count)
        indices = [c for c in indices if context or not is_excluded[c]]
        # From names only, so that cached replies stay valid when the images change.
        embeddings = compute_class_embeddings(_encode_names(words, encode), None)
        result = generate_descriptions(result, indices, embeddings, settings, llm, context)
    is_single = len(words) == 1 and not require_features
    counts = [0 if is_single or excluded else settings.features for excluded in is_excluded]
    lacks_features = any(len(c.features) < n for c, n in zip(result.classes, counts, strict=True))
    if lacks_features or not all(entry.group for entry in result.classes):
        means = None if class_means is None else class_means.float().cpu()
        name_embeddings = _encode_names(words, encode)
        embeddings = compute_class_embeddings(name_embeddings, means)
        groups = assign_groups(result.classes, embeddings, settings.group_size)
        result = result.update_classes("group", dict(enumerate(groups)))
        if lacks_features:
            attributes = encode(build_attribute_prompts()).float().cpu()
            directions = normalize(attributes - attributes.mean(dim=0))
            scores = score_attributes(directions, name_embeddings, means, groups)
            features = dict(enumerate(select_features(result.classes, scores, directions, counts)))
            result = result.update_classes("features", features).add_source("built-in attributes")
    known = result.get_known_words()
    return result.replace(lookalikes=[n for n in result.lookalikes if clean_name(n) not in known])


def _match_classes(names: Sequence[str], given: Descriptions, count: int) -> list[ClassDescription]:
    """Return an entry with words for each name. Repeated names are matched in order."""
    unmatched: dict[str, list[ClassDescription]] = defaultdict(list)
    for entry in given.classes:
        unmatched[normalize_name(entry.name)].append(entry)
    used_words = {entry.words for entry in given.classes}
    placeholders = (words for words in generate_placeholder_names() if words not in used_words)
    classes = []
    for name in names:
        queue = unmatched[normalize_name(name)]
        entry = queue.pop(0) if queue else ClassDescription(name=name)
        words, features = entry.words or clean_name(name) or next(placeholders), entry.features
        classes.append(entry.replace(name=name, words=words, features=features[:count]))
    if extra := next((queue[0].name for queue in unmatched.values() if queue), None):
        if normalize_name(extra) in map(normalize_name, names):
            raise PnpsError(
                f"The descriptions list {extra!r} more often than it occurs: remove one."
            )
        spellings = {clean_name(name) or name: name for name in names}
        [nearest] = difflib.get_close_matches(clean_name(extra) or extra, spellings, n=1, cutoff=0)
        raise PnpsError(
            f"The descriptions list {extra!r}, which is not one of the classes. "
            f"Remove it, or correct its name: the nearest is {spellings[nearest]!r}."
        )
    if (maximum := max((len(entry.features) for entry in given.classes), default=0)) > count:
        _log.warning("Using %d features per class. Set `features` to %d for all.", count, maximum)
    return classes


def _encode_names(words: Sequence[str], encode: EncodeTexts) -> Tensor:
    """Return (C, d) embeddings of the plain prompts, with zeros for placeholder names."""
    embeddings = encode([build_plain_prompt(text) for text in words]).float().cpu()
    return embeddings * torch.tensor([[not is_placeholder_name(text)] for text in words])
