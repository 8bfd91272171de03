"""The registry of scorers, and the base classes of those that are a config and some tensors."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from pnps.features import ComponentState, Features, Registry, ScorerOutput

SCORERS: Registry[Any] = Registry(
    "scorer",
    {
        "mahalanobis": "pnps.scorers.mahalanobis:MahalanobisScorer",
        "kernel_ridge": "pnps.scorers.kernel_ridge:KernelRidgeScorer",
        "max_logit": "pnps.scorers.max_logit:MaxLogitScorer",
        "negative_label": "pnps.scorers.negative_label:NegativeLabelScorer",
        "word_profile": "pnps.scorers.word_profile:WordProfileScorer",
        "patch_peak": "pnps.scorers.patch_memory:PatchPeakScorer",
        "ensemble": "pnps.scorers.ensemble:ScorerEnsemble",
        "average": "pnps.scorers.average:AverageScorer",
        "hybrid": "pnps.scorers.hybrid:HybridScorer",
        "adapted": "pnps.scorers.adapted:AdaptedScorer",
        "pipeline": "pnps.scorers.pipeline:ScorerPipeline",
        "paper": "pnps.scorers.paper:PaperScorer",
    },
)
TRANSFORMS: Registry[Any] = Registry(
    "feature transform",
    {
        "whitening": "pnps.scorers.whitening:Whitening",
        "attention_pooling": "pnps.scorers.attention:AttentionPooling",
        "patch_memory": "pnps.scorers.patch_memory:PatchMemory",
        "word_matcher": "pnps.scorers.words:WordMatcher",
    },
)
"""A transform is a `TensorComponent` that maps `Features` to a dict of further features."""


class TensorComponent(nn.Module):
    """A component that consists of JSON `config` values and named tensors, all of them saved.

    `config["features"]` lists the features that it reads. `self[name]` returns a tensor.
    """

    type_name: ClassVar[str]
    version: ClassVar[int] = 1
    default_config: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, tensors: Mapping[str, Tensor] | None = None, **config: Any) -> None:
        super().__init__()
        self.config = {**self.default_config, **config}
        self.tensor_names = tuple(tensors or ())
        for name, tensor in (tensors or {}).items():
            self.register_buffer(name, tensor)

    def __getitem__(self, name: str) -> Tensor:
        return self.get_buffer(name)

    @property
    def required_features(self) -> tuple[str, ...]:
        """The names of the features that `fit` and `forward` read."""
        return tuple(self.config["features"])

    @property
    def output_features(self) -> tuple[str, ...]:
        """The names of the features that a transform computes."""
        return (self.config["output"],)

    def with_tensors(self, **tensors: Tensor) -> Self:
        """Return a component with the same config and `tensors`."""
        # A matrix product rounds differently on a view, and a loaded detector has none.
        copies = {k: v.clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}
        return type(self)(copies, **self.config)

    def get_state(self) -> ComponentState:
        """Return the config and the tensors."""
        tensors = {name: self[name] for name in self.tensor_names}
        return ComponentState(self.type_name, self.version, self.config, tensors)

    @classmethod
    def from_state(cls, state: ComponentState) -> Self:
        """Rebuild the component."""
        return cls(state.tensors, **state.config)


class LogitScorer(TensorComponent):
    """A scorer whose OOD score is minus its highest class logit."""

    def compute_logits(self, features: Features) -> Tensor:
        """Return (b, C) values that are higher for a better match to the class."""
        raise NotImplementedError

    def forward(self, features: Features) -> ScorerOutput:
        """Return the logits and the OOD scores of a batch."""
        logits = self.compute_logits(features)
        return ScorerOutput(logits, -logits.amax(1))


def compute_squared_distances(queries: Tensor, points: Tensor, squared_norms: Tensor) -> Tensor:
    """Return (b, m) distances from (b, e) `queries` to (m, e) `points` with (m,) norms."""
    # For one query, this order of the factors is nearly three times as fast as the other.
    products = (points @ queries.T).T
    return (queries.square().sum(1, keepdim=True) - 2 * products + squared_norms).clamp_min(0)
