"""The embedding pass of `fit` on a cluster."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from pnps.distributed.cluster import Cluster
from pnps.distributed.mapping import map_on_actors
from pnps.distributed.workers import DriverFallback, load_modules, make_absolute, upload_models
from pnps.encoders import ENCODERS, Embedder, FeatureExtractor, map_in_order, relocate_checkpoint

_MAX_BATCH_SIZE = 32  # 10 MB of patches.


def embedder(cluster: Cluster) -> Embedder:
    """Return the `embedder` of `Detector.fit` that encodes uncached training files on `cluster`."""
    return partial(_encode_sources, cluster)


def _encode_sources(
    cluster: Cluster, extractor: FeatureExtractor, sources: Sequence[Any], names: Sequence[str]
) -> Iterator[Any]:
    def get_uncached_path(source: Any) -> str | None:
        is_new = isinstance(source, str | os.PathLike) and not extractor.is_cached(source, names)
        return make_absolute(os.fspath(source)) if is_new else None

    paths, fallback = list(map_in_order(get_uncached_path, sources)), DriverFallback()
    local = extractor.encode_sources((sources[i] for i, x in enumerate(paths) if not x), names)
    if not any(paths):
        yield from local
        return
    states = {name: encoder.get_state() for name, encoder in extractor.encoders.items()}
    start = upload_models(cluster, extractor, _start_actor, states, extractor.pixel_ranges, names)
    with closing(map_on_actors(cluster, start, filter(None, paths), _MAX_BATCH_SIZE)) as remote:
        for index, path in enumerate(paths):
            outcome = first_outcome = next(remote if path else local)
            if path and isinstance(outcome, Exception):
                [outcome] = extractor.encode_sources([sources[index]], names)
                if not isinstance(outcome, Exception):
                    fallback.record_failure(index, path, first_outcome)
            yield outcome


def _start_actor(checkpoints: Any, device: str, states: Any, pixel_ranges: Any, names: Any) -> Any:
    states = {name: relocate_checkpoint(x, checkpoints.get(name)) for name, x in states.items()}
    encoders = {name: ENCODERS.load_component(state) for name, state in states.items()}
    load_modules(extractor := FeatureExtractor(encoders, pixel_ranges, device))
    return lambda paths: list(extractor.encode_sources(paths, names))
