"""Open a detector of format 1, which pnps 0.1.0 saved."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pnps.detector.fitting import build_attention, build_extractor
from pnps.detector.image_set import ImageSet
from pnps.detector.learning import refit_state
from pnps.detector.settings import Settings
from pnps.detector.state import DetectorState, load_encoders
from pnps.detector.summary import HistoryEntry, Summary
from pnps.encoders import build_vision_language_state
from pnps.estimator import CalibrationScores, fit_calibrator
from pnps.features import Features
from pnps.images import PixelRanges
from pnps.prompts import Descriptions
from pnps.scorers import SCORERS
from pnps.scorers.paper_format_1 import convert_format_1
from pnps.scorers.pipeline import ScorerPipeline

_EMBEDDING_WEIGHT = 0.7

_logger = logging.getLogger(__name__)


def migrate_format_1(
    manifest: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    directory: Path,
    backbone: str | None,
) -> DetectorState:
    """Return the state of a format 1 detector. The default method's scorer is refitted."""
    settings, engine = Settings.model_validate(manifest["settings"]), manifest["engine"]
    statistics = {
        k.removeprefix("engine."): v for k, v in tensors.items() if k.startswith("engine.")
    }
    encoder = build_vision_language_state(**manifest["backbone"], **engine, statistics=statistics)
    probes = tensors.get("scorer.probes", tensors.get("scorer.seen.probes"))
    transforms = (
        {} if probes is None else {"attention": build_attention().with_tensors(probes=probes)}
    )
    training, outliers, calibration = (
        _convert_image_set(manifest["images"][name], tensors, name)
        for name in ("training", "outliers", "known")
    )
    # The checksum tells `write_detector` that this state descends from the saved one.
    entry = HistoryEntry.create("migrate", training, "from format 1")
    state = DetectorState(
        settings,
        load_encoders({"backbone": encoder}, backbone),
        PixelRanges(**manifest["pixel_ranges"]),
        Descriptions.model_validate(manifest["descriptions"]),
        ScorerPipeline(transforms, None),
        training=training,
        outliers=outliers,
        calibration=calibration,
        calibrated_class_count=manifest["calibrated_classes"],
        summary=Summary.model_validate(manifest["summary"]),
        history=(entry.model_copy(update={"images_hash": manifest["checksum"]}),),
    )
    if settings.method == "auto":
        _logger.warning(
            "%s has format 1, so its scorer is refitted from its stored embeddings, and scores "
            "differ slightly. Saving it, as `pnps migrate` does, avoids that on each load.",
            directory,
        )
        refitted = refit_state(state, build_extractor(state, "cpu"))
        return refitted.update_summary(skipped=state.summary.skipped)
    scores = tensors["calibration"]
    # Format 1 does not say which image each score belongs to.
    unknown = torch.full((len(scores),), -1)
    base_scores = CalibrationScores(
        unknown, scores, unknown.clone(), torch.arange(len(scores)), True
    )
    scorer = SCORERS.load_component(convert_format_1(tensors, settings.alignment, settings.graph))
    calibrator = replace(state.calibrator, fallback_threshold=manifest["fallback_threshold"])
    calibrator = fit_calibrator(calibrator, base_scores)
    return replace(
        state, scorer=ScorerPipeline({}, scorer), calibrator=calibrator, base_scores=base_scores
    )


def _convert_image_set(paths: list[str], tensors: Mapping[str, Tensor], name: str) -> ImageSet:
    if not paths:
        return ImageSet()
    embeddings = tensors[f"{name}.vectors"]
    columns = {"backbone.embedding": embeddings, "backbone.layers": tensors[f"{name}.layers"]}
    if len(pooled := tensors.get(f"{name}.gathered", torch.empty(0))):
        columns["backbone.pooled"] = normalize(pooled + _EMBEDDING_WEIGHT * embeddings)
    unknown = ("",) * len(paths)
    return ImageSet(tuple(paths), unknown, unknown, tensors[f"{name}.labels"], Features(columns))
