"""Streaming writers of results, as CSV, JSON Lines or Parquet."""

import json
import re
import sys
from collections.abc import Iterable
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from pnps.errors import PnpsError
from pnps.escaping import escape_control_characters, escape_surrogates
from pnps.results.result import COLUMNS, Result
from pnps.storage import open_atomically

if TYPE_CHECKING:
    import pyarrow

type Cell = str | float | bool | None

OUTPUT_SUFFIXES = (".csv", ".jsonl", ".parquet")
_ROW_GROUP_SIZE = 8_192
# Some spreadsheets trim a cell first, and some also accept the full-width signs.
_FORMULA_PATTERN = re.compile(r"\s*[=+\-@＝＋－＠].|'+\s*[=+\-@＝＋－＠]|[\t\r\n]", re.DOTALL)
_NUMBER_PATTERN = re.compile(r"[+-]\d+(\.\d+)?")
# Where the decimal mark is a comma, spreadsheets split cells at semicolons.
_QUOTING_PATTERN = re.compile(r'[,;"\t\r\n]|^ ')


def write_results(
    results: Iterable[Result], path: Path | None = None, detector_id: str | None = None
) -> None:
    """Write to `path` atomically, in the format of its suffix, or as CSV to standard output."""
    if path is None:
        sys.stdout.flush()
        write_csv(results, sys.stdout.buffer)
        return
    try:
        with open_atomically(path) as file:
            match path.suffix.lower():
                case ".parquet":
                    write_parquet(results, file, detector_id)
                case ".jsonl":
                    write_jsonl(results, file)
                case _:
                    write_csv(results, file)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise PnpsError(
            f"{path} cannot be written ({error.strerror or error}): free disk space, or choose "
            "another path. The existing file is unchanged."
        ) from error


def convert_to_row(result: Result) -> dict[str, Cell]:
    """Return the cells of `result`: valid Unicode, and the shortest decimal of each float32."""
    row: dict[str, Cell] = {}
    for column in COLUMNS:
        cell = getattr(result, column)
        if isinstance(cell, float):
            cell = float(str(np.float32(cell)))
        row[column] = escape_surrogates(cell) if isinstance(cell, str) else cell
    if result.error is not None:  # The released formats leave this cell empty.
        row["unknown"] = None
    return row


def write_csv(results: Iterable[Result], file: BinaryIO) -> None:
    """Write UTF-8 CSV with a header."""
    is_terminal = file.isatty()
    file.write(f"{','.join(COLUMNS)}\n".encode())
    for result in results:
        row = convert_to_row(result)
        cells = (format_csv_cell(column, cell, is_terminal) for column, cell in row.items())
        file.write(f"{','.join(cells)}\n".encode())
        file.flush()  # A reader gets each row at once, and a closed pipe stops the run.
    file.flush()


def format_csv_cell(column: str, cell: Cell, is_terminal: bool = False) -> str:
    """Return `cell` as CSV that a spreadsheet does not evaluate as a formula.

    Such a path gets the prefix `./`, and other text `'`. Text that already has apostrophes before
    a sign gets one more, since label files are read with one apostrophe removed.
    """
    if not isinstance(cell, str):
        return "" if cell is None else str(cell).lower()
    if is_terminal:
        cell = escape_control_characters(cell)
    if _FORMULA_PATTERN.match(cell) and not _NUMBER_PATTERN.fullmatch(cell):
        cell = ("./" if column == "path" else "'") + cell
    return '"' + cell.replace('"', '""') + '"' if _QUOTING_PATTERN.search(cell) else cell


def write_jsonl(results: Iterable[Result], file: BinaryIO) -> None:
    """Write one JSON object a line."""
    for result in results:
        file.write(f"{json.dumps(convert_to_row(result))}\n".encode())


def write_parquet(
    results: Iterable[Result], file: BinaryIO, detector_id: str | None = None
) -> None:
    """Write Parquet, with `detector_id` in its key-value metadata."""
    from pyarrow.parquet import ParquetWriter

    metadata = {"detector_id": detector_id} if detector_id else {}
    with ParquetWriter(file, _create_schema().with_metadata(metadata)) as writer:
        # Rows are buffered instead of results, which may hold anomaly maps.
        for rows in batched(map(convert_to_row, results), _ROW_GROUP_SIZE, strict=False):
            writer.write_table(_create_table(rows))


def convert_to_table(results: Iterable[Result]) -> pyarrow.Table:
    """Return `results` as an Arrow table."""
    return _create_table(map(convert_to_row, results))


def _create_table(rows: Iterable[dict[str, Cell]]) -> pyarrow.Table:
    import pyarrow

    return pyarrow.Table.from_pylist(list(rows), _create_schema())


def _create_schema() -> pyarrow.Schema:
    import pyarrow

    types = dict.fromkeys(["path", "label", "error"], "string") | {"unknown": "bool"}
    # Floats have 64 bits, since a p-value of 0.05 in 32 bits is above 0.05.
    return pyarrow.schema([(column, types.get(column, "float64")) for column in COLUMNS])
