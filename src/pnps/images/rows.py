"""Parse delimited text as spreadsheets and editors save it, and find columns by name."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pnps.errors import PnpsError

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 30

# Each string lists synonymous column names. An earlier string has priority.
PATH_COLUMNS = (
    "path",
    "paths file filename filepath image imagepath imagefile imagename img imgpath",
)
LABEL_COLUMNS = ("label", "labels class classname labelname category target", "choice")
GROUP_COLUMNS = ("groupid",)
SPLIT_COLUMNS = ("split",)


@dataclass(frozen=True)
class Row:
    """Holds the stripped cells of one row, without trailing empty cells."""

    line_number: int
    cells: tuple[str, ...]

    def get_cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""


def iterate_lines(text: str) -> Iterator[str]:
    """Split lazily at line feeds. `str.splitlines` also splits at characters that names contain."""
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def strip_cell(cell: str) -> str:
    """Strip whitespace, and the zero-width characters left by pasting and concatenating files."""
    return cell.strip().strip("\ufeff\u200b").strip()


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that keeps a name such as +ve text in a spreadsheet."""
    return re.sub(r"^'(?='*\s*[=+\-@＝＋－＠])", "", cell)


def read_rows(text: str, delimiter: str, origin: object) -> Iterator[Row]:
    """Yield the non-empty rows of `text`. Every cell stays a string."""
    reader = csv.reader(iterate_lines(text), delimiter=delimiter, skipinitialspace=True)
    line_number = 1
    try:
        for record in reader:
            cells = [strip_cell(cell) for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not re.fullmatch(f"(?i)sep=[{DELIMITERS}]?", cells[0]):
                yield Row(line_number, tuple(cells))
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise PnpsError(
            f"{origin}, line {line_number}: {error}. Check its quotation marks."
        ) from error


def normalise_header(cell: object) -> str:
    """Return a column name in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]+", "", str(cell)).lower()


def find_column(header: Sequence[object], names: Sequence[str], origin: object) -> int | None:
    """Return the index of the column that has the highest-priority name in `names`, or None."""
    keys = [normalise_header(cell) for cell in header]
    for synonyms in names:
        indices = [index for index, key in enumerate(keys) if key in synonyms.split()]
        if len(indices) > 1:
            columns = " and ".join(repr(header[index]) for index in indices[:3])
            raise PnpsError(
                f"{origin}: columns {columns} could each be the {names[0]}. "
                f"Name exactly one of them {names[0]}."
            )
        if indices:
            return indices[0]
    return None
