"""A detector as a directory: `detector.json`, and the safetensors file that it names.

The tensor file is named after its content and written first. Replacing `detector.json` then
switches from the old detector to the new one atomically, on any file system.
"""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor

from pnps.errors import PnpsError
from pnps.features import ComponentState
from pnps.manifest import (
    FORMAT_NAME,
    FORMAT_VERSION,
    MANIFEST_NAME,
    TENSOR_FILE_PATTERN,
    Manifest,
    check_manifest_exists,
    compute_checksum,
    get_tensor_file_name,
    read_files,
    read_manifest,
)
from pnps.storage import (
    LOCK_FILE_NAME,
    TEMPORARY_DIRECTORY_PATTERN,
    check_writable,
    lock_directory,
    write_atomically,
)

_logger = logging.getLogger(__name__)


def flatten_state(state: ComponentState, prefix: str = "") -> tuple[Manifest, dict[str, Tensor]]:
    """Return the JSON tree of `state`, and all its tensors by their path in that tree."""
    tensors = {prefix + name: tensor for name, tensor in state.tensors.items()}
    children = {}
    for name, child in state.children.items():
        children[name], child_tensors = flatten_state(child, f"{prefix}{name}/")
        tensors |= child_tensors
    tree = {"type": state.type, "version": state.version, "config": dict(state.config)}
    return tree | {"tensors": sorted(state.tensors), "children": children}, tensors


def unflatten_state(tree: Manifest, tensors: dict[str, Tensor], prefix: str = "") -> ComponentState:
    """Invert `flatten_state`."""
    return ComponentState(
        tree["type"],
        tree["version"],
        tree["config"],
        {name: tensors[prefix + name] for name in tree["tensors"]},
        {k: unflatten_state(v, tensors, f"{prefix}{k}/") for k, v in tree["children"].items()},
    )


def check_destination(directory: Path) -> None:
    """Raise `PnpsError` if saving to `directory` would fail, or replace anything but a detector."""
    if directory.exists() and not (directory.is_dir() and _is_replaceable(directory)):
        raise PnpsError(f"{directory} exists and is not a detector. Choose another output name.")
    check_writable(directory, directory)


@contextmanager
def lock_detector(directory: Path) -> Iterator[None]:
    """Keep other processes from saving between a load and a save, which would undo their work."""
    check_manifest_exists(directory)
    check_destination(directory)
    with lock_directory(directory):
        yield


def write_detector(state: ComponentState, detector_id: str, directory: Path) -> None:
    """Write `state` to `directory`, after backing up a detector whose edits it would discard."""
    check_destination(directory)
    tree, tensors = flatten_state(state)
    content = save(
        {k: v.cpu().clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}
    )
    manifest = {"format": FORMAT_NAME, "version": FORMAT_VERSION, "detector_id": detector_id}
    manifest |= {"tensors": get_tensor_file_name(content), "detector": tree}
    manifest["checksum"] = compute_checksum(manifest)
    files = {manifest["tensors"]: content, MANIFEST_NAME: json.dumps(manifest, indent=1).encode()}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with lock_directory(directory):
            _back_up_if_edited(directory, tree["config"]["history"])
            for name, data in files.items():
                with write_atomically(
                    directory / str(name), like=directory / MANIFEST_NAME
                ) as path:
                    path.write_bytes(data)
            for path in directory.iterdir():
                if TENSOR_FILE_PATTERN.fullmatch(path.name) and path.name not in files:
                    with suppress(OSError):  # The new detector is already complete.
                        path.unlink()
    except OSError as error:
        raise PnpsError(
            f"{directory} cannot be written ({error.strerror}), and is unchanged. "
            "Free disk space, or choose another output directory."
        ) from None


def read_detector(directory: Path) -> tuple[Manifest, dict[str, Tensor]]:
    """Return the validated manifest and its tensors."""
    manifest, content = read_files(directory)
    # Copied, because a matrix product rounds differently on unaligned memory.
    return manifest, {name: tensor.clone() for name, tensor in load(content).items()}


def _back_up_if_edited(directory: Path, history: list[Manifest]) -> None:
    try:
        manifest = read_manifest(directory)
    except PnpsError, OSError, ValueError, LookupError, TypeError:
        return
    if manifest["version"] == 1:  # It has no history, so it may have been edited.
        is_preserved = history[0]["images_hash"] == manifest["checksum"]
    else:
        old_history = manifest["detector"]["config"]["history"]
        is_unedited = [entry["operation"] for entry in old_history] == ["fit"]
        is_preserved = is_unedited or history[: len(old_history)] == old_history
    if is_preserved:
        return
    backup = directory.resolve().with_name(
        f"{directory.resolve().name}.backup-{manifest['checksum'][:8]}"
    )
    backup.mkdir(exist_ok=True)
    shutil.copymode(directory, backup)
    for name in (manifest["tensors"], MANIFEST_NAME):
        with write_atomically(backup / name, like=directory / name) as path:
            shutil.copyfile(directory / name, path)
    _logger.warning(
        "%s held a detector with later changes, such as added classes or calibration images. "
        "A backup is in %s.",
        directory,
        backup,
    )


def _is_replaceable(directory: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        if json.loads((directory / MANIFEST_NAME).read_bytes()).get("format") == FORMAT_NAME:
            return True
    names = {path.name for path in directory.iterdir()} - {LOCK_FILE_NAME}
    if any(map(TENSOR_FILE_PATTERN.fullmatch, names)):  # A detector whose manifest is damaged.
        names.discard(MANIFEST_NAME)
    patterns = TENSOR_FILE_PATTERN, TEMPORARY_DIRECTORY_PATTERN
    return all(any(pattern.fullmatch(name) for pattern in patterns) for name in names)
