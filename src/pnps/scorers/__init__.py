"""One file for each score, the feature transforms that they share, and their combinations."""

from pnps.scorers.base import SCORERS, LogitScorer, TensorComponent

__all__ = ["SCORERS", "LogitScorer", "TensorComponent"]
