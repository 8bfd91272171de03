import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("fastapi")

from pnps.cli.options import load_predictor
from pnps.serve import create_app
from pnps.serve.reloading import Reloader
from tests.results.fake_predictor import FakePredictor
from tests.serve.server import (
    encode_form,
    encode_image,
    get_metrics,
    run_server,
    send_request,
    wait_until,
)

BODY = encode_form(("a.png", encode_image("white")))


def test_directory_reloads_after_save_and_survives_damage(saved, task, tmp_path, caplog):
    directory = shutil.copytree(saved, tmp_path / "detector")
    reloader = Reloader(directory, lambda: load_predictor(directory, "cpu", None), None)
    detector = load_predictor(directory, "cpu", None)
    app, old_id = create_app(load_predictor(directory, "cpu", None)), detector.detector_id
    with run_server(app) as port:
        assert not reloader.reload_if_changed(app)
        detector.add("yellow", task / "ood" / "yellow").save(directory)
        tensors_path = next(directory.rglob("*.safetensors"))
        content = tensors_path.read_bytes()
        tensors_path.write_bytes(content[:100])
        assert [reloader.reload_if_changed(app) for _ in range(2)] == [False, False]
        assert caplog.text.count(f"Keeping detector {old_id}") == 1
        assert send_request(port, "/health")[1]["detector_id"] == old_id
        assert send_request(port, "/predict", BODY)[0] == 200

        tensors_path.write_bytes(content)
        assert reloader.reload_if_changed(app)
        health, metrics = send_request(port, "/health")[1], get_metrics(port)
        assert (health["detector_id"], health["classes"]) == (detector.detector_id, 4)
        assert b"yellow" in send_request(port, "/")[1]
        for outcome in ("success", "failure"):
            assert metrics[f'pnps_reloads_total{{outcome="{outcome}"}}'] == 1


def test_request_in_progress_finishes_on_predictor_of_replaced_file(tmp_path):
    path, release = tmp_path / "model.onnx", threading.Event()
    path.write_text("old")

    def load_from_file():
        name = path.read_text()
        return FakePredictor(name, (name, name), false_alarm_rate={"old": 0.05, "new": 0.1}[name])

    reloader, old_predictor = Reloader(path, load_from_file, None), load_from_file()
    app, stream = create_app(old_predictor), old_predictor.stream
    old_predictor.stream = lambda *args, **kwargs: release.wait(60) and stream(*args, **kwargs)
    with run_server(app) as port, ThreadPoolExecutor() as client:
        try:
            pending = client.submit(send_request, port, "/predict", BODY)
            wait_until(lambda: send_request(port, "/health")[1]["queued_images"] == 1)
            path.rename(tmp_path / "previous.onnx")
            assert not reloader.reload_if_changed(app)
            path.write_text("new")
            assert reloader.reload_if_changed(app)
            assert send_request(port, "/predict", BODY)[1][0]["label"] == "new"
        finally:
            release.set()
        assert pending.result()[1][0]["label"] == "old"
        assert send_request(port, "/health")[1]["false_alarm_rate"] == 0.1
        assert get_metrics(port)["pnps_drift_window_images"] == 1
