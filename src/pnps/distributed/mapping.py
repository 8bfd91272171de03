"""An ordered map over a stream of any length, on Ray Data's actors.

Ray Data needs a finite input, so it gets one window of the stream at a time. It retries a lost
worker's batches, and times out after half an hour without a result.
"""

import logging
import os
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any

import torch

from pnps.distributed.cluster import Cluster
from pnps.encoders import ENCODERS, Device
from pnps.errors import PnpsError
from pnps.images.remote import STORE_VARIABLES
from pnps.scorers import SCORERS

# Actors restart for each window. This many items occupy a core for a quarter of an hour.
WINDOW_SIZE_PER_CORE = 1 << 14
MIN_WINDOW_SIZE, MAX_WINDOW_SIZE = 1 << 18, 1 << 22
_CORES_PER_GPU = 32  # The approximate throughput ratio, which scales batches and windows.


def map_on_actors(
    cluster: Cluster, start: Callable[[Device], Any], items: Iterable[Any], max_batch_size: int
) -> Generator[Any]:
    """Yield one output an item, in order. Each actor maps batches with `start(device)`'s result."""
    iterator = iter(items)

    def read_window() -> list[Any]:
        count, _, gpus = cluster.get_actor_plan()
        scale = _CORES_PER_GPU if gpus else 1
        size = min(max(count * scale * WINDOW_SIZE_PER_CORE, MIN_WINDOW_SIZE), MAX_WINDOW_SIZE)
        window = list(islice(iterator, size))
        slices = plan_batches(len(window), count, 4 * scale, max_batch_size * scale)
        return [_encode_block(window[rows]) for rows in slices]

    blocks, executor = read_window(), ThreadPoolExecutor(1, "pnps-listing")
    try:
        while blocks:
            next_blocks = executor.submit(read_window)  # Slow listing must not idle the actors.
            yield from _map_blocks(cluster, start, blocks)
            blocks = next_blocks.result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def plan_batches(count: int, actor_count: int, min_size: int, max_size: int) -> Iterator[slice]:
    """Yield slices of `count` items that shrink at the end, so that the actors finish together."""
    start = 0
    while start < count:
        size = max(min_size, min((count - start) // (8 * actor_count), max_size))
        yield slice(start, start := start + size)


def _map_blocks(cluster: Cluster, start: Any, blocks: list[Any]) -> Iterator[Any]:
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    plan, dataset = cluster.get_actor_plan(), ray.data.from_blocks(blocks)
    count, context = min(plan.actor_count, len(blocks)), dataset.context
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    context.max_consecutive_actor_init_deaths = 8  # A node may be lost while its actors load.
    # With these, an s3:// path and a component's type mean on a worker what they mean here.
    environment = {name: os.environ[name] for name in STORE_VARIABLES if name in os.environ}
    registries = ENCODERS.entries, SCORERS.entries
    start_on_device = partial(start, cluster.device if plan.gpus else "cpu")
    batches = dataset.map_batches(
        _Actor,
        fn_constructor_args=(start_on_device, plan.cpus, environment, registries),
        batch_size=None,
        batch_format="pyarrow",
        # The pool may shrink, so that other nodes can take a lost node's batches.
        compute=ray.data.ActorPoolStrategy(
            min_size=1, max_size=count, initial_size=count, max_tasks_in_flight_per_actor=2
        ),
        num_cpus=plan.cpus,
        num_gpus=plan.gpus,
    ).iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
    try:
        with closing(iter(batches)) as iterator:  # Closing it stops the actors.
            for outputs in chain.from_iterable(map(_decode_block, iterator)):
                if isinstance(outputs, PnpsError):
                    raise PnpsError(f"On a Ray worker: {outputs}")
                yield from outputs
    except (ray.exceptions.RayError, ray.data.exceptions.ExecutionTimeoutError) as error:
        cause = str(error).strip().rpartition("\n")[2].rstrip(".")
        raise PnpsError(
            f"Ray's workers failed ({cause}). Check that each node has this version of pnps and "
            "enough memory, and run the command again to resume."
        ) from error


class _Actor:
    def __init__(self, start: Any, cpus: int, environment: dict[str, str], registries: Any) -> None:
        os.environ.update(environment)
        ENCODERS.entries, SCORERS.entries = registries
        torch.set_num_threads(cpus)
        self.start, self.function = start, None

    def __call__(self, block: Any) -> Any:
        try:
            self.function = function = self.function or self.start()
            return _encode_block(function(list(chain.from_iterable(_decode_block(block)))))
        except PnpsError as error:  # Returned as a value, because Ray would wrap it in a traceback.
            return _encode_block(error)


def _encode_block(batch: object) -> Any:
    """Return a table of one pickled cell, since Arrow's strings cannot hold every file name."""
    import pyarrow

    return pyarrow.table({"batch": pyarrow.array([pickle.dumps(batch)], pyarrow.large_binary())})


def _decode_block(block: Any) -> Iterator[Any]:
    return map(pickle.loads, block["batch"].to_pylist() if len(block) else [])
