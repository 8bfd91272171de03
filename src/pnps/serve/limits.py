"""The server's resource limits, and the error for a request that is rejected."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pnps.errors import PnpsError


@dataclass(frozen=True)
class Limits:
    """The limits of one request, and of all the requests in progress.

    Args:
        request_bytes: The maximum size of a request's body.
        request_files: The maximum number of files in a request.
        upload_seconds: The timeout for a request's body.
        queued_requests: The maximum number of requests in progress.
        queued_bytes: The maximum total size of their bodies.
        queued_images: The maximum total number of their files.

    Raises:
        PnpsError: A request within its own limits would not fit in the empty queue.
    """

    request_bytes: int = 64 << 20
    request_files: int = 128
    upload_seconds: float = 120
    queued_requests: int = 64
    queued_bytes: int = 512 << 20
    queued_images: int = 256

    def __post_init__(self) -> None:
        if self.request_bytes > self.queued_bytes or self.request_files > self.queued_images:
            raise PnpsError(
                f"{self} allows a request that is larger than the queue: set queued_bytes to at "
                "least request_bytes, and queued_images to at least request_files."
            )


class RequestError(Exception):
    """A request that gets an error status. The message is the cause, then the fix."""

    def __init__(self, status_code: int, message: str) -> None:
        super().__init__(message)
        self.status_code = status_code


class Quota:
    """A capacity that all requests share. Only the event loop changes it, so it needs no lock."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0

    def acquire(self, amount: int) -> None:
        """Use `amount` of the capacity, or raise `RequestError` with status 503."""
        if self.used + amount > self.capacity:
            raise RequestError(503, "The server's queue is full: retry in a second.")
        self.used += amount

    def release(self, amount: int) -> None:
        """Free `amount` of the capacity."""
        self.used -= amount

    @contextmanager
    def reserve(self, amount: int) -> Iterator[None]:
        """Use `amount` of the capacity for the duration of the block."""
        self.acquire(amount)
        try:
            yield
        finally:
            self.release(amount)
