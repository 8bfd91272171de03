import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageDraw, PngImagePlugin

from pnps.images import UnreadableImageError, decode_image, resize_to_array
from tests.images.sample_images import (
    composite_on_white,
    compute_error,
    encode_image,
    encode_png16,
    encode_tiff,
    make_gradient,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL.TiffImagePlugin")

RGB = make_gradient()
GREY = RGB[..., 2]
FORMAT_NAMES = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM"]
# How each orientation is stored, from the EXIF standard's table of rows and columns.
STORED_LAYOUTS = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: a.swapaxes(0, 1)[::-1],
    7: lambda a: a.swapaxes(0, 1)[::-1, ::-1],
    8: lambda a: a.swapaxes(0, 1)[:, ::-1],
}


def encode_any_format(array, format_name, **options):
    if format_name != "HEIF":
        return encode_image(array, format_name, **options)
    image = pillow_heif.from_pillow(Image.fromarray(array))
    image.save(stream := io.BytesIO(), quality=90, enc_params={"preset": "ultrafast"}, **options)
    return stream.getvalue()


def make_exif(orientation):
    tags = Image.Exif()
    tags[274], tags[271] = orientation, "A camera maker"
    return tags.tobytes()


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_format_is_identified_by_content(format_name, tmp_path):
    (path := tmp_path / "wrong.PNG").write_bytes(encode_any_format(RGB, format_name))
    assert compute_error(path, RGB).mean() < 5


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", STORED_LAYOUTS)
def test_orientation(format_name, orientation):
    data = encode_any_format(
        STORED_LAYOUTS[orientation](RGB), format_name, exif=make_exif(orientation)
    )
    assert compute_error(data, RGB).mean() < 4
    if format_name != "HEIF":
        assert compute_error(Image.open(io.BytesIO(data)), RGB).mean() < 4


@pytest.mark.parametrize("orientation", STORED_LAYOUTS)
def test_orientation_in_16_bits(orientation):
    stored = STORED_LAYOUTS[orientation](GREY).astype(np.uint16) * 257
    tagged = encode_tiff(stored, extratags=[(274, "H", 1, orientation)])
    for data in (tagged, encode_image(stored, exif=make_exif(orientation))):
        assert compute_error(data, GREY).max() == 0
        (loaded := Image.open(io.BytesIO(data))).load()
        assert compute_error(loaded, GREY).max() == 0


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP"])
def test_corrupt_exif_is_ignored(format_name):
    rng = np.random.default_rng(0)
    valid_exif = make_exif(1)
    corrupt = [valid_exif[:n] for n in range(6, len(valid_exif))] + [make_exif(0), make_exif(9)]
    corrupt += [valid_exif[:n] + rng.bytes(40) for n in (6, 10, 14, 16, 18) for _ in range(10)]
    for tags in corrupt:
        assert compute_error(encode_image(RGB, format_name, exif=tags), RGB).mean() < 4


def test_grey_palette_one_bit_and_cmyk():
    assert compute_error(encode_image(GREY), GREY).max() == 0
    assert compute_error(encode_image(GREY > 200), (GREY > 200) * 255).max() == 0
    indexed = Image.fromarray(GREY % 2)
    indexed.putpalette([9, 8, 7, 200, 100, 0])
    expected = np.array([[9, 8, 7], [200, 100, 0]])[GREY % 2]
    assert compute_error(encode_image(indexed), expected).max() == 0
    cmyk = np.dstack([255 - RGB, 0 * GREY])
    for format_name in ("JPEG", "TIFF"):
        assert (
            compute_error(
                encode_image(Image.frombytes("CMYK", (64, 48), cmyk), format_name), RGB
            ).mean()
            < 2
        )
    high_depth = encode_tiff(cmyk.astype(np.uint16) * 257, photometric="separated")
    assert compute_error(high_depth, RGB).max() == 0


def apply_srgb_curve(linear):
    linear = np.clip(linear, 0, 1)
    return 255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF", "16 bits"])
def test_adobe_rgb_follows_the_published_matrix(format_name):
    to_srgb = np.array([[1.3984, -0.3984, 0], [0, 1, 0], [0, -0.0429, 1.0429]])
    expected = apply_srgb_curve((RGB / 255) ** 2.2 @ to_srgb.T)
    profile = imagecodecs.cms_profile("adobergb")
    if format_name == "16 bits":
        data = encode_tiff(RGB.astype(np.uint16) * 257, iccprofile=profile)
    else:
        data = encode_any_format(RGB, format_name, icc_profile=profile)
    assert compute_error(data, expected).mean() < 2.5 < 7 < compute_error(data, RGB).mean()
    assert decode_image(decode_image(data)) == decode_image(data)


def test_grey_profile():
    linear = imagecodecs.cms_profile("gray", gamma=1.0)
    ramp = RGB[..., 0]
    assert (
        compute_error(encode_image(ramp, icc_profile=linear), apply_srgb_curve(ramp / 255)).mean()
        < 1
    )


