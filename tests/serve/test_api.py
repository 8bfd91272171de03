import base64
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

pytest.importorskip("fastapi")

from fastapi import FastAPI

from pnps import PnpsError
from pnps.cli import main
from pnps.serve import Limits, create_app
from tests.results.fake_predictor import REASON, FakePredictor
from tests.serve.server import (
    MULTIPART,
    encode_form,
    encode_image,
    get_metrics,
    run_server,
    send_request,
    start_upload,
    wait_until,
)

KNOWN_FILE, OOD_FILE = ("known.png", encode_image("black")), ("ood.png", encode_image("white"))
COLUMNS = ["path", "label", "confidence", "unknown", "ood_score", "p_value", "error"]


@pytest.fixture(scope="module")
def port():
    limits = Limits(request_bytes=50_000, request_files=4)
    with run_server(create_app(FakePredictor(), limits=limits)) as port:
        yield port


def test_concurrent_clients_get_rows_of_score(detector, saved, task, tmp_path, monkeypatch):
    app = create_app(detector, 0.2)
    monkeypatch.setenv("PNPS_CACHE", str(tmp_path / "cache"))  # `score` must compute its own rows.
    output, inputs = tmp_path / "rows.jsonl", [str(task / "test"), str(task / "ood")]
    assert main(["score", str(saved), *inputs, "-o", str(output), "--false-alarm-rate=0.2"]) == 0
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    batches = [rows[start : start + 2] for start in range(0, len(rows), 2)]

    def post_batch(batch):
        files = [(row["path"], Path(row["path"]).read_bytes()) for row in batch]
        return send_request(port, "/predict", encode_form(*files))

    with run_server(app) as port, ThreadPoolExecutor(32) as clients:
        responses = list(clients.map(post_batch, batches))
    assert {status for status, _ in responses} == {200}
    served_rows = [row for _, batch in responses for row in batch]
    assert served_rows == [pytest.approx(row, abs=1e-4) for row in rows]


def test_unreadable_file_among_others_has_only_path_and_error(port):
    body = encode_form(("猫.txt", b"text"), KNOWN_FILE)
    status, (unreadable, known) = send_request(port, "/predict", body)
    assert (status, list(unreadable), list(known)) == (200, COLUMNS, COLUMNS)
    assert {name for name, cell in unreadable.items() if cell is not None} == {"path", "error"}
    assert (unreadable["path"], known["path"], known["error"]) == ("猫.txt", "known.png", None)


def test_query_parameters_add_reason_and_overlay(port):
    body = encode_form(("a.txt", b"text"), OOD_FILE)
    _, rows = send_request(port, "/predict?return_reasons=true", body)
    assert list(rows[1]) == [*COLUMNS, "reason"]
    assert [row["reason"] for row in rows] == [None, REASON]
    _, (unreadable, flagged) = send_request(port, "/predict?return_anomaly_maps=true", body)
    assert unreadable["anomaly_overlay"] is None
    content = base64.b64decode(flagged["anomaly_overlay"].removeprefix("data:image/jpeg;base64,"))
    with Image.open(io.BytesIO(content)) as overlay:
        assert overlay.getpixel((5, 2))[1] < 150 < 240 < overlay.getpixel((35, 18))[1]
    expected = {"detail": "return_reasons='maybe' is invalid: send true or false."}
    assert send_request(port, "/predict?return_reasons=maybe", body) == (422, expected)


def test_request_cannot_name_path_to_read(port, tmp_path):
    (tmp_path / "a.png").write_bytes(KNOWN_FILE[1])
    path = str(tmp_path / "a.png")
    for part in [(None, path.encode()), (path, path.encode()), (path, b"")]:
        assert send_request(port, "/predict", encode_form(part))[0] == 422
    headers = {"Content-Type": "application/json"}
    assert send_request(port, "/predict", json.dumps({"files": [path]}), headers)[0] == 422


def test_malformed_requests_get_422(port):
    for body, headers in [
        (b"", {}),
        (encode_form(), MULTIPART),
        (b"not multipart", MULTIPART),
        (encode_form(KNOWN_FILE), {"Content-Type": "multipart/form-data"}),
        (encode_form(KNOWN_FILE, field="file"), MULTIPART),
        (encode_form(KNOWN_FILE, (None, b"0.1")), MULTIPART),
        (encode_form(KNOWN_FILE)[:-500], MULTIPART),
        (encode_form(KNOWN_FILE, KNOWN_FILE)[:-500], MULTIPART),
        (encode_form(("a.txt", b"a"), ("b.txt", b"b")), MULTIPART),
    ]:
        status, content = send_request(port, "/predict", body, headers)
        assert status == 422
        assert isinstance(content["detail"], str)


def test_too_many_files_get_413(port):
    assert send_request(port, "/predict", encode_form(*[KNOWN_FILE] * 4))[0] == 200
    assert send_request(port, "/predict", encode_form(*[KNOWN_FILE] * 5))[0] == 413


def test_excessive_content_length_is_rejected_before_body(port):
    with start_upload(port, {"Content-Length": 10**12}) as connection:
        assert connection.getresponse().status == 413


