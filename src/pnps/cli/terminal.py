"""Console output. Markup and control sequences in user-supplied text are never interpreted."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from pnps.escaping import escape_control_characters

live_console: ContextVar[Console | None] = ContextVar("live_console", default=None)
"""The console that draws the progress bars, which must also print the lines above them."""


class PlainConsole(Console):
    def __init__(self, *, stderr: bool) -> None:
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with status 1, which here means partial success.


def create_text(value: object, style: str = "") -> Text:
    """Return `value` as literal text, for example for a table cell."""
    return Text(escape_control_characters(str(value)), style)


def create_table(first_heading: str, *other_headings: str) -> Table:
    """Return an empty table with one left-aligned column, then right-aligned ones."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(create_text(first_heading), overflow="fold")
    for heading in other_headings:
        table.add_column(create_text(heading), justify="right", overflow="fold")
    return table


def print_result(result: RenderableType = "", style: str = "") -> None:
    """Print a line or a table to standard output."""
    renderable = create_text(result, style) if isinstance(result, str) else result
    PlainConsole(stderr=False).print(renderable, soft_wrap=isinstance(result, str))


def print_status(message: str, style: str = "") -> None:
    """Print a line to standard error."""
    console = live_console.get() or PlainConsole(stderr=True)
    console.print(create_text(message, style), soft_wrap=True)


def print_warning(message: str) -> None:
    print_status(f"Warning: {message}", "yellow")


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 class" or "2,000 classes"."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def format_percent(rate: float) -> str:
    return f"{100 * rate:g}%"


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "skipped"):  # The commands list skipped files at their end.
            print_warning(record.getMessage())


@contextmanager
def show_warnings() -> Iterator[None]:
    """Print the warnings that the `pnps` logger receives inside the block."""
    logger, handler = logging.getLogger("pnps"), _WarningHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            # Pillow warns below MAX_PIXELS.
            warnings.filterwarnings("ignore", "Image size .* could be decompression bomb")
            yield
    finally:
        logger.removeHandler(handler)
