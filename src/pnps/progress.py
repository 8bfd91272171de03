"""Report the progress of long jobs to an optional listener."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

type Listener = Callable[[str, int, int | None], None]
"""Receives the stage name, the completed step count, and the total step count if known."""

_listener: ContextVar[Listener] = ContextVar("listener", default=lambda *_: None)


@contextmanager
def listen(listener: Listener) -> Iterator[None]:
    """Send the progress of all jobs inside the block to `listener(stage, done, total)`."""
    with _listener.set(listener):
        yield


def track_progress[T](items: Iterable[T], stage: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, and report each as one step of `stage`."""
    listener, completed = _listener.get(), 0
    listener(stage, completed, total)
    try:
        for completed, item in enumerate(items, start=1):
            yield item
            listener(stage, completed, total)
    finally:  # A stage that stops early must also be reported as finished.
        listener(stage, completed, completed)
