"""A scorer for when some classes have images and others only a name."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from pnps.features import ComponentState, Features, ScorerOutput
from pnps.scorers.base import SCORERS

# Class logits for each unit of score by which one side finds an image less OOD than the other.
_SCORE_TO_LOGIT = 4.0


class HybridScorer(nn.Module):
    """The lower of two scores, each relative to its own threshold, since their scales differ."""

    version = 1

    def __init__(
        self,
        sides: list[Any],
        class_order: Tensor,
        thresholds: Tensor,
        score_to_logit: float = _SCORE_TO_LOGIT,
    ) -> None:
        """`class_order` (C,) indexes the concatenated logits of the two `sides`."""
        super().__init__()
        self.sides, self.score_to_logit = nn.ModuleList(sides), score_to_logit
        self.class_order, self.thresholds = nn.Buffer(class_order), nn.Buffer(thresholds)
        self.required_features = tuple(
            sorted({x for side in sides for x in side.required_features})
        )

    def forward(self, features: Features) -> ScorerOutput:
        """Return the logits of all classes, and the lower score."""
        outputs = [side(features) for side in self.sides]
        scores = torch.stack([output.scores for output in outputs], 1) - self.thresholds
        logits = [
            output.logits.log_softmax(1) - self.score_to_logit * scores[:, index, None]
            for index, output in enumerate(outputs)
        ]
        return ScorerOutput(torch.cat(logits, 1)[:, self.class_order], scores.amin(1))

    def compute_contributions(self, features: Features) -> dict[str, Tensor]:
        """Return the contributions of the side whose score is lower."""
        sides: list[Any] = list(self.sides)
        scores = torch.stack([side(features).scores for side in sides], 1) - self.thresholds
        contributions: dict[str, Tensor] = {}
        for index, side in enumerate(sides):
            terms = side.compute_contributions(features)
            terms["class offset"] = terms["class offset"] - self.thresholds[index]
            for name, term in terms.items():
                contributions[name] = term * (scores.argmin(1) == index) + contributions.get(
                    name, 0
                )
        return contributions

    def get_state(self) -> ComponentState:
        """Return the class order and the thresholds, with the sides as children."""
        sides: list[Any] = list(self.sides)
        children = {str(index): side.get_state() for index, side in enumerate(sides)}
        tensors = {"class_order": self.class_order, "thresholds": self.thresholds}
        config = {"score_to_logit": self.score_to_logit}
        return ComponentState("hybrid", self.version, config, tensors, children)

    @classmethod
    def from_state(cls, state: ComponentState) -> Self:
        """Rebuild the scorer."""
        sides = [SCORERS.load_component(state.children[name]) for name in "01"]
        return cls(sides, state.tensors["class_order"], state.tensors["thresholds"], **state.config)
