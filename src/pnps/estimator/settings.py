"""The settings of the default method."""

from pydantic import BaseModel, ConfigDict, Field, field_validator

LAYER_TAP_NAMES = ("texture", "parts", "variety", "patches")
"""The rows of a `layers` feature, in order."""
_OPTIONAL_NAMES = (
    *("kernel", "identity", "layer_kernel", "layer_distance", "vocabulary", "rivals", "profile"),
    *("cosine_kernel", "logits", "outliers", *LAYER_TAP_NAMES),
)


class AutoSettings(BaseModel):
    """The settings of `method="auto"`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    without: tuple[str, ...] = ()
    """Ensemble members, layer taps or "outliers" to leave out."""
    attention: bool = True
    """Whether to train attention pooling."""
    prior_strength: float = Field(0.5, gt=0)
    """The L2 penalty that pulls the score weights to their priors."""
    class_offsets: float = Field(0.35, ge=0, le=1)
    """The fraction of each class's mean score that is subtracted."""
    class_scaling: float = Field(0.6, ge=0, le=1)
    """The power of each class's score deviation by which scores are divided."""
    small_encoder: str = "facebook/dinov2-small"
    """The vision transformer to fine-tune."""
    small_image_size: int = Field(112, gt=0)
    """The input side of `small_encoder`, in pixels."""
    fast_image_sizes: tuple[int, ...] = (112, 168)
    """The sizes at which `fast` tries `small_encoder` in place of the default backbone."""
    fine_tuning_steps: int = Field(120, gt=0)
    """The number of updates of `small_encoder`."""
    most_images: int = Field(50_000, ge=100)
    """Beyond this many training images, the largest classes are subsampled."""

    @field_validator("without")
    @classmethod
    def _validate_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if not set(names) <= set(_OPTIONAL_NAMES):
            raise ValueError(f"choose some of {', '.join(_OPTIONAL_NAMES)}")
        return names
