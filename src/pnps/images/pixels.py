"""Resize a decoded image to an encoder's input, without torch."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

type Preprocessing = Mapping[str, Any]
"""The JSON description of a resize, as `build_preprocessing` returns it."""

# Above this aspect ratio only the cropped region is resized, to bound the memory.
_MAX_ASPECT_RATIO = 32


def build_preprocessing(
    size: int, crop: bool, resample: int, resize_size: int | None = None, round_offset: bool = False
) -> dict[str, Any]:
    """Return the arguments of `resize_to_array` as JSON values, omitting the defaults."""
    return {
        "size": size,
        "resize": "short_side_then_centre_crop" if crop else "squash",
        "resample": Image.Resampling(resample).name.lower(),
        **({} if resize_size in (None, size) else {"resize_size": resize_size}),
        **({"round_offset": True} if round_offset else {}),
    }


def apply_preprocessing(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """Return the (size, size, 3) uint8 array that `preprocessing` makes of an RGB `image`."""
    return resize_to_array(
        image,
        preprocessing["size"],
        preprocessing["resize"] != "squash",
        Image.Resampling[preprocessing["resample"].upper()],
        preprocessing.get("resize_size"),
        preprocessing.get("round_offset", False),
    )


def compute_decode_size(preprocessings: Iterable[Preprocessing]) -> int:
    """Return the `size` for `decode_image` when one decoded image serves all `preprocessings`."""
    # `decode_image` keeps 1.5 times `size`, which covers the usual margin around a crop.
    return max(max(item["size"], item.get("resize_size", 0) * 2 // 3) for item in preprocessings)


def resize_to_array(
    image: Image.Image,
    size: int,
    crop: bool,
    resample: int,
    resize_size: int | None = None,
    round_offset: bool = False,
) -> np.ndarray:
    """Resize an RGB `image`, and return its central (size, size, 3) uint8 array.

    With `crop`, the short side is resized to `resize_size` (default: `size`); without it, both
    sides are. `resample` is a Pillow filter. An odd margin is halved by rounding down, as in
    `transformers`, or with `round_offset` by rounding to even, as in torchvision.
    """
    resize_size = resize_size or size
    width, height = (
        int(resize_size * side / min(image.size)) if crop else resize_size for side in image.size
    )
    left, top = ((round if round_offset else int)((side - size) / 2) for side in (width, height))
    if max(width, height) <= _MAX_ASPECT_RATIO * resize_size:
        resized = image.resize((width, height), resample)
        return np.array(resized.crop((left, top, left + size, top + size)))
    x_scale, y_scale = image.width / width, image.height / height
    box = (
        left * x_scale,
        top * y_scale,
        min((left + size) * x_scale, image.width),
        min((top + size) * y_scale, image.height),
    )
    return np.array(image.resize((size, size), resample, box))
