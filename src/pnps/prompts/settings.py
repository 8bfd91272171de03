"""The settings of phase 1."""

from pydantic import BaseModel, ConfigDict, Field


class PromptSettings(BaseModel):
    """The prompt counts of phase 1, and the timeout and concurrency of its LLM client."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    features: int = Field(3, ge=1, le=20)
    """N: the number of visual features, and so of positive prompts, per class."""
    siblings: int | None = Field(4, ge=0)
    """The number of nearest siblings per class, before pairs are made symmetric. None keeps all."""
    group_size: int = Field(8, ge=1)
    """The maximum number of classes in a clustered super-class."""
    llm_timeout: float = Field(300.0, gt=0)
    """The timeout for one reply, in seconds. Reasoning models and local models take minutes."""
    llm_workers: int = Field(8, ge=1, le=64)
    """The maximum number of concurrent requests."""
