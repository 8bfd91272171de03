"""Read in-memory collections. torch, pandas and `datasets` objects are recognised by class name."""

import io
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from pnps.errors import PnpsError
from pnps.images import rows
from pnps.images.decoding import ImageSource
from pnps.images.finding import find_images, has_image_suffix, is_directory
from pnps.images.limits import MAX_IMAGE_BYTES, UnreadableImageError, check_image_size
from pnps.images.records import Record, RecordSet

type Columns = tuple[str | None, str | None]  # The label and group columns that the caller names.

_IMAGE_TYPES = (str, os.PathLike, bytes, bytearray, memoryview, Image.Image)
# On 60 images from each of 9 tasks, the edges of the two most similar colour channels correlated
# at 0.62 or more, and those of the most similar two of three greyscale images at 0.32 or less.
_MIN_EDGE_CORRELATION = 0.45


@dataclass(frozen=True)
class LazySequence(Sequence[Any]):
    """Presents `load_item(index)` for each of `indices`, and stores no item."""

    load_item: Callable[[int], Any]
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LazySequence(self.load_item, self.indices[index])
        return self.load_item(self.indices[index])


@dataclass(frozen=True)
class UnreadableSource:
    """Replaces an image that failed to load, and raises the cause when it is decoded."""

    cause: str

    def __array__(self, *args: object, **kwargs: object) -> np.ndarray:
        raise UnreadableImageError(self.cause)


def iterate_images(images: Any) -> Iterator[ImageSource]:
    """Yield the single images in `images`, in order and in constant memory.

    Args:
        images: An image, a batch, a directory, a dataset, a DataFrame, (image, label) pairs, or an
            iterable of those. An element that is not a readable image is yielded too.

    Raises:
        PnpsError: The type of `images` is unsupported, or an array's shape is ambiguous.
    """
    records = _iterate_records(_unwrap_collection(images, (None, None))[0], (None, None))
    return (
        source
        for image, *_ in records
        for source in (find_images([image]) if get_path(image) and is_directory(image) else [image])
    )


def read_collection(data: Any, columns: Columns, label_count: int | None = None) -> RecordSet:
    """Return the records of `data`, without loading a dataset or an iterator into memory."""
    if getattr(data, "ndim", None) == 3 and len(data) == label_count != 1:
        data = list(data)  # One label per plane shows that this is a greyscale batch.
    items, class_names = _unwrap_collection(data, columns)
    result = RecordSet(f"The {type(data).__name__}", [], class_names=class_names)
    if _is_materialised(items):
        result.records = list(_iterate_records(items, columns))
    elif _is_map_style(items):
        for index in range(len(items)):
            result.records.append(_drop_pixels(_load_record(items, index, columns)))
        result.load_image = lambda index: _copy_image(_load_record(items, index, columns).image)
    else:
        result.records, result.load_image = _spool_records(_iterate_records(items, columns))
    return result


def get_path(image: object) -> str | None:
    """Return the path of `image`, or None if it is in memory."""
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None


def _has_base(value: object, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(value).__mro__)


def _is_image(value: Any) -> bool:
    if isinstance(value, Mapping):
        return value.keys() == {"bytes", "path"}  # This is how `datasets` stores an image.
    if hasattr(value, "ndim") and not isinstance(value, memoryview):
        return value.ndim in (2, 3) and not _has_base(value, "DataFrame") and not _has_text(value)
    return isinstance(value, _IMAGE_TYPES) or hasattr(value, "read")


