"""Open users' image and text files, local or remote."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pnps.errors import PnpsError
from pnps.images import remote
from pnps.images.frames import warn_if_multiframe
from pnps.images.limits import MAX_TEXT_BYTES, UnreadableImageError, check_bytes

AnyPath = str | os.PathLike[str]


@contextmanager
def open_file(path: AnyPath) -> Iterator[BinaryIO]:
    """Yield a seekable stream of an image file, or raise `UnreadableImageError`."""
    if remote.is_uri(name := os.fspath(path)):
        with remote.open_uri(name) as stream:
            yield stream
        return
    try:
        # The type is checked first, because opening a pipe would block.
        status = Path(path).stat()
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableImageError("not a regular file")
        check_bytes(status.st_size)
        with Path(path).open("rb") as stream:
            yield stream
    except OSError as error:
        raise UnreadableImageError((error.strerror or str(error)).lower()) from error
    except ValueError as error:
        raise UnreadableImageError("not a valid file name") from error


def read_bytes(path: AnyPath) -> bytes:
    """Return the content of an image file, or raise `UnreadableImageError`."""
    if isinstance(path, remote.Download):
        return path.content.result()
    with open_file(path) as stream:
        return warn_if_multiframe(os.fspath(path), stream.read())


def get_file_version(path: str) -> str:
    """Return a string that changes when the file does, or raise `UnreadableImageError`."""
    if remote.is_uri(path):
        return remote.get_version(path)
    with open_file(path) as stream:
        status = os.fstat(stream.fileno())
    # st_ctime_ns reveals an edit even if the editor restored the modification time.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def read_text(path: AnyPath) -> str:
    """Return a UTF-8 file's text, without a byte-order mark and with line feeds as line endings."""
    size_error = f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for text. Split it."
    encoding_error = f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8)."
    try:
        with open_file(path) if remote.is_uri(path) else Path(path).open("rb") as stream:
            if stream.seekable() and stream.seek(0, os.SEEK_END) > MAX_TEXT_BYTES:
                raise PnpsError(size_error)
            # A pipe has no size, so the read is bounded instead.
            size = stream.tell() - stream.seek(0) if stream.seekable() else MAX_TEXT_BYTES
            content = stream.read(size + 1)
        if len(content) > MAX_TEXT_BYTES:
            raise PnpsError(size_error)
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise PnpsError(encoding_error) from error
    except (OSError, UnreadableImageError) as error:
        cause = getattr(error, "strerror", error)
        raise PnpsError(f"Cannot read {path}: {cause}. Check the path.") from error
    if "\0" in text:
        raise PnpsError(encoding_error)
    return text
