"""Decode any image source to upright sRGB."""

import io
import math
import os
from typing import Any, Protocol

import numpy as np
from PIL import Image

from pnps.images.arrays import check_array_range, read_array
from pnps.images.colour import convert_to_srgb, normalise_mode
from pnps.images.files import read_bytes
from pnps.images.formats import get_orientation, open_image, translate_decoder_errors
from pnps.images.limits import UnreadableImageError, check_bytes, check_image_size
from pnps.images.readers import read_special_file, wrap_samples
from pnps.images.samples import PixelRanges, Samples, convert_to_8_bits


class _Tensor(Protocol):
    def detach(self) -> Any: ...


type ImageSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | _Tensor

_DEFAULT_RANGES = PixelRanges()
# Early downscaling keeps this many pixels per final pixel along each side. At 1.5, a 12-megapixel
# JPEG for a 224-pixel encoder still gets the decoder's cheapest scale, 1/8.
_REDUCING_GAP = 1.5
# By EXIF orientation, 2 to 8. The numbers are the values of `Image.Transpose`.
_TRANSPOSES = dict(enumerate(map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), start=2))


def decode_image(
    source: ImageSource, *, size: int | None = None, ranges: PixelRanges = _DEFAULT_RANGES
) -> Image.Image:
    """Return `source` as a new, upright sRGB image, or raise `UnreadableImageError`.

    `size` is the side length that the caller will resize to, so a larger image may be downscaled.
    """
    source = read_bytes(source) if isinstance(source, str | os.PathLike) else source
    with translate_decoder_errors():
        opened, extent = open_source(source), None
        if isinstance(opened, Samples):
            if opened.white is None and opened.is_array:
                check_array_range(opened, ranges)
            image = convert_to_8_bits(opened, ranges)
            profile, orientation = opened.profile, opened.orientation
        else:
            image, profile = opened, opened.info.get("icc_profile")
            if image is not source and image.format == "JPEG":
                factor = _compute_reduction_factor(image, size)
                draft = image.draft(None, (image.width // factor, image.height // factor))
                extent = draft[1][2:] if draft else None
            image.load()  # Loading a TIFF applies its orientation and removes the tag.
            orientation = get_orientation(image)
        image = convert_to_srgb(_reduce_image(normalise_mode(image), size, extent), profile)
        return image.transpose(_TRANSPOSES[orientation]) if orientation in _TRANSPOSES else image


def copy_source(source: Any, ranges: PixelRanges) -> ImageSource | UnreadableImageError:
    """Return a source that stays valid if an iterator reuses or closes `source`, or its error."""
    if isinstance(source, str | os.PathLike):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if source is None:
        return UnreadableImageError("the image is missing")
    try:
        image = decode_image(source, ranges=ranges)
    except UnreadableImageError as error:
        return error.with_traceback(None)
    image.info = {}  # The orientation and the colour profile must not be applied twice.
    return image


def read_image_size(source: ImageSource, ranges: PixelRanges) -> tuple[int, int] | None:
    """Return the upright (width, height) of `source`, or None if it is unreadable."""
    try:
        return decode_image(source, ranges=ranges).size
    except UnreadableImageError:
        return None


def open_source(source: object) -> Image.Image | Samples:
    """Return an in-memory source as a lazily decoded 8-bit image, or as its stored samples."""
    if isinstance(source, bytes | bytearray | memoryview):
        check_bytes(len(source))
        return read_special_file(io.BytesIO(data := bytes(source))) or open_image(data)
    if not isinstance(source, Image.Image):
        return read_array(source)
    check_image_size(*source.size)
    # Until Pillow loads a file, the bits and channels that it would lose can still be read.
    if (stream := getattr(source, "fp", None)) and getattr(source, "tile", 0) and not source.tell():
        position = stream.tell()
        try:
            if opened := read_special_file(stream):
                return opened
        finally:
            stream.seek(position)
    if source.mode != "F" and not source.mode.startswith("I"):
        return source
    values = np.asarray(source)
    if (transparent_value := source.info.get("transparency")) is not None:
        values = np.dstack([values, (values != transparent_value) * np.uint16(65535)])
    return wrap_samples(values, None, source)


def _compute_reduction_factor(image: Image.Image, size: int | None) -> int:
    return max(1, int(min(image.size) / (_REDUCING_GAP * size))) if size else 1


def _reduce_image(
    image: Image.Image, size: int | None, extent: tuple[float, float] | None
) -> Image.Image:
    """Average blocks of pixels. `extent` is the fractional size of a JPEG decoded at a scale."""
    width, height = extent or image.size
    if (factor := _compute_reduction_factor(image, size)) > 1:
        image, width, height = image.reduce(factor), width / factor, height / factor
    if (width, height) == image.size:
        return image
    # The last row or column covers a partial block, which would shift the whole image.
    box = (0, 0, width, height)
    return image.resize((math.ceil(width), math.ceil(height)), Image.Resampling.BICUBIC, box)
