"""Read the files that Pillow would reject, or decode with a loss of depth, channels or alpha."""

import math
import re
import struct
from typing import BinaryIO

import numpy as np
from PIL import Image

from pnps.images.formats import get_orientation, identify_format, open_image
from pnps.images.limits import PILLOW_DEFAULT_LIMIT, check_image_size
from pnps.images.samples import Samples
from pnps.images.tiff import read_tiff

_NETPBM_HEADER = re.compile(rb"P([56])" + rb"(?:\s|#[^\r\n]*+)++(\d+)" * 3 + rb"\s")


def read_special_file(stream: BinaryIO) -> Samples | Image.Image | None:
    """Decode such a file. For an ordinary one, return None after parsing only its header."""
    readers = {"PNG": _read_png, "AVIF": _read_avif, "TIFF": read_tiff, "BMP": _read_bmp}
    reader = (readers | {"Netpbm": _read_netpbm}).get(identify_format(stream) or "")
    return reader(stream) if reader else None


def wrap_samples(values: np.ndarray, white: int | None, image: Image.Image) -> Samples:
    """Return `values` with the ICC profile and the orientation of `image`."""
    profile, orientation = image.info.get("icc_profile"), get_orientation(image)
    return Samples.from_array(values, white, profile=profile, orientation=orientation)


def _read_png(stream: BinaryIO) -> Samples | None:
    depth, colour_type = (header := stream.read(26))[24:]
    # Pillow also loses the transparent level of 2-bit and 4-bit greyscale.
    if depth != 16 and not (colour_type == 0 and depth in (2, 4)):
        return None
    import imagecodecs

    image = open_image(data := header + stream.read())
    return wrap_samples(imagecodecs.png_decode(data), None if depth == 16 else 255, image)


def _read_avif(stream: BinaryIO) -> Samples | None:
    image = open_image(data := stream.read())
    if image.width * image.height <= PILLOW_DEFAULT_LIMIT // 2:  # Its AVIF limit: 45 megapixels.
        return None
    import imagecodecs

    white = 2 ** data[data.index(b"pixi") + 9] - 1  # That box has each channel's bit depth.
    return wrap_samples(imagecodecs.avif_decode(data, index=0), white, image)


def _read_bmp(stream: BinaryIO) -> Image.Image | None:
    """Read a 32-bit file whose fourth byte is specified as padding, but often holds alpha."""
    header = stream.read(34).ljust(34)
    offset, length, width, height, bits, compression = struct.unpack("<10xIIii2xHI", header)
    if (length, bits, compression) != (40, 32, 0):
        return None
    check_image_size(*(size := (width, abs(height))))
    stream.seek(offset)
    image = Image.frombytes("RGBA", size, stream.read(), "raw", "BGRA", 0, -1 if height > 0 else 1)
    image.format = "BMP"
    return image


def _read_netpbm(stream: BinaryIO) -> Samples | None:
    header = _NETPBM_HEADER.match(stream.read(4096))
    if header is None or int(header[4]) < 256:
        return None
    variant, width, height, max_value = map(int, header.groups())
    check_image_size(width, height)
    stream.seek(header.end())
    shape = (height, width, 1 if variant == 5 else 3)
    values = np.frombuffer(stream.read(), ">u2", math.prod(shape)).reshape(shape)
    return Samples.from_array(values, max_value if max_value < 65535 else None)
