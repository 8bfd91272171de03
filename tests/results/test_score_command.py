"""The outputs of `pnps score`, with a predictor that has no model."""

import errno
import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from pyarrow import parquet

from tests.cli.running import pnps
from tests.results.fake_predictor import FakePredictor


@pytest.fixture(autouse=True)
def predictor(monkeypatch, tmp_path):
    predictor = FakePredictor()
    monkeypatch.setattr("pnps.cli.options.load_predictor", lambda *_: predictor)
    monkeypatch.chdir(tmp_path)
    return predictor


def write_images(color, *paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 20), color).save(path, "PNG")


@pytest.mark.parametrize(("flag_count", "expected_drift"), [(1, False), (10, True)])
def test_drift_reaches_warning_and_statistics_file(flag_count, expected_drift):
    write_images("black", *(f"in/known{index}.png" for index in range(10)))
    write_images("white", *(f"in/ood{index}.png" for index in range(flag_count)))
    Path("in/empty.png").touch()
    run = pnps("score", "detector", "in", "--statistics-file", "s.json", "-o", "rows.parquet")
    statistics = json.loads(Path("s.json").read_text())
    assert run.status == 1
    assert run.err.endswith(f"10 known, {flag_count} unknown, 1 unreadable.\n")
    assert (statistics["unknown_count"], statistics["unreadable_count"]) == (flag_count, 1)
    assert statistics["drift_detected"] is expected_drift
    for command in ("discover", "adapt", "calibrate", "add --labels"):
        assert (f"`pnps {command}`" in run.err) is expected_drift
    metadata = parquet.read_metadata("rows.parquet").metadata
    assert metadata[b"detector_id"].decode() == statistics["detector_id"] == "0123456789abcdef"


def test_full_disk_at_last_output_replaces_no_file(monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_images("black", "a.png")
    outputs = [Path("rows.csv"), Path("s.json")]
    for path in outputs:
        path.write_text("old")
    monkeypatch.setattr("pnps.cli.score.asdict", raise_disk_full)
    run = pnps("score", "detector", "a.png", "-o", "rows.csv", "--statistics-file", "s.json")
    assert run.status == 2 and "No space left on device" in run.err
    assert [path.read_text() for path in outputs] == ["old", "old"]


def test_each_flagged_image_gets_distinct_overlay_inside_directory(tmp_path):
    names = ["a/x.png", "b/x.png", "b/x.jpg", "b/X.png", "b/c\\..\\d.png", f"b/{'猫' * 80}.png"]
    write_images("white", *names)
    write_images("black", "a/known.png")
    before = set(tmp_path.rglob("*"))
    run = pnps("score", "detector", "a", f"../{tmp_path.name}/b", "--anomaly-map-directory", "out")
    overlays = set(tmp_path.rglob("*")) - before - {tmp_path / "out"}
    assert run.status == 0 and {path.parent for path in overlays} == {tmp_path / "out"}
    assert len({path.name.casefold() for path in overlays}) == len(names)
    with Image.open(overlays.pop()) as overlay:
        assert overlay.getpixel((5, 2)) != overlay.getpixel((35, 15)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--anomaly-map-directory", "out"], "--detect-defects"),
        (["--anomaly-map-directory", "in/out"], "inside the input in"),
        (["--anomaly-map-directory", "out", "--ray"], "--ray"),
        (["--statistics-file", "s.txt"], ".json"),
        (["--statistics-file", "detector/detector.json"], "detector.json"),
        (["--report", "report.html"], "requires a detector directory"),
    ],
)
def test_invalid_options_fail_before_scoring(predictor, arguments, expected_text):
    predictor.has_anomaly_maps = False
    write_images("white", "in/a.png")
    run = pnps("score", "detector", "in", *arguments)
    assert (run.status, run.out) == (2, "") and expected_text in run.err


def test_score_and_serve_import_no_torch_scipy_or_pyarrow():
    pytest.importorskip("fastapi")
    write_images("white", "in/a.png")
    program = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
import pnps.serve
from pnps.cli import main, options
from tests.results.fake_predictor import FakePredictor

options.load_predictor = lambda *_: FakePredictor()
pnps.serve.serve = lambda *_, **__: None
assert main(["score", "d", "in", "--statistics-file=s.json", "--anomaly-map-directory=out"]) == 0
assert main(["serve", "d"]) == 0
assert not sys.modules.keys() & {{"torch", "scipy", "pyarrow"}}
"""
    subprocess.run([sys.executable, "-c", program], check=True)
