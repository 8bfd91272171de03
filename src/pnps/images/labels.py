"""Load images and their labels from any supported input, and validate the labels."""

import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pnps.errors import PnpsError
from pnps.images.decoding import ImageSource
from pnps.images.directories import read_directory, read_label_files
from pnps.images.finding import exists, find_images, is_directory
from pnps.images.limits import check_classes, check_name
from pnps.images.memory import LazySequence, UnreadableSource, get_path, read_collection
from pnps.images.records import (
    TRAIN_PATTERN,
    Record,
    RecordSet,
    find_class_index,
    get_label_key,
    normalise_label,
)
from pnps.images.table import ARCHIVE_SUFFIXES, LABEL_FILE_SUFFIXES, read_label_file

type Label = int | str

_logger = logging.getLogger("pnps")


@dataclass(frozen=True)
class LabelledImages:
    """Holds images and their classes: `classes[labels[i]]` is the class of `sources[i]`.

    Attributes:
        sources: Paths or images. A dataset's images are loaded only when they are indexed.
        groups: The video, visit or patient of each image, or None if no image has one.
        skipped: The cause for each path that was left out unintentionally.
        paths: The path of each image, or None for one in memory. The default is from `sources`.
    """

    sources: Sequence[ImageSource]
    labels: tuple[int, ...] = ()
    classes: tuple[str, ...] = ()
    groups: tuple[str | None, ...] | None = None
    skipped: dict[str, str] = field(default_factory=dict)
    paths: tuple[str | None, ...] = ()

    def __post_init__(self) -> None:
        if not self.paths:
            object.__setattr__(self, "paths", tuple(map(get_path, self.sources)))


def load_labelled_images(
    data: Any,
    labels: Any = None,
    groups: Any = None,
    *,
    class_names: Sequence[str] | None = None,
    skip_empty_labels: bool = False,
    default_class: str | None = None,
    held_out: bool = False,
) -> LabelledImages:
    """Return the images in `data` with their classes.

    Args:
        data: A directory of class directories, a label file or its directory, a dataset, a
            DataFrame, (image, label) pairs, or images.
        labels: One label per image, or the name of the label column.
        groups: One group per image, or the name of the group column.
        class_names: The classes, in order. Integer labels index it.
        skip_empty_labels: Whether to leave out images with an empty label instead of raising.
        default_class: The class of all images, if `data` has no labels.
        held_out: Whether to keep the rows that a `split` column does not mark as training rows.

    Raises:
        PnpsError: `data` is unsupported or empty, or a label is missing or ambiguous.
    """
    if isinstance(data, LabelledImages):
        return data
    if (path := get_path(data)) is None:
        record_set = _read_in_memory(data, labels, groups)
    elif labels is not None or groups is not None:
        raise PnpsError(f"labels and groups need a list of images, received the path {path}.")
    elif not exists(path):
        raise PnpsError(f"{path} does not exist. Pass a directory per class, or a label file.")
    elif is_directory(path):
        allow_unlabelled = default_class is not None
        record_set = read_directory(path, allow_unlabelled=allow_unlabelled, held_out=held_out)
    else:
        record_set = read_label_file(path)
    origin, records = record_set.origin, record_set.records
    indices = _select_split(record_set, held_out)
    if all(record.label is None for record in records):
        if default_class is None:
            raise PnpsError(
                f"{origin} has no labels. Name a column label or, in Python, pass labels= or "
                "(image, label) pairs. If all images are defect-free, pass --detect-defects."
            )
        return _build_images(record_set, indices, [0] * len(indices), [default_class])
    values = {index: _parse_label(records[index].label) for index in indices}
    for index, value in list(values.items()):
        if value == "" and isinstance(image := records[index].image, UnreadableSource):
            record_set.skipped[f"item {index}"] = image.cause
            del values[index]
        elif value == -1 and record_set.class_names:  # `datasets` marks unlabelled rows so.
            values[index] = ""
    if empty_indices := [index for index, value in values.items() if value == ""]:
        if not skip_empty_labels or len(empty_indices) == len(values):
            name = get_path(records[empty_indices[0]].image) or "the image"
            raise PnpsError(
                f"{_format_rows(record_set, empty_indices)}: {name[:200]!r} has no label. "
                "Fill it in, or delete the row."
            )
        _logger.warning("%s: left out %d rows with an empty label.", origin, len(empty_indices))
        values = {index: value for index, value in values.items() if value != ""}
    if path is None or records[0].line_number is not None:
        _reject_multiple_labels(record_set, values)
    class_indices, classes = _index_classes(set(values.values()), record_set, class_names)
    return _build_images(record_set, list(values), map(class_indices.get, values.values()), classes)


