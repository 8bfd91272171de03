"""The settings of phase 3."""

from dataclasses import asdict, dataclass, replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


@dataclass(frozen=True)
class GraphSizes:
    """The settings that the paper chooses by the number of classes."""

    layers: int
    k_text: int
    k_patch: int
    k_cross: int
    margin: float


# The paper gives settings for 100 classes and for 1,000. This is their geometric mean.
LARGE_TASK_CLASS_COUNT = 316
CIFAR100_SIZES = GraphSizes(layers=4, k_text=2, k_patch=10, k_cross=8, margin=-10.0)
IMAGENET_SIZES = GraphSizes(layers=5, k_text=2, k_patch=20, k_cross=18, margin=-12.0)


class GraphSettings(BaseModel):
    """The graph, the ViG and their training. docs/explanation/method.md lists the fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    score: Literal["graph", "energy", "mcm"] = Field(
        "graph", description="energy and mcm leave the graph out, and score phase 2's logits"
    )
    prompt_nodes: Literal["predicted", "none", "as_written"] = Field(
        "predicted",
        description="as_written is the ViG alone: the true class's in training, and none at test",
    )
    candidates: int = Field(2, ge=1, le=10, description="predicted classes whose prompts are nodes")
    layers: int | None = Field(None, ge=0, le=24, description="ViG blocks; unset, 4 or 5")
    k_text: int = Field(2, ge=1, le=64, description="K^T")
    k_patch: int | None = Field(None, ge=1, le=64, description="K^P; unset, 10 or 20")
    k_cross: int | None = Field(None, ge=1, le=64, description="K^M; unset, 8 or 18")
    margin: float | None = Field(None, ge=-1000, le=1000, description="m_in; unset, −10 or −12")
    max_grid_size: int | None = Field(7, ge=1, description="patch nodes a side; null pools none")
    whitened_cosine: bool = Field(True, description="false drops this term, which the paper lacks")
    width: int = Field(48, ge=4, le=1024)
    lambda_energy: float = Field(0.01, ge=0, le=100, description="λ of Eq. 17")
    lambda_unknown: float = Field(
        1.0, ge=0, le=100, description="the weight of graphs that lack their true class"
    )
    epochs: int = Field(2, ge=0, le=1000)
    batch_size: int = Field(16, ge=1, le=1024)
    learning_rate: float = Field(1e-3, gt=0, le=1)
    weight_decay: float = Field(0.05, ge=0, le=100)
    max_images: int = Field(
        6_000, ge=100, le=1_000_000, description="the maximum number of training graphs in memory"
    )

    def resolve_sizes(self, class_count: int) -> GraphSizes:
        """Return the paper's values for `class_count`, overridden by the fields that are set."""
        paper = IMAGENET_SIZES if class_count > LARGE_TASK_CLASS_COUNT else CIFAR100_SIZES
        return replace(paper, **self.model_dump(include=set(asdict(paper)), exclude_none=True))
