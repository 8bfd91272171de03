"""Connect to Ray, and plan the actors that fit the cluster."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

from pnps.distributed.local import isolate_local_ray, patch_ray
from pnps.encoders import Device
from pnps.encoders.workers import MAX_WORKERS
from pnps.errors import PnpsError, require_extra


class ActorPlan(NamedTuple):
    """The number of actors, and the resources of each."""

    actor_count: int
    cpus: int = 1
    gpus: int = 0


@dataclass(frozen=True)
class Cluster:
    """The Ray cluster of this process. After your own `ray.init`, use `Cluster()`."""

    device: Device = "auto"
    local: bool = False
    """Whether every worker is on this machine, and can therefore read local checkpoints."""

    def get_actor_plan(self) -> ActorPlan:
        """Return the plan for the nodes that are alive now."""
        import ray

        return plan_actors((x["Resources"] for x in ray.nodes() if x["Alive"]), self.device)


def plan_actors(nodes: Iterable[Mapping[str, float]], device: Device) -> ActorPlan:
    """Return one actor per GPU or else per core, and never both, since their features differ."""
    sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
    if device != "cpu" and (gpu_nodes := [size for size in sizes if all(size)]):
        cpus_per_gpu = min(cpus // gpus for cpus, gpus in gpu_nodes)
        return ActorPlan(sum(map(min, gpu_nodes)), max(1, min(cpus_per_gpu, MAX_WORKERS)), gpus=1)
    if device not in ("auto", "cpu"):
        raise PnpsError(f"No node has a GPU for device={device!r}. Add one, or use --device cpu.")
    if not (cpu_count := sum(cpus for cpus, _ in sizes)):
        raise PnpsError("No node of the Ray cluster has a CPU resource. Add a worker node.")
    return ActorPlan(cpu_count)


@contextmanager
def connect(address: str | None = None, device: Device = "auto") -> Iterator[Cluster]:
    """Yield the cluster at `address`, or else a local one that stops when the block ends.

    Args:
        address: "auto" or "HOST:PORT".
        device: Where the actors encode images.

    Raises:
        PnpsError: Ray is missing, unsupported or already connected, or fails to start.
    """
    require_extra("ray", "--ray", "ray", "pandas")
    if address is not None and (not address or "://" in address):
        raise PnpsError(
            f"Ray Data cannot use address={address!r}. "
            "Run pnps on a node of the cluster, with --ray-address auto or HOST:PORT."
        )
    with ExitStack() as stack:
        # Ray's core warns that an actor's arguments could be lost, but the driver retains them.
        environment = {"RAY_BACKEND_LOG_LEVEL": "fatal", **os.environ}
        stack.enter_context(patch.dict(os.environ, environment, RAY_USAGE_STATS_ENABLED="0"))
        options = {"address": address} if address else stack.enter_context(isolate_local_ray())
        import ray

        if ray.is_initialized():
            raise PnpsError("This process is already connected to Ray. Use `Cluster()`.")
        # Ray reports a lost worker on standard output, which may be carrying the results.
        stack.enter_context(patch_ray("worker.print_to_stdstream", "worker.connect", _log_event))
        stack.callback(ray.shutdown)
        try:
            ray.init(**options, log_to_driver=False, logging_level=logging.CRITICAL)
        except Exception as error:  # Ray raises the base class when a node times out.
            fix = f"Check `ray status` for {address}" if address else "Retry, or leave out --ray"
            raise PnpsError(f"Ray cannot connect ({_shorten_message(error)}). {fix}.") from error
        yield Cluster(device, local=address is None)


def _shorten_message(message: object) -> str:
    return str(message).strip().partition("\n")[0].partition(". ")[0].rstrip(".")


def _log_event(event: dict[str, Any], ignore_prefix: bool) -> None:
    for line in event["lines"]:
        logging.getLogger(__name__).warning("Ray: %s", _shorten_message(line))
