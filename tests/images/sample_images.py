"""Small test images, and encoders for them."""

import io

import numpy as np
import png
import tifffile
from PIL import Image

from pnps.images import decode_image


def make_gradient(height=48, width=64):
    """Return an asymmetric RGB image that is smooth enough for lossy formats."""
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    return np.rint(255 * np.dstack([x, y, 0.5 + 0.4 * np.sin(3 * x + y)])).astype(np.uint8)


def encode_image(image, format_name="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(stream := io.BytesIO(), format_name, **options)
    return stream.getvalue()


def encode_png16(values):
    height, width, channels = np.atleast_3d(values).shape
    writer = png.Writer(width, height, greyscale=channels < 3, alpha=channels % 2 == 0, bitdepth=16)
    writer.write(stream := io.BytesIO(), values.reshape(height, -1).tolist())
    return stream.getvalue()


def encode_tiff(values, **options):
    options.setdefault("photometric", "rgb" if values.ndim == 3 else "minisblack")
    tifffile.imwrite(stream := io.BytesIO(), values, **options)
    return stream.getvalue()


def compute_error(source, expected, **options):
    """Return the absolute differences between the decoded image and `expected`."""
    image = decode_image(source, **options)
    assert (image.mode, image.size) == ("RGB", expected.shape[1::-1])
    return np.abs(np.asarray(image, float) - np.atleast_3d(expected))


def composite_on_white(colour, alpha):
    return colour * alpha + 255 * (1 - alpha)
