"""Translate the image processor settings of `transformers` into ours."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pnps.images.pixels import Preprocessing, build_preprocessing

# 160 pixels for 224, which costs SigLIP 0.2 AUROC. At 144 pixels the cost is 1.4.
FAST_SIZE_FRACTION = 10 / 14
# ConvNeXt's processor, which ResNet shares, squashes instead of cropping from this size up.
_MIN_UNCROPPED_SIZE = 384


def parse_resize(processor_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the preprocessing of a processor, or raise `ValueError` if it is not square."""
    size, resample = processor_config["size"], processor_config["resample"]
    has_crop = bool(processor_config.get("do_center_crop"))
    keeps_aspect = has_crop if isinstance(size, int) else bool(size.get("shortest_edge"))
    resize_size = get_square_side(size)
    if crop_fraction := processor_config.get("crop_pct"):
        if has_crop or resize_size < _MIN_UNCROPPED_SIZE:
            uncropped_size = int(resize_size / crop_fraction)
            crop_size = get_square_side(processor_config["crop_size"]) if has_crop else resize_size
            return build_preprocessing(crop_size, True, resample, uncropped_size)
        keeps_aspect = False
    crop_size = get_square_side(processor_config["crop_size"]) if has_crop else resize_size
    if crop_size > resize_size or (keeps_aspect and not has_crop):
        raise ValueError(f"its processor pads images or has no fixed output size: size={size}")
    return build_preprocessing(crop_size, keeps_aspect, resample, resize_size)


def parse_normalization(processor_config: Mapping[str, Any]) -> dict[str, list[float]]:
    """Return the `mean` and `std` that a processor applies, for pixels from 0 to 1."""
    rescales = processor_config.get("do_rescale", True)
    scale = 255 * (processor_config.get("rescale_factor", 1 / 255) if rescales else 1)
    normalizes = processor_config.get("do_normalize", True)
    mean, std = (
        (processor_config[key] for key in ("image_mean", "image_std")) if normalizes else (0, 1)
    )
    return {
        "mean": (np.broadcast_to(mean, 3) / scale).tolist(),
        "std": (np.broadcast_to(std, 3) / scale).tolist(),
    }


def scale_preprocessing(preprocessing: Preprocessing, size: int) -> dict[str, Any]:
    """Return `preprocessing` with the output side `size` and the same field of view."""
    scaled = {**preprocessing, "size": size}
    if "resize_size" in scaled:
        scaled["resize_size"] = round(scaled["resize_size"] * size / preprocessing["size"])
    return scaled


def get_square_side(size: Any) -> int:
    """Return the side of a size given as an integer, a sequence or a dict of `transformers`."""
    values = size.values() if isinstance(size, Mapping) else np.ravel(size).tolist()
    if len(sides := set(filter(None, values))) != 1:
        raise ValueError(f"its input size is {size}, and a square is required")
    return sides.pop()
