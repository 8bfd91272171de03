"""`Features`, the `Encoder` and `Scorer` protocols, and the state in which both are saved."""

from pnps.features.component import Component, ComponentState, Registry
from pnps.features.encoder import Encoder, TextEncoder
from pnps.features.features import FeatureLoader, Features
from pnps.features.scorer import OUTLIER_LABEL, Scorer, ScorerOutput, TextEmbeddings, TrainingSet

__all__ = [
    "OUTLIER_LABEL",
    "Component",
    "ComponentState",
    "Encoder",
    "FeatureLoader",
    "Features",
    "Registry",
    "Scorer",
    "ScorerOutput",
    "TextEmbeddings",
    "TextEncoder",
    "TrainingSet",
]
