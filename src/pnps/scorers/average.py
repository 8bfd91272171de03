"""The weighted average of scorers whose scores have the same scale."""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor, nn

from pnps.features import ComponentState, Features, ScorerOutput
from pnps.scorers.base import SCORERS


class AverageScorer(nn.Module):
    """Averages the logits and the scores of `parts` with `weights`."""

    version = 1

    def __init__(self, parts: Sequence[Any], weights: Sequence[float]) -> None:
        super().__init__()
        self.parts: Any = nn.ModuleList(parts)
        self.weights = list(weights)
        self.required_features = tuple(
            sorted({x for part in parts for x in part.required_features})
        )

    def forward(self, features: Features) -> ScorerOutput:
        """Return the weighted sums of the parts' outputs."""
        outputs = zip(*(part(features) for part in self.parts), strict=True)
        return ScorerOutput(*map(self.average_values, outputs))

    def average_values(self, values: Sequence[Tensor]) -> Any:
        """Return the weighted sum of one tensor from each part."""
        return sum(weight * value for weight, value in zip(self.weights, values, strict=True))

    def compute_contributions(self, features: Features) -> dict[str, Tensor]:
        """Return the parts' weighted terms."""
        terms: dict[str, Tensor] = {}
        for part, weight in zip(self.parts, self.weights, strict=True):
            for name, term in part.compute_contributions(features).items():
                terms[name] = weight * term + terms.get(name, 0)
        return terms

    def get_state(self) -> ComponentState:
        """Return the weights, with the parts as children."""
        children = {str(index): part.get_state() for index, part in enumerate(self.parts)}
        return ComponentState("average", self.version, {"weights": self.weights}, {}, children)

    @classmethod
    def from_state(cls, state: ComponentState) -> Self:
        """Rebuild the scorer."""
        states = (state.children[str(index)] for index in range(len(state.children)))
        return cls(list(map(SCORERS.load_component, states)), state.config["weights"])