def collect_images(images: Any, groups: Any = None, *, held_out: bool = False) -> LabelledImages:
    """Return the images and groups of any input of `load_labelled_images`, without labels.

    Raises:
        PnpsError: `images` is unsupported or empty, or a path that it lists does not exist.
    """
    if isinstance(images, LabelledImages):
        return LabelledImages(images.sources, (), (), images.groups, images.skipped, images.paths)
    record_set = _read_in_memory(images, None, groups)
    is_listed = isinstance(images, str | os.PathLike | list | tuple)
    if is_listed or all(get_path(record.image) for record in record_set.records):
        records = [x for record in record_set.records for x in _expand_path(record, is_listed)]
        record_set = RecordSet(get_path(images) or record_set.origin, records)
    return _build_images(record_set, _select_split(record_set, held_out, strict=False), (), ())


def _expand_path(record: Record, must_exist: bool) -> list[Record]:
    if (path := get_path(record.image)) is None:
        return [record]
    if path.lower().endswith(LABEL_FILE_SUFFIXES + ARCHIVE_SUFFIXES) and not is_directory(path):
        return list({x.image: x for x in read_label_file(path).records}.values())
    if not must_exist and not is_directory(path):
        return [record]
    tables = read_label_files(path, ignore_errors=True) if is_directory(path) else []
    listed = {os.path.normpath(x.image): x for table in tables for x in table.records}
    return [listed.get(os.path.normpath(x), record)._replace(image=x) for x in find_images([path])]


def _read_in_memory(data: Any, labels: Any, groups: Any) -> RecordSet:
    label_column, group_column = (x if isinstance(x, str) else None for x in (labels, groups))
    fields = {}
    for name, values in {"label": labels, "group": groups}.items():
        if values is not None and not isinstance(values, str):
            if not isinstance(values, Iterable) or isinstance(values, dict | set):
                raise PnpsError(f"{name}s is of type {type(values).__name__}, expected a list.")
            fields[name] = list(values)
    label_count = next(map(len, fields.values()), None)
    record_set = read_collection(data, (label_column, group_column), label_count)
    records = record_set.records
    if not records:
        raise PnpsError(f"{record_set.origin} contains no images. Pass at least one.")
    for name, values in fields.items():
        if len(values) != len(records):
            raise PnpsError(
                f"{name}s has {len(values)} values for {len(records)} images. Pass one per image."
            )
        records[:] = [x._replace(**{name: y}) for x, y in zip(records, values, strict=True)]
    if "label" in fields:
        record_set.class_names = ()
    return record_set


def _select_split(record_set: RecordSet, held_out: bool, strict: bool = True) -> list[int]:
    splits = [_get_lookalike_key(str(_parse_label(record.split))) for record in record_set.records]
    # A record that comes from an input with no split column is always kept.
    counts = Counter(
        x for x, y in zip(splits, record_set.records, strict=True) if y.split is not None
    )
    training = {x for x in counts if re.fullmatch(f"(?i){TRAIN_PATTERN}([ _-]?(set|val))?", x)}
    if strict and not (training or held_out) and len(counts) > 1:
        raise PnpsError(
            f"{record_set.origin}: the split column has {list(counts)[:5]}, expected 'train' for "
            "the training rows. Rename that value, or delete the column."
        )
    selected = (counts.keys() - training if held_out else training) or counts.keys()
    if excluded := {split: count for split, count in counts.items() if split not in selected}:
        _logger.warning(
            "%s: using only the %d rows whose split is %s, and leaving out %s.",
            record_set.origin,
            len(splits) - sum(excluded.values()),
            " or ".join(map(repr, sorted(selected))),
            ", ".join(f"{count} {split!r} rows" for split, count in list(excluded.items())[:5]),
        )
    return [index for index, split in enumerate(splits) if split not in excluded]


