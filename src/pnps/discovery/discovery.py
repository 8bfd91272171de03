"""`discover_classes` and its result."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnps.detector import Detector
from pnps.detector.fitting import list_stored_features
from pnps.discovery.clustering import NOISE, ClusterModel
from pnps.discovery.naming import suggest_names
from pnps.errors import PnpsError
from pnps.escaping import escape_surrogates
from pnps.features import Features
from pnps.images import LabelledImages, collect_images, get_sample_photographs
from pnps.images.memory import LazySequence
from pnps.progress import track_progress
from pnps.prompts import check_llm
from pnps.results import Results
from pnps.results.writers import format_csv_cell
from pnps.storage import open_atomically

SAMPLE_SIZE = 4000
"""The clusters are fitted on this many flagged images, since the fit's memory is quadratic."""
_MIN_TRAINING_COUNT, _MAX_ACCEPTED_COUNT = 10, 500
_FALSE_ALARM_MARGIN = 4  # The false alarms are not spread evenly over the classes.


class Cluster(NamedTuple):
    """A candidate class. `indices` are positions in the input, with the highest score first."""

    cluster_id: int
    name: str
    indices: tuple[int, ...]


class Row(NamedTuple):
    """A flagged image. A noise point has `label=""` and `cluster_id=-1`."""

    path: str | None
    label: str
    cluster_id: int
    ood_score: float


@dataclass(frozen=True, kw_only=True, repr=False)
class Discovery(LabelledImages):
    """The clustered images under their suggested names, which `Detector.add(labels=...)` takes.

    Attributes:
        clusters: The clusters, largest first.
        rows: The row of each flagged image by its position in the input, ordered by cluster.
        results: The result of every input image, unreadable ones included.
    """

    clusters: tuple[Cluster, ...]
    rows: dict[int, Row]
    results: Results

    def __repr__(self) -> str:
        return f"Discovery({ {cluster.name: len(cluster.indices) for cluster in self.clusters} })"

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `rows` atomically, as a table for `pnps add --labels`."""
        with open_atomically(Path(path)) as file:
            for row in (Row._fields, *self.rows.values()):
                cells: list[Any] = list(row)
                line = ",".join(map(format_csv_cell, Row._fields, cells, strict=True))
                file.write(f"{escape_surrogates(line)}\n".encode())


def discover_classes(
    detector: Detector,
    images: Any,
    *,
    false_alarm_rate: float | None = None,
    llm: str | None = None,
    context: str | None = None,
) -> Discovery:
    """Score `images`, cluster the flagged ones, and suggest a unique name for each cluster.

    Args:
        detector: The detector, which is not changed.
        images: Unlabelled images, in any form that `Detector.predict` takes.
        false_alarm_rate: A rate in place of the detector's own.
        llm: "PROVIDER/MODEL" of an LLM that names the clusters. It is sent words, and no image.
        context: What the images are, for the LLM.

    Returns:
        The clusters, and a row for each flagged image.

    Raises:
        PnpsError: An argument is invalid, or the LLM gives no valid reply.
    """
    rate, endpoint = (
        detector.get_false_alarm_rate(false_alarm_rate),
        check_llm(llm) if llm else None,
    )
    if llm and detector.text_encoder is None:
        raise PnpsError(f"llm={llm!r} needs a detector with a text encoder. Omit llm.")
    inputs = collect_images(images, held_out=True)
    stream = detector.stream(inputs.sources, rate)
    results = Results(track_progress(stream, "Scoring images", len(inputs.paths)))
    scores = {i: x.ood_score or 0.0 for i, x in enumerate(results) if x.unknown and not x.error}
    flagged = sorted(scores, key=lambda index: -scores[index])
    labels, means = _cluster_images(detector, inputs.sources, results, flagged, rate)
    order = [label for label, _ in Counter(labels.values()).most_common() if label != NOISE]
    names = suggest_names(detector, [means[x] for x in order], endpoint, context) if order else []
    clusters = [
        Cluster(position + 1, name, tuple(x for x in flagged if labels[x] == label))
        for position, (name, label) in enumerate(zip(names, order, strict=True))
    ]
    noise = [index for index in flagged if labels[index] == NOISE]
    rows = {
        index: Row(inputs.paths[index], name, cluster_id, float(str(np.float32(scores[index]))))
        for cluster_id, name, indices in [*clusters, (NOISE, "", noise)]
        for index in indices
    }
    clustered = [index for cluster in clusters for index in cluster.indices]
    return Discovery(
        LazySequence(inputs.sources.__getitem__, clustered),
        tuple(rows[index].cluster_id - 1 for index in clustered),
        tuple(names),
        inputs.groups and tuple(inputs.groups[index] for index in clustered),
        paths=tuple(inputs.paths[index] for index in clustered),
        clusters=tuple(clusters),
        rows=rows,
        results=results,
    )


def extract_features(
    detector: Detector, sources: Sequence[Any] | Mapping[int, str], indices: Sequence[int]
) -> tuple[list[int], Features]:
    """Return those of `indices` whose source is readable, and their features for comparisons."""
    # A fine-tuned encoder or a classifier keeps little but what separates the known classes.
    names = sorted(list_stored_features(detector.extractor.encoders))
    names = [name for name in names if name.startswith("backbone")] or names
    selected = LazySequence(sources.__getitem__, indices)
    features, _, failures = detector.extractor.extract_features(selected, names)
    return [index for row, index in enumerate(indices) if row not in failures], features


def _cluster_images(
    detector: Detector, sources: Sequence[Any], results: Results, flagged: list[int], rate: float
) -> tuple[dict[int, int], dict[int, Tensor]]:
    """Return the cluster of each of `flagged`, and each cluster's mean embedding in the sample."""
    labels, means, model = dict.fromkeys(flagged, NOISE), dict[int, Tensor](), None
    counts = Counter(result.label for result in results)
    for batch in batched(_shuffle_indices(flagged), SAMPLE_SIZE, strict=False):
        indices, features = extract_features(detector, sources, batch)
        if not indices:
            continue
        scale = _FALSE_ALARM_MARGIN * rate * len(indices) / len(flagged)
        limits = scale * torch.tensor([*(counts[name] for name in detector.classes), 0])
        model = model or ClusterModel(*_sample_known(detector, sources, results), features, limits)
        assigned, embeddings = model.assign_clusters(features), next(iter(features.values()))
        labels.update(zip(indices, assigned.tolist(), strict=True))
        means = means or {x: embeddings[assigned == x].mean(0) for x in set(labels.values())}
    return labels, means


def _sample_known(
    detector: Detector, sources: Sequence[Any], results: Results
) -> tuple[Features, Tensor]:
    """Return the features and labels of training images, or else of accepted ones."""
    if len(training := detector.get_images()) >= _MIN_TRAINING_COUNT:
        rows = torch.tensor(_shuffle_indices(range(len(training)))[:SAMPLE_SIZE])
        return training.features.select_rows(rows), training.labels[rows]
    accepted = _shuffle_indices([i for i, result in enumerate(results) if not result.unknown])
    indices, features = extract_features(detector, sources, accepted[:_MAX_ACCEPTED_COUNT])
    labels = [detector.classes.index(results[index].label) for index in indices]
    # These are one more class, since there may be no accepted image.
    photographs = list(get_sample_photographs().values())
    others = extract_features(detector, photographs, range(len(photographs)))[1]
    labels += [len(detector.classes)] * others.image_count
    return Features.concatenate([features, others]), torch.tensor(labels)


def _shuffle_indices(indices: Sequence[int]) -> list[int]:
    return np.random.default_rng(0).permutation(indices).tolist()