def test_excessive_chunked_body_is_rejected_before_its_end(port):
    chunk = encode_form(("large.png", bytes(70_000)))[:60_000]
    with start_upload(port, {"Transfer-Encoding": "chunked"}) as connection:
        connection.send(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        assert connection.getresponse().status == 413


def test_client_that_sends_whole_body_first_receives_413(port):
    body, headers = encode_form(("large.png", bytes(20 << 20))), MULTIPART | {"Connection": "close"}
    assert send_request(port, "/predict", body, headers)[0] == 413


@pytest.mark.parametrize(
    "limits",
    [
        Limits(queued_requests=2),
        Limits(request_files=1, queued_images=2),
        Limits(request_bytes=50_000, queued_bytes=50_000),
    ],
)
def test_full_queue_gives_503_while_health_and_metrics_respond(limits):
    predictor, release = FakePredictor(), threading.Event()
    app, stream = create_app(predictor, limits=limits), predictor.stream
    predictor.stream = lambda *args, **kwargs: release.wait(60) and stream(*args, **kwargs)
    body = encode_form(("a.png", KNOWN_FILE[1].ljust(20_000, b"\0")))
    with run_server(app) as port, ThreadPoolExecutor() as clients:
        try:
            pending = [clients.submit(send_request, port, "/predict", body) for _ in range(2)]
            wait_until(lambda: send_request(port, "/health")[1]["queued_images"] == 2)
            metrics = get_metrics(port)
            assert metrics["pnps_queued_images"] == metrics["pnps_queued_requests"] == 2
            with start_upload(port, {"Content-Length": len(body)}) as connection:
                connection.send(body)
                response = connection.getresponse()
            assert (response.status, response.headers["Retry-After"]) == (503, "1")
        finally:
            release.set()
        assert [future.result()[0] for future in pending] == [200, 200]
        assert send_request(port, "/predict", body)[0] == 200


def test_stalled_and_abandoned_uploads_release_their_quota():
    body = encode_form(KNOWN_FILE)
    limits = Limits(len(body), upload_seconds=1, queued_requests=1, queued_bytes=len(body))
    with run_server(create_app(FakePredictor(), limits=limits)) as port:
        for is_stalled in (True, False):
            with start_upload(port, {"Content-Length": len(body)}) as connection:
                connection.send(body[:1000])
                assert not is_stalled or connection.getresponse().status == 408
            wait_until(lambda: send_request(port, "/predict", body)[0] == 200)


def test_openapi_describes_actual_responses(port):
    api = send_request(port, "/openapi.json")[1]
    path = "/predict?return_reasons=true&return_anomaly_maps=true"
    schemas, [row] = (
        api["components"]["schemas"],
        send_request(port, path, encode_form(OOD_FILE))[1],
    )
    health = send_request(port, "/health")[1]
    assert (list(schemas["Row"]["properties"]), schemas["Row"]["required"]) == (list(row), COLUMNS)
    assert list(schemas["Health"]["properties"]) == list(health)
    assert health["detector_id"] == "0123456789abcdef"
    assert {"200", "413", "422", "503"} < set(api["paths"]["/predict"]["post"]["responses"])


def test_metrics_count_results_and_follow_drift_in_window(monkeypatch):
    monkeypatch.setattr("pnps.serve.deployment.DRIFT_WINDOW_SIZE", 20)
    with run_server(create_app(FakePredictor())) as port:
        send_request(port, "/predict", encode_form(*[KNOWN_FILE] * 3, *[OOD_FILE] * 7))
        send_request(port, "/predict", encode_form(("a.txt", b"text")))
        expected = {
            'pnps_results_total{label="+ve",status="known"}': 3,
            f'pnps_results_total{{label="{FakePredictor.classes[1]}",status="unknown"}}': 7,
            'pnps_results_total{label="",status="unreadable"}': 1,
            'pnps_ood_score_bucket{le="0.0"}': 3,
            "pnps_ood_score_sum": 7 * 127 - 3 * 128,
            'pnps_p_value_bucket{le="0.05"}': 7,
            'pnps_request_duration_seconds_count{status_code="200"}': 1,
            'pnps_request_duration_seconds_count{status_code="422"}': 1,
            'pnps_detector_info{detector_id="0123456789abcdef"}': 1,
            "pnps_drift_window_images": 10,
            "pnps_drift_detected": 1,
            "pnps_estimated_ood_fraction": 0.5,
        }
        assert expected.items() <= get_metrics(port).items()
        send_request(port, "/predict", encode_form(*[KNOWN_FILE] * 20))
        expected = {"pnps_drift_detected": 0, "pnps_drift_p_value": 1}
        assert expected.items() <= get_metrics(port).items()


@pytest.mark.parametrize("prefix", ["", "/mounted"])
def test_token_guards_every_route_but_health(prefix):
    parent_app, body = FastAPI(openapi_url=None), encode_form(KNOWN_FILE)
    parent_app.mount(prefix, create_app(FakePredictor(), token="secret"))
    routes = dict.fromkeys(["/", "/docs", "/metrics", "/openapi.json"]) | {"/predict": body}
    with run_server(parent_app) as port:
        assert send_request(port, f"{prefix}/health")[0] == 200
        for route, body in routes.items():
            for value in ("", "Bearer", "Bearer secre", "Bearer sécret", "Basic secret", "secret"):
                headers = MULTIPART | {"Authorization": value}
                status, content = send_request(port, prefix + route, body, headers)
                assert status == 401 and "+ve" not in str(content)
            for value in ("Bearer secret", "bearer secret"):
                headers = MULTIPART | {"Authorization": value}
                assert send_request(port, prefix + route, body, headers)[0] == 200


@pytest.mark.parametrize("token", ["", "two words", "sécret"])
def test_token_that_no_header_can_carry_is_rejected(token):
    with pytest.raises(PnpsError, match="printable ASCII"):
        create_app(FakePredictor(), token=token)
