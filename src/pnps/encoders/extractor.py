"""The pipeline from image sources to features: reading, decoding, threads, batches and caching."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import batched, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from pnps.encoders.cache import Cache, compute_digest
from pnps.encoders.devices import Device, resolve_device
from pnps.encoders.engines import get_cached_tensors, select_engine
from pnps.encoders.feature_cache import FeatureCache, is_patch_feature
from pnps.encoders.workers import DEVICE_LOCK, map_in_order
from pnps.errors import PnpsError
from pnps.features import Encoder, FeatureLoader, Features
from pnps.images import ImageSource, PixelRanges, UnreadableImageError, decode_image, read_bytes
from pnps.images.decoding import copy_source
from pnps.images.pixels import compute_decode_size
from pnps.images.remote import prefetch_downloads
from pnps.progress import track_progress

GPU_BATCH_SIZE = 64
_MAX_PATCH_CACHE_FRACTION = 0.8


class ExtractionResult(NamedTuple):
    """The features and content hashes of the readable images, and the others' errors by index."""

    features: Features
    content_hashes: tuple[str, ...]
    failures: dict[int, str]


class EncodedImage(NamedTuple):
    """One image's features, by "ENCODER.kind", and the engine that computed them."""

    content_hash: str
    engine: str
    arrays: dict[str, np.ndarray]


type Embedder = Callable[
    [FeatureExtractor, Sequence[ImageSource], Sequence[str]],
    Iterable[EncodedImage | UnreadableImageError],
]
"""Returns what `FeatureExtractor.encode_sources` does, possibly computed on other machines."""


@dataclass
class _Item:
    """One image on its way through the pipeline. Dictionaries are keyed by encoder name."""

    source: Any
    path: str | None = None
    content_hash: str = ""
    pixels: dict[str, np.ndarray] = field(default_factory=dict)
    features: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    output: np.ndarray | UnreadableImageError | None = None


@dataclass(frozen=True)
class _Job:
    """The feature kinds of each encoder, and the function of them. Without one they are cached."""

    kinds: dict[str, list[str]]
    function: Callable[[Features], Tensor] | None = None
    cache_key: bytes | None = None


