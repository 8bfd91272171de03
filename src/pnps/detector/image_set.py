"""The images that a detector learnt from, as features, so that it can refit without them."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from pnps.encoders import Embedder, FeatureExtractor
from pnps.errors import PnpsError
from pnps.features import OUTLIER_LABEL, ComponentState, Features
from pnps.images import LabelledImages
from pnps.images.remote import is_uri

_TEXT_COLUMNS = ("paths", "content_hashes", "group_ids")


@dataclass(frozen=True)
class ImageSet:
    """n images. A text field is "" where it is unknown, as the path of an in-memory image is."""

    paths: tuple[str, ...] = ()
    content_hashes: tuple[str, ...] = ()
    group_ids: tuple[str, ...] = ()
    labels: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))
    features: Features = field(default_factory=lambda: Features({}))

    def __len__(self) -> int:
        return len(self.paths)

    def __add__(self, other: ImageSet) -> ImageSet:
        return ImageSet(
            self.paths + other.paths,
            self.content_hashes + other.content_hashes,
            self.group_ids + other.group_ids,
            torch.cat([self.labels, other.labels]),
            Features.concatenate([self.features, other.features]),
        )

    def select_rows(self, rows: Tensor) -> ImageSet:
        """Return the images at `rows`, which holds indices or a mask."""
        indices = torch.arange(len(self))[rows].tolist()
        columns = {name: tuple(getattr(self, name)[i] for i in indices) for name in _TEXT_COLUMNS}
        return ImageSet(
            **columns, labels=self.labels[rows], features=self.features.select_rows(rows)
        )

    def get_name(self, row: int) -> str:
        """Return the path of an image, or else its index."""
        return self.paths[row] or f"<image {row}>"

    def compute_hash(self) -> str:
        """Return a hash of the images' contents, in any order."""
        return hashlib.sha256("".join(sorted(self.content_hashes)).encode()).hexdigest()[:16]

    def get_state(self) -> ComponentState:
        """Return the state of the set. Lazy features are too large to save."""
        names = [name for name in self.features if not self.features.is_lazy(name)]
        tensors = {"labels": self.labels} | {name: self.features[name] for name in names}
        config = {name: list(getattr(self, name)) for name in _TEXT_COLUMNS}
        return ComponentState("image_set", config=config, tensors=tensors)

    @classmethod
    def from_state(cls, state: ComponentState) -> Self:
        """Rebuild the set, without its lazy features."""
        tensors = dict(state.tensors)
        labels = tensors.pop("labels")
        columns = {name: tuple(state.config[name]) for name in _TEXT_COLUMNS}
        return cls(**columns, labels=labels, features=Features(tensors, len(labels)))

    def attach_loaders(self, extractor: FeatureExtractor, names: Collection[str]) -> ImageSet:
        """Return the set with those of `names` that it lacks read from the cache or the files."""
        sources = [path or None for path in self.paths]
        loaders = {
            name: extractor.build_loader(sources, self.content_hashes, name)
            for name in names
            if name not in self.features
        }
        return replace(self, features=self.features | loaders)


def embed_image_set(
    extractor: FeatureExtractor,
    images: LabelledImages,
    feature_names: Collection[str],
    embedder: Embedder | None = None,
    *,
    absolute: bool = True,
) -> tuple[ImageSet, dict[str, str]]:
    """Return the readable `images`, and the cause for each image that was left out.

    Raises:
        PnpsError: No image is readable, or none of one class is.
    """
    features, content_hashes, failures = extractor.extract_features(
        images.sources, feature_names, embedder=embedder
    )
    # Absolute paths let `explain` find the files from any working directory.
    paths = [
        str(Path(x).absolute()) if absolute and x and not is_uri(x) else x for x in images.paths
    ]
    skipped = {paths[index] or f"<image {index}>": cause for index, cause in failures.items()}
    rows = [index for index in range(len(paths)) if index not in failures]
    labels: Sequence[int] = images.labels or [OUTLIER_LABEL] * len(paths)
    readable_labels = {labels[row] for row in rows}
    for (name, cause), index in zip(skipped.items(), failures, strict=False):
        if labels[index] not in readable_labels:
            subject = f"of the class {images.classes[labels[index]]!r} " if rows else ""
            raise PnpsError(
                f"None of the {labels.count(labels[index])} images {subject}can be read "
                f"({name}: {cause}). Replace or remove them."
            )
    image_set = ImageSet(
        tuple(paths[row] or "" for row in rows),
        content_hashes,
        tuple((images.groups and images.groups[row]) or "" for row in rows),
        torch.tensor([labels[row] for row in rows], dtype=torch.int64),
        features,
    )
    return image_set, dict(chain(images.skipped.items(), skipped.items()))
