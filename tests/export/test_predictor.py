import io
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, repeat

import numpy as np
import pytest
from PIL import Image

from pnps.onnx_predictor import OnnxPredictor
from tests.cli.running import pnps


@pytest.fixture(scope="module")
def predictor(exported):
    return OnnxPredictor(exported)


def test_attributes_equal_the_detectors(predictor, detector):
    names = "classes", "detector_id", "calibration_group_count", "has_anomaly_maps", "pixel_ranges"
    assert [getattr(predictor, x) for x in names] == [getattr(detector, x) for x in names]
    for rate in (None, 0.3, 0.001):
        assert predictor.threshold(rate) == detector.threshold(rate)
        assert predictor.guarantees(rate) == detector.guarantees(rate)


def test_every_source_type_gets_the_same_score(predictor, task):
    path = task / "test" / "red_disc" / "000.png"
    image, rotated = Image.open(path), io.BytesIO()
    exif = Image.Exif()
    exif[274] = 6
    image.rotate(90).save(rotated, "PNG", exif=exif)
    sources = [path, path.read_bytes(), np.array(image), rotated.getvalue(), Image.open(rotated)]
    first, *others = predictor.predict(sources)
    assert first.path == str(path) and first.label == "red_disc"
    assert [(x.path, x.ood_score) for x in others] == [(None, first.ood_score)] * 4


def test_reused_buffer_is_copied(predictor, task):
    paths, buffer = sorted(task.glob("test/*/*")), np.empty((40, 40, 3), np.uint8)

    def iterate_frames():
        for path in paths:
            buffer[:] = Image.open(path)
            yield buffer

    actual, expected = (predictor.predict(images) for images in (iterate_frames(), paths))
    assert [x.ood_score for x in actual] == [x.ood_score for x in expected]


def test_unreadable_images_get_the_detectors_rows(predictor, detector, tmp_path):
    sources = [b"text", tmp_path / "missing.png", None]
    results = predictor.predict(sources)
    assert results == detector.predict(sources) and all(x.error for x in results)


def test_stream_is_lazy_and_thread_safe(predictor, task):
    path = task / "ood" / "white" / "000.png"
    assert list(islice(predictor.stream(repeat(path)), 2)) == predictor.predict([path, path])
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(predictor.predict, [task / "ood"] * 4))
    assert results == [predictor.predict(task / "ood")] * 4


def test_score_takes_an_export_and_another_rate(exported, saved, task):
    actual, expected = (
        pnps("score", path, task / "ood", "--false-alarm-rate", "0.001").rows
        for path in (exported, saved)
    )
    assert len(actual) == 20 and list(actual[0]) == list(expected[0])
    assert [(x["path"], x["p_value"]) for x in actual] == [(x["path"], "") for x in expected]


def test_server_takes_an_export(predictor, task):
    client_module = pytest.importorskip("fastapi.testclient")
    from pnps.serve import create_app

    path = task / "test" / "blue_bar" / "000.png"
    with client_module.TestClient(create_app(predictor)) as client:
        assert client.get("/health").json()["detector_id"] == predictor.detector_id
        assert "blue_bar" in client.post("/predict", files={"files": path.read_bytes()}).text


def test_invalid_files_and_options_are_rejected(exported, task, tmp_path):
    import onnx

    (tmp_path / "truncated.onnx").write_bytes(exported.read_bytes()[:5000])
    model = onnx.load(exported)
    onnx.helper.set_model_props(model, {"classes": json.dumps(["a"])})
    onnx.save(model, tmp_path / "other.onnx")
    for name in ("missing.onnx", "truncated.onnx", "other.onnx"):
        assert pnps("score", tmp_path / name, task / "ood").is_rejected(name, "`pnps export`")
    assert pnps("score", exported, task / "ood", "--device", "cuda").is_rejected("--device cuda")


def test_telemetry_is_disabled_before_the_import(exported):
    script = """
import os, sys
from pnps.onnx_predictor import OnnxPredictor
def print_variable(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        if "ORT_DISABLE_TELEMETRY" not in os.environ:
            os._exit(1)
assert "onnxruntime" not in sys.modules
sys.addaudithook(print_variable)
OnnxPredictor(sys.argv[1])
assert "torch" not in sys.modules
"""
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    output = subprocess.check_output([sys.executable, "-c", script, exported], env=environment)
    assert output.split()[0] == b"1"
