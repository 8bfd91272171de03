"""Identify a file's format by its signature, and open it with Pillow's plugin for that format."""

import functools
import io
import pkgutil
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from PIL import ExifTags, Image, ImageFile
from PIL.PngImagePlugin import PngStream

from pnps.images.limits import PILLOW_DEFAULT_LIMIT, UnreadableImageError, check_image_size

# Unsupported image formats are listed too, so that they get an error row instead of being skipped.
SUFFIXES = frozenset(
    "jpg jpeg jpe jfif mpo png apng webp tif tiff bmp gif heic heif hif avif jp2 j2k "  # noqa: SIM905
    "pbm pgm ppm pnm jxl dcm exr dng cr2 cr3 nef arw orf raf rw2".split()
)
# An allowlist, because other plugins start programs: EPS runs Ghostscript.
_FORMATS = {
    "JPEG": (rb"\xff\xd8\xff", "PIL.JpegImagePlugin:JpegImageFile"),
    "PNG": (rb"\x89PNG\r\n\x1a\n", "PIL.PngImagePlugin:PngImageFile"),
    "WebP": (rb"RIFF....WEBP", "PIL.WebPImagePlugin:WebPImageFile"),
    "TIFF": (rb"II[*+]\0|MM\0[*+]", "PIL.TiffImagePlugin:TiffImageFile"),
    "BMP": (rb"BM.{12}[\x0c-\x7c]\0\0\0", "PIL.BmpImagePlugin:BmpImageFile"),
    "GIF": (rb"GIF8[79]a", "PIL.GifImagePlugin:GifImageFile"),
    "AVIF": (rb"....ftyp(....){0,8}avi[fs]", "PIL.AvifImagePlugin:AvifImageFile"),
    "HEIC": (rb"....ftyp(he[iv][cxms]|m[is]f1)", "pillow_heif:HeifImageFile"),
    "Netpbm": (rb"P[1-6]\s+(#|\d+\s+\d)", "PIL.PpmImagePlugin:PpmImageFile"),
}
_JPEG_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.S)
_import_plugin = functools.cache(pkgutil.resolve_name)

# Corrupt EXIF is tolerated. The filter is set once, since `catch_warnings` is not thread-safe.
_EXIF_WARNINGS = "(Possibly c|C)orrupt EXIF|Truncated File Read|Metadata Warning"
warnings.filterwarnings("ignore", _EXIF_WARNINGS, module=r"PIL\.TiffImagePlugin")


def identify_format(stream: BinaryIO) -> str | None:
    """Return the name of the format, and rewind `stream`."""
    stream.seek(0)
    header = stream.read(48)
    stream.seek(0)
    return next((name for name in _FORMATS if re.match(_FORMATS[name][0], header, re.S)), None)


def open_image(data: bytes) -> ImageFile.ImageFile:
    """Parse the header and check the image's size, without decoding pixels."""
    if (name := identify_format(io.BytesIO(data))) is None:
        cause = f"not an image ({', '.join(_FORMATS)})" if data else "the file is empty"
        raise UnreadableImageError(cause)
    plugin = _import_plugin(_FORMATS[name][1])
    data = _strip_oversized_text(data) if name == "PNG" else data
    image = _open_jpeg(plugin, data) if name == "JPEG" else plugin(io.BytesIO(data))
    check_image_size(*image.size)
    return image


def _open_jpeg(plugin: type[ImageFile.ImageFile], data: bytes) -> ImageFile.ImageFile:
    """Open a JPEG of up to `MAX_PIXELS`, without changing Pillow's process-wide limit."""
    offset = 2
    while (marker := _JPEG_MARKER.search(data, offset)) and marker[1] not in b"\xc0\xc1\xc2":
        offset = marker.start(2) + int.from_bytes(marker[2])
    offset = marker.end() + 1 if marker else len(data)  # Where the frame header has the size.
    height, width = (int.from_bytes(data[start : start + 2]) for start in (offset, offset + 2))
    if width * height <= PILLOW_DEFAULT_LIMIT:
        return plugin(io.BytesIO(data))
    # Only the header parser applies that limit, so it gets a copy that declares 1 × 1 pixels.
    image = plugin(io.BytesIO(data[:offset] + b"\0\1\0\1" + data[offset + 4 :]))
    image.fp, image._size = io.BytesIO(data), (width, height)
    return image


def _strip_oversized_text(data: bytes) -> bytes:
    """Remove the PNG text chunks, such as a large XMP packet, for which Pillow rejects a file."""
    chunks, offset = [data[:8]], 8
    while (chunk_type := data[offset + 4 : offset + 8]).isalpha():
        length = int.from_bytes(data[offset : offset + 4])
        chunk, offset = data[offset : offset + 12 + length], offset + 12 + length
        with suppress(ValueError):
            if chunk_type in (b"iTXt", b"zTXt", b"tEXt") and offset <= len(data):
                PngStream(io.BytesIO(chunk[8:])).call(chunk_type, 0, length)
            chunks.append(chunk)
    return b"".join([*chunks, data[offset:]])


@contextmanager
def translate_decoder_errors() -> Iterator[None]:
    """Raise `UnreadableImageError` for any exception, since decoders raise many types."""
    try:
        yield
    except UnreadableImageError:
        raise
    except (Image.DecompressionBombError, MemoryError) as error:
        raise UnreadableImageError(f"over the limit: {error!r}; downscale the image") from error
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise UnreadableImageError(f"damaged or unsupported image: {cause}") from error


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if the EXIF data is corrupt."""
    with suppress(Exception):  # The base method, since PNG's override would decode the pixels.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    return 1
