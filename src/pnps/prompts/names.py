"""Convert class names to the words that prompts use."""

import itertools
import re
import string
import unicodedata
from collections.abc import Iterator

_WORDNET_ID = re.compile(r"(?<![^\W_])n\d{8}(?![^\W_])", re.IGNORECASE)
# "001.Albatross", "03_cat" and "7 - dog" are numbered; "7 Up" and "3-toed sloth" are not.
_NUMBERING = re.compile(r"^[\W_]*(?:\d+\s*[._):]+|\d+\s+-|0\d+[\s-])(?!\d)")
_NUMBER_ONLY = re.compile(r"(?:(?:class|label|category|cluster|id|c) ?\d)?[\d ]*")
_NON_VISUAL_WORD = re.compile(
    r"good|bad|ok|okay|nok|nio|io|ng|(ab)?normal|nominal|anomal(y|ies|ous)|defect(s|ive)?|free"
    r"|(pass|fail|accept|reject)(ed)?|(un)?(known|healthy)|(in)?valid|positive|negative|true|false"
    r"|yes|no[nt]?|none|misc|(other|part|sample|image)s?|\d+"
)
_PLACEHOLDER_PREFIX = "unnamed thing "


def clean_name(name: str) -> str:
    """Return the lower-case words of a class name, or "" if it has none.

    SigLIP's tokenizer deletes punctuation, so it would read `maple_tree` as `mapletree`.
    """
    text = _NUMBERING.sub(" ", _WORDNET_ID.sub(" ", unicodedata.normalize("NFKC", name)))
    text = re.sub(r"(?<=\w)['’](?=\w)", "'", text)
    # By category rather than by \w, which would drop the vowel signs of Indic scripts.
    text = "".join(c if c == "'" or unicodedata.category(c)[0] in "LMN" else " " for c in text)
    parts = (part.strip("'") for word in text.split() for part in _split_camel_case(word))
    words = " ".join(filter(None, parts)).lower()
    return "" if _NUMBER_ONLY.fullmatch(words) else words


def _split_camel_case(word: str) -> list[str]:
    """Split `GrannySmith` and `CDPlayer` into two words each, but not `iPod` or `SUVs`."""
    cases = "".join("U" if c.isupper() else "l" if c.islower() else "-" for c in word)
    boundaries = [match.start() for match in re.finditer("(?<=.l)U|(?<=.U)U(?=ll)", cases)]
    return [word[start:end] for start, end in itertools.pairwise([0, *boundaries, len(word)])]


def generate_placeholder_names() -> Iterator[str]:
    """Yield an infinite sequence of distinct words for classes whose names have none."""
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase, repeat=length):
            yield _PLACEHOLDER_PREFIX + "".join(letters)


def is_placeholder_name(words: str) -> bool:
    return words.startswith(_PLACEHOLDER_PREFIX)


def is_non_visual_name(words: str) -> bool:
    """Return whether `words` state only a status, such as "good" or "not ok", and no appearance."""
    return all(map(_NON_VISUAL_WORD.fullmatch, clean_name(words).split()))


def normalize_name(name: str) -> str:
    """Return the stripped NFC form of `name`. File names on macOS can be in NFD."""
    return unicodedata.normalize("NFC", name).strip()
