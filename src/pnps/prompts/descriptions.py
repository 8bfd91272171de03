"""The text output of phase 1."""

from collections.abc import Mapping
from typing import Self

from pydantic import BaseModel, ConfigDict

from pnps.prompts.names import clean_name


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def replace(self, **changes: object) -> Self:
        """Return a validated copy with `changes`."""
        return self.model_validate(dict(self) | changes)


class ClassDescription(_FrozenModel):
    """One class. Any field but `name` may be empty, for `describe_classes` to fill."""

    name: str  # As the user typed it.
    words: str = ""  # Completes "a photo of a ...".
    group: str = ""  # The super-class.
    features: tuple[str, ...] = ()  # Each completes "which has ...".


class Descriptions(_FrozenModel):
    """All classes, in the detector's order."""

    classes: tuple[ClassDescription, ...]
    lookalikes: tuple[str, ...] = ()  # Names of unknown classes that resemble the known ones.
    source: str = ""  # The authors, separated by semicolons.

    def get_known_words(self) -> set[str]:
        """Return the cleaned names and words of the classes, which no look-alike may equal."""
        return {clean_name(text) for entry in self.classes for text in (entry.name, entry.words)}

    def update_classes(self, field: str, values: Mapping[int, object]) -> Self:
        """Return a copy in which `field` of each class index in `values` has that value."""
        classes = list(self.classes)
        for index, value in values.items():
            classes[index] = classes[index].replace(**{field: value})
        return self.replace(classes=classes)

    def add_source(self, author: str) -> Self:
        """Return a copy whose `source` includes `author`."""
        authors = dict.fromkeys(filter(None, [*self.source.split("; "), author]))
        return self.replace(source="; ".join(authors))
