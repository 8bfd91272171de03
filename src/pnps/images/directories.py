"""Read a directory of class directories, and recognise dataset roots that only resemble one."""

import logging
import os
import re
import shlex
from collections.abc import Collection
from pathlib import Path

from pnps.errors import PnpsError
from pnps.images.finding import is_image, join_path, list_entries, walk_images
from pnps.images.limits import check_classes
from pnps.images.records import HELD_OUT_PATTERN, TRAIN_PATTERN, Record, RecordSet, get_label_key
from pnps.images.table import LABEL_FILE_SUFFIXES, NoPathColumnError, read_label_file

# Two or three directories that share their subdirectories' names are taken for splits.
_MAX_SPLIT_COUNT = 3
_IMAGE_DIRECTORY = r"(?i)(?:jpeg)?(?:images|imgs)"
_ANNOTATION_FORMATS = {"YOLO": ("labels", ".txt"), "Pascal VOC": ("Annotations", ".xml")}

_logger = logging.getLogger("pnps")


def read_directory(root: str, *, allow_unlabelled: bool, held_out: bool) -> RecordSet:
    """Return the records of the label file in `root`, or else of its class directories."""
    images, loose_images, skipped = _scan_directory(root)
    # The first path component of each image below its class directory, or "" if there is none.
    subdirectories = {
        name: {
            "".join(Path(file[len(join_path(root, name)) + 1 :]).parent.parts[:1]) for file in files
        }
        for name, files in images.items()
    }
    problem = _diagnose_layout(root, images, subdirectories)
    has_classes = len(images) > 1 and not problem
    tables = read_label_files(root, ignore_errors=has_classes)
    if has_classes:
        # A table that lists only some images of these classes is a note, not the label file.
        keys, image_count = set(map(get_label_key, images)), sum(map(len, images.values()))
        tables = [
            table
            for table in tables
            if table.has_label_column
            and (
                len(table.records) >= image_count
                or keys.isdisjoint(get_label_key(record.label) for record in table.records)
            )
        ]
    labelled_tables = [table for table in tables if table.records[0].label is not None]
    if tables := labelled_tables or ([] if problem else tables):
        return _choose_label_file(root, tables, held_out)
    split = _find_training_split(images)
    if allow_unlabelled and split and len(subdirectories[split]) == 1:
        return RecordSet(root, [Record(file) for file in images[split]])
    if problem:
        raise PnpsError(f"{root} {problem}")
    if not images and loose_images and allow_unlabelled:
        return RecordSet(root, [Record(file) for file in loose_images])
    if not images:
        cause = "".join(f" ({path}: {cause})" for path, cause in list(skipped.items())[:1])
        raise PnpsError(
            f"{root} has images but no class directories. Put them in a directory per class, pass "
            "a CSV of path,label or, if all are defect-free examples, pass --detect-defects."
            if loose_images
            else f"{root} contains no images{cause}. Pass a directory per class, or a label file."
        )
    if merged := {name: sorted(x - {""}) for name, x in subdirectories.items() if len(x) > 1}:
        _logger.warning(
            "%s: subdirectories are merged into their parent's class in %d of %d classes: %s. "
            "If they are classes, move them up one level.",
            *(root, len(merged), len(images)),
            "; ".join(f"{name} ({', '.join(merged[name][:8])})" for name in list(merged)[:5]),
        )
    skipped |= dict.fromkeys(loose_images, "the image is in no class directory")
    records = [Record(file, name) for name, files in images.items() for file in files]
    return RecordSet(root, records, skipped=skipped, has_label_column=False)


def read_label_files(root: str, *, ignore_errors: bool) -> list[RecordSet]:
    """Return the label files that are directly in `root`, without the results of `score`."""
    files = [path for path, is_directory in list_entries(root) if not is_directory]
    stems = {x.rpartition(".")[0] for x in files if not x.lower().endswith(LABEL_FILE_SUFFIXES)}
    tables, errors = [], []
    for path in files:
        is_text = path.lower().endswith(".txt")
        # A text file with an image's name is that image's caption or bounding boxes.
        if path.lower().endswith(LABEL_FILE_SUFFIXES) and not (is_text and path[:-4] in stems):
            try:
                tables.append(read_label_file(path, skip_results=True))
            except PnpsError as error:
                if not (is_text or isinstance(error, NoPathColumnError)):
                    errors.append((path, error))
    tables = [table for table in tables if table.records]
    for path, cause in errors:
        if not (ignore_errors or (tables and _is_held_out_file(path))):
            raise cause
        _logger.warning("Ignoring %s: %s", path, cause)
    return tables


def _is_held_out_file(path: str) -> bool:
    pattern = rf"(?i)(?<![a-z])({HELD_OUT_PATTERN}|submission)(?![a-z])"
    return re.search(pattern, Path(path).stem) is not None


