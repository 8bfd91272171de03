"""Tell the full distribution from the light one, which `runtime/` builds without torch."""

from importlib.metadata import version
from importlib.util import find_spec

IS_LIGHT_INSTALL = find_spec("pnps.detector") is None


def get_version() -> str:
    """Return the version of the installed distribution."""
    return version("pnps-runtime" if IS_LIGHT_INSTALL else "pnps")
