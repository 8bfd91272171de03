"""An anomaly map drawn over its image."""

import numpy as np
from PIL import Image

from pnps.images import ImageSource, PixelRanges, decode_image

_LEVELS = (1.0, 1.15, 1.5, 2.0)
# Red, green, blue and opacity at each level. The opacity rises steeply so that a small excess is
# visible, and stays low enough to show the defect.
_CHANNELS = ((255, 255, 255, 225), (220, 205, 110, 0), (0, 0, 0, 60), (0, 105, 135, 155))


def render_overlay(image: Image.Image, anomaly_map: np.ndarray) -> Image.Image:
    """Return an RGB copy of the upright `image` with `anomaly_map` drawn over it.

    The (height, width) map may have any resolution. Values up to 1 leave the image unchanged, and
    the colour goes from yellow to red, which it reaches at 2.
    """
    values = resize_anomaly_map(anomaly_map, image.size)
    channels = [np.interp(values, _LEVELS, channel).astype(np.uint8) for channel in _CHANNELS]
    layer, overlay = Image.fromarray(np.dstack(channels)), image.convert("RGB")
    overlay.paste(layer, mask=layer)
    return overlay


def decode_with_overlay(
    source: ImageSource, anomaly_map: np.ndarray, ranges: PixelRanges, max_side: int
) -> Image.Image:
    """Decode `source` to at most `max_side` pixels a side, and draw `anomaly_map` over it."""
    image = decode_image(source, size=max_side, ranges=ranges)
    image.thumbnail((max_side, max_side))
    return render_overlay(image, anomaly_map)


def resize_anomaly_map(anomaly_map: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return the float32 map interpolated to an image's (width, height) `size`."""
    map_image = Image.fromarray(np.asarray(anomaly_map, np.float32))
    return np.array(map_image.resize(size, Image.Resampling.BILINEAR))
