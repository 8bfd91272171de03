"""A weighted combination of scorers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from pnps.features import ComponentState, Features, ScorerOutput, TrainingSet
from pnps.scorers.base import SCORERS, TRANSFORMS

CANDIDATE_COUNT = 4


class EnsembleWeights(NamedTuple):
    """How the logits of K members for C classes become class logits and an OOD score."""

    logit_weights: Tensor
    """(K,): the class logits are the members' logits times these."""
    score_weights: Tensor
    """(K,): the weight of each member's shortfall from its mean."""
    means: Tensor
    """(K,): each member's mean logit on known images."""
    class_offsets: Tensor
    """(C,): subtracted from the score of an image that is predicted as the class."""
    class_scales: Tensor
    """(C,): divides that score, so that uniform and varied classes have similar tails."""

    def compute_terms(self, member_logits: Tensor, classes: Tensor, candidate_count: int) -> Tensor:
        """Return (b, K + 1) terms whose sum is the score; the last is the class offset.

        `member_logits` (b, S, K) belong to `classes` (b, S). The terms are averaged over the most
        probable classes, so all members must agree on one class for an image to count as known.
        """
        logits = member_logits @ self.logit_weights
        top_logits, columns = logits.topk(min(candidate_count, logits.shape[1]))
        candidates = classes.gather(1, columns)
        values = member_logits.gather(1, columns[..., None].expand(-1, -1, len(self.means)))
        shortfalls = self.score_weights * (self.means - values)
        terms = torch.cat([shortfalls, -self.class_offsets[candidates][..., None]], -1)
        return (terms * (top_logits.softmax(1) / self.class_scales[candidates])[..., None]).sum(1)


class ScorerEnsemble(nn.Module):
    """Combines the class logits of `members`, which may read the outputs of `transforms`.

    `fit` fits the transforms and the members. The estimator sets `weights` by cross-validation.
    """

    version = 1

    def __init__(
        self,
        members: Mapping[str, Any],
        transforms: Sequence[Any] = (),
        weights: EnsembleWeights | None = None,
        candidate_count: int = CANDIDATE_COUNT,
    ) -> None:
        super().__init__()
        self.member_names, self.members = tuple(members), nn.ModuleList(members.values())
        self.transforms, self.candidate_count = nn.ModuleList(transforms), candidate_count
        for name, tensor in weights._asdict().items() if weights else ():
            self.register_buffer(name, tensor)

    @property
    def weights(self) -> EnsembleWeights:
        """The weights, which only an ensemble from `with_weights` has."""
        return EnsembleWeights(*map(self.get_buffer, EnsembleWeights._fields))

    @property
    def required_features(self) -> tuple[str, ...]:
        """The features that the members and transforms read, less the transforms' outputs."""
        transforms: list[Any] = list(self.transforms)
        names = {name for part in [*transforms, *self.members] for name in part.required_features}
        return tuple(sorted(names - {transform.config["output"] for transform in transforms}))

    def fit(self, training_set: TrainingSet) -> Self:
        """Return an ensemble with fitted transforms and members, and equal weights."""
        unfitted: list[Any] = [*self.transforms, *self.members]
        transforms = [transform.fit(training_set) for transform in unfitted[: len(self.transforms)]]
        transformed = training_set.with_features(
            _apply_transforms(transforms, training_set.features)
        )
        members = [member.fit(transformed) for member in unfitted[len(transforms) :]]
        ones, class_ones = torch.ones(len(members)), torch.ones(training_set.class_count)
        weights = EnsembleWeights(ones, ones.clone(), 0 * ones, 0 * class_ones, class_ones)
        return type(self)(dict(zip(self.member_names, members, strict=True)), transforms, weights)

    def with_weights(self, weights: EnsembleWeights) -> Self:
        """Return an ensemble of the same members with `weights`."""
        members = dict(zip(self.member_names, self.members, strict=True))
        return type(self)(members, list(self.transforms), weights, self.candidate_count)

    def compute_member_logits(self, features: Features) -> Tensor:
        """Return the (b, C, K) logits of all members."""
        features = _apply_transforms(list(self.transforms), features)
        return torch.stack([member(features).logits for member in self.members], -1)

    def forward(self, features: Features) -> ScorerOutput:
        """Return the weighted class logits and OOD scores."""
        member_logits = self.compute_member_logits(features)
        scores = self._compute_terms(member_logits).sum(1)
        return ScorerOutput(member_logits @ self.weights.logit_weights, scores)

    def compute_contributions(self, features: Features) -> dict[str, Tensor]:
        """Return each member's (b,) term of the score, and the class offset's."""
        terms = self._compute_terms(self.compute_member_logits(features))
        return dict(zip([*self.member_names, "class offset"], terms.T, strict=True))

    def get_state(self) -> ComponentState:
        """Return the weights, with the members and transforms as children."""
        parts: list[Any] = [*self.members, *self.transforms]
        children = {str(index): part.get_state() for index, part in enumerate(parts)}
        config = {"members": list(self.member_names), "candidate_count": self.candidate_count}
        return ComponentState("ensemble", self.version, config, self.weights._asdict(), children)

    @classmethod
    def from_state(cls, state: ComponentState) -> Self:
        """Rebuild the ensemble."""
        names = state.config["members"]
        states = [state.children[str(index)] for index in range(len(state.children))]
        members = dict(zip(names, map(SCORERS.load_component, states), strict=False))
        transforms = [TRANSFORMS.load_component(child) for child in states[len(names) :]]
        weights = EnsembleWeights(**state.tensors)
        return cls(members, transforms, weights, state.config["candidate_count"])

    def _compute_terms(self, member_logits: Tensor) -> Tensor:
        classes = torch.arange(member_logits.shape[1], device=member_logits.device)
        classes = classes.expand(member_logits.shape[0], -1)
        return self.weights.compute_terms(member_logits, classes, self.candidate_count)


def _apply_transforms(transforms: Sequence[Any], features: Features) -> Features:
    for transform in transforms:
        features |= transform(features)
    return features
