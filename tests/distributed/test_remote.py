"""URIs without Ray. The expected values are the results for the same local files."""

import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import tifffile

from pnps.errors import PnpsError
from pnps.images import find_images, infer_pixel_ranges, limits, load_labelled_images, read_bytes
from pnps.images.finding import is_image


def test_bucket_and_directory_give_equal_results(s3, detector, images):
    root = s3.upload(images, "plain")
    expected = [
        replace(r, path=r.path.replace(str(images), root)) for r in detector.predict(images)
    ]
    assert detector.predict(root) == expected
    assert list(find_images([root + "/"])) == [result.path for result in expected]


def test_file_uri_and_directory_give_equal_results(detector, images):
    results = detector.predict(f"file://{images}")
    assert results == [replace(r, path=f"file://{r.path}") for r in detector.predict(images)]


def test_class_directories_in_a_bucket(s3, task):
    root = s3.upload(task / "test", "labelled")
    remote, local = load_labelled_images(root), load_labelled_images(task / "test")
    assert (remote.classes, remote.labels) == (local.classes, local.labels)
    assert remote.paths == tuple(p.replace(str(task / "test"), root) for p in local.paths)


def test_a_header_is_read_from_a_bucket(s3, tmp_path):
    tifffile.imwrite(tmp_path / "deep.tif", np.full((300, 300), 4000, np.uint16))
    assert infer_pixel_ranges([s3.upload(tmp_path, "deep") + "/deep.tif"]).integer_white == 4095


def test_a_missing_or_oversized_object_is_one_error_row(s3, detector, images, monkeypatch):
    s3.write("one.png", (images / "known.png").read_bytes())
    missing, valid = detector.predict(["s3://photos/none.png", "s3://photos/one.png"])
    assert missing.error == "no such file or directory" and valid.error is None
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 100)
    assert "over the limit" in detector.predict("s3://photos/one.png")[0].error


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("s3://photos/nowhere", "does not exist"),
        ("s3://no-bucket", "does not exist"),
        ("http://127.0.0.1:1/a.jpg", "cannot be read"),
        ("s3://key:secret@photos/a.jpg", "contains a password"),
    ],
)
def test_invalid_uri_is_rejected_eagerly(s3, uri, message):
    with pytest.raises(PnpsError, match=message) as error:
        find_images([uri])
    assert "secret" not in str(error.value)


def test_label_file_in_a_bucket(s3):
    s3.write("hub/images/1.png", b"")
    s3.write("hub/metadata.csv", b"file_name,label\nimages/1.png,cat")
    labelled = load_labelled_images("s3://photos/hub")
    assert (labelled.paths, labelled.classes) == (("s3://photos/hub/images/1.png",), ("cat",))


def test_throttled_requests_are_retried_and_denied_objects_are_kept(aws_environment, monkeypatch):
    statuses = [503] * 5

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(403 if "denied" in self.path else (statuses or [200]).pop())
            self.send_header("Content-Length", "4")
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"data")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        assert read_bytes("s3://photos/1.png") == b"data" and not statuses
        assert is_image("s3://photos/denied") and not is_image("s3://photos/text")
        server.shutdown()
