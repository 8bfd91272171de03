"""A scorer plus a kernel regression that is high near the OOD images of an unlabelled set."""

from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pnps.features import ComponentState, Features, ScorerOutput
from pnps.scorers.base import SCORERS, TensorComponent


class OodRegressor(TensorComponent):
    """Predicts Σ_i weights_i exp(gamma (cosine_i - 1)) over its `centres`.

    An image that is itself a centre would get its own label back, so `corrections` turn its
    prediction into the leave-one-out one, which is what a new image gets.
    """

    type_name = "ood_regressor"
    default_config = {"gamma": 3.0, "embedding_weight": 3.0, "same_image_cosines": [0.96, 0.99]}

    def embed_features(self, features: Features) -> Tensor:
        """Return (b, e) unit vectors: each centred feature at unit length, concatenated."""
        parts = []
        for index, name in enumerate(self.required_features):
            part = normalize(features[name] - self[f"mean_{index}"], dim=-1)
            parts.append(part * self.config["embedding_weight"] ** 0.5 if part.ndim == 2 else part)
        points = torch.cat([part.flatten(1) for part in parts], 1)
        return normalize(
            points @ self["projection"] if "projection" in self.tensor_names else points
        )

    def compute_kernel(self, cosines: Tensor) -> Tensor:
        """Return the kernel values for `cosines`."""
        return (self.config["gamma"] * (cosines - 1)).exp()

    def forward(self, features: Features) -> Tensor:
        """Return the (b,) predictions."""
        cosines = (self["centres"] @ self.embed_features(features).T).T
        (highest, nearest), (low, high) = cosines.max(1), self.config["same_image_cosines"]
        correction = self["corrections"][nearest] * ((highest - low) / (high - low)).clamp(0, 1)
        return self.compute_kernel(cosines) @ self["weights"] + correction


class AdaptedScorer(nn.Module):
    """Adds the prediction of `regressor` to the OOD score of `base`. The logits are unchanged."""

    version = 1

    def __init__(self, base: Any, regressor: OodRegressor) -> None:
        super().__init__()
        self.base, self.regressor = base, regressor
        self.required_features = tuple(
            sorted({*base.required_features, *regressor.required_features})
        )

    def forward(self, features: Features) -> ScorerOutput:
        """Return the base's logits and the sum of both scores."""
        logits, scores = self.base(features)
        return ScorerOutput(logits, scores + self.regressor(features))

    def compute_contributions(self, features: Features) -> dict[str, Tensor]:
        """Return the base's terms, if it has any, and the regressor's."""
        has_terms = hasattr(self.base, "compute_contributions")
        terms = self.base.compute_contributions(features) if has_terms else {}
        return terms | {"adaptation": self.regressor(features)}

    def get_state(self) -> ComponentState:
        """Return the regressor's state, with the base as its child."""
        children = {"base": self.base.get_state()}
        return replace(self.regressor.get_state(), type="adapted", children=children)

    @classmethod
    def from_state(cls, state: ComponentState) -> Self:
        """Rebuild the scorer."""
        return cls(SCORERS.load_component(state.children["base"]), OodRegressor.from_state(state))
