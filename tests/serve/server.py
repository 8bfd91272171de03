"""A real server on a free loopback port, and a minimal client for it."""

import http.client
import io
import json
import socket
import threading
import time
from contextlib import closing, contextmanager

from PIL import Image

MULTIPART = {"Content-Type": "multipart/form-data; boundary=test-boundary"}


@contextmanager
def run_server(app):
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def encode_image(color):
    """Return a PNG that `FakePredictor` flags if `color` is white, and accepts if it is black."""
    Image.new("RGB", (40, 20), color).save(buffer := io.BytesIO(), "PNG", compress_level=0)
    return buffer.getvalue()


def encode_form(*files, field="files"):
    """Return a multipart body of (name, content) pairs. A part with no name is a text field."""
    parts = (
        f'--test-boundary\r\nContent-Disposition: form-data; name="{field}"'.encode()
        + (f'; filename="{name}"'.encode() if name else b"")
        + b"\r\n\r\n%b\r\n" % content
        for name, content in files
    )
    return b"".join(parts) + b"--test-boundary--\r\n"


def start_upload(port, headers, host="127.0.0.1"):
    """Send the headers of a POST, and return its connection."""
    connection = http.client.HTTPConnection(host, port, timeout=60)
    connection.putrequest("POST", "/predict")
    for name, value in (MULTIPART | headers).items():
        connection.putheader(name, value)
    connection.endheaders()
    return closing(connection)


def send_request(port, path, body=None, headers=MULTIPART, host="127.0.0.1"):
    """Return the status and content of a POST if there is a `body`, or else of a GET."""
    with closing(http.client.HTTPConnection(host, port, timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        is_json = response.headers["Content-Type"] == "application/json"
        return response.status, json.load(response) if is_json else response.read()


def get_metrics(port):
    """Return the samples of /metrics, by their name with its labels."""
    lines = send_request(port, "/metrics")[1].decode().splitlines()
    samples = (line.rpartition(" ") for line in lines if not line.startswith("#"))
    return {name: float(value) for name, _, value in samples}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