def test_cmyk_profile():
    # In this profile only K has an effect, so K = 50% gives L* = 50.
    ramp = bytes(range(256))
    matrix = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).ravel())
    corners = bytes([255, 128, 128, 0, 128, 128] * 8)
    table = b"mft1\0\0\0\0\4\3\2\0" + matrix + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    profile = header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    data = encode_image(Image.new("CMYK", (8, 8), (255, 0, 0, 128)), "JPEG", icc_profile=profile)
    assert compute_error(data, np.full((8, 8), 119)).max() <= 2


@pytest.mark.parametrize("profile", [b"corrupt", imagecodecs.cms_profile("gray", gamma=1.0)])
def test_invalid_profile_is_ignored(profile):
    assert compute_error(encode_image(RGB, icc_profile=profile), RGB).max() == 0


@pytest.mark.parametrize("hidden_colour", [0, 90, 255])
def test_transparency_is_composited_on_white(hidden_colour):
    alpha = np.where(RGB[..., :1] < 100, 0, RGB[..., :1]).astype(np.uint8)
    rgba = np.dstack([np.where(alpha, RGB, hidden_colour), alpha]).astype(np.uint8)
    expected = composite_on_white(RGB, alpha / 255)
    high_depth = rgba.astype(np.uint16) * 257
    premultiplied = np.dstack([high_depth[..., :3] * (alpha / 255), high_depth[..., 3]]).astype(
        np.uint16
    )
    sources = [
        encode_image(rgba),
        encode_image(rgba, "TIFF"),
        encode_image(rgba, "WEBP", lossless=True, exact=True),
    ]
    sources += [encode_image(rgba, "BMP")]
    sources += [
        rgba,
        rgba / 255,
        encode_png16(high_depth),
        encode_tiff(premultiplied, extrasamples=["assocalpha"]),
    ]
    for source in sources:
        assert compute_error(source, expected).max() < 2
    assert compute_error(encode_image(rgba[..., 2:]), expected[..., 2]).max() < 1
    grey = encode_tiff(
        premultiplied[..., 2:], photometric="minisblack", extrasamples=["assocalpha"]
    )
    assert compute_error(grey, expected[..., 2]).max() < 2
    for format_name in ("AVIF", "HEIF"):
        assert compute_error(encode_any_format(rgba, format_name), expected).mean() < 3
    blocks = expected.reshape(12, 4, 16, 4, 3).mean(axis=(1, 3))
    assert compute_error(encode_image(rgba), blocks, size=8).max() < 2


@pytest.mark.parametrize("masks", [(), (0xFF0000, 0xFF00, 0xFF, 0xFF000000)])
def test_bmp_fourth_byte_is_alpha_unless_all_zero(masks):
    def encode_bmp(alpha):
        extra = struct.pack("<4I52x", *masks) if masks else b""
        header = struct.pack("<IiiHHI20x", 40 + len(extra), 64, -48, 1, 32, 3 if masks else 0)
        start = struct.pack("<2s8xI", b"BM", 54 + len(extra))
        return start + header + extra + np.dstack([RGB[..., ::-1], alpha]).tobytes()

    assert compute_error(encode_bmp(0 * GREY), RGB).max() == 0
    assert compute_error(encode_bmp(GREY), composite_on_white(RGB, GREY[..., None] / 255)).max() < 2


def test_transparent_gif():
    indexed = Image.fromarray(GREY % 2)
    indexed.putpalette([0, 0, 0, 200, 100, 0])
    expected = np.array([[255, 255, 255], [200, 100, 0]])[GREY % 2]
    assert compute_error(encode_image(indexed, "GIF", transparency=0), expected).max() == 0


@pytest.mark.parametrize("format_name", ["GIF", "PNG", "WEBP", "TIFF", "AVIF", "MPO"])
def test_multiframe_file_decodes_to_first_frame(format_name):
    data = encode_image(RGB, format_name, save_all=True, append_images=[Image.fromarray(255 - RGB)])
    assert compute_error(data, RGB).mean() < 5
    (image := Image.open(io.BytesIO(data))).seek(1)
    assert compute_error(image, 255 - RGB).mean() < 5


