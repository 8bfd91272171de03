"""Read a label file: a delimited table, a space-separated list or JSON Lines."""

import json
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice, takewhile
from pathlib import Path
from urllib.parse import unquote

from pnps.errors import PnpsError
from pnps.images import rows
from pnps.images.files import read_text
from pnps.images.finding import has_image_suffix, is_image, list_entries
from pnps.images.formats import SUFFIXES
from pnps.images.limits import check_classes
from pnps.images.records import Record, RecordSet
from pnps.images.remote import is_uri
from pnps.images.rows import Row, find_column, normalise_header

LABEL_FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")

_PATH_COLUMNS = (*rows.PATH_COLUMNS, "imageid imgid", "id")
_SPREADSHEET_ERRORS = ("#N/A", "#REF!", "#VALUE!", "#NAME?")
_LIST_LINE = re.compile(rf"(?i)(.+?\.(?:{'|'.join(SUFFIXES)})|\S+)(?:\s+(.*))?")
_LABEL_STUDIO_URL = re.compile(r"/data/(?:local-files/\?d=|upload/\d+/)(.+)")


class NoPathColumnError(PnpsError):
    """Reports that a text file lists no images, and so is not a label file."""


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    first_row: Row  # The header, or the first image if there is no header.
    header: tuple[str, ...]
    path_index: int


def read_label_file(path: str, *, skip_results: bool = False) -> RecordSet:
    """Return the distinct rows of a label file, in order, with resolved image paths.

    With `skip_results`, a file that `score` or `discover` wrote has no records.
    """
    if path.lower().endswith(ARCHIVE_SUFFIXES):
        raise PnpsError(f"{path} is an archive. Unpack it, and pass the unpacked directory.")
    if has_image_suffix(path) or (os.path.isfile(path) and is_image(path)):  # noqa: PTH113
        raise PnpsError(f"{path} is one image. Pass a directory per class, or a CSV of path,label.")
    text = read_text(path)
    if path.lower().endswith(".jsonl"):
        layout, data_rows = _read_json_lines(text, path)
    else:
        layout = _detect_layout(text, path)
        data_rows = list(_read_data_rows(text, layout, path))
    is_result = "ood_score" in layout.header
    if is_result and skip_results:
        return RecordSet(path, [])
    if not data_rows:
        raise PnpsError(f"{path} lists no images. Add a row of path,label for each image.")

    def read_column(index: int | None) -> Sequence[str | None]:
        return [None if index is None else row.get_cell(index) for row in data_rows]

    label_index, group_index, split_index = (
        find_column(layout.header, names, path)
        for names in (rows.LABEL_COLUMNS, rows.GROUP_COLUMNS, rows.SPLIT_COLUMNS)
    )
    other_indices = [
        index
        for index, cell in enumerate(layout.first_row.cells)
        if cell and index not in (layout.path_index, group_index, split_index)
    ]
    is_implicit = label_index is None and len(other_indices) == 1
    labels = read_column(other_indices[0] if is_implicit else label_index)
    if labels[0] is None and other_indices:
        labels = _read_one_hot_labels(data_rows, layout.header, other_indices) or labels
    check_classes(len(set(labels)), path)
    has_label_column = not is_implicit and labels[0] is not None
    columns = (
        _resolve_paths([row.get_cell(layout.path_index) for row in data_rows], path, is_result),
        ["" if x in _SPREADSHEET_ERRORS else x and rows.unescape_formula(x) for x in labels],
        read_column(group_index),
        read_column(split_index),
    )
    records: dict[tuple[str | None, ...], Record] = {}
    for row, cells in zip(data_rows, zip(*columns, strict=True), strict=True):
        records.setdefault(cells, Record._make((*cells, row.line_number)))
    return RecordSet(path, list(records.values()), has_label_column=has_label_column)


def _read_one_hot_labels(
    data_rows: Sequence[Row], header: Sequence[str], indices: Sequence[int]
) -> list[str] | None:
    columns = {i: {row.get_cell(i).removesuffix(".0") for row in data_rows} for i in indices}
    indices = [index for index, values in columns.items() if values <= {"0", "1", ""}]
    if len(indices) < 2:
        return None
    return ["|".join(header[i] for i in indices if row.get_cell(i)[:1] == "1") for row in data_rows]


def _read_json_lines(text: str, path: str) -> tuple[_Layout, list[Row]]:
    objects = {}
    for line_number, line in enumerate(map(rows.strip_cell, rows.iterate_lines(text)), 1):
        try:
            if line:
                objects[line_number] = {**json.loads(line)}
        except (ValueError, TypeError, RecursionError) as error:
            raise PnpsError(
                f"{path}, line {line_number} is not a JSON object ({error}). Write one per line."
            ) from error

    def format_cell(value: object) -> str:
        values = value if isinstance(value, list) else [value]
        return "|".join(str(item).strip() for item in values if item is not None)

    header = tuple(dict.fromkeys(key for fields in objects.values() for key in fields))
    if (path_index := find_column(header, _PATH_COLUMNS, path)) is None:
        raise NoPathColumnError(f"{path} has no file_name or path key. Add one to each line.")
    return _Layout("", Row(0, header), header, path_index), [
        Row(line_number, tuple(format_cell(fields.get(key)) for key in header))
        for line_number, fields in objects.items()
    ]


def _split_rows(text: str, delimiter: str, path: str) -> Iterator[Row]:
    if delimiter != " ":
        yield from rows.read_rows(text, delimiter, path)
        return
    # A path ends at its extension, so that both paths and labels may contain spaces.
    for line_number, line in enumerate(map(rows.strip_cell, rows.iterate_lines(text)), 1):
        if match := _LIST_LINE.fullmatch(line):
            yield Row(line_number, tuple(cell for cell in match.groups() if cell))


