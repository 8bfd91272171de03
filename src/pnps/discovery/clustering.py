"""Find the clusters among flagged images, and their number.

An image is a unit vector: its offset from the known images, whitened by their within-class
covariance. A cluster's prototype is its mean over the root of its members' mean pairwise cosine.
Two parts of one class then have prototypes with a product near 1, however diverse the class is.
The constants are the best on classes held out of seven tasks' training images.
"""

from collections import defaultdict

import torch
from sklearn.cluster import AgglomerativeClustering, KMeans
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from pnps.features import Features, TrainingSet
from pnps.scorers.whitening import Whitening

NOISE = -1
_SHRINKAGE, _LINKAGE_DISTANCE = 0.8, 0.73
_MERGE_SIMILARITY, _KNOWN_SIMILARITY, _MEMBER_SIMILARITY = 0.5, 0.6, 0.35
_MIN_SEED_SIZE, _MIN_CLUSTER_SIZE, _MIN_CLUSTER_FRACTION, _MIN_COHESION = 3, 4, 0.002, 0.02
_SPLIT_SIMILARITY, _MIN_SPLIT_SIZE, _MIN_VARIANCE = 0.65, 20, 1e-4


class ClusterModel:
    """The clusters of a `sample` of flagged images, to which other images can be assigned.

    `false_alarm_limits` has, for each known label, the most images of the sample that may be false
    alarms. A cluster that resembles a known class and is within that limit is noise.
    """

    def __init__(
        self, known: Features, known_labels: Tensor, sample: Features, false_alarm_limits: Tensor
    ) -> None:
        classes, labels = known_labels.unique(return_inverse=True)
        training_set = TrainingSet(known, labels, labels, classes)
        self._whitenings = [
            Whitening(features=[name], output="x", tap=tap, shrinkage=_SHRINKAGE).fit(training_set)
            for name, values in sample.items()
            for tap in (range(values.shape[1]) if values.ndim == 3 else [None])
        ]
        known_prototypes, _ = _compute_prototypes(self._compute_vectors(known), labels)
        vectors = self._compute_vectors(sample)
        labels = torch.zeros(len(vectors), dtype=torch.int64)
        if len(vectors) > 1:
            linkage = AgglomerativeClustering(
                None, metric="precomputed", linkage="average", distance_threshold=_LINKAGE_DISTANCE
            )
            labels = torch.tensor(linkage.fit_predict(1 - vectors @ vectors.T))
        min_size = max(_MIN_CLUSTER_SIZE, _MIN_CLUSTER_FRACTION * len(vectors))
        for _ in range(2):
            labels = _split_clusters(vectors, _merge_clusters(vectors, labels))
            prototypes, norms = _compute_prototypes(vectors, labels)
            similarities, nearest = (prototypes @ known_prototypes.T).max(1)
            is_excess = labels[labels != NOISE].bincount() > false_alarm_limits[classes[nearest]]
            is_new = is_excess | (similarities < _KNOWN_SIMILARITY)
            # The other prototypes stay as competitors, whose images are noise.
            self._prototypes = torch.cat([prototypes, known_prototypes])
            self._min_similarities = torch.full([len(self._prototypes)], torch.inf)
            self._min_similarities[: len(norms)][is_new] = _MEMBER_SIMILARITY * norms[is_new]
            labels = self._assign_vectors(vectors)
        sizes = labels[labels != NOISE].bincount(minlength=len(self._prototypes))
        self._min_similarities[sizes < min_size] = torch.inf

    def assign_clusters(self, features: Features) -> Tensor:
        """Return each image's cluster index, or `NOISE`."""
        return self._assign_vectors(self._compute_vectors(features))

    def _assign_vectors(self, vectors: Tensor) -> Tensor:
        similarities, labels = (vectors @ self._prototypes.T).max(1)
        return labels.where(similarities >= self._min_similarities[labels], NOISE)

    def _compute_vectors(self, features: Features) -> Tensor:
        """Return unit vectors in which an embedding weighs as much as all its inner layers."""
        parts: dict[str, list[Tensor]] = defaultdict(list)
        for whitening in self._whitenings:
            parts[whitening.required_features[0]].append(normalize(whitening(features)["x"]))
        return normalize(torch.hstack([normalize(torch.hstack(x)) for x in parts.values()]))


def _compute_prototypes(vectors: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each label's prototype, and the norm by which its mean was divided."""
    members = one_hot(labels + 1).T[1:].float()
    sums, sizes = members @ vectors, members.sum(1)
    norms = _compute_norms(sums.square().sum(1), sizes)
    return sums / (sizes * norms)[:, None], norms


def _compute_norms(squared_sums: Tensor, sizes: Tensor) -> Tensor:
    cosines = (squared_sums - sizes) / (sizes * (sizes - 1))
    return cosines.where(sizes > 1, 1).clamp_min(_MIN_COHESION).sqrt()


def _merge_clusters(vectors: Tensor, labels: Tensor) -> Tensor:
    """Drop the smallest clusters, then merge the two most similar ones while they are similar."""
    labels = labels.where((labels + 1).bincount()[labels + 1] >= _MIN_SEED_SIZE, NOISE)
    labels[labels != NOISE] = labels[labels != NOISE].unique(return_inverse=True)[1]
    members = one_hot(labels + 1).T[1:].float()
    sizes, products = members.sum(1), (sums := members @ vectors) @ sums.T
    while len(sizes) > 1:
        scales = sizes * _compute_norms(products.diagonal(), sizes)
        similarities = (products / scales / scales[:, None]).triu(1)
        if similarities.max() < _MERGE_SIMILARITY:
            break
        target, source = divmod(int(similarities.argmax()), len(sizes))
        for values in (sizes, products, products.T):
            values[target] += values[source]
        is_kept = torch.arange(len(sizes)) != source
        sizes, products = sizes[is_kept], products[is_kept][:, is_kept]
        labels = labels.where(labels != source, target) - (labels > source).long()
    return labels


def _split_clusters(vectors: Tensor, labels: Tensor) -> Tensor:
    """Bisect each cluster while its halves are dissimilar. Large halves need to differ less."""
    label = 0
    while label <= labels.max():
        rows = (labels == label).nonzero()[:, 0]
        if (members := vectors[rows]).var(0, correction=0).sum() > _MIN_VARIANCE:
            halves = torch.tensor(KMeans(2, n_init=3, random_state=0).fit_predict(members)).long()
            size, (first, second) = halves.bincount().min(), _compute_prototypes(members, halves)[0]
            limit = _SPLIT_SIMILARITY if size >= _MIN_SPLIT_SIZE else _MERGE_SIMILARITY
            if size >= _MIN_CLUSTER_SIZE and first @ second < limit:
                labels[rows[halves == 1]] = labels.max() + 1
                continue
        label += 1
    return labels
