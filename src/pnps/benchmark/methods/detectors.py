"""pnps's own methods, fitted and scored as the product does it."""

from dataclasses import replace
from functools import partial
from typing import Any

from pnps.benchmark.trial import Method, Scores, Trial
from pnps.detector import Detector, Settings
from pnps.scorers.pipeline import score_features


def fit_detector(trial: Trial, names_only: bool = False) -> Detector:
    """Return a detector with the trial's settings."""
    inputs: dict[str, Any] = (
        {"classes": trial.classes} if names_only else {"train": trial.train_files}
    )
    return Detector.fit(
        **inputs, descriptions=trial.options.descriptions, settings=trial.options.fit
    )


def run_detector(trial: Trial, names_only: bool = False) -> Scores:
    """Score with the detector's own extractor, which may have more encoders than the trial's."""
    detector = fit_detector(trial, names_only)
    names = detector.scorer.required_features
    features = detector.extractor.extract_features(trial.image_files, names).features
    return score_features(detector.scorer, features)


def configure_method(method: Method, name: str, parameters: dict[str, Any]) -> Method:
    """Return `method` under `name`, with settings such as {"graph.layers": 0}."""
    settings, nested = dict(method.settings), dict[str, dict[str, Any]]()
    for key, value in parameters.items():
        section, _, field = key.partition(".")
        (nested.setdefault(section, {}) if field else settings)[field or key] = value
    Settings().changed(**settings | nested)  # This validates them before any image is embedded.
    return replace(method, name=name, settings=settings | nested)


PAPER = Method("pnps-paper", run_detector, ("fit", "descriptions"), settings={"method": "paper"})
AUTO = replace(PAPER, name="pnps-auto", settings={"method": "auto"})
NAMES = replace(AUTO, name="pnps-names", function=partial(run_detector, names_only=True))
