"""Read NumPy arrays and tensors, and reject an ambiguous layout or value range."""

from typing import Any

import numpy as np

from pnps.images.limits import UnreadableImageError, check_image_size
from pnps.images.samples import OVERSHOOT, PixelRanges, Samples


def read_array(source: Any) -> Samples:
    """Return the samples of one array or tensor, with the channels last."""
    if hasattr(source, "detach"):  # Recognises a tensor without importing torch.
        tensor = source.detach().cpu()
        source = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if not hasattr(source, "__array__"):
        raise UnreadableImageError(f"{type(source)} is no image; pass a path, bytes or an array")
    array = np.asarray(source)
    first, last = (array.ndim == 3 and array.shape[axis] in (1, 3, 4) for axis in (0, -1))
    if first == last and array.ndim != 2:
        raise UnreadableImageError(
            f"shape {array.shape} is {'ambiguous' if first else 'not one image'}; expected 1, 3 or "
            "4 channels either first or last. Pass a PIL image, and a batch as a list"
        )
    array = np.moveaxis(array, 0, -1) if first else array
    check_image_size(array.shape[1], array.shape[0])
    if array.dtype.kind != "f" and array.dtype.name not in ("bool", "uint8", "uint16"):
        raise UnreadableImageError(f"the range of {array.dtype} is ambiguous; convert to uint8")
    array = array * np.uint8(255) if array.dtype == bool else array
    return Samples.from_array(array, 255 if array.dtype == np.uint8 else None, is_array=True)


def check_array_range(samples: Samples, ranges: PixelRanges) -> None:
    """Check more strictly than for files: arrays are often cast from uint8, or normalised."""
    dtype = samples.values.dtype
    if dtype.kind == "f" and not np.isfinite(samples.values).all():
        raise UnreadableImageError("the array contains NaN or infinity; replace those values")
    black, white = ranges.get_levels(dtype)
    (low, high), margin = samples.compute_robust_range(), OVERSHOOT * (white - black)
    is_outside = dtype.kind == "f" and (low < black - margin or high > white + margin)
    if is_outside or 0 < high <= (1 if dtype.kind == "f" else 255) <= white / 16:
        raise UnreadableImageError(
            f"the range of {dtype} values from {low:g} to {high:g} is ambiguous; pass uint8, or "
            f"values from {black:g} to {white:g} that are not normalised"
        )
