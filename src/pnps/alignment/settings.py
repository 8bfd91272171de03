"""The settings of phase 2."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class AlignmentSettings(BaseModel):
    """How the two matrices are trained. docs/explanation/method.md lists the fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    temperature: float = Field(0.01, ge=1e-3, le=10, description="τ of Eq. 4")
    lambda_positive: float = Field(1e-5, ge=0, le=100, description="λ+, the weight of PPD")
    lambda_negative: float = Field(1e-3, ge=0, le=100, description="λ−, the weight of NND")
    lambda_npd: float = Field(1e-3, ge=0, le=100, description="the weight of NPD")
    nir: Literal["mean_of_logs", "as_written"] = Field(
        "mean_of_logs", description="the form of Eq. 7 to 9"
    )
    positive_prompts: bool = Field(True, description="false replaces them with the plain prompt")
    negative_prompts: bool = Field(True, description="false drops them, with NIR, NND and NPD")
    learning_rate: float = Field(2e-4, gt=0, le=1)
    steps: int = Field(
        200, ge=0, le=100_000, description="the maximum number of updates, with early stopping"
    )
    blind_steps: int = Field(
        0, ge=0, le=100_000, description="the number of updates if no image can be held out"
    )
    batch_size: int = Field(128, ge=1, le=16_384)
    pairs_per_step: int = Field(
        16, ge=1, le=100_000, description="the approximate number of sibling pairs in an update"
    )
