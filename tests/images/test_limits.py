import io
import os
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from pnps.errors import PnpsError
from pnps.images import (
    UnreadableImageError,
    decode_image,
    load_labelled_images,
    read_bytes,
    read_class_names,
)
from tests.images.sample_images import (
    compute_error,
    encode_image,
    encode_png16,
    encode_tiff,
    make_gradient,
)

MEMORY_LIMITED_SCRIPT = """
import resource, sys
from PIL import Image
import pnps.images as images, pnps.metrics
from pnps.errors import PnpsError

for format_name in ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF"):
    Image.new("RGB", (8, 8)).save(path := f"{sys.argv[1]}.image", format_name)
    images.infer_pixel_ranges([path]), images.decode_image(path)
slow_imports = {"torch", "scipy", "sklearn", "pyarrow", "tifffile", "imagecodecs", "pillow_heif"}
assert not slow_imports & set(sys.modules)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20),) * 2)
for path in sys.argv[1:]:
    try:
        (images.load_labelled_images if path.endswith(".csv") else images.decode_image)(path)
    except PnpsError as error:
        print(error)
print(images.resize_to_array(Image.new("RGB", (1, 1_000_000)), 224, True, 3).shape)
"""


def generate_oversized_headers():
    side = struct.pack(">II", 60_000, 60_000)
    for data in (encode_image(make_gradient()), encode_png16(make_gradient())):
        header = data[12:16] + side + data[24:29]
        yield data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    yield encode_image(make_gradient(), "JPEG").replace(
        b"\0\x30\0\x40", struct.pack(">HH", 60_000, 60_000), 1
    )
    yield encode_image(make_gradient(), "BMP").replace(struct.pack("<II", 64, 48), side[::-1], 1)
    yield encode_image(make_gradient(), "GIF").replace(
        b"\x40\0\x30\0", struct.pack("<HH", 60_000, 60_000), 1
    )
    yield encode_tiff(make_gradient(), description='<OME><Pixels SizeT="2000000000"/></OME>')
    yield b"P5 60000 60000 65535\n"
    for data in (encode_tiff(make_gradient()), encode_tiff(make_gradient().astype(np.float32))):
        for tag, old in ((256, 64), (257, 48)):
            data = data.replace(*(struct.pack("<HHII", tag, 4, 1, n) for n in (old, 60_000)))
        yield data


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
def test_limits_are_checked_before_allocation(tmp_path):
    for index, data in enumerate(generate_oversized_headers()):
        (tmp_path / f"{index}.img").write_bytes(data)
    for name in ("sparse.jpg", "sparse.csv"):
        with (tmp_path / name).open("wb") as file:
            file.truncate(2 << 30)
    paths = list(tmp_path.iterdir())
    process = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *paths], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    *errors, shape = process.stdout.splitlines()
    assert ["over the limit" in line for line in errors] == [True] * len(paths), errors
    assert shape == "(224, 224, 3)"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format_name", ["JPEG", "TIFF"])
def test_200_megapixels_decode_with_pillow_limit_unchanged(format_name):
    image = Image.new("L", (16_320, 12_240), 90)
    image.paste(200, (8160, 0, 16_320, 12_240))
    data = encode_image(image, format_name)
    decoded = decode_image(data, size=224)
    assert [decoded.getpixel((x, 300))[0] for x in (9, decoded.width - 9)] == [90, 200]
    assert Image.MAX_IMAGE_PIXELS == 89_478_485
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(data))


@pytest.mark.parametrize("bits", [8, 10])
def test_avif_over_pillow_limit_is_decoded(monkeypatch, bits):
    monkeypatch.setattr("pnps.images.readers.PILLOW_DEFAULT_LIMIT", 100)
    values = (make_gradient() / 255 * (2**bits - 1)).astype("u1" if bits == 8 else "u2")
    data = imagecodecs.avif_encode(values, bitspersample=bits, speed=10)
    assert compute_error(data, make_gradient()).max() <= 1


def test_lowered_pillow_limit_applies(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500)
    with pytest.raises(UnreadableImageError, match="over the limit of 1,000 pixels"):
        decode_image(encode_image(make_gradient()))


def test_too_many_classes(tmp_path):
    names = [f"c{index}" for index in range(25_001)]
    assert len(read_class_names(names[:-1])) == 25_000
    (tmp_path / "names.txt").write_text("\n".join(names))
    (tmp_path / "labels.csv").write_text("".join(f"{name}.jpg,{name}\n" for name in names))
    for value in (names, tmp_path / "names.txt"):
        with pytest.raises(PnpsError, match="25,000 classes"):
            read_class_names(value)
    with pytest.raises(PnpsError, match="25,000 classes"):
        load_labelled_images(tmp_path / "labels.csv")
    with pytest.raises(PnpsError, match="1,000 characters"):
        read_class_names(["cat", "x" * 1001])


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_only_regular_files_are_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    for name, cause in [("pipe.jpg", "regular"), (".", "regular"), ("gone.jpg", "no such file")]:
        with pytest.raises(UnreadableImageError, match=cause):
            read_bytes(tmp_path / name)
