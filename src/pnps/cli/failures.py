"""Convert any exception to a one-line message and an exit status."""

import errno
import os
import re
import sys
from contextlib import suppress

import typer

from pnps.cli.terminal import print_status
from pnps.distribution import IS_LIGHT_INSTALL
from pnps.errors import PnpsError

EXIT_UNREADABLE_IMAGES, EXIT_FAILURE = 1, 2
EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 130, 141  # As a shell reports SIGINT and SIGPIPE.

# Torch's allocators raise RuntimeError, not MemoryError.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc", re.IGNORECASE)


def report_error(error: BaseException) -> int:
    """Print a message for `error`, and return the exit status."""
    try:
        sys.stdout.flush()
    except OSError:  # Python would retry the flush at exit, and change the status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if isinstance(error, BrokenPipeError):  # The reader, such as `head`, needs no more output.
        return EXIT_BROKEN_PIPE
    with suppress(OSError):
        if isinstance(error, KeyboardInterrupt):
            print_status("Interrupted. Run the command again to resume.", "yellow")
        else:
            print_status(f"Error: {_format_error(error)}", "red")
    return EXIT_INTERRUPTED if isinstance(error, KeyboardInterrupt) else EXIT_FAILURE


def _format_error(error: BaseException) -> str:
    if isinstance(error, PnpsError):
        return str(error)
    if IS_LIGHT_INSTALL and isinstance(error, ImportError):
        if (error.name or "").startswith("pyarrow"):
            return "Parquet needs pyarrow. In a clone, run: pip install './runtime[parquet]'"
        return (
            "The light install only scores and serves an ONNX file. For this command or option, "
            "run `pip install .` in a clone of pnps, in another environment."
        )
    if isinstance(error, typer.TyperException):
        command = getattr(getattr(error, "ctx", None), "command_path", "pnps")
        cause = " ".join(error.format_message().split())
        return f"{cause}{'' if cause.endswith(('.', '?', ')')) else '.'} See `{command} --help`."
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return "Out of memory: close other programs, or use fewer images or classes."
    if isinstance(error, OSError) and error.strerror:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "free disk space (see `pnps cache`)" if is_full else "check the path and permissions"
        return f"{error.strerror}{f' ({error.filename})' if error.filename else ''}: {fix}."
    cause = f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"
    return f"pnps has a bug ({cause}): run it again as `pnps --traceback ...`, and report that."
