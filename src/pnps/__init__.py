"""Out-of-distribution image detection with a conformal false-alarm rate."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pnps.errors import PnpsError

if TYPE_CHECKING:
    from pnps.detector import Detector, Settings, evaluate
    from pnps.results import Result, Results

__all__ = ["Detector", "PnpsError", "Result", "Results", "Settings", "evaluate"]


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `pnps --help` imports no torch."""
    if name in __all__:
        return getattr(import_module("pnps.results" if "Result" in name else "pnps.detector"), name)
    raise AttributeError(f"module 'pnps' has no attribute {name!r}")
