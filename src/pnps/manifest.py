"""Read and validate the files of a saved detector, without importing torch."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, deserialize

from pnps.errors import PnpsError
from pnps.escaping import escape_surrogates

FORMAT_NAME = "pnps-detector"
FORMAT_VERSION = 2
MANIFEST_NAME = "detector.json"
TENSOR_FILE_PATTERN = re.compile(r"tensors-[0-9a-f]{16}\.safetensors")
IMAGE_SET_NAMES = ("training", "outliers", "calibration", "unlabelled")

type Manifest = dict[str, Any]


@contextmanager
def translate_read_errors(directory: Path) -> Iterator[None]:
    """Raise any failure to read or rebuild the detector in `directory` as `PnpsError`."""
    try:
        yield
    except PermissionError as error:
        raise PnpsError(f"{error.filename} is not readable. Check its permissions.") from None
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise PnpsError(
            f"The detector {directory} is damaged ({cause}). Restore it, or fit it again."
        ) from error


def read_manifest(directory: Path) -> Manifest:
    """Return the validated manifest, of any format up to `FORMAT_VERSION`."""
    check_manifest_exists(directory)
    manifest = json.loads((directory / MANIFEST_NAME).read_bytes())
    if manifest["format"] != FORMAT_NAME:
        raise ValueError(f"{MANIFEST_NAME} has the format {manifest['format']!r}")
    if manifest["version"] > FORMAT_VERSION:
        raise PnpsError(
            f"{directory} has format {manifest['version']}, and this pnps reads up to format "
            f"{FORMAT_VERSION}. Upgrade pnps."
        )
    if manifest["checksum"] != compute_checksum(manifest):
        raise ValueError(f"{MANIFEST_NAME} fails its checksum")
    if not TENSOR_FILE_PATTERN.fullmatch(manifest["tensors"]):
        raise ValueError(f"{MANIFEST_NAME} names no tensor file")
    return manifest


def read_files(directory: Path) -> tuple[Manifest, bytes]:
    """Return the validated manifest, and the validated content of its tensor file."""
    manifest = read_manifest(directory)
    try:
        content = (directory / manifest["tensors"]).read_bytes()
    except FileNotFoundError:
        if read_manifest(directory) == manifest:
            raise
        return read_files(directory)  # Another process has just replaced the detector.
    if get_tensor_file_name(content) != manifest["tensors"]:
        raise ValueError("its tensors fail their checksum")
    return manifest, content


def read_info(directory: Path) -> dict[str, Any]:
    """Return what `pnps info --json` prints. Format 1 has no `detector_id` and no history."""
    with translate_read_errors(directory):
        manifest, content = read_files(directory)
        is_format_1 = manifest["version"] == 1
        config = manifest if is_format_1 else manifest["detector"]["config"]
        labels = {
            re.sub(r"[./]labels$", "", name): memoryview(tensor["data"]).cast("q")
            for name, tensor in deserialize(content)
            if name.endswith("labels")
        }
        counts, classes = Counter(labels.get("training", ())), config["descriptions"]["classes"]
        labels["calibration"] = labels["known" if "known" in labels else "calibration"]
        return {
            "detector_id": manifest.get("detector_id"),
            "format": manifest["version"],
            "classes": {escape_surrogates(x["name"]): counts[i] for i, x in enumerate(classes)},
            "image_counts": {name: len(labels.get(name, ())) for name in IMAGE_SET_NAMES},
            "settings": config["settings"],
            "history": config.get("history", []),
        }


def check_manifest_exists(directory: Path) -> None:
    """Raise `PnpsError` if `directory` has no manifest."""
    if not (directory / MANIFEST_NAME).is_file():
        raise PnpsError(f"{directory} is not a detector. Create one with `pnps fit`.")


def compute_checksum(manifest: Manifest) -> str:
    """Hash the content and not the bytes, so that git may change the line endings."""
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def get_tensor_file_name(content: bytes) -> str:
    """Return the name of the tensor file that holds `content`."""
    return f"tensors-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"
