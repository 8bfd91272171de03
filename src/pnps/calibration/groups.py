"""Find images that are not independent: near-duplicates, bursts, and photographs of one visit.

Distances are squared Euclidean ones, relative to the upper quartile of those within a class, so
that one set of constants suits every encoder. The constants come from the default encoder's
token deviations, where a burst's neighbouring frames lie below 0.09, the median training image
of `grocery` at 0.42 from its nearest neighbour, and 98% of `clothing`, `steel` and `tissue` above
0.29.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_DEVIATION_TAP = 2
_COPY_DISTANCE = 0.003
_BURST_DISTANCE = 0.15
_MAX_BURST_SPREAD = 0.25
_MIN_BURST_GAP, _MAX_CHANCE = 2.5, 1e-3
_VISIT_DISTANCE = 0.6
_VISIT_DISTANCE_AMONG_ALL_CLASSES = 0.28
_MAX_VISIT_FRACTION = 0.75
# With fewer dimensions, unrelated rows are often close by chance.
_MIN_DIMENSIONS = 16
_NEIGHBOUR_COUNT = 8
_BATCH_SIZE = 1024
_SCALE_SAMPLE_SIZE = 512


class ImageGroups(NamedTuple):
    """Two partitions of n images, each as (n,) integers."""

    groups: np.ndarray
    """The user's groups and near-duplicates. Each counts once towards a guarantee."""
    blocks: np.ndarray
    """Unions of groups that are probably from one visit. Each is held out as a whole."""


def select_duplicate_feature(features: Mapping[str, Any]) -> np.ndarray:
    """Return the (n, d) feature in which near-duplicates are best told from other images."""
    if "backbone.layers" in features:
        return np.asarray(features["backbone.layers"][:, _DEVIATION_TAP])
    names = sorted(name for name in features if name.endswith((".embedding", ".pooled")))
    return np.asarray(features[names[0]]) if names else np.empty((0, 0), np.float32)


def detect_groups(
    vectors: np.ndarray, labels: np.ndarray, group_ids: Sequence[str] = (), min_scale: float = 0.0
) -> ImageGroups:
    """Group the rows of (n, d) `vectors` within each class. A group id of "" is unknown."""
    count = len(labels)
    if not count:
        return ImageGroups(labels, labels)
    first_rows: dict[str, int] = {}
    given = [(i, first_rows.setdefault(id_, i)) for i, id_ in enumerate(group_ids) if id_]
    group_edges, visit_edges = [np.array(given, np.int64).reshape(-1, 2).T], []
    has_id = np.isin(np.arange(count), group_edges[0][0])
    class_rows, scales, median_scale = _compute_class_scales(vectors, labels)
    min_scale = max(min_scale, median_scale)
    visit_limit = _VISIT_DISTANCE_AMONG_ALL_CLASSES * _compute_distance_quantile(vectors, 0.5)
    for rows, scale in zip(class_rows, scales, strict=True):
        if len(rows) < 2:
            continue
        points = _centre_rows(vectors[rows])
        edges, distances = _find_neighbours(points)
        if vectors.shape[1] < _MIN_DIMENSIONS:
            _, first, inverse = np.unique(points, axis=0, return_index=True, return_inverse=True)
            group_edges.append(np.stack([rows, rows[first[inverse]]]))
            continue
        is_duplicate = _test_near_duplicates(points, edges, distances, max(scale, min_scale))
        group_edges.append(rows[edges[:, is_duplicate]])
        edges = edges[:, distances < min(_VISIT_DISTANCE * scale, visit_limit)]
        components = _find_components(len(rows), edges)
        # A component that spans its class is a continuum of independent images.
        is_visit = np.bincount(components)[components] <= _MAX_VISIT_FRACTION * len(rows)
        visit_edges.append(rows[edges[:, (is_visit & ~has_id[rows])[edges].all(0)]])
    groups = _find_components(count, np.hstack(group_edges))
    return ImageGroups(groups, _find_components(count, np.hstack(group_edges + visit_edges)))


