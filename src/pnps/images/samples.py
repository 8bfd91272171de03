"""Stored sample values of any dtype, and their conversion to 8 bits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from pnps.images.limits import UnreadableImageError

OVERSHOOT = 0.1  # Resampling and sharpening exceed the range by up to this fraction of it.
_CHUNK_PIXELS = 1 << 20  # Scaling in chunks avoids a float64 copy of the whole image.
_MAX_SAMPLED_PIXELS = 1 << 15
_OUTLIER_FRACTION = 0.001
_FILL_VALUES = (-9999, -99999, -32767, -32768)  # Conventional for no-data, and often untagged.


@dataclass(frozen=True)
class PixelRanges:
    """The black and white levels of float images, and of integer images of 16 bits or more."""

    integer_white: int = 65535
    float_white: float = 1.0
    integer_black: int = 0
    float_black: float = 0.0

    def get_levels(self, dtype: np.dtype) -> tuple[float, float]:
        """Return the black and white levels for `dtype`."""
        if dtype.kind == "f":
            return self.float_black, self.float_white
        return self.integer_black, min(self.integer_white, np.iinfo(dtype).max)


@dataclass(frozen=True)
class Samples:
    """An image's stored values, with the metadata that interprets them."""

    values: np.ndarray  # (height, width, channels)
    mode: str  # Pillow's name for the channels: L, LA, La, RGB, RGBA, RGBa or CMYK
    white: int | None = None  # Set if the format or dtype defines the white level.
    inverted: bool = False  # Zero is white.
    profile: bytes | None = None
    orientation: int = 1
    no_data: float = np.nan  # The value that marks a missing pixel.
    is_array: bool = False  # The source is an array or tensor, not a file.

    @classmethod
    def from_array(cls, array: np.ndarray, white: int | None, **fields: Any) -> Samples:
        """Wrap a channels-last L, LA, RGB or RGBA array."""
        values = np.atleast_3d(array)
        return cls(values, ("L", "LA", "RGB", "RGBA")[values.shape[2] - 1], white, **fields)

    def sample_valid_values(self) -> np.ndarray:
        """Return a grid sample of the colour values that are visible, finite and not no-data."""
        step = 1 + int((self.values[..., 0].size / _MAX_SAMPLED_PIXELS) ** 0.5)
        grid = self.values[::step, ::step]
        grid = grid[grid[..., -1] > 0, :-1] if self.mode[-1] in "Aa" else grid.ravel()
        values = grid[grid != self.no_data].astype(float)
        return values[(np.abs(values) < 1e20) & ~np.isin(values, _FILL_VALUES)]

    def compute_robust_range(self) -> tuple[float, float]:
        """Return the minimum and maximum, extended to zero, without no-data and hot pixels."""
        values = self.sample_valid_values()
        values = np.sort(values[values != 0])  # A zero background would make sparse data outliers.
        values = values if values.size else np.zeros(1)
        # A minority at one value far above all others is an untagged fill, such as 65535.
        end = np.searchsorted(values, values[-1])
        if end > values.size / 2 and values[-1] > 4 * values[end - 1] > 0:
            values = values[:end]
        trim = min(max(len(self.mode), int(_OUTLIER_FRACTION * values.size)), values.size // 2)
        return min(0.0, float(values[trim])), max(0.0, float(values[-1 - trim]))


def convert_to_8_bits(samples: Samples, ranges: PixelRanges) -> Image.Image:
    """Scale by the file's declared range or by `ranges`, and never by the image's own values."""
    values, count = samples.values, len(samples.mode.rstrip("Aa"))
    if values.dtype == np.uint8 and samples.white == 255 and not samples.inverted:
        return Image.frombytes(samples.mode, values.shape[1::-1], values.tobytes())
    black, white = (0, samples.white) if samples.white else ranges.get_levels(values.dtype)
    _check_range(samples.sample_valid_values(), black, white)
    result = np.empty(values.shape, np.uint8)
    _scale_values(values[..., :count], black, white, result[..., :count])
    if samples.inverted:
        result[..., :count] ^= 255
    result[values == samples.no_data] = 0
    if (alpha := values[..., count:]).size:
        # With 12-bit colour in 16-bit samples, writers store opaque as 4095 or as 65535.
        low, high = sorted((white, PixelRanges().get_levels(values.dtype)[1]))
        _scale_values(alpha, 0, low if alpha.max() <= low else high, result[..., count:])
    return Image.frombytes(samples.mode, values.shape[1::-1], result.data)


def _scale_values(values: np.ndarray, black: float, white: float, out: np.ndarray) -> None:
    row_count = max(1, _CHUNK_PIXELS // values.shape[1])
    for top in range(0, len(values), row_count):
        chunk = np.clip(values[top : top + row_count].astype(np.float64), black, white) - black
        out[top : top + row_count] = np.nan_to_num(np.rint(chunk * (255 / (white - black))))


def _check_range(values: np.ndarray, black: float, white: float) -> None:
    """Reject an image that would mostly clip, since it has another range. Highlights may clip."""
    margin = OVERSHOOT * (white - black)
    # Noise is rarely far below black, so a smaller fraction indicates a signed range.
    above, below = np.sum(values > white + margin), np.sum(values < black - margin)
    if above > 0.5 * values.size or below > 0.1 * values.size:
        raise UnreadableImageError(
            f"values range from {values.min():g} to {values.max():g}, but black is {black:g} and "
            f"white is {white:g}; rescale the image, or fit on images with its range"
        )
