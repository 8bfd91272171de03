"""Run jobs in isolation, and cache their outputs and times, so that a benchmark resumes."""

import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from pnps.encoders import Cache


@contextmanager
def isolate_global_state(seed: int) -> Iterator[None]:
    """Seed Python, NumPy and torch, send prints to standard error, and restore it all on exit."""
    with ExitStack() as stack, torch.random.fork_rng(devices=[]), redirect_stdout(sys.stderr):
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        for set_seed in random.seed, np.random.seed, torch.manual_seed:
            set_seed(seed)
        yield


class JobStore:
    """Caches jobs by key. With `force`, it reuses only the jobs that it has run itself."""

    def __init__(self, force: bool = False) -> None:
        self._cache, self._force, self._own_keys = Cache(), force, set[bytes]()
        self._reused_seconds = np.zeros(2)

    def get_data(self, key: bytes) -> bytes | None:
        """Return the serialised result of a finished job, or None."""
        is_reusable = key in self._own_keys or not self._force
        return self._cache.get("benchmarks", key) if is_reusable else None

    def run_job(self, key: bytes, seed: int, job: Callable[[], tuple[Tensor, ...]]) -> list[Tensor]:
        """Return new copies of the outputs, then the wall and CPU seconds with reused jobs'."""
        if data := self.get_data(key):
            outputs = [tensor.clone() for _, tensor in sorted(load(data).items())]
            self._reused_seconds += outputs[-1].numpy()
            return outputs
        start = self._read_clocks()
        with isolate_global_state(seed):
            outputs = [tensor.detach().cpu().contiguous().clone() for tensor in job()]
        outputs.append(torch.from_numpy(self._read_clocks() - start))
        self._cache.put("benchmarks", key, save({f"{i:03}": x for i, x in enumerate(outputs)}))
        self._own_keys.add(key)
        return outputs

    def _read_clocks(self) -> np.ndarray:
        return np.array([time.perf_counter(), time.process_time()]) + self._reused_seconds
