"""Explain one image's result, as text and as a figure."""

from pnps.explain.explainer import Explainer, explain
from pnps.explain.explanation import Explanation, Feature, Neighbour

__all__ = ["Explainer", "Explanation", "Feature", "Neighbour", "explain"]
