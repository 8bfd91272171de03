"""The paper's experiments: pnps's methods and their baselines, on one embedding pass."""

from pnps.benchmark.options import BaselineSettings, Options
from pnps.benchmark.trial import Method, Trial

__all__ = ["BaselineSettings", "Method", "Options", "Trial"]