@pytest.mark.parametrize("format_name", [*FORMAT_NAMES, "PNG16", "TIFF16"])
def test_truncated_files_are_unreadable(format_name):
    high_depth = {"PNG16": encode_png16, "TIFF16": encode_tiff}.get(format_name)
    noisy = RGB ^ np.random.default_rng(0).integers(0, 32, RGB.shape, np.uint8)
    data = (
        high_depth(noisy.astype(np.uint16) * 257)
        if high_depth
        else encode_any_format(noisy, format_name)
    )
    for length in (0, 3, 20, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(UnreadableImageError) as caught:
            decode_image(data[:length], size=8)
        assert "\n" not in str(caught.value)


def test_camera_raw_preview_is_rejected():
    with pytest.raises(UnreadableImageError, match="camera raw"):
        decode_image(encode_image(RGB, "TIFF", tiffinfo={254: 1, 330: 8}))


def test_source_image_is_not_modified():
    image = Image.open(io.BytesIO(encode_image(STORED_LAYOUTS[6](RGB), "JPEG", exif=make_exif(6))))
    info = dict(image.info)
    assert decode_image(image, size=8).size == (16, 12)
    assert (image.size, image.info, image.getexif()[274]) == ((48, 64), info, 6)
    in_memory = Image.fromarray(RGB)
    decode_image(in_memory).paste(0, (0, 0, 9, 9))
    assert np.array_equal(in_memory, RGB)


@pytest.mark.parametrize("format_name", ["JPEG", "PNG"])
@pytest.mark.parametrize("shape", [(400, 640), (401, 643), (777, 410)])
def test_size_hint_error_is_below_one_level(format_name, shape):
    y, x = np.indices(shape)
    stripes = np.uint8(128 + 100 * np.sin(x / 25) * np.cos(y / 25))
    data = encode_image(
        np.dstack([stripes, make_gradient(*shape)[..., :2]]), format_name, exif=make_exif(6)
    )
    small, full = decode_image(data, size=32), decode_image(data)
    assert 48 <= min(small.size) < 60
    error = resize_to_array(small, 32, False, 3).astype(int) - resize_to_array(full, 32, False, 3)
    assert np.abs(error).mean() < 1


def test_threads_share_a_profile():
    profile = imagecodecs.cms_profile("adobergb")
    files = [
        encode_image(make_gradient(200, 200) // (n + 1), icc_profile=profile) for n in range(16)
    ]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(decode_image, files)) == [decode_image(file) for file in files]


def test_arrays_and_tensors():
    first = torch.from_numpy(RGB).permute(2, 0, 1)
    floats = (first / 255).requires_grad_()
    for source in (RGB, RGB / 255, RGB.astype(">u2") * 257, first, floats, floats.half()):
        assert compute_error(source, RGB).max() == 0
    assert compute_error(floats.bfloat16(), RGB).max() <= 1
    for source in (GREY, GREY[None], GREY[..., None], bytearray(encode_image(GREY))):
        assert compute_error(source, GREY).max() == 0
    assert compute_error(RGB[::-1, ::2], RGB[::-1, ::2]).max() == 0
    assert compute_error(GREY > 200, 255 * (GREY > 200)).max() == 0


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (RGB.astype(float), "range"),
        (RGB / 127.5 - 1, "range"),
        (RGB.astype(np.int64), "range"),
        (RGB.astype(np.uint16), "uint16 values from 0 to 255 is ambiguous"),
        (torch.from_numpy(RGB).to(torch.uint16), "ambiguous"),
        (RGB * np.nan, "NaN"),
        (RGB[:3], "first or last"),
        (RGB[None], "batch"),
        (RGB[..., :2], "not one image"),
        (RGB[:0], "no pixels"),
        (None, "no image"),
    ],
)
def test_ambiguous_array_is_rejected(source, cause):
    with pytest.raises(UnreadableImageError, match=cause):
        decode_image(source)


@pytest.mark.parametrize("hidden_level", [0, 255])
@pytest.mark.parametrize("size", [None, 8])
def test_white_strokes_are_composited_on_black(hidden_level, size):
    ImageDraw.Draw(mask := Image.new("L", (64, 48))).line((0, 0, 64, 48), 255, 5)
    alpha = np.asarray(mask)
    rgba = np.dstack([np.where(alpha, 255, hidden_level)] * 3 + [alpha]).astype(np.uint8)
    indexed = Image.fromarray(alpha // 255)
    indexed.putpalette([hidden_level] * 3 + [255] * 3)
    sources = [rgba, encode_image(rgba), encode_image(rgba[..., 2:])]
    sources += [encode_png16(rgba * np.uint16(257)), encode_image(indexed, "GIF", transparency=0)]
    expected = alpha if size is None else alpha.reshape(12, 4, 16, 4).mean(axis=(1, 3))
    for source in sources:
        assert compute_error(source, expected, size=size).max() <= 1


def test_white_page_with_transparent_corner_stays_on_white():
    page = np.full((48, 64, 4), 255, np.uint8)
    page[20:22, :, :3] = page[:3, :3, 3] = 0
    assert compute_error(page, page[..., :3]).max() == 0
    assert compute_error(np.zeros_like(page), np.full((48, 64), 255)).max() == 0


@pytest.mark.parametrize("chunk_type", ["iTXt", "zTXt"])
@pytest.mark.parametrize("is_trailing", [False, True])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_png_with_2_megabytes_of_xmp(chunk_type, is_trailing, scale):
    text = b"XML:com.adobe.xmp\0" + (b"\1\0\0\0" if chunk_type == "iTXt" else b"\0")
    chunk = io.BytesIO()
    PngImagePlugin.putchunk(chunk, chunk_type.encode(), text + zlib.compress(b"<x/>" * 500_000))
    data = encode_image(STORED_LAYOUTS[6](GREY) * scale, exif=make_exif(6))
    offset = len(data) - 12 if is_trailing else 33
    assert compute_error(data[:offset] + chunk.getvalue() + data[offset:], GREY).max() == 0
