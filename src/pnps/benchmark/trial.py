"""The interface of a method: a function from a `Trial` to class logits and OOD scores."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from pnps.benchmark.options import Options
from pnps.benchmark.store import JobStore
from pnps.benchmark.task import select_images
from pnps.encoders import FeatureExtractor, VisionLanguageEncoder, compute_digest
from pnps.errors import PnpsError
from pnps.features import FeatureLoader
from pnps.images import LabelledImages
from pnps.prompts import Descriptions, build_plain_prompts, describe_classes

type Scores = tuple[Tensor, Tensor]
"""The (n, C) class logits and (n,) OOD scores of `trial.images`. Higher is more likely OOD."""


@dataclass(frozen=True)
class Embeddings:
    """The (n, d) unit `vectors` of n images, and their patches on demand."""

    vectors: Tensor
    _load_patches: FeatureLoader

    def __len__(self) -> int:
        return len(self.vectors)

    def patches(self, rows: Any) -> Tensor:
        """Return (b, M, d) float32 patches. `rows` is a list, array, tensor, mask or slice."""
        rows = rows if isinstance(rows, slice) else torch.as_tensor(rows).cpu()
        return self._load_patches(torch.arange(len(self))[rows].reshape(-1)).float()


class Split:
    """The readable ones of `images`, embedded. The test split's classes are its sets."""

    def __init__(self, extractor: FeatureExtractor, images: LabelledImages) -> None:
        features, hashes, failures = extractor.extract_features(
            images.sources, ["backbone.embedding"]
        )
        self.rows = [row for row in range(len(images.labels)) if row not in failures]
        self.images, self.vectors = select_images(images, self.rows), features["backbone.embedding"]
        self.paths = tuple(map(str, self.images.paths))
        self.skipped = images.skipped | {str(images.paths[i]): x for i, x in failures.items()}
        for label in set(range(len(images.classes))) - set(self.images.labels):
            cause = next((f" ({x})" for i, x in failures.items() if images.labels[i] == label), "")
            raise PnpsError(f"{images.classes[label]!r} has no readable image{cause}. Add some.")
        self.load_patches = extractor.build_loader(self.paths, hashes, "backbone.patches")
        self.data_hash = compute_digest(
            *hashes, repr((self.images.labels, images.classes, self.images.groups))
        ).hex()
        # The vectors identify the encoder, its engine and the pixel ranges.
        self.key = compute_digest(self.data_hash, self.vectors.numpy().tobytes())


@dataclass(frozen=True, eq=False)
class Trial:
    """One task under one seed. Each run gets its own copy of every tensor and of the backbone."""

    options: Options
    shared_extractor: FeatureExtractor
    _training: Split
    _testing: Split
    _store: JobStore

    @cached_property
    def train(self) -> Embeddings:
        """The training images."""
        return Embeddings(self._training.vectors.clone(), self._training.load_patches)

    @cached_property
    def images(self) -> Embeddings:
        """The images to score: the known test images and the OOD sets, together."""
        return Embeddings(self._testing.vectors.clone(), self._testing.load_patches)

    @cached_property
    def labels(self) -> Tensor:
        """The index in `classes` of each training image."""
        return torch.tensor(self._training.images.labels)

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the logits."""
        return self._training.images.classes

    @property
    def train_files(self) -> LabelledImages:
        """The paths, labels and groups of `train`."""
        return copy.deepcopy(self._training.images)

    @property
    def image_files(self) -> tuple[str, ...]:
        """The paths of `images`."""
        return self._testing.paths

    @property
    def seed(self) -> int:
        """The seed of Python's, NumPy's and torch's global generators."""
        return self.options.fit.seed

    @cached_property
    def backbone(self) -> Any:
        """The `Encoder`."""
        encoder: Any = copy.copy(self.shared_extractor.encoders["backbone"])
        encoder.text_device = self.shared_extractor.device
        return encoder

    @cached_property
    def descriptions(self) -> Descriptions:
        """Each class's words. This raises `PnpsError` if the backbone has no text tower."""
        if not isinstance(self.backbone, VisionLanguageEncoder):
            raise PnpsError(f"{self.options.fit.backbone} has no text tower. Use CLIP or SigLIP.")
        arguments = self.classes, self.backbone.encode_texts, self.options.fit.prompts
        return describe_classes(*arguments, given=self.options.descriptions, require_features=False)

    @property
    def texts(self) -> Tensor:
        """The (C, d) embeddings of "a photo of a {class}"."""
        prompts = build_plain_prompts(self.descriptions)
        return self.backbone.encode_texts(prompts)

    @cached_property
    def scale(self) -> float:
        """The backbone's logit scale, where the papers write CLIP's 100."""
        return self.options.baselines.scale or float(
            self.run_stage("scale", lambda: (torch.tensor(self.backbone.logit_scale),))[0]
        )

    def compute_key(self, name: str, option_names: Collection[str], is_seeded: bool) -> bytes:
        """Return the cache key of a job that depends on the fields `option_names` of `options`."""
        options = self.options.model_dump_json(include=set(option_names))
        header = f"{name} {version('pnps')} {self.options.fit.precision} {is_seeded and self.seed}"
        return compute_digest(header, options, self._training.key, self._testing.key)

    def run_stage(
        self, name: str, job: Callable[[], tuple[Tensor, ...]], *option_names: str
    ) -> list[Tensor]:
        """Run a `job` that methods share only once. One that reads options also reads the seed."""
        key = self.compute_key(f"stage {name}", option_names, bool(option_names))
        return self._store.run_job(key, self.seed, job)[:-1]


@dataclass(frozen=True)
class Method:
    """A scoring function, and what its result depends on besides the images and the engine."""

    name: str
    function: Callable[[Trial], Scores]
    option_names: tuple[str, ...] = tuple(Options.model_fields)
    is_seeded: bool = True
    format_note: Callable[[Trial], str] = lambda _: ""
    """States how the method differs from the published one."""
    estimate_seconds: Callable[[Trial], float] | None = None
    """Set only for a method that needs gradients through a tower."""
    revision: str = ""
    """Identifies code from outside this package."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The method's changes to `Options.fit`."""