def detect_unlabelled_groups(
    vectors: np.ndarray, group_ids: Sequence[str], references: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return the groups of `vectors`, each in the class of the nearest of `references`.

    Among all classes together, a uniform class would pass for a burst.
    """
    if not len(references):
        return detect_groups(vectors, np.zeros(len(vectors), int), group_ids).groups
    nearest, scale = (
        _find_nearest(vectors, references),
        _compute_class_scales(references, labels)[2],
    )
    # With no scale from the references, as with one image a class, all rows are compared.
    return detect_groups(vectors, labels[nearest] * (scale > 0), group_ids, scale).groups


def find_near_duplicates(
    queries: np.ndarray, references: np.ndarray, reference_labels: np.ndarray
) -> np.ndarray:
    """Return a mask of the `queries` that `detect_groups` puts in a group with a reference."""
    if not len(queries) or not len(references):
        return np.zeros(len(queries), bool)
    vectors, count = _centre_rows(np.vstack([references, queries])), len(references)
    nearest = _find_nearest(queries, references)
    labels = np.concatenate([reference_labels, reference_labels[nearest]])
    groups = detect_groups(vectors, labels).groups
    return np.isin(groups[count:], groups[:count])


def _compute_class_scales(
    vectors: np.ndarray, labels: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray, float]:
    """Return each class's rows and scale, and the median of the positive scales."""
    class_rows = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    scales = np.array([_compute_distance_quantile(vectors[rows], 0.75) for rows in class_rows])
    return class_rows, scales, float(np.median(scales[scales > 0])) if scales.any() else 0.0


def _find_nearest(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    vectors, count = _centre_rows(np.vstack([references, queries])), len(references)
    batches = _iterate_distances(vectors[count:], vectors[:count])
    return np.concatenate([distances.argmin(1) for _, distances in batches])


def _test_near_duplicates(
    points: np.ndarray, edges: np.ndarray, distances: np.ndarray, scale: float
) -> np.ndarray:
    """Return a mask of the `edges` between copies, or within a compact and isolated cluster."""
    is_close = distances <= _BURST_DISTANCE * scale
    if not is_close.any():
        return is_close
    components = _find_components(len(points), edges[:, is_close])
    sizes = np.bincount(components)
    sums = np.zeros((len(sizes), points.shape[1]))
    np.add.at(sums, components, points)
    residuals = np.square(points - (sums / sizes[:, None])[components]).sum(1)
    spreads = 2 * np.bincount(components, residuals) / sizes
    inner, outer = np.zeros(len(sizes)), np.full(len(sizes), np.inf)
    np.maximum.at(inner, components, distances.reshape(len(points), -1).min(1))
    for rows, batch in _iterate_distances(points, points):
        batch[components[rows, None] == components] = np.inf
        np.minimum.at(outer, components[rows], batch.min(1))
    # Among independent points in D dimensions, k points have a gap g with a probability of about
    # g^(-D (k - 1) / 2). The participation ratio estimates D.
    sample = points[:: -(-len(points) // _SCALE_SAMPLE_SIZE)].astype(np.float64)
    gram = (sample - sample.mean(0)) @ (sample - sample.mean(0)).T
    dimensions = max(1.0, gram.trace() ** 2 / (np.square(gram).sum() + 1e-300))
    gaps = np.maximum(_MIN_BURST_GAP, _MAX_CHANCE ** (-2 / dimensions / (sizes - 1).clip(1)))
    is_burst = (spreads <= _MAX_BURST_SPREAD * scale) & (outer >= gaps * inner)
    return (is_close & is_burst[components[edges[0]]]) | (distances <= _COPY_DISTANCE * scale)


def _find_neighbours(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (2, n k) edges from each point to its k nearest others, and their distances."""
    count, edges, distances = min(_NEIGHBOUR_COUNT, len(points) - 1), [], []
    for rows, batch in _iterate_distances(points, points):
        batch[np.arange(len(rows)), rows] = np.inf
        nearest = np.argpartition(batch, count - 1, axis=1)[:, :count]
        edges.append(np.stack([rows.repeat(count), nearest.ravel()]))
        distances.append(np.take_along_axis(batch, nearest, 1).ravel())
    return np.hstack(edges), np.concatenate(distances)


def _find_components(count: int, edges: np.ndarray) -> np.ndarray:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def _compute_distance_quantile(vectors: np.ndarray, quantile: float) -> float:
    points = _centre_rows(vectors[:: -(-len(vectors) // _SCALE_SAMPLE_SIZE)])
    ((_, distances),) = _iterate_distances(points, points)
    pairs = distances[np.triu_indices(len(points), 1)]
    return float(np.quantile(pairs, quantile)) if len(pairs) else 0.0


def _iterate_distances(
    queries: np.ndarray, references: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    norms = np.square(references).sum(1)
    for start in range(0, len(queries), _BATCH_SIZE):
        batch = queries[start : start + _BATCH_SIZE]
        distances = np.square(batch).sum(1)[:, None] - 2 * batch @ references.T + norms
        yield np.arange(start, start + len(batch)), distances.clip(0)


def _centre_rows(vectors: np.ndarray) -> np.ndarray:
    """Subtract a row, so that float32 resolves small distances and exact copies stay equal."""
    return vectors - vectors[0]
