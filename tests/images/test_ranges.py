import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
from PIL import Image

from pnps.images import PixelRanges, UnreadableImageError, decode_image, infer_pixel_ranges
from tests.images.sample_images import (
    compute_error,
    encode_image,
    encode_png16,
    encode_tiff,
    make_gradient,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL.TiffImagePlugin")

RGB = make_gradient()
WRITERS = {
    "png": encode_png16,
    "tiff": encode_tiff,
    "big-endian lzw": lambda a: encode_tiff(a, byteorder=">", compression="lzw", predictor=True),
    "tiled bigtiff": lambda a: encode_tiff(a, bigtiff=True, tile=(16, 16), compression="zlib"),
    "planar": lambda a: (
        encode_tiff(a.transpose(2, 0, 1), planarconfig=2) if a.ndim == 3 else encode_tiff(a)
    ),
    "netpbm": lambda a: b"P%d\n# x\n64 48\n65535\n" % (a.ndim + 3) + a.astype(">u2").tobytes(),
}


def infer_from_files(directory, *files):
    for index, data in enumerate(files):
        (directory / str(index)).write_bytes(data)
    return infer_pixel_ranges([*directory.iterdir(), directory / "missing.png"])


def scale_to_uint16(white, pixels=RGB):
    return np.rint(pixels / 255 * white).astype(np.uint16)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("white", [255, 1023, 4095, 65535])
@pytest.mark.parametrize("pixels", [RGB, RGB[..., 2]], ids=["colour", "grey"])
def test_training_files_set_the_range(tmp_path, writer, white, pixels):
    bright, dark = (WRITERS[writer](scale_to_uint16(white, a)) for a in (pixels, pixels // 20))
    ranges = infer_from_files(tmp_path, dark, bright, encode_image(RGB), bright[:200], b"notes")
    assert ranges == PixelRanges(integer_white=white)
    assert compute_error(bright, pixels, ranges=ranges).max() == 0
    assert compute_error(dark, pixels // 20, ranges=ranges).max() == 0


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", "<f2"])
@pytest.mark.parametrize(("black", "white"), [(0, 1), (0, 255), (-1, 1), (0, 40), (0, 0.01)])
def test_floats(tmp_path, dtype, black, white):
    data = encode_tiff((black + RGB / 255 * (white - black)).astype(dtype), compression="zlib")
    ranges = infer_from_files(tmp_path, data)
    assert compute_error(data, RGB, ranges=ranges).max() <= 1
    assert PixelRanges(**json.loads(json.dumps(asdict(ranges)))) in {ranges}


def test_image_is_never_scaled_by_its_own_range():
    assert compute_error(encode_png16(scale_to_uint16(4095)), RGB / 16).max() < 1
    assert compute_error(encode_tiff(np.float32(RGB / 2550)), RGB / 10).max() < 1


def test_declared_range_takes_precedence(tmp_path):
    grey = RGB[..., 2]
    data = b"P5 64 48 4095\n" + scale_to_uint16(4095, grey).astype(">u2").tobytes()
    assert infer_from_files(tmp_path, data) == PixelRanges()
    assert compute_error(data, grey).max() == 0
    inverted = encode_tiff(scale_to_uint16(65535, 255 - grey), photometric="miniswhite")
    assert compute_error(inverted, grey).max() == 0


@pytest.mark.parametrize("opaque", [4095, 65535])
def test_alpha_with_12_bit_colour(tmp_path, opaque):
    data = encode_png16(np.dstack([scale_to_uint16(4095), np.full((48, 64), opaque)]))
    assert compute_error(data, RGB, ranges=infer_from_files(tmp_path, data)).max() == 0


def test_highlights_clip_and_nan_is_black():
    values = np.array([[0.2, 0.2, 0.2, 7, np.inf, np.nan, -0.01]], np.float32)
    assert compute_error(encode_tiff(values), np.array([[51, 51, 51, 255, 255, 0, 0]])).max() == 0


def test_image_with_another_range_is_rejected():
    for data in (
        encode_png16(scale_to_uint16(65535)),
        encode_tiff(np.float32(RGB)),
        encode_tiff(np.float32(RGB / 127.5 - 1)),
    ):
        with pytest.raises(UnreadableImageError, match="white is"):
            decode_image(data, ranges=PixelRanges(integer_white=4095))
    with pytest.raises(UnreadableImageError, match="ambiguous"):
        decode_image(RGB / 255, ranges=PixelRanges(float_white=255))


@pytest.mark.parametrize("row_count", [0, 30])
@pytest.mark.parametrize(
    ("dtype", "white", "fill_value", "is_tagged"),
    [
        ("f4", 1, -9999, True),
        ("f4", 1, -9999, False),
        ("f4", 1, -1, True),
        ("f4", 1, np.nan, True),
        ("f4", 1, 3.4028234663852886e38, True),
        ("f4", 255, -3.4028234663852886e38, False),
        ("i2", 4095, -32768, False),
        ("u2", 4095, 65535, True),
    ],
)
def test_no_data_is_black_and_does_not_affect_range(dtype, white, fill_value, is_tagged, row_count):
    expected = RGB[..., 2].copy()
    values = (expected / 255 * white).astype(dtype)
    values[0, 0] = values[:row_count] = fill_value
    expected[0, 0] = expected[:row_count] = 0
    data = encode_tiff(values, extratags=[(42113, "s", 0, str(fill_value))] * is_tagged)
    ranges = infer_pixel_ranges([data])
    assert ranges == PixelRanges(**{"float_white" if dtype == "f4" else "integer_white": white})
    assert compute_error(data, expected, ranges=ranges).max() == 0


@pytest.mark.parametrize(
    ("dtype", "white", "outlier"),
    [("u2", 4095, 65535), ("u2", 1023, 1500), ("f4", 1, 1e6), ("f4", 40, 55), ("f4", 1, -50)],
)
def test_hot_pixel_does_not_affect_range(dtype, white, outlier):
    values = (RGB / 255 * white).astype(dtype)
    values[5, 5] = outlier
    expected = PixelRanges(**{"float_white" if dtype == "f4" else "integer_white": white})
    for source in (values, encode_tiff(values)):
        assert infer_pixel_ranges([source]) == expected
        assert np.count_nonzero(compute_error(source, RGB, ranges=expected).max(2) > 1) == 1


def test_untagged_fill_region_does_not_affect_range():
    values = scale_to_uint16(4095)
    values[:10] = 65535
    assert infer_pixel_ranges([values]).integer_white == 4095


def test_sparse_content_is_not_an_outlier():
    values = np.zeros((200, 200), np.uint16)
    values[:4, :5] = np.arange(3000, 3020).reshape(4, 5)
    assert infer_pixel_ranges([values]).integer_white == 4095


def test_one_image_on_another_scale_does_not_affect_range():
    assert infer_pixel_ranges([RGB / 255] * 29 + [RGB / 1]).float_white == 1


def test_every_source_type_sets_the_range():
    values = scale_to_uint16(4095, RGB[..., 2])
    data = encode_png16(values)
    for source in (data, Image.fromarray(values), values, torch.from_numpy(values)):
        assert infer_pixel_ranges(iter([RGB, None, source])) == PixelRanges(integer_white=4095)
    for source in (RGB.astype(np.uint16), RGB.astype(float)):
        assert compute_error(source, RGB, ranges=infer_pixel_ranges([source])).max() == 0


def test_iterator_may_reuse_its_array():
    def generate_frames(buffer):
        for white in (4095, 255):
            buffer[:] = scale_to_uint16(white)
            yield buffer

    assert infer_pixel_ranges(generate_frames(scale_to_uint16(0))).integer_white == 4095


def test_normalised_arrays_are_rejected():
    with pytest.raises(UnreadableImageError, match="normalised"):
        infer_pixel_ranges([(RGB / 255 - 0.45) / 0.225])


@pytest.mark.parametrize(("container", "max_read_count"), [(list, 256), (iter, 1500)])
def test_large_set_is_sampled_throughout(container, max_read_count):
    reads = []

    class LazyArray:
        def __init__(self, value):
            self.value = value

        def __array__(self, dtype=None, copy=None):
            reads.append(self)
            return np.full((2, 2), self.value, np.uint16)

    sources = [LazyArray(1000)] * 18_000 + [LazyArray(4000)] * 2000
    assert infer_pixel_ranges(container(sources)).integer_white == 4095
    assert len(reads) <= max_read_count
