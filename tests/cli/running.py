"""Run a command line in this process, and capture its output and exit status."""

import io
from contextlib import redirect_stderr, redirect_stdout
from csv import DictReader
from dataclasses import dataclass

from pnps.cli import main


@dataclass(frozen=True)
class Run:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return list(DictReader(io.StringIO(self.out, newline="")))

    def is_rejected(self, *fragments):
        """Return whether the command failed with one error line that contains `fragments`."""
        lines = [line for line in self.err.splitlines() if not line.startswith("Warning: ")]
        is_one_error = len(lines) == 1 and lines[0].startswith("Error: ")
        has_message = "has a bug" not in self.err and all(x in self.err for x in fragments)
        return self.status == 2 and not self.out and is_one_error and has_message


class TerminalBuffer(io.BytesIO):
    def isatty(self):
        return True


def pnps(*arguments, terminal=False):
    out, err = (
        io.TextIOWrapper(
            TerminalBuffer() if terminal else io.BytesIO(), "utf-8", write_through=True
        )
        for _ in range(2)
    )
    with redirect_stdout(out), redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return Run(status, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())