def _detect_layout(text: str, path: str) -> _Layout:
    """Choose the delimiter that gives the most recognisable header or first row."""
    candidates = []
    for delimiter in (*rows.DELIMITERS, " "):
        top_rows = list(islice(_split_rows(text[:100_000], delimiter, path), rows.MAX_TITLE_ROWS))
        titles = list(takewhile(lambda row: not any(map(has_image_suffix, row.cells)), top_rows))
        penalty = 10 * (delimiter == " ")
        for row in titles:
            origin = f"{path}, line {row.line_number}"
            if (index := find_column(row.cells, _PATH_COLUMNS, origin)) is None:
                continue
            layout = _Layout(delimiter, row, row.cells, index)
            if find_column(row.cells, rows.LABEL_COLUMNS, origin) is not None:
                candidates.append((penalty, layout))
            else:
                candidates.append((penalty + 1 if len(row.cells) > 1 else 20, layout))
        for row in top_rows[len(titles) :][:1]:
            is_path = [has_image_suffix(cell) for cell in row.cells]
            if len(is_path) <= 2 and sum(is_path) == 1:
                layout = _Layout(delimiter, row, (), is_path.index(True))
                candidates.append((penalty + 2 if len(is_path) > 1 else 21, layout))
    if not candidates:
        raise NoPathColumnError(
            f"{path} has no columns named path and label. Make its first row path,label."
        )
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _read_data_rows(text: str, layout: _Layout, path: str) -> Iterator[Row]:
    header, column_count = list(map(normalise_header, layout.header)), len(layout.first_row.cells)
    label_index = find_column(layout.header, rows.LABEL_COLUMNS, path)
    for row in _split_rows(text, layout.delimiter, path):
        file, location = row.get_cell(layout.path_index), f"{path}, line {row.line_number}"
        if row.line_number < layout.first_row.line_number:
            continue
        if not has_image_suffix(file) and (
            row.cells[0].startswith("#") or list(map(normalise_header, row.cells)) == header
        ):
            continue  # This is a comment, or the header, which concatenated files repeat.
        if "\n" in file + row.get_cell(
            1 - layout.path_index if label_index is None else label_index
        ):
            raise PnpsError(f"{location}: a path or label spans lines. Check its quotation marks.")
        if len(row.cells) > column_count:
            raise PnpsError(
                f"{location} has {len(row.cells)} cells, expected {column_count}. "
                f"Put quotation marks around text that contains {layout.delimiter!r}."
            )
        if not file:
            raise PnpsError(f"{location} has no path. Fill it in, or delete the row.")
        yield row


def _resolve_paths(files: Sequence[str], table: str, is_result: bool) -> list[str]:
    """Resolve `files` against the base directory that contains the most of them.

    One base serves the whole table, so that a missing file is never replaced by another file of
    the same name.
    """
    if is_uri(table):
        return [file if is_uri(file) else f"{table.rpartition('/')[0]}/{file}" for file in files]

    @cache
    def index_directory(directory: Path) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for name in sorted(os.listdir(directory)) if os.path.isdir(directory) else ():  # noqa: PTH112, PTH208
            key = unicodedata.normalize("NFC", name)
            for alias in (key, key.rpartition(".")[0]) if has_image_suffix(key) else (key,):
                index.setdefault(alias, []).append(name)
        return index

    def find_file(path: Path) -> Path | None:
        """Match `path` in either Unicode normalisation form, and with no extension."""
        if os.path.lexists(path):
            return path
        parent = find_file(path.parent) if path.name and len(path.parts) < 100 else None
        if parent is None or not os.access(parent, os.R_OK):
            return None
        names = index_directory(parent).get(unicodedata.normalize("NFC", path.name), [])
        if len(names) > 1:
            raise PnpsError(f"{table}: {path} matches {names}. Write the full file name.")
        return parent / names[0] if names else None

    def resolve(base: Path, file: str) -> str:
        if is_uri(file):
            return file
        if not os.path.lexists(base / file):
            url = _LABEL_STUDIO_URL.fullmatch(file)
            file = unquote(url[1]) if url else file.replace("\\", "/")
        path = base / os.path.expanduser(file)  # noqa: PTH111 (Path's method raises for "~1.jpg")
        return str(find_file(path) or path)

    def count_files(base: Path) -> int:
        sample = files[:: max(1, len(files) // 1000)]
        return sum(is_uri(file) or os.path.isfile(resolve(base, file)) for file in sample)  # noqa: PTH113

    parent = Path(table).parent
    # `score` and `discover` write paths that are relative to the working directory.
    base = max((Path(), parent) if is_result else (parent, Path()), key=count_files)
    if not count_files(base):
        # Competition data sets list bare file names, as train.csv does for train_images/.
        counts = {
            Path(x): count_files(Path(x)) for x, is_dir in list_entries(str(parent)) if is_dir
        }
        maximum = max(counts.values(), default=0)
        bases = [directory for directory, count in counts.items() if count == maximum > 0]
        bases = [x for x in bases if x.name.startswith(Path(table).stem)] or bases
        if len(bases) != 1:
            problem = f"are in both {bases[0]} and {bases[1]}" if bases else "do not exist"
            raise PnpsError(
                f"{table} lists images that {problem}, such as {files[0][:200]!r}. "
                "Write paths that are absolute, or relative to the directory of that file."
            )
        base = bases[0]
    return [resolve(base, file) for file in files]
