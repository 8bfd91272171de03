"""A detector's whole computation after its encoders."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from pnps.features import ComponentState, Features, ScorerOutput
from pnps.scorers.base import SCORERS, TRANSFORMS

CLASSIFIER_LOGITS = "classifier.logits"
_BATCH_SIZE = 64


class ScorerPipeline(nn.Module):
    """Applies `transforms`, then `scorer`. A transform whose output is already there is skipped.

    `scorer` is None until the first fit. `classifier_columns` selects columns of
    `CLASSIFIER_LOGITS`, which replace the scorer's logits.
    """

    version = 1

    def __init__(
        self, transforms: Mapping[str, Any], scorer: Any, classifier_columns: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self.transforms: Any = nn.ModuleDict(transforms)
        self.scorer, self.classifier_columns = scorer, list(classifier_columns)
        self.eval()

    @property
    def required_features(self) -> tuple[str, ...]:
        """The names that the parts read and that no transform computes."""
        names = {CLASSIFIER_LOGITS} if self.classifier_columns else set()
        parts = [*self.transforms.values(), *filter(None, [self.scorer])]
        names |= {name for part in parts for name in part.required_features}
        outputs = {name for part in self.transforms.values() for name in part.output_features}
        return tuple(sorted(names - outputs))

    @property
    def has_anomaly_maps(self) -> bool:
        """Whether there is a patch memory, which `compute_anomaly_maps` requires."""
        return "defects" in self.transforms

    def forward(self, features: Features) -> ScorerOutput:
        """Return the class logits and the OOD scores of a batch."""
        logits, scores = self.scorer(self.transform_features(features))
        if self.classifier_columns:
            logits = features[CLASSIFIER_LOGITS][:, self.classifier_columns]
        return ScorerOutput(logits, scores)

    def transform_features(self, features: Features) -> Features:
        """Return a batch's `features` with the outputs of all transforms."""
        for transform in self.transforms.values():
            if not all(name in features for name in transform.output_features):
                features |= transform(features)
        return features

    def compute_contributions(self, features: Features) -> dict[str, Tensor]:
        """Return named (b,) terms of the score, or none if the scorer has no such method."""
        if not hasattr(self.scorer, "compute_contributions"):
            return {}
        return self.scorer.compute_contributions(self.transform_features(features))

    def compute_anomaly_maps(self, features: Features) -> Tensor:
        """Return (b, height, width) maps, in which held-out good images stay below 1."""
        return self.transforms["defects"].compute_anomaly_maps(self.transform_features(features))

    def get_state(self) -> ComponentState:
        """Return the scorer and the transforms as children."""
        children = {name: part.get_state() for name, part in self.transforms.items()}
        config = {"transforms": list(children), "classifier_columns": self.classifier_columns}
        children["scorer"] = self.scorer.get_state()
        return ComponentState("pipeline", self.version, config, children=children)

    @classmethod
    def from_state(cls, state: ComponentState) -> Self:
        """Rebuild the pipeline."""
        names, children = state.config["transforms"], state.children
        transforms = {name: TRANSFORMS.load_component(children[name]) for name in names}
        scorer = SCORERS.load_component(children["scorer"])
        return cls(transforms, scorer, state.config["classifier_columns"])


@torch.no_grad()
def add_transform_outputs(transform: Any, features: Features) -> Features:
    """Return `features` with the outputs of `transform`, which are computed if missing."""
    if not features.image_count or all(name in features for name in transform.output_features):
        return features
    batch_size = getattr(transform, "batch_size", _BATCH_SIZE)
    batches = features.select_names(transform.required_features).iterate_batches(batch_size)
    return features | Features.concatenate([Features(transform(batch)) for batch in batches])


@torch.no_grad()
def score_features(scorer: Any, features: Features) -> ScorerOutput:
    """Return the output of `scorer` for any number of images, computed in batches on the CPU."""
    for transform in scorer.transforms.values() if isinstance(scorer, ScorerPipeline) else ():
        features = add_transform_outputs(transform, features)
    inner = scorer.scorer if isinstance(scorer, ScorerPipeline) else scorer
    names = [x for x in features if x in inner.required_features or not features.is_lazy(x)]
    outputs = map(scorer, features.select_names(names).iterate_batches(_BATCH_SIZE))
    return ScorerOutput(*map(torch.cat, zip(*outputs, strict=True)))
