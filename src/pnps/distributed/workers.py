"""How workers get models and files: checkpoints through the object store, images by path."""

import os
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from pnps.distributed.cluster import Cluster
from pnps.encoders import Checkpoint, Device, FeatureExtractor
from pnps.errors import PnpsError
from pnps.images.remote import is_uri
from pnps.storage import get_cache_directory, write_atomically

MAX_FAILURES, FAILURE_WINDOW = 32, 1024


def upload_models(
    cluster: Cluster, extractor: FeatureExtractor, start_actor: Callable[..., Any], *arguments: Any
) -> Callable[[Device], Any]:
    """Return a function of an actor's device: `start_actor(checkpoints, device, *arguments)`.

    `checkpoints` has each encoder's checkpoint name on that node. Local ones are uploaded.
    """
    import ray

    uploads, arguments_reference = {}, ray.put(arguments)
    for name, encoder in sorted(extractor.encoders.items()):
        if config := encoder.get_state().config.get("checkpoint"):
            checkpoint = Checkpoint(**config)
            is_needed = not cluster.local and Path(checkpoint.name).is_dir()
            paths = checkpoint.list_files() if is_needed else []
            uploads[name] = checkpoint, {path.name: ray.put(path.read_bytes()) for path in paths}

    def start_on_device(device: Device) -> Any:
        root, checkpoints = get_cache_directory() / "engines", {}
        with ExitStack() as stack:
            # The first actor of a node downloads and quantises for all, which takes 2 GB.
            with suppress(OSError, NotImplementedError):
                stack.enter_context(FileLock(root / ".loading"))
            for name, (checkpoint, references) in uploads.items():
                directory = root / f"backbone-{checkpoint.revision}"
                for file_name in (x for x in references if not (directory / x).exists()):
                    with write_atomically(directory / file_name) as path:
                        path.write_bytes(ray.get(references[file_name]))
                checkpoints[name] = str(directory) if references else checkpoint.name
            return start_actor(checkpoints, device, *ray.get(arguments_reference))

    return start_on_device


def load_modules(extractor: FeatureExtractor) -> None:
    """Make each encoder load its weights now, by encoding one blank image."""
    for encoder in extractor.encoders.values():
        pixels = torch.zeros(1, encoder.input_size, encoder.input_size, 3, dtype=torch.uint8)
        encoder.encode_images(pixels.to(extractor.device), encoder.feature_names[:1])


def make_absolute(path: str) -> str:
    """Return `path` for any working directory. `abspath` would misread `link/../x`."""
    return path if is_uri(path) else os.path.join(Path.cwd(), path)  # noqa: PTH118


class DriverFallback:
    """Counts the files that the driver reads for a worker. Many indicate a wrong configuration."""

    def __init__(self) -> None:
        self._indices: deque[int] = deque(maxlen=MAX_FAILURES)

    def record_failure(self, index: int, path: str, cause: object) -> None:
        """Raise `PnpsError` at `MAX_FAILURES` within `FAILURE_WINDOW` consecutive files."""
        self._indices.append(index)
        if len(self._indices) == MAX_FAILURES and index - self._indices[0] < FAILURE_WINDOW:
            raise PnpsError(
                f"Ray's workers cannot open {path} ({cause}), though this machine can. Store the "
                "images where every node has access and credentials, such as on s3://."
            )
