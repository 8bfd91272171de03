"""Restrict a local Ray to the loopback interface."""

import inspect
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

from pnps.encoders import resolve_device
from pnps.errors import PnpsError

_ENVIRONMENT = {
    # This applies on Linux too. Without it, Ray probes 8.8.8.8 and listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would copy the working directory, with its images, for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_worker_niceness": "0",
    "RAY_AUTH_MODE": "token",
}


def resolve_private_name(name: str, caller: str = "") -> Any:
    """Return `ray.NAME`. Raise `PnpsError` if it is gone, or `ray.CALLER` no longer uses it."""
    try:
        if not caller or name.split(".")[-1] in inspect.getsource(resolve_name(f"ray.{caller}")):
            return resolve_name(f"ray.{name}")
    except ImportError, AttributeError, OSError, TypeError:
        pass
    raise PnpsError(
        f"This Ray release has moved ray.{name}, which pnps patches to keep Ray off the network. "
        "Upgrade pnps, install an earlier Ray, or leave out --ray."
    )


def patch_ray(name: str, caller: str, value: object) -> Any:
    """Return a patch of `name`, which `caller` must use. Both are relative to `ray._private`."""
    resolve_private_name(f"_private.{name}", f"_private.{caller}")
    return patch(f"ray._private.{name}", value)


@contextmanager
def isolate_local_ray() -> Iterator[dict[str, Any]]:
    """Keep nodes that start inside the block off the network. Yield the arguments of `ray.init`."""
    # Other users of this machine can reach a loopback port, so each run has its own token.
    with patch.dict(os.environ, _ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32)):
        resolve_private_name("_raylet.Config.initialize")("")
        resolve_private_name("_raylet.AuthenticationTokenLoader.instance")().reset_cache()
        # Ray keeps sockets here, and macOS's temporary directory makes their paths too long.
        parent = "/tmp" if os.name == "posix" and os.access("/tmp", os.W_OK) else None
        with (
            # Ray read these two on import, which may have been before this block.
            patch_ray("ray_constants.ENABLE_RAY_CLUSTER", "services.get_node_ip_address", False),
            patch_ray("ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", "worker", False),
            # This process queries cloud metadata servers even without dashboard and statistics.
            patch_ray("node.Node.start_api_server", "node.Node.start_head_processes", _skip_server),
            TemporaryDirectory("", "pnps", parent, ignore_cleanup_errors=True) as directory,
        ):
            has_gpu = resolve_device("auto") != "cpu"
            yield {
                "address": "local",
                "_node_ip_address": "127.0.0.1",
                "_temp_dir": directory,
                "include_dashboard": False,
                "num_cpus": torch.get_num_threads(),
                "num_gpus": (torch.cuda.device_count() or 1) * has_gpu,
                "resources": {"TPU": 0},  # Ray queries Google's metadata server about any TPU.
            }


def _skip_server(node: Any, **_: object) -> None:
    node._webui_url = ""
