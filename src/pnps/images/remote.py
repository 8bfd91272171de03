"""Read files on S3 and pyarrow's other file systems. pyarrow is imported only for a URI.

After `scheme://bucket/`, a URI is the literal file name: `%`, `?` and `#` are not special.
"""

import io
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, BinaryIO

from pnps.errors import PnpsError
from pnps.images.limits import UnreadableImageError, check_bytes

SCHEMES = ("s3", "gs", "abfs", "abfss", "hdfs", "file")
# One request takes about as long as scoring one image on one core.
MAX_CONCURRENT_REQUESTS = 16
# These select the servers that an s3:// URI refers to. None of them is a secret.
STORE_VARIABLES = (
    "AWS_ENDPOINT_URL_S3",
    "AWS_ENDPOINT_URL",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_EC2_METADATA_DISABLED",
)

_URI = re.compile(r"([a-z][a-z0-9]+)://([^/]*)/?(.*)", re.DOTALL)
_HEADER_BYTES = 64 << 10
# pyarrow's default of 3 attempts is too few while S3 throttles with status 503.
_MAX_S3_RETRIES = 8


def is_uri(path: object) -> bool:
    """Return whether `path` is a string of the form scheme://authority/path."""
    return isinstance(path, str) and _URI.match(path) is not None


def get_file_type(uri: str) -> str:
    """Return the name of the pyarrow `FileType` of `uri`: "File", "Directory" or "NotFound"."""
    with _convert_listing_errors(uri):
        file_system, path = _resolve_uri(uri)
        return file_system.get_file_info(path).type.name


def list_directory(uri: str) -> list[tuple[str, bool]]:
    """Return each entry's name and whether it is a directory, sorted by name."""
    with _convert_listing_errors(uri):
        file_system, path = _resolve_uri(uri)
        entries = file_system.get_file_info(_import_pyarrow().fs.FileSelector(path))
    return sorted((entry.base_name, entry.type.name == "Directory") for entry in entries)


@contextmanager
def open_uri(uri: str) -> Iterator[BinaryIO]:
    """Yield a seekable stream that downloads on demand, or raise `UnreadableImageError`."""
    with _open_input_file(uri) as file:
        check_bytes(file.size())
        yield io.BufferedReader(file, _HEADER_BYTES)


def get_version(uri: str) -> str:
    """Return a string that changes when the file does, or raise `UnreadableImageError`."""
    with _open_input_file(uri) as file:
        # S3 timestamps have a resolution of one second, so the ETag is preferred.
        if etag := file.metadata().get("ETag"):
            return repr(etag)
        file_system, path = _resolve_uri(uri)
        return f"{file.size()} {file_system.get_file_info(path).mtime_ns}"


@dataclass(frozen=True)
class Download(os.PathLike[str]):
    """Holds a URI and the pending request for its content."""

    uri: str
    content: Future[bytes]

    def __fspath__(self) -> str:
        return self.uri


def prefetch_downloads[T](
    items: Iterable[T], read: Callable[[str], bytes]
) -> Iterator[T | Download]:
    """Yield `items` in order, replacing each URI by a `Download` that was started in advance."""
    executor = ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS, thread_name_prefix="pnps-download")
    queue: deque[T | Download] = deque()
    try:
        for item in items:
            uri = str(item) if is_uri(item) else None
            queue.append(Download(uri, executor.submit(read, uri)) if uri else item)
            while len(queue) > (MAX_CONCURRENT_REQUESTS if uri else 0):
                yield queue.popleft()
        while queue:
            yield queue.popleft()
    finally:
        for pending in queue:
            if isinstance(pending, Download):
                pending.content.cancel()
        executor.shutdown(wait=False)


def _import_pyarrow() -> Any:
    try:
        import pyarrow.fs
    except ImportError as error:
        raise PnpsError(
            "Reading a URI needs pyarrow. In a clone, run: pip install './runtime[s3]'"
        ) from error
    return pyarrow


@contextmanager
def _open_input_file(uri: str) -> Iterator[Any]:
    arrow_error = _import_pyarrow().ArrowException
    try:
        file_system, path = _resolve_uri(uri)
        with file_system.open_input_file(path) as file:
            yield file
    except FileNotFoundError as error:
        raise UnreadableImageError("no such file or directory") from error
    except (OSError, arrow_error, UnicodeError) as error:
        raise UnreadableImageError(_get_first_line(error)) from error


@contextmanager
def _convert_listing_errors(uri: str) -> Iterator[None]:
    arrow_error = _import_pyarrow().ArrowException
    try:
        yield
    except (OSError, arrow_error, UnicodeError) as error:
        raise PnpsError(
            f"Cannot list {uri} ({_get_first_line(error)}). Check the URI, endpoint and keys."
        ) from error


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _resolve_uri(uri: str) -> tuple[Any, str]:
    """Return the file system of `uri`, and its path in that file system."""
    [(scheme, authority, path)] = _URI.findall(uri)
    if scheme not in SCHEMES:
        supported = ", ".join(f"{name}://" for name in SCHEMES)
        raise PnpsError(f"{scheme}:// cannot be read. Download the files, or use {supported}.")
    if re.search(r":.*@|[?#]", authority):
        raise PnpsError(
            f"This {scheme}:// path contains a password or options, which every result row would "
            "repeat. Set them in environment variables."
        )
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    # The process ID is part of the cache key, because a forked child must not share connections.
    file_system, root = _create_file_system(scheme, authority, endpoint, os.getpid())
    return file_system, f"{root.rstrip('/')}/{path}".rstrip("/") or "/"


@cache
def _create_file_system(
    scheme: str, authority: str, endpoint: str | None, _process_id: int
) -> tuple[Any, str]:
    fs = _import_pyarrow().fs
    if scheme != "s3":
        return fs.FileSystem.from_uri(f"{scheme}://{authority}/")
    # Resolving the region queries Amazon, which must not learn a private store's bucket names.
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region if endpoint else fs.resolve_s3_region(authority),
        retry_strategy=fs.AwsDefaultS3RetryStrategy(max_attempts=_MAX_S3_RETRIES),
    ), authority
