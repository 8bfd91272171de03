"""Parse and validate an LLM's replies.

A shape is a reply with types in place of values, such as `{"ids": [int]}`. Replies refer to classes
by id, because names can repeat and models respell them.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError, create_model

from pnps.prompts.descriptions import ClassDescription
from pnps.prompts.names import clean_name
from pnps.prompts.templates import normalize_feature

MAX_PHRASE_WORDS, _MAX_PHRASE_LENGTH, _MAX_REPLY_LENGTH = 10, 80, 200_000
_REDUNDANT_PREFIX = re.compile(r"(?i)^(?:(?:which|that|it) )?(?:has|have) ")
# These are ungrammatical after "which has no".
_INVALID_PREFIX = re.compile(
    r"(?i)(?:no|not|non|none|never|without|lacks?|is|are|it|it's|its|they|there|which|can)(?: |$)"
)


class InvalidReplyError(Exception):
    """An invalid reply. The message is for both the model and the user."""


def build_json_schema(shape: object) -> dict[str, object]:
    """Return a schema without references or item counts, which some strict modes reject."""
    if isinstance(shape, dict):
        properties = {key: build_json_schema(value) for key, value in shape.items()}
        strict = {"required": list(shape), "additionalProperties": False}
        return {"type": "object", "properties": properties, **strict}
    if isinstance(shape, list):
        return {"type": "array", "items": build_json_schema(shape[0])}
    return {"type": "integer" if shape is int else "string"}


def _build_type(shape: object) -> Any:
    if isinstance(shape, dict):
        return create_model("Reply", **{key: _build_type(value) for key, value in shape.items()})
    return list[_build_type(shape[0])] if isinstance(shape, list) else shape  # type: ignore[misc]


def parse_reply(text: str, shape: dict) -> Any:
    """Return the value of `shape`'s key in the last JSON object of `text` that has that key."""
    if len(text := text.rpartition("</think>")[2]) > _MAX_REPLY_LENGTH:
        raise InvalidReplyError(f"the reply is longer than {_MAX_REPLY_LENGTH:,} characters")
    [key], reply, end = shape, None, 0
    with suppress(RecursionError):
        for start in (match.start() for match in re.finditer(r'\{\s*"', text)):
            if start < end:
                continue
            try:
                value, end = json.JSONDecoder().raw_decode(text, start)
                reply = value if key in value else reply
            except ValueError as error:  # Parsing each nested object again would be quadratic.
                end = getattr(error, "pos", len(text))
    if reply is None:
        raise InvalidReplyError(f"the reply contains no JSON object with the key {key!r}")
    try:
        return getattr(_build_type(shape).model_validate(reply), key)
    except ValidationError as error:
        location, message = ".".join(map(str, error.errors()[0]["loc"])), error.errors()[0]["msg"]
        raise InvalidReplyError(f"the JSON has the wrong shape at {location}: {message}") from None


def validate_groups(groups: list[Any], classes: Mapping[int, ClassDescription]) -> list[str]:
    """Return the super-class of each of `classes`, which are keyed by id."""
    _check_ids((class_id for group in groups for class_id in group.ids), classes)
    names = {class_id: validate_phrase(group.name) for group in groups for class_id in group.ids}
    return [names[class_id] for class_id in classes]


def validate_features(
    entries: list[Any], classes: Mapping[int, ClassDescription], count: int, used: Iterable[str]
) -> list[tuple[str, ...]]:
    """Return each class's features, extended to `count` by distinct ones that are not in `used`."""
    _check_ids((entry.id for entry in entries), classes)
    used_keys, result = set(map(normalize_feature, used)), {}
    for entry in entries:
        words, existing = classes[entry.id].words, classes[entry.id].features
        label, expected = f"class {entry.id} ({words!r})", count - len(existing)
        if len(entry.features) != expected:
            raise InvalidReplyError(f"{label} has {len(entry.features)} features, not {expected}")
        features = [_REDUNDANT_PREFIX.sub("", validate_phrase(text)) for text in entry.features]
        for feature, key in zip(features, map(normalize_feature, features), strict=True):
            if _INVALID_PREFIX.match(feature) or key == normalize_feature(words):
                raise InvalidReplyError(f'{feature!r} of {label} does not fit "which has no ..."')
            if key in used_keys:
                raise InvalidReplyError(f"{feature!r} of {label} is used twice in its group")
            used_keys.add(key)
        result[entry.id] = (*existing, *features)
    return [result[class_id] for class_id in classes]


def validate_lookalikes(names: list[str], known_words: Collection[str]) -> list[str]:
    """Return the distinct `names` whose cleaned form is not in `known_words`."""
    name_by_words = {clean_name(name): name for name in map(validate_phrase, names)}
    if not (new := [name for words, name in name_by_words.items() if words not in known_words]):
        raise InvalidReplyError("it names no look-alike that is not one of the classes")
    return new


def _check_ids(ids: Iterable[int], classes: Mapping[int, ClassDescription]) -> None:
    counts = Counter(ids)
    if unexpected := counts.keys() - classes.keys():
        raise InvalidReplyError(f"id {min(unexpected)} is not in the request")
    for class_id, entry in classes.items():
        if counts[class_id] != 1:
            cause = "appears more than once" if counts[class_id] else "is missing"
            raise InvalidReplyError(f"class {class_id} ({entry.words!r}) {cause}")


def validate_phrase(text: str) -> str:
    phrase = " ".join(text.split()).rstrip(".")
    if len(phrase) > _MAX_PHRASE_LENGTH or len(phrase.split()) > MAX_PHRASE_WORDS:
        # Not quoted: a truncated quote could contain part of a secret that the server echoed.
        limit = f"{MAX_PHRASE_WORDS} words or {_MAX_PHRASE_LENGTH} characters"
        raise InvalidReplyError(f"a phrase is longer than {limit}")
    if not phrase.isprintable() or re.search(r"[<>{}\[\]]", phrase) or not clean_name(phrase):
        raise InvalidReplyError(f"{phrase!r} is not a phrase in plain words")
    return phrase
