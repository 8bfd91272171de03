"""Define the form that every input is read into, and decide which spellings name one class."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

TRAIN_PATTERN = r"train(?:ing)?"
HELD_OUT_PATTERN = r"(?:test(?:ing)?|val(?:id(?:ation)?)?|eval|dev|ood)"


class Record(NamedTuple):
    """Holds one image and its annotations. A field is None if the input has no such column."""

    image: Any
    label: Any = None
    group: Any = None
    split: Any = None
    line_number: int | None = None


@dataclass
class RecordSet:
    """Holds the unvalidated records of one input, which error messages call `origin`.

    If `load_image` is set, it returns the image at an index, and the records hold only paths.
    `class_names` are the input's own names for its integer labels. `has_label_column` is false if
    the labels are directory names, or come from a column whose name does not mean "label".
    """

    origin: str
    records: list[Record]
    load_image: Callable[[int], Any] | None = None
    class_names: Sequence[str] = ()
    skipped: dict[str, str] = field(default_factory=dict)
    has_label_column: bool = True


def normalise_label(name: str) -> str:
    """Return `name` in Unicode NFC, with single spaces, and "1.0" as "1". "007" is unchanged."""
    name = unicodedata.normalize("NFC", " ".join(name.split()))
    return re.sub(r"^([+-]?\d+)\.0+$", r"\1", name)


def get_label_key(name: str) -> str:
    """Return a key that is equal for spellings of one class: NFC or NFD, any case, 1 or 1.0.

    A single letter keeps its case, because "A" and "a" are two classes in character recognition.
    """
    name = normalise_label(name)
    return unicodedata.normalize("NFC", name.casefold()) if len(name) > 1 else name


def find_class_index(classes: Sequence[str], name: str) -> int | None:
    """Return the index of `name` in `classes`, else that of another spelling of it, else None."""
    if name in classes:
        return classes.index(name)
    for get_key in (normalise_label, get_label_key):
        if (key := get_key(name)) in (keys := list(map(get_key, classes))):
            return keys.index(key)
    return None
