"""Defect detection by each patch's distance to the nearest patch of a good image.

The greedy coreset is PatchCore's (Roth et al., 2022), and the cosine distance between DINOv2
tokens is AnomalyDINO's (Damm et al., 2025).
"""

import math
from typing import Any, Self

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.nn import functional

from pnps.features import Features, TrainingSet
from pnps.progress import track_progress
from pnps.scorers.base import LogitScorer, TensorComponent

PATCH_DISTANCES = "defects.distances"
FOLD_COUNT = 10
_CHUNK_PATCH_COUNT, _PROJECTED_WIDTH = 16_384, 32
# For a single training image, which has no held-out distances: about the mean peak on `tiles`.
_DEFAULT_DISTANCE = 0.2


class PatchMemory(TensorComponent):
    """Maps (b, L, M, d) unit patches of L layers to (b, side, side) distances, averaged over L.

    `patches` (F, L, K, d) holds a coreset of each fold's images, padded with zeros, and `owners`
    (F, L, K) their image ids. A fold's coreset depends on no other fold, so leaving it out gives
    exact held-out distances. `image_ids` and `image_folds` list the images that were added.
    `scored_count` in the config is their number when the stored distances were computed.
    """

    type_name = "patch_memory"
    default_config = {"output": PATCH_DISTANCES, "fold_size": 800, "map_scale": 1}
    batch_size = 1  # At 672 pixels, one image's patches and cosines take 44 MB.

    def __init__(self, tensors: Any = None, **config: Any) -> None:
        empty = {name: torch.empty(0).long() for name in ("owners", "image_ids", "image_folds")}
        super().__init__(tensors or empty | {"patches": torch.empty(0)}, **config)
        self.float_patches = nn.Buffer(self["patches"].float(), persistent=False)

    def add_images(self, features: Features, image_ids: Tensor, folds: Tensor, seed: int) -> Self:
        """Return a memory that also covers these images, which are read in bounded chunks."""
        first = self._read_patches(features.select_rows(torch.arange(1)))[0].half()
        patches = list(self["patches"]) or [first[:, :0]] * FOLD_COUNT
        owners = list(self["owners"]) or [image_ids.new_empty(len(first), 0)] * FOLD_COUNT
        chunk_size = max(1, _CHUNK_PATCH_COUNT // first.shape[1])
        chunks = [x for k in folds.unique() for x in (folds == k).nonzero()[:, 0].split(chunk_size)]
        for rows in track_progress(chunks, "Selecting patches", len(chunks)):
            fold, new_owners = folds[rows[0]], image_ids[rows].repeat_interleave(first.shape[1])
            candidates = [patches[fold], *self._read_patches(features.select_rows(rows)).half()]
            points = torch.cat(candidates, 1)
            with threadpool_limits(1, "blas"):  # On a busy CPU, threads made it 5 times slower.
                indices = select_coreset(points, self.config["fold_size"], seed)
            patches[fold] = points.take_along_dim(indices[..., None], 1)
            all_owners = torch.cat([owners[fold], new_owners.expand(len(first), -1)], 1)
            owners[fold] = all_owners.gather(1, indices)
        size = max(x.shape[1] for x in owners)
        return self.with_tensors(
            patches=torch.stack([functional.pad(x, (0, 0, 0, size - len(x[0]))) for x in patches]),
            owners=torch.stack([functional.pad(x, (0, size - len(x[0]))) for x in owners]),
            image_ids=torch.cat([self["image_ids"], image_ids]),
            image_folds=torch.cat([self["image_folds"], folds]),
        )

    def keep_images(self, image_ids: Tensor) -> Self:
        """Return a memory without the patches of the images that are not in `image_ids`."""
        is_owned, is_kept = (torch.isin(self[name], image_ids) for name in ("owners", "image_ids"))
        tensors = {name: self[name][is_kept] for name in ("image_ids", "image_folds")}
        patches = self["patches"].masked_fill(~is_owned[..., None], 0)
        return self.with_tensors(patches=patches, owners=self["owners"] * is_owned, **tensors)

    def get_folds(self, image_ids: Tensor) -> Tensor:
        """Return the fold of each of `image_ids`, or -1 for an image that was never added."""
        folds = dict(zip(self["image_ids"].tolist(), self["image_folds"].tolist(), strict=True))
        return torch.tensor([folds.get(x, -1) for x in image_ids.tolist()], dtype=torch.int64)

    def compute_held_out_distances(self, features: Features, image_ids: Tensor) -> Tensor:
        """Return each image's distances to the folds that do not hold it."""
        folds, has_one_fold = self.get_folds(image_ids), len(self["image_folds"].unique()) < 2
        batches = features.select_names(self.required_features).iterate_batches(1)
        pairs = track_progress(zip(batches, folds, strict=True), "Comparing patches", len(folds))
        distances = torch.cat([self._compute_distances(x, int(fold)) for x, fold in pairs])
        distances[(folds >= 0) & has_one_fold] = _DEFAULT_DISTANCE
        return distances

    def forward(self, features: Features) -> dict[str, Tensor]:
        """Return the distances of a batch of new images."""
        return {PATCH_DISTANCES: self._compute_distances(features)}

    def compute_anomaly_maps(self, features: Features) -> Tensor:
        """Return scaled distances, squared for contrast. A blur lowers AUPRO by up to 14."""
        return (features[PATCH_DISTANCES] / self.config["map_scale"]).square()

    def _read_patches(self, features: Features) -> Tensor:
        patches = features[self.required_features[0]]
        return patches if patches.ndim == 4 else patches[:, None]

    def _compute_distances(self, features: Features, held_out_fold: int = -1) -> Tensor:
        patches = self._read_patches(features)
        queries, side = patches.transpose(0, 1).flatten(1, 2), math.isqrt(patches.shape[2])
        folds = (x for fold, x in enumerate(self.float_patches) if fold != held_out_fold)
        cosines = torch.stack([(queries @ x.mT).amax(2) for x in folds]).amax(0)
        return (1 - cosines).clamp_min(1e-4).mean(0).reshape(-1, side, side)


class PatchPeakScorer(LogitScorer):
    """log(largest patch distance - mean_weight * mean distance), the same for every class."""

    type_name = "patch_peak"
    # Discounting an offset that all patches share gains up to 3 AUROC on synthetic defects.
    default_config = {"features": [PATCH_DISTANCES], "class_count": 1, "mean_weight": 0.5}

    def fit(self, training_set: TrainingSet) -> Self:
        """Return a scorer for the number of classes in `training_set`."""
        return type(self)(None, **self.config | {"class_count": training_set.class_count})

    def compute_logits(self, features: Features) -> Tensor:
        """Return (b, C) values that are lower for a more anomalous image."""
        distances = features[self.required_features[0]].flatten(1)
        peaks = distances.amax(1) - self.config["mean_weight"] * distances.mean(1)
        return -peaks.log()[:, None].expand(-1, self.config["class_count"])


def select_coreset(points: Tensor, count: int, seed: int) -> Tensor:
    """Return (L, k) indices into (L, n, d) `points`, each the farthest from the earlier ones."""
    layer_count, point_count, width = points.shape
    if point_count <= count:
        return torch.arange(point_count).expand(layer_count, -1)
    generator, selections = torch.Generator().manual_seed(seed), []
    projection = torch.randn(_PROJECTED_WIDTH, width, generator=generator)
    for layer in points:
        columns = (projection @ layer.float().T).numpy()
        half_norms = (columns**2).sum(0) / 2
        # Padding starts with a negative distance, so that it is selected last.
        distances = torch.where(layer.any(1), torch.inf, -1.0).numpy()
        for _ in range(count):
            selections.append(index := int(distances.argmax()))
            new_distances = half_norms + half_norms[index] - columns[:, index] @ columns
            distances = distances.clip(max=new_distances)
    return torch.tensor(selections).view(layer_count, count)
