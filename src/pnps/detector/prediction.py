"""From images to results, through the extractor's batches and its result cache."""

import copy
import json
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnps.calibration import ResultBuilder
from pnps.detector.serialization import flatten_state
from pnps.detector.state import DetectorState
from pnps.encoders import FeatureExtractor, compute_digest
from pnps.features import Features, ScorerOutput
from pnps.images import iterate_images
from pnps.images.decoding import read_image_size
from pnps.results import Result, Results
from pnps.results.overlay import resize_anomaly_map
from pnps.results.reasons import describe_result
from pnps.scorers.pipeline import ScorerPipeline


class PredictionRunner:
    """Runs one state's scorer on the extractor's device."""

    def __init__(self, state: DetectorState, extractor: FeatureExtractor) -> None:
        self.state, self.extractor = state, extractor

    @cached_property
    def _scorer(self) -> ScorerPipeline:
        scorer, device = self.state.scorer, self.extractor.device
        return scorer if device == "cpu" else copy.deepcopy(scorer).to(device)

    @cached_property
    def _cache_key(self) -> bytes:
        # A loaded id has the versions that saved the scorer, and the tree has those that run it.
        tree = json.dumps(flatten_state(self.state.scorer.get_state())[0], sort_keys=True)
        return compute_digest(self.state.detector_id, tree, version("pnps"))

    def stream_results(
        self, images: Any, rate: float, return_reasons: bool, return_maps: bool
    ) -> Iterator[Result]:
        """Return an iterator over the results of `images`. Their type is checked at once."""
        builder = ResultBuilder(self.state.classes, self.state.calibrator, rate)
        term_names: list[str] = []
        return_maps, sizes = return_maps and self._scorer.has_anomaly_maps, deque[Any]()

        def record_size(source: Any) -> Any:
            sizes.append(read_image_size(source, self.state.pixel_ranges) if return_maps else None)
            return source

        def compute_rows(features: Features) -> Tensor:
            features = self._scorer.transform_features(features)
            terms = self._scorer.compute_contributions(features) if return_reasons else {}
            maps = [self._scorer.compute_anomaly_maps(features).flatten(1)] if return_maps else []
            term_names[:] = terms
            return torch.column_stack(
                [_pack_output(self._scorer(features)), *terms.values(), *maps]
            )

        def build_result(path: str | None, row: np.ndarray | Exception) -> Result:
            size = sizes.popleft()
            if isinstance(row, Exception):
                return Result(path, error=str(row))
            row, map_values = np.split(row, [3 + len(term_names)])
            label, confidence, score, *terms = row.tolist()
            result = builder.build_result(path, int(label), confidence, score)
            if size:
                grid = map_values.reshape(math.isqrt(len(map_values)), -1)
                result = replace(result, anomaly_map=resize_anomaly_map(grid, size))
            if not return_reasons:
                return result
            return replace(
                result, reason=describe_result(result, dict(zip(term_names, terms, strict=True)))
            )

        names, sources = self._scorer.required_features, map(record_size, iterate_images(images))
        key = None if return_reasons or return_maps else self._cache_key
        outputs = self.extractor.stream_outputs(sources, names, compute_rows, key)
        return (build_result(path, row) for path, row in outputs)

    def build_results(self, paths: list[str | None], output: ScorerOutput, rate: float) -> Results:
        """Return the results for a scorer's output on the images at `paths`."""
        builder = ResultBuilder(self.state.classes, self.state.calibrator, rate)
        pairs = zip(paths, _pack_output(output).tolist(), strict=True)
        return Results(builder.build_result(path, int(row[0]), *row[1:]) for path, row in pairs)


def _pack_output(output: ScorerOutput) -> Tensor:
    """Return (b, 3) labels, confidences and scores."""
    confidences, labels = output.logits.float().softmax(1).max(1)
    return torch.stack([labels.float(), confidences, output.scores.float()], 1)
