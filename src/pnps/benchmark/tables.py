"""Rows as tables, for the terminal, Markdown and LaTeX."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pnps.benchmark.rows import DIFFERENCE, Row
from pnps.benchmark.task import MEAN
from pnps.escaping import escape_control_characters

_HEADINGS = {"auroc": "AUROC", "aupr": "AUPR", "fpr95": "FPR95", "fpr95_openood": "FPR95 OpenOOD"}
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # They are arguments after \\.
    | {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


class Table(NamedTuple):
    """`cells[0]` is the header. The first column names a method, and the others hold figures."""

    title: str
    cells: list[list[str]]
    notes: Sequence[str] = ()


def build_tables(rows: Iterable[Row]) -> Iterator[Table]:
    """Yield, for each task and study, AUROC and FPR95 as methods by sets, and then the means."""
    groups: dict[str, dict[str, dict[str, Row]]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        title = row["task"] + (row["study"] and f", {row['study']} study")
        name = row["method"] + (row["note"] and "*") + (row["variant"] and f", {row['variant']}")
        groups[title][name][row["set"]] = row
    for title, methods in groups.items():
        names = list(next(iter(methods.values())))
        for key in ("auroc", "fpr95") if len(names) > 2 else ():
            cells = [[x, *(_format_cell(methods[x][y], key) for y in names)] for x in methods]
            yield Table(f"{title}: {_HEADINGS[key]} by set", [["method", *names], *cells])
        means = {name: sets[MEAN] for name, sets in methods.items()}
        headings = _HEADINGS | {"accuracy": "accuracy", "processor_seconds": "CPU s"}
        if any(DIFFERENCE in row for row in means.values()):
            headings[DIFFERENCE] = "AUROC difference"
        cells = [[x, *(_format_cell(row, key) for key in headings)] for x, row in means.items()]
        notes = {f"* {row['method']}: {row['note']}": 0 for row in means.values() if row["note"]}
        title += f": {names[0] if len(names) == 2 else 'mean of the sets'}"
        yield Table(title, [["method", *headings.values()], *cells], list(notes))


def _format_cell(row: Row, key: str) -> str:
    spread = f" ± {row['spread'][key]:.1f}" if key in row["spread"] else ""
    return f"{row[key]:.1f}{spread}" if key in row else ""


def format_markdown(table: Table) -> str:
    """Return `table` as a section of Markdown."""

    def escape_text(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", escape_control_characters(text))

    lines = [f"| {' | '.join(map(escape_text, row))} |" for row in table.cells]
    lines.insert(1, "| --- |" + " ---: |" * (len(table.cells[0]) - 1))
    blocks = f"## {escape_text(table.title)}", "\n".join(lines), *map(escape_text, table.notes)
    return "\n\n".join(blocks) + "\n"


def format_latex(table: Table) -> str:
    """Return `table` as a LaTeX `table`, which needs the package booktabs."""

    def escape_text(text: str) -> str:
        return escape_control_characters(text).translate(_LATEX_ESCAPES)

    header, *rows = (" & ".join(map(escape_text, row)) + r" \\" for row in table.cells)
    caption = escape_text(". ".join([table.title, *table.notes]))
    start = rf"\begin{{tabular}}{{l{'r' * (len(table.cells[0]) - 1)}}}"
    lines = [r"\begin{table}", rf"\caption{{{caption}}}", start, r"\toprule", header, r"\midrule"]
    return "\n".join([*lines, *rows, r"\bottomrule", r"\end{tabular}", "\\end{table}\n"])
