"""Locate, download and identify a pretrained model's files."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pnps.encoders.workers import ForkSafeLock
from pnps.errors import PnpsError
from pnps.features import ComponentState

DEFAULT_BACKBONE = "google/siglip-base-patch16-224"
# The shipped activation statistics and text embeddings were computed from these weights.
DEFAULT_REVISION = "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"
VISION_LANGUAGE_TYPES = ("clip", "siglip")

_METADATA_PATTERNS = ["*.json", "*.txt", "*.model"]
_WEIGHT_PATTERNS = ["model*.safetensors", "pytorch_model*.bin"]
_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
_TOKENIZER_FILES = ["tokenizer.json", "spiece.model", "tokenizer.model", "merges.txt"]

# `transformers` changes global settings while it loads a model.
_load_lock = ForkSafeLock()


@dataclass(frozen=True)
class Checkpoint:
    """A hub name with its commit, or a local directory with the hash of its files."""

    name: str
    revision: str

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> Checkpoint:
        """Return the checkpoint `name`. With `revision`, other weights raise `PnpsError`."""
        if (directory := Path(name)).is_dir():
            if revision is None and (missing_file := _find_missing_file(directory)):
                raise PnpsError(
                    f"The model directory {name} has no {missing_file}. "
                    "Save the model there with its preprocessor and any tokenizer."
                )
            actual = _hash_files(_list_files(directory))
            # Format 1 hashed every safetensors file, including those of other libraries.
            if revision not in (None, actual) and revision != _hash_files(
                _list_files(directory, ["*.safetensors"])
            ):
                raise PnpsError(
                    f"{name} holds other weights than the detector was fitted with (revision "
                    f"{actual}, expected {revision}). Restore them, or fit again."
                )
            return cls(str(directory.resolve()), revision or actual)
        if directory.is_absolute() or name.startswith("."):
            raise PnpsError(f"The model directory {name} does not exist. Check the path.")
        if name == DEFAULT_BACKBONE:
            revision = revision or DEFAULT_REVISION
        return cls(name, revision or _download_snapshot(name, None).name)

    def get_directory(self) -> Path:
        """Return the directory of the files, downloading those that are missing."""
        is_local = Path(self.name).is_dir()
        return Path(self.name) if is_local else _download_snapshot(self.name, self.revision)

    def list_files(self) -> list[Path]:
        """Return the files that a copy of the checkpoint needs."""
        return _list_files(self.get_directory())

    def read_config(self) -> dict[str, Any]:
        """Return the model's config.json."""
        return _read_json(self.get_directory() / "config.json")

    def read_processor_config(self) -> dict[str, Any]:
        """Return the image processor's saved settings."""
        standalone, combined = (self.get_directory() / name for name in _PROCESSOR_FILES)
        nested = _read_json(combined).get("image_processor") if combined.exists() else None
        return nested or _read_json(standalone)


def relocate_checkpoint(state: ComponentState, directory: str | None) -> ComponentState:
    """Return `state` with its checkpoint in `directory`, or where it was saved if that is None.

    Raises:
        PnpsError: The directory is missing, or holds other weights.
    """
    if "checkpoint" not in state.config:
        return state
    saved = Checkpoint(**state.config["checkpoint"])
    if directory is None and Path(saved.name).is_absolute() and not Path(saved.name).is_dir():
        raise PnpsError(
            f"The detector's backbone is no longer in {saved.name}. "
            "Pass its new directory with --backbone."
        )
    if directory not in (None, saved.name) and not Path(str(directory)).is_dir():
        raise PnpsError(
            f"backbone={directory!r} is not a directory. A detector keeps its backbone, "
            f"{saved.name}: pass the directory of that model, or fit again."
        )
    checkpoint = Checkpoint.find(directory or saved.name, saved.revision)
    return replace(state, config={**state.config, "checkpoint": asdict(checkpoint)})


@contextmanager
def translate_load_errors(name: str, *, uses_transformers: bool = True) -> Iterator[None]:
    """Silence `transformers`, and raise any failure to load the model `name` as `PnpsError`."""
    with _load_lock, ExitStack() as stack:
        if uses_transformers or "transformers" in sys.modules:
            from transformers.utils import logging

            stack.callback(logging.set_verbosity, logging.get_verbosity())
            if logging.is_progress_bar_enabled():
                stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
            logging.set_verbosity_error()
        try:
            yield
        except PnpsError:
            raise
        except Exception as error:  # Corrupt files raise anything from OSError to SafetensorError.
            raise PnpsError(
                f"The model {name} cannot be loaded ({summarize_error(error)}). "
                "Pass a complete timm or transformers vision checkpoint."
            ) from error


def summarize_error(error: Exception) -> str:
    """Return the first line of a library's error message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise PnpsError(f"{path} cannot be read ({error}). Restore the model's files.") from None


def _list_weight_files(directory: Path, patterns: list[str] = _WEIGHT_PATTERNS) -> list[Path]:
    return next((paths for pattern in patterns if (paths := sorted(directory.glob(pattern)))), [])


def _list_files(directory: Path, weight_patterns: list[str] = _WEIGHT_PATTERNS) -> list[Path]:
    metadata = sorted(path for pattern in _METADATA_PATTERNS for path in directory.glob(pattern))
    return _list_weight_files(directory, weight_patterns) + metadata


def _hash_files(paths: list[Path]) -> str:
    hasher = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hasher.update(hashlib.file_digest(file, "sha256").digest())
    return hasher.hexdigest()[:40]


def _find_missing_file(directory: Path) -> str | None:
    """Return a description of a file that the model in `directory` needs and lacks."""
    if not (weight_files := _list_weight_files(directory)):
        return "model weights (model.safetensors or pytorch_model.bin)"
    if not (directory / "config.json").exists():
        return "config.json"
    # A shard's name ends with the shard count, as in model-00001-of-00003.safetensors.
    shard_count = weight_files[0].stem.partition("-of-")[2]
    if shard_count.isdecimal() and len(weight_files) < int(shard_count):
        return f"complete set of {int(shard_count)} weight shards"
    required = []
    if _read_json(directory / "config.json").get("model_type") in VISION_LANGUAGE_TYPES:
        # Without its files, `transformers` builds a tokenizer that maps every text to the same ids.
        required = [_PROCESSOR_FILES, _TOKENIZER_FILES]
    for alternatives in required:
        if not any((directory / name).exists() for name in alternatives):
            return " or ".join(alternatives)
    return None


def _download_snapshot(name: str, revision: str | None) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import snapshot_download

    usable_directory = None
    for offline in (True, False):
        for pattern in _WEIGHT_PATTERNS:
            try:
                directory = snapshot_download(
                    name,
                    revision=revision,
                    allow_patterns=[*_METADATA_PATTERNS, pattern],
                    local_files_only=offline,
                )
            except Exception as error:  # The hub's and its HTTP client's errors share no base.
                cause = summarize_error(error)
                if offline:
                    continue
                break
            if missing_file := _find_missing_file(Path(directory)):
                cause = f"it has no {missing_file}"
                continue
            usable_directory = Path(directory)
            # A classifier may have no processor, which only the hub can tell from a partial copy.
            is_timm = "architecture" in _read_json(usable_directory / "config.json")
            if not offline or is_timm or any(usable_directory.glob("*processor_config.json")):
                return usable_directory
    if usable_directory:
        return usable_directory
    raise PnpsError(
        f"The model {name} cannot be downloaded ({cause}). "
        "Check the name and the connection, or pass a local directory."
    )
