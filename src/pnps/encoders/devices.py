"""Select a device on which the installed torch can run."""

import warnings
from typing import Literal

import torch

from pnps.errors import PnpsError

Device = Literal["auto", "cpu", "cuda", "mps"]


def resolve_device(device: Device | str) -> str:
    """Return "cuda", "mps" or "cpu": `device` itself, or for "auto" the first that is usable."""
    if device == "auto":
        return next(filter(_is_usable, ("cuda", "mps")), "cpu")
    if device != "cpu" and not _is_usable(device):
        raise PnpsError(
            f"This machine has no {device} device that torch {torch.__version__} can use. "
            "Pass --device cpu."
        )
    return device


def _is_usable(device: str) -> bool:
    # `is_available` is also true for a GPU for which this build of torch has no kernels.
    with warnings.catch_warnings(action="ignore"):
        if device not in ("cuda", "mps") or not getattr(torch, device).is_available():
            return False
        try:
            return torch.ones(1, device=device).add(1).item() == 2
        except RuntimeError:
            return False
