"""Thread pools whose workers each compute on one core.

One image a core is faster than one batch on all cores, overlaps decoding with inference, and gives
an image the same arithmetic in any batch.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

# Additional threads mostly wait for the interpreter lock.
MAX_WORKERS = 16
# One image's operators are too short to divide further.
_MAX_THREADS_PER_IMAGE = 4

_thread_state = threading.local()
_unfinished_futures: set[Future[Any]] = set()


class ForkSafeLock:
    """A reentrant lock that is unlocked in a forked child, where its owner may not exist."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *_: object) -> None:
        self._locks[os.getpid()].release()


_executor_lock = ForkSafeLock()
# MPS is not thread-safe, and concurrent batches on CUDA would only multiply the peak memory.
DEVICE_LOCK = ForkSafeLock()


def count_workers() -> int:
    """Return the number of compute threads, within torch's setting and the CPU quota."""
    from joblib import cpu_count

    return min(torch.get_num_threads(), cpu_count(), MAX_WORKERS)


def map_in_order[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    worker_count: int | None = None,
    prefetch_count: int | None = None,
) -> Iterator[R]:
    """Yield `function(item)` for each of `items`, computed on worker threads without gradients.

    `worker_count` defaults to one a core. `items` is read on the calling thread, at most
    `prefetch_count` (default: three a worker) ahead of the results.
    """
    function = torch.no_grad()(function)
    if getattr(_thread_state, "is_worker", False):  # Waiting for its own pool would deadlock.
        yield from map(function, items)
        return
    with _executor_lock:
        executor, worker_count = _get_executor(os.getpid(), worker_count)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(future := executor.submit(function, item))
            _unfinished_futures.add(future)
            future.add_done_callback(_unfinished_futures.discard)
            if len(pending) > (prefetch_count or 3 * worker_count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def run_on_idle_cores[R](function: Callable[[], R]) -> R:
    """Return `function()`, computed on several cores if this worker has the only unfinished item.

    The result of `function` must not depend on torch's thread count.
    """
    executor = getattr(_thread_state, "parallel_executor", None)
    if executor is None or len(_unfinished_futures) > 1:
        return function()
    return executor.submit(torch.no_grad()(function)).result()


@cache
def _get_executor(_process_id: int, worker_count: int | None) -> tuple[ThreadPoolExecutor, int]:
    """Return one pool for each process id, because threads do not survive a fork."""
    # Freeing one large block raises glibc's mmap threshold. Otherwise each layer's output is
    # returned to the kernel, and page faults double the time of a forward pass.
    torch.empty(30 << 20, dtype=torch.uint8)
    thread_count = 1 if worker_count else min(count_workers(), _MAX_THREADS_PER_IMAGE)
    parallel_executor = _create_executor(1, thread_count, None) if thread_count > 1 else None
    worker_count = worker_count or count_workers()
    return _create_executor(worker_count, 1, parallel_executor), worker_count


def _create_executor(
    worker_count: int, thread_count: int, parallel_executor: ThreadPoolExecutor | None
) -> ThreadPoolExecutor:
    """Return a pool in which torch uses `thread_count` threads for each worker."""
    default_thread_count, barrier = torch.get_num_threads(), threading.Barrier(worker_count)

    def initialize_worker(_: int) -> None:
        torch.get_num_threads()  # Torch initialises a thread's count on first use.
        torch.set_num_threads(thread_count)
        _thread_state.is_worker, _thread_state.parallel_executor = True, parallel_executor
        barrier.wait()

    executor = ThreadPoolExecutor(worker_count, thread_name_prefix="pnps")
    list(executor.map(initialize_worker, range(worker_count)))
    torch.set_num_threads(default_thread_count)  # The last call is the default for new threads.
    return executor


if hasattr(os, "register_at_fork"):
    # In a forked child, a parallel operator waits forever for the parent's OpenMP threads.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
