import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from pnps.images import UnreadableImageError, decode_image
from pnps.images.frames import count_frames
from tests.images.sample_images import composite_on_white, compute_error, encode_tiff, make_gradient

RGB = make_gradient()
CHANNELS = RGB.transpose(2, 0, 1)
each_depth = pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)], ids=["8", "16"])


def encode_pages(*pages):
    with tifffile.TiffWriter(stream := io.BytesIO()) as writer:
        for values, options in pages:
            writer.write(values, metadata=None, **options)
    return stream.getvalue()


def encode_stack(values, axes, flavour):
    options = {"metadata": {"axes": axes}, "photometric": "minisblack", flavour: True}
    return encode_tiff(values, **options)


@each_depth
@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
def test_infrared_band_is_not_alpha(scale, photometric, planarconfig):
    values = np.dstack([RGB, RGB[..., 0] // 9]) * scale
    data = encode_tiff(
        values if planarconfig == "contig" else values.transpose(2, 0, 1),
        photometric=photometric,
        planarconfig=planarconfig,
        extrasamples=[0] * (1 if photometric == "rgb" else 3),
    )
    assert compute_error(data, RGB).max() == 0


@each_depth
def test_alpha_after_infrared_band(scale):
    data = encode_tiff(np.dstack([RGB, RGB[..., :2]]) * scale, extrasamples=[0, 2])
    assert compute_error(data, composite_on_white(RGB, RGB[..., 1:2] / 255)).max() < 1


@each_depth
@pytest.mark.parametrize("flavour", ["imagej", "ome"])
def test_channel_pages_are_merged(scale, flavour):
    data = encode_stack(CHANNELS * scale, "CYX", flavour)
    assert compute_error(data, RGB).max() == 0
    assert compute_error(Image.open(io.BytesIO(data)), RGB).max() == 0
    assert count_frames(data) == 1
    two_channels = encode_stack(CHANNELS[:2] * scale, "CYX", flavour)
    assert compute_error(two_channels, RGB * [1, 1, 0]).max() == 0
    four_channels = encode_stack(CHANNELS[[0, 1, 2, 1]] * scale, "CYX", flavour)
    assert compute_error(four_channels, RGB / 2 + RGB[..., 1:2] / 2).max() < 1


@pytest.mark.parametrize(
    ("flavour", "axes"), [("imagej", "ZCYX"), ("ome", "ZCYX"), ("ome", "CTYX")]
)
def test_first_frame_of_hyperstack(flavour, axes):
    values = np.stack([CHANNELS, 255 - CHANNELS], axis=1 - axes.index("C"))
    data = encode_stack(values, axes, flavour)
    assert compute_error(data, RGB).max() == 0
    assert count_frames(data) == 2


def test_too_many_channels_are_rejected():
    values = np.zeros((8, 48, 64), np.uint16)
    with pytest.raises(UnreadableImageError, match="8 channels"):
        decode_image(encode_stack(values, "CYX", "ome"))
    with pytest.raises(UnreadableImageError, match="8 bands"):
        decode_image(encode_tiff(values, photometric="minisblack", planarconfig="separate"))


@each_depth
@pytest.mark.parametrize("subfiletype", [0, 1])
def test_thumbnail_is_neither_decoded_nor_counted(scale, subfiletype):
    thumbnail, main = (RGB[::4, ::4], {"subfiletype": subfiletype}), (RGB * scale, {})
    in_subifd = (thumbnail[0], {"subfiletype": subfiletype, "subifds": 1}), main
    for pages in ((thumbnail, main), (main, thumbnail), in_subifd):
        data = encode_pages(*pages)
        assert compute_error(data, RGB).max() == 0
        assert count_frames(data) == 1


def test_palette_bilevel_and_jpeg_pages_after_thumbnail():
    thumbnail, grey = (RGB[::4, ::4], {"subfiletype": 1}), RGB[..., 2]
    colormap = np.arange(256, dtype=np.uint16) * np.uint16([[257], [0], [257]])
    palette = encode_pages(thumbnail, (grey, {"colormap": colormap}))
    assert compute_error(palette, grey[..., None] * [1, 0, 1]).max() == 0
    bilevel = encode_pages(thumbnail, (grey > 200, {"photometric": "miniswhite"}))
    assert compute_error(bilevel, 255 * (grey <= 200)).max() == 0
    assert compute_error(encode_pages(thumbnail, (RGB, {"compression": "jpeg"})), RGB).mean() < 3


@pytest.mark.parametrize("subifds", [0, 2])
def test_pyramid_is_one_frame(subifds):
    levels = [(RGB[::step, ::step], {"subfiletype": 1}) for step in (2, 4)]
    data = encode_pages((RGB, {"subifds": subifds}), *levels)
    assert compute_error(data, RGB).max() == 0
    assert count_frames(data) == 1


@each_depth
@pytest.mark.parametrize("compression", [None, "lzw"])
def test_big_endian_bigtiff(scale, compression):
    data = encode_tiff(RGB * scale, bigtiff=True, byteorder=">", compression=compression)
    assert compute_error(data, RGB).max() == 0


@pytest.mark.parametrize(
    "compression", ["webp", "jpegxl", "jpeg2000", "lerc", "zstd", "lzma", "png"]
)
@pytest.mark.parametrize("tile", [None, (32, 32)])
def test_compression(compression, tile):
    assert compute_error(encode_tiff(RGB, compression=compression, tile=tile), RGB).mean() < 2