def _has_text(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "OU"


def _is_materialised(items: object) -> bool:
    return isinstance(items, list | tuple) or hasattr(items, "ndim")


def _is_map_style(items: object) -> bool:
    """Return whether `items` loads each item on demand, by index."""
    if _is_materialised(items) or _has_base(items, "IterableDataset"):
        return False
    is_indexed = isinstance(items, Sequence) or _has_base(items, "Dataset")
    has_methods = hasattr(items, "__getitem__") and hasattr(items, "__len__")
    return has_methods and (is_indexed or not isinstance(items, Iterable))


def _is_collection(value: Any) -> bool:
    if isinstance(value, Mapping) or getattr(value, "ndim", None) == 0 or _is_image(value):
        return False
    return isinstance(value, Iterable) or _is_map_style(value) or _has_base(value, "DataFrame")


def _unwrap_collection(data: Any, columns: Columns) -> tuple[Any, Sequence[str]]:
    """Return a collection of the items in `data`, and its names for integer labels."""
    if _is_image(data):
        _reject_greyscale_batch(data)
        return [data], ()
    if not _is_collection(data):
        raise PnpsError(
            f"Cannot read images from a value of type {type(data).__name__}. Expected a path, "
            "bytes, a binary file, a PIL image, a NumPy array, a tensor, a DataFrame, one split of "
            "a Hugging Face or torch dataset, or an iterable of images or (image, label) pairs."
        )
    if _has_base(data, "DataFrame"):
        items = data.to_dicts() if hasattr(data, "to_dicts") else data.to_dict("records")
        return LazySequence(items.__getitem__, range(len(items))), ()
    if _has_base(data, "ImageFolder"):
        return data.samples, data.classes
    if _has_base(data, "Subset"):
        items, names = _unwrap_collection(data.dataset, columns)
        return LazySequence(lambda index: items[int(index)], data.indices), names
    if hasattr(data, "cast_column") and (features := data.features):
        image_keys = tuple(key for key in features if _has_base(features[key], "Image"))
        for key in image_keys if _is_map_style(data) else ():
            # Encoded bytes give the same result as the file, and labels are read without decoding.
            data = data.with_format(None).cast_column(key, type(features[key])(decode=False))
        label_key = _find_keys(tuple(features), image_keys, columns)[1]
        return data, getattr(features.get(label_key), "names", ())
    names = () if getattr(data, "target_transform", None) else getattr(data, "classes", ())
    return data.tolist() if _has_text(data) else data, names if isinstance(names, list) else ()


def _reject_greyscale_batch(array: Any) -> None:
    """Raise if the planes of a (3 or 4, H, W) array are unrelated images, not colour channels."""
    if getattr(array, "ndim", None) != 3 or len(array) not in (3, 4) or min(array.shape[1:]) < 16:
        return
    planes = array[:3, :: 1 + array.shape[1] // 256, :: 1 + array.shape[2] // 256]
    planes = np.array(planes.tolist(), float)
    with np.errstate(all="ignore"):
        edges = np.abs(np.diff(planes, axis=1))[:, :, 1:] + np.abs(np.diff(planes))[:, 1:]
        correlations = np.corrcoef(edges.reshape(3, -1))[np.triu_indices(3, 1)]
        # Noise has uncorrelated planes too, but shows no picture.
        is_picture = edges.std(axis=(1, 2)).round(6).min() > 0 and edges.mean() < 1.5 * planes.std()
    if is_picture and correlations.max() < _MIN_EDGE_CORRELATION:
        raise PnpsError(
            f"An array of shape {tuple(array.shape)} with unrelated planes is ambiguous. Pass "
            "list(array) for a batch of greyscale images, or [array] for one channels-first image."
        )


def _iterate_records(items: Any, columns: Columns, copy: bool = False) -> Iterator[Record]:
    copy = copy or not _is_materialised(items)
    if _is_map_style(items):
        records = (_load_record(items, index, columns) for index in range(len(items)))
    else:
        records = (_parse_item(item, columns, type(items) is not list) for item in items)
    for record in records:
        if getattr(record.image, "ndim", None) == 4:  # A DataLoader yields batches.
            for index, image in enumerate(record.image):
                fields = (x[index] if _is_collection(x) else x for x in list[Any](record)[1:])
                yield Record._make((_copy_image(image) if copy else image, *fields))
        elif _is_collection(record.image) and not _is_number_list(record.image):
            yield from _iterate_records(_unwrap_collection(record.image, columns)[0], columns, copy)
        elif copy or hasattr(record.image, "read") or isinstance(record.image, bytearray):
            yield record._replace(image=_copy_image(record.image))
        else:
            yield record


def _is_number_list(value: Any) -> bool:
    """Return whether `value` is empty or holds numbers, and so is one invalid image, not many."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if getattr(value, "ndim", None) == 1 and hasattr(value, "dtype"):
        return getattr(value.dtype, "kind", "f") not in "OU"
    return isinstance(value, int | float | list)


def _load_record(dataset: Any, index: int, columns: Columns) -> Record:
    try:
        return _parse_item(dataset[index], columns, True)
    except OSError as error:
        return Record(UnreadableSource(str(error)))


def _parse_item(item: Any, columns: Columns, needs_image_column: bool) -> Record:
    """Return the record of an image, an (image, label) pair or a row."""
    record = Record(item)
    if isinstance(item, Mapping) and not _is_image(item):
        image_keys = tuple(key for key, x in item.items() if _is_image(x) and not get_path(x))
        keys = _find_keys(tuple(item), image_keys, columns)
        if keys[0] is not None:
            record = Record(*map(item.get, keys))
        elif needs_image_column:
            raise PnpsError(f"There is no image column in {list(item)}. Name one image or path.")
    elif isinstance(item, list | tuple) and len(item) > 1 and _is_pair(item[0], item[1]):
        record = Record(item[0], item[1])
    if isinstance(record.image, Mapping) and _is_image(record.image):
        return record._replace(image=record.image["bytes"] or record.image["path"])
    return record


def _is_pair(image: Any, label: Any) -> bool:
    if not (_is_image(image) or getattr(image, "ndim", None) == 4):
        return False
    if isinstance(label, str) and (path := get_path(image)):
        return not has_image_suffix(label) and (
            has_image_suffix(path) or not os.path.lexists(label)
        )
    return isinstance(label, str) or not _is_image(label) or getattr(image, "ndim", None) == 4


@lru_cache(maxsize=64)
def _find_keys(keys: tuple[Any, ...], image_keys: tuple[Any, ...], columns: Columns) -> list[Any]:
    """Return the keys of a row's image, label, group and split. A missing key is None."""

    def find_key(candidates: tuple[Any, ...], names: Sequence[str], name: str | None = None) -> Any:
        if name is not None and name not in keys:
            raise PnpsError(f"The data has no column {name!r}. Pass one of {list(keys)}.")
        index = None if name else rows.find_column(candidates, names, "The data")
        return name if index is None else candidates[index]

    image_key = find_key(image_keys or keys, rows.PATH_COLUMNS)
    return [
        next(iter(image_keys), None) if image_key is None else image_key,
        find_key(keys, rows.LABEL_COLUMNS, columns[0]),
        find_key(keys, rows.GROUP_COLUMNS, columns[1]),
        find_key(keys, rows.SPLIT_COLUMNS),
    ]


def _copy_image(image: Any) -> Any:
    """Return a snapshot of `image` that stays valid after an iterator reuses or closes it."""
    try:
        if isinstance(image, Image.Image):
            check_image_size(*image.size)
            # Pillow truncates 16-bit colour when it loads these formats, so keep the file's bytes.
            is_unloaded = image.format in ("PNG", "TIFF", "PPM") and getattr(image, "tile", None)
            if not is_unloaded or getattr(image, "is_animated", False):
                return image.copy()
            image = vars(image)["fp"]
        if isinstance(image, io.TextIOBase):
            return UnreadableSource("the file is open in text mode; open it with mode='rb'")
        if hasattr(image, "read"):
            if hasattr(image, "seekable") and image.seekable():
                image.seek(0)
            return image.read(MAX_IMAGE_BYTES + 1)
    except Exception as error:  # Pillow raises many exception types for a damaged file.
        return UnreadableSource(str(error) or type(error).__name__)
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if hasattr(image, "detach"):
        return image.detach().cpu().clone()
    return image.copy() if isinstance(image, np.ndarray) else image


def _spool_records(records: Iterable[Record]) -> tuple[list[Record], Callable[[int], Any]]:
    """Write the images to an unnamed temporary file, and return a function that reads one back."""
    file, lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
    offsets: list[int] = []
    result: list[Record] = []

    def load_image(index: int) -> Any:
        with lock:
            file.seek(offsets[index])
            return pickle.load(file)  # Only this process has written the file.

    weakref.finalize(load_image, file.close)
    for record in records:
        offsets.append(file.tell())
        try:
            pickle.dump(get_path(record.image) or record.image, file)
            file.flush()
        except (OSError, pickle.PicklingError, TypeError) as error:
            raise PnpsError(
                f"Cannot buffer image {len(result)} in {tempfile.gettempdir()}: {error}. "
                "Set TMPDIR to a larger disk, or pass a list or a dataset with random access."
            ) from error
        result.append(_drop_pixels(record))
    return result, load_image


def _drop_pixels(record: Record) -> Record:
    image = record.image if isinstance(record.image, UnreadableSource) else get_path(record.image)
    # A dataset may reuse the array that holds a label, too.
    fields = (x.tolist() if hasattr(x, "tolist") else x for x in list[Any](record)[1:])
    return Record._make((image, *fields))
