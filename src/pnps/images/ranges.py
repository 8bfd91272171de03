"""Infer the black and white levels of 16-bit and float images from the training set."""

import math
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from pnps.images.decoding import ImageSource, open_source
from pnps.images.files import open_file
from pnps.images.formats import translate_decoder_errors
from pnps.images.limits import UnreadableImageError
from pnps.images.readers import read_special_file
from pnps.images.samples import OVERSHOOT, PixelRanges, Samples

_WHITE_LEVELS = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
_MAX_OPENED_IMAGES, _MAX_DECODED_IMAGES = 4096, 256


def infer_pixel_ranges(sources: Iterable[ImageSource]) -> PixelRanges:
    """Return the smallest conventional ranges that cover a seeded sample of `sources`.

    Unreadable images are skipped. Normalised float arrays raise `UnreadableImageError`.
    """
    rng = random.Random(0)
    if isinstance(sources, Sequence):
        indices = rng.sample(range(len(sources)), min(len(sources), _MAX_OPENED_IMAGES))
        rows = list(islice(_measure_images(sources[i] for i in indices), _MAX_DECODED_IMAGES))
    else:  # The length is unknown, and an iterator may reuse its object: sample as it advances.
        sample = (s for i, s in enumerate(sources) if rng.random() * i < _MAX_DECODED_IMAGES)
        rows = list(_measure_images(sample))
    low, high = _combine_ranges([row[2:] for row in rows if row[0] != "f"])
    white = next((level for level in _WHITE_LEVELS if high <= level), int(high)) if high else 65535
    black = int(low) if low < -OVERSHOOT * white else 0
    low, high = _combine_ranges([row[2:] for row in rows if row[0] == "f"])
    # A conventional level applies if the peak is within a factor of 4 of it (of 16, for 1).
    levels = (level for level in _WHITE_LEVELS if level / 4 <= high <= level * (1 + OVERSHOOT))
    is_unit_range = high == 0 or 1 / 16 <= high <= 1 + OVERSHOOT
    float_white = 1.0 if is_unit_range else float(next(levels, _round_up(high)))
    float_black = -_round_up(-low) if low < -OVERSHOOT * float_white else 0.0
    if float_black and any(row[:2] == ("f", True) for row in rows):
        raise UnreadableImageError(f"arrays from {low:g} to {high:g} look normalised; pass uint8")
    return PixelRanges(white, float_white, black, float_black)


def _measure_images(sources: Iterable[ImageSource]) -> Iterator[tuple[str, bool, float, float]]:
    """Yield (dtype kind, is_array, minimum, maximum) for each image with no declared range."""
    for source in sources:
        with suppress(UnreadableImageError), translate_decoder_errors():
            if isinstance(source, str | os.PathLike):
                with open_file(source) as stream:
                    opened = read_special_file(stream)
            else:
                opened = open_source(source)
            if isinstance(opened, Samples) and opened.white is None:
                yield opened.values.dtype.kind, opened.is_array, *opened.compute_robust_range()


def _combine_ranges(ranges: list[tuple[float, float]]) -> tuple[float, float]:
    """Return the union of `ranges`, without rare images that are on a much larger scale."""
    extremes = np.array([pair for pair in ranges if any(pair)] or [(0, 0)])
    spans = extremes[:, 1] - extremes[:, 0]
    extremes = extremes[spans <= 8 * np.quantile(spans, 0.95, method="higher")]
    return float(extremes.min()), float(extremes.max())


def _round_up(value: float) -> float:
    """Round up to two significant digits, so that one pixel rarely changes a level."""
    exponent = math.floor(math.log10(value)) - 1
    return float(f"{math.ceil(value / 10**exponent - 0.01)}e{exponent}")