def _choose_label_file(root: str, tables: list[RecordSet], held_out: bool) -> RecordSet:
    tables = [table for table in tables if _is_held_out_file(table.origin) == held_out] or tables
    if len(tables) > 1:
        names = ", ".join(Path(table.origin).name for table in tables[:5])
        raise PnpsError(
            f"{root} contains {len(tables)} label files ({names}), expected one. "
            f"Pass one of them, as in: {_format_command(tables[0].origin)}"
        )
    _logger.warning("%s: reading the images and labels listed in %s.", root, tables[0].origin)
    return tables[0]


def _scan_directory(root: str) -> tuple[dict[str, list[str]], list[str], dict[str, str]]:
    """Return the images by top-level directory name, the loose images, and the skipped paths."""
    entries = list(list_entries(root, include_hidden=True))
    check_classes(sum(is_directory for _, is_directory in entries), root)
    images, loose_images, skipped = {}, [], {}
    for path, is_directory in entries:
        name = Path(path).name
        if name.startswith("."):
            if is_directory and any(walk_images(path, skip=[root])):
                skipped[path] = "the directory name starts with a dot; rename it to make it a class"
        elif not is_directory:
            if os.path.lexists(path) and not os.path.exists(path):  # noqa: PTH110
                skipped[path] = "the target of the symbolic link does not exist"
            elif is_image(path):
                loose_images.append(path)
        elif files := list(walk_images(path, skip=[root])):
            images[name] = files
        elif not Path(root).resolve().is_relative_to(os.path.realpath(path)):
            skipped[path] = "the directory contains no images"
    return images, loose_images, skipped


def _diagnose_layout(
    root: str, images: dict[str, list[str]], subdirectories: dict[str, set[str]]
) -> str | None:
    """Return why the directories in `root` are not classes, with the fix, or None if they are."""
    for name, files in images.items():
        for format_name, (directory, suffix) in _ANNOTATION_FORMATS.items():
            parts = Path(files[0][len(join_path(root, "")) :]).with_suffix(suffix).parts
            replaced = [directory if re.fullmatch(_IMAGE_DIRECTORY, x) else x for x in parts]
            if tuple(replaced) != parts and os.path.lexists(Path(root, *replaced)):
                return (
                    f"is a {format_name} object detection dataset, which has no label per image. "
                    "Crop the objects into a directory per class, or pass a CSV of path,label."
                )
        if split := _find_training_split(subdirectories[name]):
            command = _format_command(join_path(root, name, split), images[name])
            return f"has dataset splits inside {name}. Pass a CSV of path,label, or run: {command}"
    split = _find_training_split(images)
    nested = [name for name, names in subdirectories.items() if len(names) > 1 and "" not in names]
    if not split and len(nested) > 1 and len(images) <= len(nested) + 1:
        largest = max(nested, key=lambda name: len(images[name]))
        shared = set.intersection(*(subdirectories[name] for name in nested))
        is_shared = len(shared) > max(1, min(len(subdirectories[name]) for name in nested) / 2)
        split = largest if is_shared and len(images) <= max(_MAX_SPLIT_COUNT, len(shared)) else None
    if split:
        return (
            f"contains dataset splits ({', '.join(list(images)[:5])}), expected classes. If they "
            "are classes, pass a CSV of path,label. Otherwise pass the training directory: "
            + _format_command(join_path(root, split), images[split])
        )
    if len(images) == len(nested) == 1:
        return (
            "contains only one directory, which has subdirectories. If it is one class, pass a CSV "
            f"of path,label. Otherwise run: {_format_command(join_path(root, nested[0]))}"
        )
    for name in images:
        if re.fullmatch(_IMAGE_DIRECTORY, name):
            command = _format_command(join_path(root, name), images[name])
            return (
                f"contains the container directory {name}, expected classes or a label file. Pass "
                f"a CSV of path,label, or run: {command}"
            )
    return None


def _find_training_split(names: Collection[str]) -> str | None:
    """Return the name that pairs with a held-out one, as train_images does with test_images.

    An unpaired "train" is a class, as are "bullet train" and "test tube".
    """
    for name in names:
        if match := re.fullmatch(f"(?i)(.*?){TRAIN_PATTERN}(?:_?set)?(.*)", name):
            prefix, suffix = map(re.escape, match.groups())
            pattern = rf"(?i){prefix}{HELD_OUT_PATTERN}(_?set)?{suffix}\d*"
            if any(re.fullmatch(pattern, other) for other in names):
                return name
    return None


def _format_command(path: str, files: Collection[str] = ()) -> str:
    """Return the `fit` command for `path`. If its `files` form one class, it detects defects."""
    parents = {os.path.dirname(x) for x in files if x.startswith(join_path(path, ""))}  # noqa: PTH120
    path, option = (parents.pop(), " --detect-defects") if len(parents) == 1 else (path, "")
    return f"pnps fit {shlex.quote(path)} -o detector{option}"
