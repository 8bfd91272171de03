import io

import pillow_heif
import pytest
from PIL import Image

from pnps.images import frames, read_bytes
from tests.cli.running import pnps
from tests.images.sample_images import encode_image, make_gradient

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL.TiffImagePlugin")


@pytest.fixture(autouse=True)
def reset_rate_limit(monkeypatch):
    monkeypatch.setattr(frames, "_indices", {})


def encode_frames(format_name, frame_count):
    first, *others = (Image.fromarray(make_gradient() // (n + 1)) for n in range(frame_count))
    if format_name != "HEIF":
        return encode_image(first, format_name, save_all=True, append_images=others)
    file = pillow_heif.from_pillow(first)
    for frame in others:
        file.add_from_pillow(frame)
    file.save(stream := io.BytesIO(), enc_params={"preset": "ultrafast"})
    return stream.getvalue()


@pytest.mark.parametrize("format_name", ["TIFF", "GIF", "PNG", "WEBP", "AVIF", "HEIF"])
def test_warning_names_file_and_frame_count(tmp_path, caplog, format_name):
    for frame_count in (1, 6):
        data = encode_frames(format_name, frame_count)
        (path := tmp_path / f"{frame_count}.image").write_bytes(data)
        assert read_bytes(path) == data
    [record] = caplog.records
    assert record.name.startswith("pnps.")
    assert f"{path} has 6 frames" in record.getMessage()


def test_mpo_and_corrupt_files_count_as_one_frame():
    for data in (encode_frames("MPO", 2), encode_frames("TIFF", 2)[:9], b"GIF89a", b""):
        assert frames.count_frames(data) == 1


def test_warnings_are_rate_limited_within_a_run(caplog, monkeypatch):
    data = encode_frames("GIF", 2)
    for index in range(1000):
        frames.warn_if_multiframe(f"{index}.gif", data)
    assert len(caplog.records) == 8
    assert "1,000 such files" in caplog.messages[-1]
    monkeypatch.setattr(frames, "_last_time", frames._last_time - 61)
    frames.warn_if_multiframe("later.gif", data)
    assert "later.gif has 2 frames" in caplog.messages[-1]


def test_score_warns_also_when_the_result_is_cached(saved, tmp_path):
    (path := tmp_path / "sequence.tif").write_bytes(encode_frames("TIFF", 6))
    for _ in range(2):
        assert " ".join(pnps("score", saved, path).err.split()).count("has 6 frames") == 1
