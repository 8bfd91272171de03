"""Read class names from a comma-separated string, a file, a directory or a list."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from pnps.errors import PnpsError
from pnps.images.files import AnyPath, read_text
from pnps.images.finding import is_directory
from pnps.images.labels import load_labelled_images
from pnps.images.limits import MAX_CLASSES, check_classes, check_name
from pnps.images.rows import (
    DELIMITERS,
    MAX_TITLE_ROWS,
    find_column,
    iterate_lines,
    normalise_header,
    read_rows,
    strip_cell,
)

_TABLE_SUFFIXES = (".csv", ".tsv")
_UNSUPPORTED_SUFFIXES = (".json", ".yaml", ".yml", ".xlsx")
_FILE_SUFFIXES = (".txt", ".names", *_TABLE_SUFFIXES, *_UNSUPPORTED_SUFFIXES)
_NAME_COLUMNS = (
    "name",
    "class classes classname classnames names label labels labelname category categories",
)
_NAME_HEADERS = " ".join(_NAME_COLUMNS).split()


def read_class_names(value: AnyPath | Sequence[str]) -> tuple[str, ...]:
    """Return the class names in `value`, in its order and spelling. Names may repeat."""
    origin: object = "The list of classes"
    candidates: Iterable[str]
    if isinstance(value, str | os.PathLike) and is_directory(value):
        origin, candidates = value, _read_directory_names(value)
    elif isinstance(value, os.PathLike) or (isinstance(value, str) and _is_file_path(value)):
        origin, candidates = value, _read_file(os.fspath(value))
    else:
        candidates = _split_names(value, origin) if isinstance(value, str) else value
    names = tuple(islice(candidates, MAX_CLASSES + 1))
    check_classes(len(names), origin)
    if not names:
        raise PnpsError(f'{origin} contains no names. Pass "cat,dog", or one name per line.')
    for name in names:
        if not isinstance(name, str) or not name.strip():
            raise PnpsError(f"{origin} contains {name!r}, expected a non-empty string.")
        check_name(name, origin)
    return tuple(map(str, names))


def _read_directory_names(path: AnyPath) -> tuple[str, ...]:
    try:
        images = load_labelled_images(path)
    except PnpsError as error:
        raise PnpsError(
            f"For one class with a directory's name, pass '{path},'. {error}"
        ) from error
    for skipped_path, cause in islice(images.skipped.items(), 10):
        logging.getLogger("pnps").warning("%s is not a class: %s.", skipped_path, cause)
    return images.classes


def _is_file_path(value: str) -> bool:
    """Return whether `value` is or resembles a path, so that a mistyped one is not a class."""
    has_suffix = value.lower().endswith(_FILE_SUFFIXES)
    return os.path.lexists(value) or has_suffix or ("/" in value and "," not in value)


def _split_names(text: str, origin: object) -> Iterator[str]:
    delimiter = next((delimiter for delimiter in DELIMITERS if delimiter in text), ",")
    return (cell for row in read_rows(text, delimiter, origin) for cell in row.cells if cell)


def _read_file(path: str) -> Iterable[str]:
    suffix = Path(path).suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise PnpsError(f"{path} is not a list of names. Pass a text file with one name per line.")
    text = read_text(path)
    if "\n" not in text.strip():
        names = list(islice(_split_names(text, path), MAX_CLASSES + 1))
        return [] if suffix in _TABLE_SUFFIXES and all(map(_is_header, names)) else names
    return _parse_table(text, path) if suffix in _TABLE_SUFFIXES else _parse_lines(text, path)


def _parse_lines(text: str, path: str) -> list[str]:
    """Return each whole line as a name, because names contain commas: "tench, Tinca tinca"."""
    lines = enumerate(map(strip_cell, iterate_lines(text)), 1)
    stripped = ((number, line.strip(",;\t ")) for number, line in lines if line[:2] != "# ")
    entries = list(islice(((number, line) for number, line in stripped if line), MAX_CLASSES + 2))
    if entries and entries[0][1].endswith(":"):
        del entries[0]
    elif entries:
        _reject_possible_header(entries, path)
    for line_number, line in entries:
        if "\t" in line:
            raise PnpsError(f"{path}, line {line_number} has columns. Keep one name per line.")
    return [_remove_quotes(line) for _, line in entries]


def _is_header(text: str) -> bool:
    return normalise_header(text) in (*_NAME_HEADERS, "id", "index")


def _reject_possible_header(entries: Sequence[tuple[int, str]], path: str) -> None:
    """Raise if the first line is ambiguous: plain text marks no header, and "label" is a word."""
    (line_number, text), others = entries[0], [number for number, _ in entries[1:]]
    are_others_contiguous = len(others) > 1 and others[-1] - others[0] == len(others) - 1
    if _is_header(text) or (are_others_contiguous and others[0] > line_number + 1):
        raise PnpsError(
            f"{path}, line {line_number}: {text[:80]!r} may be a header. "
            "Delete it or, if it is a class, add the line classes: above it."
        )


def _remove_quotes(line: str) -> str:
    inner = line[1:-1]
    is_quoted = len(line) > 1 and line[0] == line[-1] == '"' and '"' not in inner.replace('""', "")
    return strip_cell(inner.replace('""', '"')) if is_quoted else line


def _parse_table(text: str, path: str) -> list[str]:
    """Return the column under a header such as "class", or else the only column."""
    prefix = text[:10_000]
    delimiter = max(DELIMITERS, key=lambda x: sum(x in line for line in iterate_lines(prefix)))
    if prefix.lstrip().partition("\n")[0].strip().lower() in _NAME_HEADERS:
        delimiter = "\t"  # There is one column, and semicolon locales do not quote its commas.
    rows = list(islice(read_rows(text, delimiter, path), MAX_CLASSES + MAX_TITLE_ROWS + 1))
    rows = [row for row in rows if not row.cells[0].startswith("# ")]
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        column = find_column(row.cells, _NAME_COLUMNS, f"{path}, line {row.line_number}")
        # Below the first row, a single cell "label" is a class unless it follows a title.
        follows_title = index <= 3 and row.line_number > rows[index - 1].line_number + 1
        if column is not None and (index == 0 or len(row.cells) > 1 or follows_title):
            column_count, rows = len(row.cells), rows[index + 1 :]
            break
        if column is not None:
            raise PnpsError(
                f"{path}, line {row.line_number}: {row.cells[column]!r} may be a header or a "
                'class. Make "name" the first row, with only classes below it.'
            )
    else:
        column, column_count = 0, 1
        if rows:
            _reject_possible_header([(row.line_number, row.cells[0]) for row in rows], path)
    for row in rows:
        if len(row.cells) > column_count or not (name := row.get_cell(column)) or "\n" in name:
            raise PnpsError(
                f"{path}, line {row.line_number}: cannot determine which cell is the name. Add a "
                f'header with "name", and quote names that contain {delimiter!r}.'
            )
    return [row.get_cell(column) for row in rows]
