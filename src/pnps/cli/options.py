"""The arguments and options that several commands share.

Image paths are `str`, so that the output spells them as the user did. An omitted option is None,
and leaves the setting to `--config` or to its default.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from pnps.errors import PnpsError

if TYPE_CHECKING:
    from pnps.detector import Detector, Settings
    from pnps.results import Predictor

DeviceName = Literal["auto", "cpu", "cuda", "mps"]
REPORT_SUFFIXES = (".html", ".htm")

DetectorPath = Annotated[Path, Argument(metavar="DETECTOR", help="A detector's directory.")]
Paths = Annotated[list[str], Argument(metavar="PATH...", help="Images or directories.")]
PredictorPath = Annotated[
    Path, Argument(metavar="DETECTOR", help="A detector's directory, or its ONNX export.")
]
Train = Annotated[str | None, Argument(metavar="TRAIN", help="Class directories, or a label file.")]
Classes = Annotated[
    str | None, Option(metavar="NAMES", help='In place of TRAIN: "cat,dog", or a file of names.')
]
Descriptions = Annotated[Path | None, Option(metavar="FILE", help="A file from `pnps describe`.")]
Llm = Annotated[
    str | None,
    Option(metavar="PROVIDER/MODEL", help="An LLM to describe the classes. It receives no image."),
]
Context = Annotated[
    str | None, Option(metavar="TEXT", help='The domain, for the LLM: "rolled steel".')
]
Backbone = Annotated[
    str | None, Option(metavar="NAME", help="A model's name or directory, several as A,B, or none.")
]
MovedBackbone = Annotated[
    str | None, Option("--backbone", metavar="DIR", help="The new directory of a moved backbone.")
]
Precision = Annotated[Literal["auto", "float32"] | None, Option(help="auto may quantize to int8.")]
Fast = Annotated[bool | None, Option("--fast/--no-fast", help="Trade a little accuracy for speed.")]
Device = Annotated[DeviceName | None, Option(help="auto uses a GPU if there is one.")]
Seed = Annotated[int | None, Option(metavar="N", help="The same seed gives the same detector.")]
Config = Annotated[Path | None, Option(metavar="FILE", help="TOML, YAML or JSON settings.")]
FalseAlarmRate = Annotated[float | None, Option(metavar="R", help="Override the saved rate.")]
Report = Annotated[Path | None, Option(metavar="OUT.html", help="Also write an HTML report.")]
Ray = Annotated[bool, Option("--ray", help="Distribute the images to Ray workers.")]
RayAddress = Annotated[
    str | None, Option(metavar="ADDRESS", help="A running Ray cluster: auto, or HOST:PORT.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, for programs.")]


def load_settings(config: Path | None, **flags: Any) -> Settings:
    """Return the settings in `config`, overridden by the `flags` that are not None."""
    from pnps.detector import Settings

    given = {name: value for name, value in flags.items() if value is not None}
    return (Settings.read(config) if config else Settings()).changed(**given)


def check_context(context: str | None, llm: str | None) -> None:
    if context and not llm:
        raise PnpsError("--context requires --llm. Add --llm, or omit --context.")


def load_detector(directory: Path, device: DeviceName | None, backbone: str | None) -> Detector:
    from pnps.detector import Detector

    return Detector.load(directory, device=device or "auto", backbone=backbone)


def load_predictor(path: Path, device: DeviceName | None, backbone: str | None) -> Predictor:
    """Load the predictor at `path`, for `score` and `serve`."""
    if path.is_dir() or not (path.is_file() or path.suffix.lower() == ".onnx"):
        return load_detector(path, device, backbone)
    if backbone or device not in (None, "auto", "cpu"):
        option = "--backbone" if backbone else f"--device {device}"
        raise PnpsError(
            f"{option} does not apply to {path}, which holds its backbone and runs on the CPU. "
            "Omit it, or pass a detector directory."
        )
    from pnps.onnx_predictor import OnnxPredictor

    return OnnxPredictor(path)