class FeatureExtractor:
    """Runs named encoders on image sources. Its features are named "ENCODER.kind"."""

    def __init__(
        self,
        encoders: Mapping[str, Encoder],
        pixel_ranges: PixelRanges | None = None,
        device: Device | str = "auto",
    ) -> None:
        self.encoders, self.pixel_ranges = dict(encoders), pixel_ranges or PixelRanges()
        self.device, self.cache = resolve_device(device), Cache()
        self.engine = f"{self.device} {select_engine('int8', self.device)}"
        self.batch_size = None if self.device == "cpu" else GPU_BATCH_SIZE
        """The images in a forward pass, halved when memory runs out. None means one a core."""
        for encoder in encoders.values():
            if hasattr(encoder, "text_device"):
                encoder.text_device = self.device

    def __reduce__(self) -> tuple[Any, ...]:
        return FeatureExtractor, (self.encoders, self.pixel_ranges, self.device)

    def extract_features(
        self,
        sources: Sequence[ImageSource],
        feature_names: Collection[str],
        *,
        embedder: Embedder | None = None,
    ) -> ExtractionResult:
        """Return `feature_names` of the readable `sources` on the CPU. Patches are lazy."""
        patch_names = [name for name in feature_names if is_patch_feature(name)]
        columns: dict[str, list[np.ndarray]] = {
            name: [] for name in feature_names if name not in patch_names
        }
        names = list(feature_names)
        if patch_names and not self._can_cache_patches(patch_names, len(sources)):
            names = list(columns)
        outcomes = (embedder or FeatureExtractor.encode_sources)(self, sources, names)
        indices, hashes, engines, failures = [], [], [], {}
        for index, outcome in enumerate(track_progress(outcomes, "Embedding images", len(sources))):
            if isinstance(outcome, UnreadableImageError):
                failures[index] = str(outcome)
                continue
            if embedder:
                self._cache_encoded_image(outcome)
            indices.append(index)
            hashes.append(outcome.content_hash)
            engines.append(outcome.engine)
            for name, column in columns.items():
                column.append(outcome.arrays[name])
        loaders = {
            name: partial(self._load_rows, sources, indices, hashes, engines, name)
            for name in patch_names
        }
        tensors = {
            name: torch.from_numpy(np.stack(column)).clone() if column else torch.empty(0, 0)
            for name, column in columns.items()
        }
        return ExtractionResult(Features(tensors, len(hashes)) | loaders, tuple(hashes), failures)

    def encode_sources(
        self, sources: Iterable[ImageSource], feature_names: Collection[str]
    ) -> Iterator[EncodedImage | UnreadableImageError]:
        """Yield at least `feature_names` for each source in order, through the cache."""
        for item in self._run_job(_Job(self._group_names(feature_names)), sources):
            if isinstance(item.output, UnreadableImageError):
                yield item.output
                continue
            arrays = {
                f"{encoder_name}.{kind}": tensor.numpy()
                for encoder_name, tensors in item.features.items()
                for kind, tensor in tensors.items()
            }
            yield EncodedImage(item.content_hash, self.engine, arrays)

    def is_cached(self, source: ImageSource, feature_names: Collection[str]) -> bool:
        """Return whether `source` is cached or cannot be opened, and so needs no encoder."""
        job = _Job(self._group_names(feature_names))
        item = self._prepare_item(job, self._create_item(source), decode=False)
        return item.output is not None or len(item.features) == len(job.kinds)

    def build_loader(
        self,
        sources: Sequence[ImageSource | None],
        content_hashes: Sequence[str],
        feature_name: str,
    ) -> FeatureLoader:
        """Return a loader that reads rows from the cache, or else encodes their `sources` again.

        A hash may be "". The loader raises `PnpsError` for a row whose source is missing or has
        changed, unless the cache has the row.
        """
        indices, engines = range(len(sources)), [self.engine] * len(sources)
        return partial(self._load_rows, sources, indices, content_hashes, engines, feature_name)

    def stream_outputs(
        self,
        sources: Iterable[ImageSource],
        feature_names: Collection[str],
        function: Callable[[Features], Tensor],
        cache_key: bytes | None = None,
    ) -> Iterator[tuple[str | None, np.ndarray | UnreadableImageError]]:
        """Yield each source's path and its float32 row of `function(batch)`, in order.

        `function` maps features on `device` to a (b, k) tensor. `cache_key` identifies it, and
        None disables the caching of rows. The path of an in-memory image is None.
        """
        kinds = self._group_names(feature_names)
        if cache_key is not None:
            encoder_keys = (self._feature_caches[name].key for name in kinds)
            cache_key = compute_digest(cache_key, self.engine, *encoder_keys)
        for item in self._run_job(_Job(kinds, function, cache_key), sources):
            assert item.output is not None
            yield item.path, item.output

    def load_pixels(self, source: ImageSource, encoder_name: str) -> np.ndarray:
        """Return the (size, size, 3) uint8 input of an encoder, or raise `UnreadableImageError`."""
        if isinstance((item := self._create_item(source)).output, UnreadableImageError):
            raise item.output
        return self.encoders[encoder_name].preprocess_image(self._decode_image(item.source))

    @cached_property
    def _decode_size(self) -> int:
        return compute_decode_size(item.get_preprocessing() for item in self.encoders.values())

    @cached_property
    def _feature_caches(self) -> dict[str, FeatureCache]:
        settings = f"{self.pixel_ranges} {self._decode_size}"
        return {
            name: FeatureCache(self.cache, item, settings) for name, item in self.encoders.items()
        }

    def _decode_image(self, source: ImageSource) -> Image:
        return decode_image(source, size=self._decode_size, ranges=self.pixel_ranges)

    def _group_names(self, feature_names: Iterable[str]) -> dict[str, list[str]]:
        """Return the kinds to compute by encoder. Small features cost little, so all are added."""
        kinds: dict[str, list[str]] = {}
        for name in sorted(set(feature_names)):
            encoder_name, _, kind = name.rpartition(".")
            available = getattr(self.encoders.get(encoder_name), "feature_names", ())
            if kind not in available:
                names = [
                    f"{k}.{v}" for k, item in self.encoders.items() for v in item.feature_names
                ]
                raise PnpsError(f"No encoder has the feature {name!r}. Choose from {names}.")
            kinds.setdefault(
                encoder_name, [item for item in available if not is_patch_feature(item)]
            )
            if is_patch_feature(kind):
                kinds[encoder_name].append(kind)
        return kinds

    def _can_cache_patches(self, patch_names: list[str], image_count: int) -> bool:
        def measure_bytes(encoder: Encoder, kinds: list[str]) -> dict[str, Tensor]:
            shape = (1, encoder.input_size, encoder.input_size, 3)
            with DEVICE_LOCK:
                pixels = torch.zeros(shape, dtype=torch.uint8, device=self.device)
                features = encoder.encode_images(pixels, kinds)
            return {"bytes": torch.tensor(sum(2 * features[kind].numel() for kind in kinds))}

        image_bytes = 0
        for name, kinds in self._group_names(patch_names).items():
            measure = partial(measure_bytes, self.encoders[name], kinds)
            key_parts = [self._feature_caches[name].key.hex(), *kinds]
            image_bytes += int(get_cached_tensors(key_parts, measure)["bytes"])
        return image_count * image_bytes < _MAX_PATCH_CACHE_FRACTION * self.cache.limit

    def _cache_encoded_image(self, image: EncodedImage) -> None:
        for name, kinds in self._group_names(image.arrays).items():
            tensors = {kind: torch.tensor(image.arrays[f"{name}.{kind}"]) for kind in kinds}
            self._feature_caches[name].put_features(image.content_hash, image.engine, tensors)

    def _load_rows(
        self,
        sources: Sequence[Any],
        source_indices: Sequence[int],
        content_hashes: Sequence[str],
        engines: Sequence[str],
        feature_name: str,
        rows: Tensor,
    ) -> Tensor:
        encoder_name, _, kind = feature_name.rpartition(".")
        cache, tensors = self._feature_caches[encoder_name], {}
        for row in rows.tolist():
            if cached := cache.get_features(content_hashes[row], engines[row], [kind]):
                tensors[row] = cached[kind]
        missing_rows = [row for row in dict.fromkeys(rows.tolist()) if row not in tensors]
        missing_sources = (sources[source_indices[row]] for row in missing_rows)
        items = self._run_job(_Job(self._group_names([feature_name])), missing_sources)
        for row, item in zip(missing_rows, items, strict=True):
            if item.output is not None or content_hashes[row] not in ("", item.content_hash):
                raise PnpsError(
                    f"The feature {feature_name} of {item.path or f'image {row}'} is not cached "
                    f"or computable ({item.output or 'its content has changed'}). "
                    "Restore the image, or fit again."
                )
            tensors[row] = item.features[encoder_name][kind]
        return torch.stack([tensors[row] for row in rows.tolist()]) if tensors else torch.empty(0)

    def _run_job(self, job: _Job, sources: Iterable[ImageSource]) -> Iterator[_Item]:
        # Items are created before the prefetch, which advances `sources`.
        pending = (self._create_item(source) for source in sources)
        items = _prefetch_items(pending)
        prepare_item = partial(self._prepare_item, job)
        if self.batch_size is None:
            batches = map_in_order(
                lambda item: self._finish_items(job, [prepare_item(item)]), items
            )
        else:
            prepared = map_in_order(prepare_item, items, prefetch_count=2 * self.batch_size)
            # One thread writes a batch to the cache while the other runs the next on the device.
            chunks = batched(prepared, self.batch_size, strict=False)
            batches = map_in_order(partial(self._finish_items, job), chunks, 2, prefetch_count=1)
        return chain.from_iterable(batches)

    def _create_item(self, source: Any) -> _Item:
        source = copy_source(source, self.pixel_ranges)
        if isinstance(source, UnreadableImageError):
            return _Item(None, output=source)
        return _Item(source, os.fspath(source) if isinstance(source, str | os.PathLike) else None)

    def _prepare_item(self, job: _Job, item: _Item, decode: bool = True) -> _Item:
        """Fill in the cached output, or else each encoder's cached features or input pixels."""
        content, item.source = item.source, None
        if item.output is not None:
            return item
        try:
            content = content if item.path is None else read_bytes(content)
            data = (
                content
                if isinstance(content, bytes)
                else f"{content.size}".encode() + content.tobytes()
            )
            item.content_hash = hashlib.sha256(data).hexdigest()
            if job.cache_key and (row := self.cache.get("results", _build_result_key(job, item))):
                item.output = np.frombuffer(row, np.float32).copy()
                return item
            for name, kinds in job.kinds.items():
                cache = self._feature_caches[name]
                if tensors := cache.get_features(item.content_hash, self.engine, kinds):
                    item.features[name] = tensors
            if decode and (names := [name for name in job.kinds if name not in item.features]):
                image = self._decode_image(content)
                item.pixels = {name: self.encoders[name].preprocess_image(image) for name in names}
        except UnreadableImageError as error:
            item.output = UnreadableImageError(str(error))  # A traceback would retain the image.
        return item

    def _finish_items(self, job: _Job, items: Sequence[_Item]) -> Sequence[_Item]:
        """Run the encoders and the function on the items that have no output, and cache them."""
        pending = [item for item in items if item.output is None]
        if pending and self.batch_size is None:
            self._process_batch(job, pending)
        elif pending:
            with DEVICE_LOCK:
                self._process_within_memory(job, pending)
        for item in pending:
            if job.function is None:
                for name in item.pixels:
                    cache = self._feature_caches[name]
                    cache.put_features(item.content_hash, self.engine, item.features[name])
            elif job.cache_key and isinstance(item.output, np.ndarray):
                self.cache.put("results", _build_result_key(job, item), item.output.tobytes())
            item.pixels = {}
        return items

    def _process_within_memory(self, job: _Job, items: list[_Item]) -> None:
        while items and self.batch_size:
            batch = items[: self.batch_size]
            try:
                self._process_batch(job, batch)
                items = items[len(batch) :]
                continue
            except RuntimeError as error:
                if "out of memory" not in str(error):  # MPS has no exception class for it.
                    raise
            # This is outside the handler, whose traceback retains the failed pass's tensors.
            with suppress(AttributeError):
                getattr(torch, self.device).empty_cache()
            if len(batch) == 1:
                raise PnpsError(
                    f"Out of memory on device={self.device!r} with batch_size=1. "
                    "Free GPU memory, or pass --device cpu."
                )
            self.batch_size = len(batch) // 2

    def _process_batch(self, job: _Job, items: list[_Item]) -> None:
        columns = {}
        for name, kinds in job.kinds.items():
            encoded: dict[str, Tensor] = {}
            if uncached := [item for item in items if name in item.pixels]:
                pixels = torch.from_numpy(np.stack([item.pixels[name] for item in uncached]))
                features = self.encoders[name].encode_images(pixels.to(self.device), kinds)
                # Patches are rounded as in the cache, so that a hit and a miss agree.
                encoded = {
                    kind: features[kind].half() if is_patch_feature(kind) else features[kind]
                    for kind in kinds
                }
            if job.function is None or len(uncached) < len(items):
                tensors = {kind: x if job.function else x.cpu() for kind, x in encoded.items()}
                for row, item in enumerate(uncached):
                    item.features[name] = {kind: tensor[row] for kind, tensor in tensors.items()}
            for kind in kinds if job.function else ():
                if len(uncached) < len(items):
                    rows = [item.features[name][kind].to(self.device) for item in items]
                    encoded[kind] = torch.stack(rows)
                columns[f"{name}.{kind}"] = encoded[kind].float()
        if job.function:
            outputs = job.function(Features(columns, len(items))).float().cpu().numpy()
            for item, output in zip(items, outputs, strict=True):
                item.output, item.features = output, {}


def _build_result_key(job: _Job, item: _Item) -> bytes:
    return compute_digest(job.cache_key or b"", item.content_hash)


def _prefetch_items(items: Iterable[_Item]) -> Iterator[_Item]:
    """Start the download of each item with a URI some items before it is needed."""
    sources = (item if item.path is None else item.source for item in items)
    for source in prefetch_downloads(sources, read_bytes):
        yield source if isinstance(source, _Item) else _Item(source, os.fspath(source))
