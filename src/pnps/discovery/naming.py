"""Suggest a name for each cluster, from the vocabulary or from an LLM."""

import itertools
import re
import unicodedata
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pnps.detector import Detector
from pnps.features import TextEmbeddings
from pnps.prompts import build_plain_prompt, clean_name
from pnps.prompts.llm.client import LlmClient
from pnps.prompts.llm.providers import Endpoint
from pnps.prompts.llm.replies import InvalidReplyError, validate_phrase
from pnps.scorers.words import WordMatcher, build_vocabulary_prompts

_CANDIDATE_COUNT, _MAX_KNOWN_NAMES = 15, 200
_INSTRUCTIONS = """\
Each of "clusters" lists the words that best match a cluster of photos, best first. Give each \
cluster a short English class name, in the same order. The names must differ from each other and \
from "known_classes", and be as specific as those. The reply's form: {"names": ["<name>"]}"""


def suggest_names(
    detector: Detector, embeddings: list[Tensor], endpoint: Endpoint | None, context: str | None
) -> list[str]:
    """Return a name for each mean embedding, which no known class or other cluster has."""
    candidates = _rank_words(detector, embeddings)
    if endpoint:
        proposals = _query_names(detector, candidates, endpoint, context)
        candidates = [[name, *words] for name, words in zip(proposals, candidates, strict=True)]
    known_names = (*detector.classes, *detector.descriptions.get_known_words())
    used_keys, names = {key for name in known_names for key in _get_name_keys(name)}, []
    for number, words in enumerate(candidates, start=1):
        options = itertools.chain(words, (f"cluster_{n}" for n in itertools.count(number)))
        names.append(next(x for x in options if used_keys.isdisjoint(_get_name_keys(x))))
        used_keys |= _get_name_keys(names[-1])
    return names


def _get_name_keys(name: str) -> set[str]:
    """Return keys that ignore case, accents, punctuation and an English plural ending."""
    key = re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", clean_name(name) or name).casefold())
    endings = {"s$": "", "(?<=[hosxz])es$": "", "ies$": "y", "ves$": "f"}
    return {key, *(re.sub(plural, singular, key) for plural, singular in endings.items())}


def _rank_words(detector: Detector, embeddings: list[Tensor]) -> list[list[str]]:
    """Return each cluster's best words, or none without a text encoder."""
    if (encoder := detector.text_encoder) is None:
        return [[] for _ in embeddings]
    lookalikes = map(build_plain_prompt, detector.descriptions.lookalikes)
    prompts = [*build_vocabulary_prompts(encoder), *lookalikes]
    words = encoder.encode_texts(prompts)
    matcher = WordMatcher().fit_texts(TextEmbeddings(words[:0], words[:0], words, 0))
    _, matches = matcher.compute_matches(torch.stack(embeddings))
    rankings = matches.topk(_CANDIDATE_COUNT).indices.tolist()
    return [[prompts[i].removeprefix(build_plain_prompt("")) for i in row] for row in rankings]


def _query_names(
    detector: Detector, candidates: list[list[str]], endpoint: Endpoint, context: str | None
) -> list[str]:
    def validate_names(names: list[str], count: int) -> list[str]:
        if len(names) != count:
            raise InvalidReplyError(f"it has {len(names)} names for {count} clusters")
        return list(map(validate_phrase, names))

    names: list[str] = []
    with closing(LlmClient(endpoint, detector.settings.prompts, context)) as client:
        for batch in itertools.batched(candidates, client.batch_size, strict=False):
            known_names = [*detector.classes, *names][-_MAX_KNOWN_NAMES:]
            data: dict[str, Any] = {"clusters": batch, "known_classes": known_names}
            validate = partial(validate_names, count=len(batch))
            names += client.query_model(_INSTRUCTIONS, data, {"names": [str]}, validate)
    return names