def _parse_label(value: Any) -> Label:
    """Return `value` as an integer or text. A missing value is "", and a list is joined by "|"."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set):
        labels = [_parse_label(item) for item in value]
        return labels[0] if len(labels) == 1 else "|".join(map(str, labels))
    if value is None or type(value).__name__ in ("NAType", "NaTType") or value != value:
        return ""
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        return int(value)
    return str(value) if str(value).strip() else ""


def _format_rows(record_set: RecordSet, indices: Sequence[int]) -> str:
    line_numbers = [record_set.records[index].line_number for index in indices[:10]]
    unit, numbers = ("line", line_numbers) if line_numbers[0] else ("item", indices[:10])
    remainder = f" and {len(indices) - 10:,} more" if len(indices) > 10 else ""
    listed = ", ".join(map(str, numbers))
    return f"{record_set.origin}, {unit}{'s' * (len(indices) > 1)} {listed}{remainder}"


def _reject_multiple_labels(record_set: RecordSet, values: dict[int, Label]) -> None:
    names = {value for value in values.values() if isinstance(value, str)}
    # Commas occur in single names too ("tench, Tinca tinca"), so each part must be a label.
    multiple = {
        name
        for name in names
        if re.search(r"""\w\s*\|\s*\w|^[\[{].*['"], ?['"].*[\]}]$""", name)
        or (len(parts := set(re.split(r"\s*[,;]\s*", name))) > 1 and parts <= names)
    }
    indices = [index for index, value in values.items() if value in multiple]
    example = repr(values[indices[0]])[:80] if indices else ""
    first_indices: dict[str, int] = {}
    for index, value in values.items() if not indices else ():
        if path := get_path(record_set.records[index].image):
            first = values[first_index := first_indices.setdefault(path, index)]
            if normalise_label(str(first)) != normalise_label(str(value)):
                indices, example = [first_index, index], f"{first!r} and {value!r} for {path}"
                break
    if indices:
        raise PnpsError(
            f"{_format_rows(record_set, indices)}: an image has more than one label ({example}), "
            "expected one. Keep one label per image, or give the combination a name of its own."
        )


def _index_classes(
    values: set[Label], record_set: RecordSet, class_names: Sequence[str] | None
) -> tuple[dict[Any, Any], Sequence[str]]:
    """Return the class index of each distinct label in `values`, and the class names."""
    origin, own_names = record_set.origin, dict[Label, str](enumerate(record_set.class_names))
    names = {value: str(own_names.get(value, value)) for value in values}
    are_integers = all(isinstance(value, int) for value in values)
    check_classes(len(values), origin)
    check_name(max(names.values(), key=len), origin)
    if class_names is not None:
        classes = [str(name) for name in class_names]
        indices = {value: find_class_index(classes, names[value]) for value in values}
        texts = {value: normalise_label(str(value)) for value in values}
        if "".join(texts.values()).isdecimal():
            integers = {x: int(y) if int(y) < len(classes) else None for x, y in texts.items()}
            # A dataset's own names have priority, because a classifier's order may differ.
            has_conflict = any(indices[x] not in (None, integers[x]) for x in values)
            is_named = None not in indices.values() and not are_integers
            if not (is_named or (own_names and has_conflict and len(set(classes)) == len(classes))):
                indices = integers
        if unmatched := sorted(names[value] for value in values if indices[value] is None):
            raise PnpsError(
                f"{origin} has the label {unmatched[0]!r}, expected a name in class_names or an "
                f"integer from 0 to {len(classes) - 1}."
            )
        return indices, classes
    if are_integers:
        indices = {value: index for index, value in enumerate(sorted(values))}
        return indices, [names[value] for value in indices]
    spellings: dict[str, str] = {}
    for name in sorted(names.values(), key=lambda name: (len(name), name)):
        first = spellings.setdefault(_get_lookalike_key(name), name)
        if normalise_label(first) != normalise_label(name):
            raise PnpsError(
                f"{origin} has the labels {first!r} and {name!r}. "
                "Use one spelling if they are one class, or rename one if they are two."
            )
    by_key = {key: index for index, key in enumerate(sorted(spellings, key=spellings.__getitem__))}
    return {x: by_key[_get_lookalike_key(names[x])] for x in values}, sorted(spellings.values())


def _get_lookalike_key(name: str) -> str:
    return get_label_key(unicodedata.normalize("NFKC", name).rstrip("."))


def _build_images(
    record_set: RecordSet, indices: Sequence[int], labels: Iterable[Any], classes: Sequence[str]
) -> LabelledImages:
    records = [record_set.records[index] for index in indices]
    paths = tuple(get_path(record.image) for record in records)
    groups = tuple(normalise_label(str(_parse_label(x.group))) or None for x in records)
    sources: Sequence[Any] = tuple(get_path(x.image) or x.image for x in records)
    if record_set.load_image and None in paths:
        sources = LazySequence(record_set.load_image, indices)
    return LabelledImages(
        sources,
        tuple(labels),
        tuple(classes),
        groups if any(groups) else None,
        record_set.skipped,
        paths,
    )
