"""`pnps serve`, with a predictor that has no model."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import pytest

pytest.importorskip("fastapi")

from pnps.cli import main
from tests.results.fake_predictor import FakePredictor
from tests.serve.server import encode_form, encode_image, send_request, start_upload, wait_until

BODY = encode_form(("a.png", encode_image("white")))
PROGRAM = """
import sys
import pnps.serve.server
from pnps.cli import main, options
from tests.results.fake_predictor import FakePredictor

pnps.serve.server.SHUTDOWN_TIMEOUT_SECONDS = int(sys.argv.pop())
options.load_predictor = lambda path, *_: FakePredictor(path.read_text())
sys.exit(main())
"""
requires_sigterm = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")


@contextmanager
def run_command(directory, *arguments, token="", shutdown_timeout=25):
    """Yield the process and its port."""
    (path := directory / "model.onnx").write_text("first")
    command = [sys.executable, "-c", PROGRAM, "serve", path, "--port=0", *arguments]
    with subprocess.Popen(
        [*command, str(shutdown_timeout)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PNPS_TOKEN": token},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            line = process.stderr.readline()
            yield process, int(re.search(r"http://(?:127\.0\.0\.1|\[::1\]):(\d+)", line)[1])
        finally:
            process.kill()


def is_port_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@requires_sigterm
def test_sigterm_finishes_active_upload_and_gives_stalled_one_503(tmp_path):
    headers = {"Content-Length": len(BODY)}
    with (
        run_command(tmp_path, "--allow-host=proxy.test") as (process, port),
        start_upload(port, headers) as active,
        start_upload(port, headers) as stalled,
    ):
        for name, status in {"localhost": 200, "proxy.test": 200, "b.test": 400}.items():
            assert send_request(port, "/health", headers={"Host": name})[0] == status
        stalled.send(BODY[:100])
        active.send(BODY[:100])
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: is_port_closed(port))
        active.send(BODY[100:])
        assert json.load(active.getresponse())[0]["path"] == "a.png"
        response = stalled.getresponse()
        assert response.status == 503 and "stopping" in json.load(response)["detail"]
        assert (process.wait(60), process.stderr.read()) == (0, "")


@requires_sigterm
def test_request_past_shutdown_timeout_gets_503_without_traceback(tmp_path):
    with (
        run_command(tmp_path, shutdown_timeout=0) as (process, port),
        start_upload(port, {"Content-Length": len(BODY)}) as connection,
    ):
        assert send_request(port, "/health")[0] == 200
        process.send_signal(signal.SIGTERM)
        assert (connection.getresponse().status, process.wait(60)) == (503, 0)
        assert len(process.stderr.readlines()) == 1


def test_ipv6_loopback_with_token_and_reload(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback address")
    with run_command(tmp_path, "--host=::1", token="secret\n") as (process, port):
        for value, status in {"": 401, "Bearer secret": 200}.items():
            assert (
                send_request(port, "/metrics", None, {"Authorization": value}, "::1")[0] == status
            )
        (tmp_path / "next").write_text("second")
        (tmp_path / "next").replace(tmp_path / "model.onnx")
        wait_until(lambda: send_request(port, "/health", host="::1")[1]["detector_id"] == "second")
        assert process.stderr.readline() == "Reloaded: detector second.\n"


@pytest.mark.parametrize(
    ("arguments", "token", "is_started"),
    [
        (["--host=0.0.0.0"], "", False),
        (["--host=::"], " ", False),
        (["--host="], "", False),
        (["--host=0.0.0.0"], "secret", True),
        (["--host=0.0.0.0", "--allow-unauthenticated"], "", True),
        (["--host=localhost"], "", True),
        (["--host=[::1]"], "", True),
    ],
)
def test_public_address_requires_token_or_flag(monkeypatch, capsys, arguments, token, is_started):
    monkeypatch.setenv("PNPS_TOKEN", token)
    monkeypatch.setattr("pnps.serve.serve", serve := Mock())
    monkeypatch.setattr("pnps.cli.options.load_predictor", lambda *_: FakePredictor())
    assert main(["serve", "detector", *arguments]) == (0 if is_started else 2)
    assert (serve.called, "PNPS_TOKEN" in capsys.readouterr().err) == (is_started, not is_started)


def test_port_in_use_is_one_line_error(monkeypatch, capsys):
    monkeypatch.setattr("pnps.cli.options.load_predictor", lambda *_: FakePredictor())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert main(["serve", "detector", "--port", str(listener.getsockname()[1])]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "choose another --host or --port" in line
