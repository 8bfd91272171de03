"""Compare each file in the data's formats/ directory with another decoder's output."""

import os
from pathlib import Path

import imagecodecs
import numpy as np
import png
import pytest
import tifffile
from PIL import Image

from pnps.images import decode_image
from tests.images.sample_images import composite_on_white, compute_error

FORMATS_DIRECTORY = (
    Path(os.environ.get("PNPS_DATA", Path(__file__).parents[3] / "shared/data")) / "formats"
)
pytestmark = pytest.mark.skipif(
    not FORMATS_DIRECTORY.is_dir(), reason="PNPS_DATA has no formats/ directory"
)


def parametrize_files(pattern):
    return pytest.mark.parametrize(
        "path", sorted(FORMATS_DIRECTORY.glob(pattern)), ids=lambda p: p.name
    )


def flatten_alpha(values):
    """Convert values from 0 to 1, with optional alpha, to 0 to 255 on white."""
    values = np.atleast_3d(values)
    if values.shape[2] % 2:
        return 255 * values
    return composite_on_white(255 * values[..., :-1], values[..., -1:])


@parametrize_files("png/*")
def test_png_matches_a_decoder_in_pure_python(path):
    width, height, rows, info = png.Reader(bytes=path.read_bytes()).read()
    values = np.array(list(rows)).reshape(height, width, -1)
    if "palette" in info and info["palette"] and not info["greyscale"] and info["planes"] == 1:
        scaled = np.array(info["palette"])[values[..., 0]] / 255
    else:
        scaled = values / (2 ** info["bitdepth"] - 1)
        if "transparent" in info:
            scaled = np.dstack([scaled, (values != info["transparent"]).any(axis=2)])
    assert compute_error(path, flatten_alpha(scaled)).max() < 1.5
    with Image.open(path) as image:
        assert decode_image(image) == decode_image(path)


@parametrize_files("exif/*")
def test_orientations_match_the_upright_photograph(path):
    upright = imagecodecs.jpeg8_decode((FORMATS_DIRECTORY / "exif/Landscape_1.jpg").read_bytes())
    assert compute_error(path, upright).mean() < 4  # Each shows another digit.
    assert compute_error(path, upright[:, ::-1]).mean() > 30


@parametrize_files("other/*.tiff")
def test_tiff_matches_another_decoder(path):
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        values = page.asarray()
        if page.bitspersample == 16:
            with Image.open(path) as image:
                values = np.asarray(image)
        elif page.colormap is not None:
            values = page.colormap.T[values]
    assert compute_error(path, flatten_alpha(values / np.iinfo(values.dtype).max)).max() <= 1


@parametrize_files("other/*.bmp")
def test_bmp_matches_its_bytes(path):
    data = path.read_bytes()
    start, _, width, height = np.frombuffer(data, "<i4", 4, 10)
    channels, step, height = data[28] // 8, -np.sign(height), abs(height)
    rows = np.frombuffer(data, np.uint8, offset=start)
    rows = rows[: height * (stride := (width * channels + 3) // 4 * 4)].reshape(height, stride)
    values = rows[::step, : width * channels].reshape(height, width, channels)
    assert compute_error(path, flatten_alpha(values[..., [2, 1, 0, 3][:channels]] / 255)).max() <= 1


@parametrize_files("other/*.webp")
def test_webp_matches_another_build_of_the_decoder(path):
    assert (
        compute_error(path, flatten_alpha(imagecodecs.webp_decode(path.read_bytes()) / 255)).max()
        <= 1
    )


@pytest.mark.parametrize(
    ("name", "reference_name"),
    [
        ("video-001.lossy.webp", "video-001.bmp"),
        ("video-001-16bit.tiff", "video-001.bmp"),
        ("yellow_rose-small.bmp", "yellow_rose-small-v5.bmp"),
        ("yellow_rose.lossy-with-alpha.webp", "yellow_rose.lossless.webp"),
    ],
)
def test_formats_of_one_image_agree(name, reference_name):
    expected = np.asarray(decode_image(FORMATS_DIRECTORY / "other" / reference_name))
    assert compute_error(FORMATS_DIRECTORY / "other" / name, expected).mean() < 6
