"""Everything that a result depends on, besides the images and the method."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pnps.detector import Settings
from pnps.errors import PnpsError
from pnps.prompts import Descriptions


class BaselineSettings(BaseModel):
    """The settings of `--baseline`, which docs/guides/benchmarks.md describes."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    steps: int = Field(default=80, ge=0)
    negative_steps: int = Field(default=20, ge=0)
    cocoop_steps: int = Field(default=100, ge=0)
    classes_per_step: int = Field(default=16, ge=2)
    batch_size: int = Field(default=64, ge=1)
    shortlist: int = Field(default=8, ge=2)
    learning_rate: float = Field(default=0.1, gt=0)
    scale: float | None = Field(default=None, gt=0)
    neglabel_template: str = Field(default="the nice {}", pattern=r"^[^{}]*\{\}[^{}]*$")

    def apply_changes(self, changes: dict[str, Any]) -> BaselineSettings:
        """Return a validated copy, or raise `PnpsError`."""
        try:
            return BaselineSettings.model_validate(self.model_dump() | changes)
        except ValidationError as error:
            first = error.errors()[0]
            raise PnpsError(
                f"The baseline setting {first['loc'][0]}={first['input']} is invalid "
                f"({first['msg']}). The settings are {', '.join(BaselineSettings.model_fields)}."
            ) from None


class Options(BaseModel):
    """The options of a run. The backbone, engine, device and seed in `fit` apply to baselines."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    fit: Settings = Settings()
    baselines: BaselineSettings = BaselineSettings()
    shots: int | None = Field(default=None, ge=1)
    descriptions: Descriptions | None = None
    words: tuple[str, ...] = ()

    def replace_fields(self, **changes: Any) -> Options:
        """Return a copy with other fields."""
        return self.model_copy(update=changes)

    def replace_settings(self, /, **changes: Any) -> Options:
        """Return a copy with other fields of `fit`."""
        return self.replace_fields(fit=self.fit.changed(**changes))
