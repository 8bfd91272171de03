"""Select a TIFF's main image, and read it with tifffile if Pillow cannot."""

import logging
import math
import re
from typing import Any, BinaryIO

import numpy as np
from PIL.ExifTags import Base as Tag

from pnps.images import limits
from pnps.images.limits import UnreadableImageError
from pnps.images.samples import Samples

_PLANE_COUNT = re.compile(r'(Size[CZT]|channels|slices|frames)="?(\d+)')
_PILLOW_COMPRESSIONS = {*range(1, 9), 32771, 32773, 32809, 32946, 34925, 50000}
# By photometric interpretation. tifffile converts JPEG-compressed YCbCr (6) to RGB.
_MODES = {0: "L", 1: "L", 2: "RGB", 3: "RGB", 5: "CMYK", 6: "RGB"}
# ImageJ's default channel colours: red, green, blue, grey, cyan, magenta and yellow.
_CHANNEL_COLOURS = np.float32([*np.eye(3), np.ones(3), *(1 - np.eye(3))])

# Without a handler, Python prints these libraries' warnings on valid files.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def count_tiff_frames(stream: BinaryIO) -> int:
    """Count the pages that are not channels, thumbnails, masks or pyramid levels."""
    all_series = _list_main_series(stream) if _inspect_first_page(stream)[0] else []
    sizes = (zip(series.axes, series.shape, strict=True) for series in all_series)
    return sum(math.prod(n for axis, n in pairs if axis not in "YXSC") for pairs in sizes) or 1


def read_tiff(stream: BinaryIO) -> Samples | None:
    """Read the first frame of the main image, or return None if Pillow reads it correctly."""
    is_multipage, needs_tifffile = _inspect_first_page(stream)
    if not (is_multipage or needs_tifffile):
        return None
    series = _list_main_series(stream)[0]
    page, axis = series.keyframe, series.axes.find("C")
    count = series.shape[axis] if axis >= 0 and page.samplesperpixel == 1 else 1
    if count == 1 and not needs_tifffile and page.offset == page.parent.pages.first.offset:
        return None
    limits.check_image_size(page.imagewidth, page.imagelength)
    mode, indices = _select_bands(page)
    if page.dtype.kind not in "buif" or page.imagedepth != 1 or count > len(_CHANNEL_COLOURS):
        cause = f"a {page.dtype} TIFF with {page.imagedepth} slices per page and {count} channels"
        raise UnreadableImageError(f"{cause}; export one real-valued slice with up to 7 channels")
    value_count = max(count * page.size, math.prod(page.chunks))
    limits.check_bytes(value_count * page.dtype.itemsize, limits.MAX_DECODED_BYTES)
    white = 2**page.bitspersample - 1 if page.bitspersample < 16 else None
    if count > 1:
        step = math.prod(series.shape[axis + 1 :]) // page.size
        planes = [series[index * step].asarray(maxworkers=1) for index in range(count)]
        weights = _CHANNEL_COLOURS[:count] / _CHANNEL_COLOURS[:count].sum(0).clip(1)
        mode, values = "RGB", (np.dstack(planes) @ weights).astype(page.dtype)
    elif page.photometric == 3:
        values, white = (page.colormap.T >> 8).astype(np.uint8).take(page.asarray(), 0), 255
    else:
        values = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, y, x, samples)
        values = np.moveaxis(values, 0, -1).reshape(*values.shape[1:3], -1)[..., indices]
    is_inverted, orientation = page.photometric == 0, page.tags.valueof(Tag.Orientation, 1)
    no_data = float(page.tags.valueof("GDAL_NODATA", "").replace(",", ".") or "nan")
    return Samples(values, mode, white, is_inverted, page.iccprofile, orientation, no_data)


def _inspect_first_page(stream: BinaryIO) -> tuple[bool, bool]:
    """Return whether the file has more pages, and whether the first one needs tifffile."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    header = stream.read(16)
    tags = ImageFileDirectory_v2(header if b"+" in header[2:4] else header[:8])
    stream.seek(tags.next)
    tags.load(stream)
    stream.seek(0)
    # tifffile allocates a list entry for each plane that ImageJ or OME metadata declares.
    sizes = dict(_PLANE_COUNT.findall(str(tags.get(Tag.ImageDescription))))
    if (plane_count := math.prod(map(int, sizes.values()))) > 1_000_000:
        raise UnreadableImageError(f"{plane_count:,} planes is over the limit of 1,000,000")
    pixel_count = tags.get(Tag.ImageWidth, 0) * tags.get(Tag.ImageLength, 0)
    return bool(tags.next or Tag.SubIFDs in tags), (
        max(tags.get(Tag.BitsPerSample, (1,))) > 8
        or tags.get(Tag.Compression, 1) not in _PILLOW_COMPRESSIONS
        or 0 in tags.get(Tag.ExtraSamples, ())
        or pixel_count > limits.PILLOW_DEFAULT_LIMIT
    )


def _list_main_series(stream: BinaryIO) -> list[Any]:
    """Return the file's series of pages, without thumbnails, masks and pyramid levels."""
    import tifffile

    # These options stop tifffile from opening other files that the metadata names.
    file = tifffile.TiffFile(stream, _multifile=False, is_mmstack=False, is_ndtiff=False)
    largest = max(file.series, key=lambda s: s.keyframe.imagewidth * s.keyframe.imagelength)
    main = [s for s in file.series if not _is_auxiliary(s.keyframe, largest.keyframe)]
    if not main and file.pages.first.subifds:
        raise UnreadableImageError("a camera raw file with only a preview; export it as TIFF")
    return main or [largest]


def _is_auxiliary(page: Any, largest: Any) -> bool:
    """Recognise a thumbnail, mask or pyramid level by its tag or, if untagged, by its size."""
    x, y = page.imagewidth / largest.imagewidth, page.imagelength / largest.imagelength
    is_thumbnail = math.isclose(x, y, rel_tol=0.1) or max(page.imagewidth, page.imagelength) <= 256
    return page.is_reduced or page.is_mask or (max(x, y) < 0.55 and is_thumbnail)


def _select_bands(page: Any) -> tuple[str, list[int]]:
    """Return the mode, and the indices of its samples. Bands such as infrared are omitted."""
    extra = list(page.extrasamples)  # 0 is unspecified, 1 premultiplied alpha and 2 alpha.
    band_count = page.samplesperpixel - sum(map(bool, extra))
    mode = _MODES.get(page.photometric, "")
    if mode == "L" and band_count > 2:  # GDAL tags 16-bit RGB as greyscale with extra bands.
        mode = "RGB" if band_count <= 4 else ""
    if not mode or (page.photometric == 6 and page.compression not in (6, 7)):
        cause = f"a multispectral or camera raw TIFF ({band_count} bands, {page.photometric!r})"
        raise UnreadableImageError(f"{cause}; export it as greyscale, RGB or CMYK")
    extra = extra or [2] * (band_count == len(mode) + 1)  # OpenCV writes alpha with no tag.
    for index, kind in enumerate(extra, page.samplesperpixel - len(extra)):
        if kind and mode != "CMYK":
            return mode + ("a" if kind == 1 else "A"), [*range(len(mode)), index]
    return mode, list(range(len(mode)))
