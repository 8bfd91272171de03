"""Results as a directory of Parquet parts, which pyarrow, pandas and Spark read as one table.

Parts are staged in `_next`, which those readers skip, so an interrupted run keeps the old table.
"""

import filecmp
import re
import shutil
from collections.abc import Iterable
from itertools import chain, count, islice
from pathlib import Path

from filelock import FileLock, Timeout

from pnps.errors import PnpsError
from pnps.results import Result
from pnps.results.writers import write_results
from pnps.storage import check_writable

FILE_ROW_COUNT = 1 << 20
_OWN_NAME_PATTERN = re.compile(r"part-\d{6}\.parquet|_next|_SUCCESS|\..*")


def takes_parts(output: Path) -> bool:
    """Return whether `output` becomes a directory. An existing file or pipe stays one."""
    return output.suffix.lower() == ".parquet" and (output.is_dir() or not output.exists())


def check_parts(directory: Path) -> None:
    """Raise `PnpsError` if `directory` is not writable, or contains anything but parts."""
    if directory.is_file() or not all(
        _OWN_NAME_PATTERN.fullmatch(path.name) for path in directory.glob("*")
    ):
        raise PnpsError(f"{directory} exists and is not a directory of parts. Choose another name.")
    check_writable(directory, directory)


def write_parts(results: Iterable[Result], directory: Path, detector_id: str | None = None) -> None:
    """Replace the parts in `directory`. Unchanged ones are kept, for incremental copying."""
    check_parts(directory)
    staging, iterator = directory / "_next", iter(results)
    try:
        lock = FileLock(directory / ".lock").acquire(timeout=0)
    except Timeout:
        raise PnpsError(f"Another run is writing {directory}. Choose another name.") from None
    with lock:
        shutil.rmtree(staging, ignore_errors=True)
        for index in count():
            if not (first := list(islice(iterator, 1))) and index:  # Part 0 holds the schema.
                break
            rows = chain(first, islice(iterator, FILE_ROW_COUNT - 1))
            write_results(rows, staging / f"part-{index:06}.parquet", detector_id)
        old, new = ({path.name for path in x.glob("part-*")} for x in (directory, staging))
        unchanged = set(filecmp.cmpfiles(directory, staging, old & new, shallow=False)[0])
        (directory / "_SUCCESS").unlink(missing_ok=True)
        for name in old - unchanged:  # First, so that a crash never leaves a mix of two runs.
            (directory / name).unlink()
        for name in new - unchanged:
            (staging / name).replace(directory / name)
        shutil.rmtree(staging)
        (directory / "_SUCCESS").touch()
