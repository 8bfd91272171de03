"""The paper's three prompt templates."""

import re

from pnps.prompts.descriptions import Descriptions

_ARTICLE = re.compile(r"^(?:an?|the|some)\s+", re.IGNORECASE)


def build_plain_prompt(words: str) -> str:
    return f"a photo of a {words}"


def remove_article(feature: str) -> str:
    """Return the form that follows "no": "a long tail" becomes "long tail"."""
    return _ARTICLE.sub("", feature)


def normalize_feature(feature: str) -> str:
    """Return a comparison key that ignores the article, case and punctuation."""
    return " ".join(re.findall(r"\w+", remove_article(feature).casefold()))


def build_plain_prompts(descriptions: Descriptions) -> list[str]:
    """Return, for each class, "a photo of a {class}"."""
    return [build_plain_prompt(entry.words) for entry in descriptions.classes]


def build_positive_prompts(descriptions: Descriptions) -> list[list[str]]:
    """Return t^{c+} by class and feature: "a photo of a {class}, which has {feature}"."""
    return [
        [f"{build_plain_prompt(entry.words)}, which has {feature}" for feature in entry.features]
        for entry in descriptions.classes
    ]


def build_negative_prompt(descriptions: Descriptions, a: int, b: int, n: int) -> str:
    """Return t^{a-b}: "a photo of a {class a}, which has no {feature n of class b}"."""
    feature = remove_article(descriptions.classes[b].features[n])
    return f"{build_plain_prompt(descriptions.classes[a].words)}, which has no {feature}"
