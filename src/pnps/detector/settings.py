"""Every setting of a fit, in one typed object that Python and `--config` both fill."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pnps.alignment import AlignmentSettings
from pnps.encoders import DEFAULT_BACKBONE, Device
from pnps.errors import PnpsError
from pnps.estimator import AutoSettings
from pnps.graph import GraphSettings
from pnps.images import read_text
from pnps.prompts import PromptSettings

Rate = Annotated[float, Field(gt=0, lt=1)]


class Settings(BaseModel):
    """The settings of a fit: keywords of `Detector.fit`, and keys of the `--config` file."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    method: Literal["auto", "paper"] = "auto"
    """The self-tuning ensemble, or the method of the PNPS paper."""
    false_alarm_rate: Rate = 0.05
    """The fraction of known images to flag, between 0 and 1."""
    class_conditional: bool = False
    """Whether each predicted class gets its own threshold, where it has enough images."""
    class_false_alarm_rates: dict[str, Rate] = {}
    """Rates that replace `false_alarm_rate` for images predicted as these classes."""
    backbone: str | None = DEFAULT_BACKBONE
    """Names or directories, separated by commas. None or "none" needs a classifier."""
    precision: Literal["auto", "float32"] = "auto"
    """The encoders' precision, where "auto" is int8 on a processor that supports it."""
    fast: bool = False
    """Whether to trade a little accuracy for speed."""
    fine_tune: bool | None = None
    """Whether to fine-tune a small encoder. None does so where it is expected to help."""
    detect_defects: bool | None = None
    """Whether to compare patches with those of the training images. None does so for one class."""
    defect_image_size: int | None = Field(default=None, gt=0, le=1344)
    """The side in pixels at which patches are compared. None derives it from the images."""
    device: Device = "auto"
    """One of "cpu", "cuda" and "mps", or "auto" for a GPU if there is one."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    auto: AutoSettings = AutoSettings()
    prompts: PromptSettings = PromptSettings()
    alignment: AlignmentSettings = AlignmentSettings()
    graph: GraphSettings = GraphSettings()

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Settings:
        """Read settings from a file.

        Args:
            path: A TOML file or, with any other suffix, a YAML or JSON one.

        Raises:
            PnpsError: The file is unreadable or empty, or a setting is invalid.
        """
        import yaml

        text, is_toml = read_text(path), Path(path).suffix.lower() == ".toml"
        try:
            values = tomllib.loads(text) if is_toml else yaml.safe_load(text)
        except (tomllib.TOMLDecodeError, yaml.YAMLError) as error:
            raise PnpsError(f"{path} cannot be parsed: {' '.join(str(error).split())}") from None
        if not values or not isinstance(values, dict):
            raise PnpsError(f"{path} holds no settings. Write lines such as `seed: 1`.")
        return cls().changed(**{str(key): value for key, value in values.items()})

    def changed(self, /, **changes: Any) -> Settings:
        """Return a validated copy.

        Args:
            **changes: New values. A dictionary for a section, such as `graph`, changes only the
                keys that it has.

        Raises:
            PnpsError: A setting does not exist, or its value is invalid.
        """
        values = self.model_dump()
        for key, value in changes.items():
            if isinstance(value, dict) and isinstance(getattr(self, key, None), BaseModel):
                value = values[key] | value
            values[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
        try:
            return Settings.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(map(str, first["loc"]))
            if first["type"] == "extra_forbidden":
                raise PnpsError(f"There is no setting {name!r}. Check its spelling.") from None
            raise PnpsError(f"The setting {name} is {first['input']!r}: {first['msg']}.") from None
