"""Sample photographs for the demo, the int8 calibration and the fallback threshold."""

from pathlib import Path


def get_sample_photographs() -> dict[str, Path]:
    """Return the paths of the bundled photographs by name. CREDITS.md lists their licences."""
    paths = sorted((Path(__file__).parent / "sample_photographs").glob("*.jpg"))
    return {path.stem: path for path in paths}
