"""The cache directory, atomic writes, output validation and directory locks."""

import errno
import logging
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from pnps.errors import PnpsError

TEMPORARY_DIRECTORY_PATTERN = re.compile(r"\.pnps-[0-9a-f]{32}\.part")
LOCK_FILE_NAME = ".lock"
_WRITER_LOCK_FILE_NAME = ".writing"
_LOCKS_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MAX_SYMLINK_DEPTH = 40

# Inside `replace_together`: its cleanup stack, and each output's temporary file once complete.
_transaction: ContextVar[tuple[ExitStack, dict[Path, Path | None]]] = ContextVar("transaction")
_log = logging.getLogger(__name__)


def get_cache_directory() -> Path:
    """Return the cache's root directory, which `PNPS_CACHE` overrides."""
    return Path(os.environ.get("PNPS_CACHE") or user_cache_path("pnps")).expanduser()


@contextmanager
def write_atomically(path: Path, *, like: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block succeeds.

    The new file has the permissions of the old one, or else of `like`. A pipe or a device is not
    replaced: the complete file is copied to it.
    """
    if is_stream(path):
        with _create_temporary_directory(Path(tempfile.gettempdir())) as directory:
            yield directory / path.name
            with (directory / path.name).open("rb") as file, _open_stream(path) as stream:
                shutil.copyfileobj(file, stream)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        temporary_path = stack.enter_context(_create_temporary_directory(path.parent)) / path.name
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        _copy_permissions(like if like and not path.exists() else path, temporary_path)
        cleanup, pending = _transaction.get((stack, {}))
        if path in pending:
            pending[path] = temporary_path
            cleanup.push(stack.pop_all())
        else:
            _replace_file(temporary_path, path)


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a binary file as `write_atomically` does. A pipe or a device is written directly."""
    if is_stream(path):
        with _open_stream(path) as file:
            yield file
    else:
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            yield file


@contextmanager
def replace_together(*paths: Path | None) -> Iterator[None]:
    """Defer this thread's atomic writes to `paths`, in writing order, until the block succeeds."""
    pending: dict[Path, Path | None] = {path.resolve(): None for path in paths if path}
    with ExitStack() as cleanup, _transaction.set((cleanup, pending)):
        try:
            yield
        except OSError as error:
            failed_path = next((path for path in pending if not pending[path]), None)
            if not failed_path or error.errno not in _DISK_FULL_ERRNOS:
                raise
            raise PnpsError(
                f"{failed_path} cannot be written ({error.strerror}): free disk space, or choose "
                "another path. All outputs are unchanged."
            ) from error
        # New files first, since only a new directory entry can fail for lack of disk space.
        for path in sorted(pending, key=Path.exists):
            if temporary_path := pending[path]:
                _replace_file(temporary_path, path)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Exclude other processes and threads that lock `directory`, forked children included.

    The lock is re-entrant. On a file system without locks, the block runs unlocked.
    """
    # A soft lock would outlive a process that was killed on another host.
    lock = FileLock(directory.resolve() / LOCK_FILE_NAME, is_singleton=True, fallback_to_soft=False)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock.acquire(timeout=1))
        except Timeout:
            _log.warning("Another process is modifying %s. Waiting for its lock.", directory)
            stack.enter_context(lock.acquire())
        except OSError as error:
            if error.errno not in _LOCKS_UNSUPPORTED:
                raise
            _log.info("The file system of %s has no locks. Continuing without one.", directory)
        yield


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device, or an open descriptor such as /dev/stdout."""
    is_special = path.exists() and not (path.is_file() or path.is_dir())
    return is_special or _find_descriptor(path) is not None


def check_output(
    path: Path, suffixes: Iterable[str], other_paths: Iterable[str | os.PathLike[str] | None] = ()
) -> None:
    """Raise `PnpsError` unless `path` is writable, has one of `suffixes`, and is no other path."""
    if is_stream(path):
        return
    real_path, suffixes = path.resolve(), list(suffixes)
    for other in filter(None, other_paths):
        with suppress(OSError, ValueError):
            if Path(other).resolve() == real_path or path.samefile(other):
                raise PnpsError(f"{path} is also another file of this command: choose a new name.")
    if path.is_dir():
        raise PnpsError(f"{path} is a directory: give a file, such as {path}/out{suffixes[0]}.")
    if path.suffix.lower() not in suffixes:
        raise PnpsError(f"{path} has an unsupported extension: use {' or '.join(suffixes)}.")
    if path.exists() and not os.access(path, os.W_OK):
        raise PnpsError(f"{path} is read-only: choose another path.")
    check_writable(real_path.parent, path)


def check_writable(directory: Path, path: Path) -> None:
    """Raise `PnpsError`, naming `path`, if `directory` can be neither written nor created."""
    try:
        ancestor = next(p for p in (directory, *directory.parents) if os.path.lexists(p))
        # Not tempfile, which on Windows retries after a PermissionError, in some releases for days.
        _make_private_directory(ancestor).rmdir()
    except OSError as error:
        raise PnpsError(f"{path} cannot be written ({error.strerror}): choose another.") from None


def remove_stale_files(directory: Path) -> None:
    """Remove the temporary directories of killed processes. A running process locks its own."""
    with suppress(OSError):
        for name in filter(TEMPORARY_DIRECTORY_PATTERN.fullmatch, os.listdir(directory)):  # noqa: PTH208 (faster)
            with suppress(OSError):
                path = directory / name
                # The owner locks before it writes, so a new, empty directory may not be locked yet.
                has_data = any(file.name != _WRITER_LOCK_FILE_NAME for file in path.iterdir())
                if not path.is_symlink() and (has_data or time.time() - path.stat().st_mtime > 60):
                    with FileLock(path / _WRITER_LOCK_FILE_NAME, timeout=0, fallback_to_soft=False):
                        pass
                    shutil.rmtree(path)


@lru_cache(maxsize=64)
def _remove_stale_files_once(directory: Path, _time_interval: float) -> None:
    """Listing `directory` before each of many writes into it would take quadratic time."""
    remove_stale_files(directory)


def _make_private_directory(parent: Path) -> Path:
    directory = parent / f".pnps-{uuid.uuid4().hex}.part"
    # On Windows, mode 0o700 sets an owner-only ACL, which files inherit and keep after a rename.
    directory.mkdir(mode=0o777 if os.name == "nt" else 0o700)
    return directory


@contextmanager
def _create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield a directory, not a file, because some libraries write additional sibling files."""
    _remove_stale_files_once(parent, time.monotonic() // 10)
    with ExitStack() as stack:
        directory = _make_private_directory(parent)
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        lock = FileLock(directory / _WRITER_LOCK_FILE_NAME, fallback_to_soft=False)
        with suppress(OSError):  # Without locks, `remove_stale_files` removes nothing either.
            stack.enter_context(lock)
        yield directory


def _find_descriptor(path: Path) -> int | None:
    for _ in range(_MAX_SYMLINK_DEPTH):
        if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _open_stream(path: Path) -> BinaryIO:
    # Opening /dev/stdout by name would truncate a file that the shell is appending to.
    descriptor = _find_descriptor(path)
    return path.open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb")


def _copy_permissions(source: Path, destination: Path) -> None:
    with suppress(OSError):
        status = source.stat()
        for owner in (-1, status.st_uid):  # Only root may change the owner.
            with suppress(OSError, AttributeError):
                os.chown(destination, owner, status.st_gid)
        shutil.copymode(source, destination)


def _replace_file(source: Path, destination: Path) -> None:
    source.replace(destination)
    with suppress(OSError), ExitStack() as stack:  # Makes the rename durable, where supported.
        stack.callback(os.close, descriptor := os.open(destination.parent, os.O_RDONLY))
        os.fsync(descriptor)
