"""The server's pages, in Chromium and Firefox."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

pytest.importorskip("fastapi")

from pnps.pages import render_page
from pnps.serve import create_app
from tests.report.browser import fits_phone_viewport
from tests.results.fake_predictor import REASON, FakePredictor
from tests.serve.server import encode_image, run_server

expect = pytest.importorskip("playwright.sync_api").expect

FILES = {
    "<b>flagged.png": encode_image("white"),
    "camera_07_2026-01-15_inspection_line_b_000123.png": encode_image("black"),
    "damaged.png": b"not an image",
}


@pytest.fixture(scope="module")
def url():
    with run_server(create_app(FakePredictor())) as port:
        yield f"http://127.0.0.1:{port}/"


def upload_files(page, files=FILES):
    page.locator("#file-input").set_input_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    )
    expect(page.locator(".result .badge")).to_have_count(len(files))


def test_cards_show_result_reason_overlay_and_error(open_page, url):
    page = open_page(url)
    upload_files(page)
    expect(page.locator(".result h3")).to_have_text(list(FILES))
    expect(page.locator(".badge")).to_have_text(["unknown", "known", "not scored"])
    flagged, known, damaged = page.locator(".result").all()
    expect(known.locator("dd")).to_have_text(["+ve", "75.0%", "-128.00", "0.6"])
    expect(flagged.locator(".reason")).to_have_text(REASON)
    expect(flagged.get_by_alt_text("anomalous regions")).to_have_js_property("naturalWidth", 40)
    expect(damaged).to_contain_text("The file is unreadable: ")
    expect(damaged).to_have_css("border-top-color", "rgb(179, 32, 44)")
    assert page.locator(".result b, .result i, #summary i").count() == 0


def test_narrow_viewports_show_whole_names_and_unbroken_numbers(open_page, url):
    page = open_page(url)
    upload_files(page)
    for width in (320, 360, 390):
        assert fits_phone_viewport(page, width)
        assert page.locator("h3").evaluate_all(
            "(titles) => titles.every((title) => title.scrollWidth <= title.clientWidth)"
        )
        line_counts = page.locator("dd:not(:first-of-type)").evaluate_all(
            """(cells) => cells.map((cell) => {
                const range = new Range();
                range.selectNodeContents(cell);
                return range.getClientRects().length;
            })"""
        )
        assert line_counts == [1] * 6


def test_dropped_directories_are_listed_recursively(open_page, url, tmp_path):
    names = ["parts/a.png", "parts/b.png", "parts/nested/a.png", "loose.png"]
    # Chromium lists a directory in batches of 100.
    hidden_names = [f"parts/.hidden{index}" for index in range(500)]
    for name in names + hidden_names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(encode_image("black"))
    (tmp_path / "empty").mkdir()
    page = open_page(url)
    session = page.context.new_cdp_session(page)
    paths = [str(tmp_path / name) for name in ("parts", "loose.png", "empty")]
    data = {"items": [], "files": paths, "dragOperationsMask": 1}
    for event in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": event, "x": 600, "y": 200, "data": data})
    expect(page.locator(".result h3")).to_have_text([*names, "empty"])
    expect(page.locator(".badge.known")).to_have_count(len(names))
    expect(page.locator(".failed")).to_contain_text("The directory has no files.")


def test_page_is_usable_with_token(open_page):
    with run_server(create_app(FakePredictor(), token="secret")) as port:
        page = open_page(f"http://127.0.0.1:{port}/")
        expect(page.locator("#drop-zone")).to_be_hidden()
        page.get_by_label("Token").fill("wrong")
        page.get_by_role("button").click()
        expect(page.get_by_role("alert")).to_have_text("The token is wrong.")
        page.get_by_label("Token").fill("secret")
        page.get_by_role("button").click()
        expect(page.locator("#summary")).to_contain_text("knows +ve, a <i>long</i>")
        upload_files(page)
        expect(page.locator(".badge")).to_have_text(["unknown", "known", "not scored"])
        assert "secret" not in page.url


def test_page_works_in_firefox(tmp_path):
    executable = shutil.which("firefox-esr") or shutil.which("firefox")
    if not executable or not (Path(__file__).parents[2] / "node_modules").is_dir():
        pytest.skip("it requires Firefox and `npm ci`")
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)
    with run_server(create_app(FakePredictor(), token="secret")) as port:
        arguments = [
            executable,
            f"http://127.0.0.1:{port}/",
            "secret",
            *(tmp_path / name for name in FILES),
        ]
        output = subprocess.check_output(
            ["node", Path(__file__).with_name("firefox.js"), *arguments]
        )
    state = json.loads(output)
    assert state.pop("scrollWidth") <= 320
    assert state == {
        "names": list(FILES),
        "badges": ["unknown", "known", "not scored"],
        "reasons": [REASON],
        "errors": [],
    }


def test_api_page_lists_routes(open_page, url):
    page = open_page(url)
    page.get_by_role("link", name="API").click()
    for text in ("POST /predict", "GET /health", "GET /metrics", "return_reasons", "503"):
        expect(page.locator("main")).to_contain_text(text)
    assert fits_phone_viewport(page, 320)


def test_script_with_crlf_line_endings_runs(open_page, tmp_path, monkeypatch):
    assets = tmp_path / f"crlf_{tmp_path.name}" / "assets"
    assets.mkdir(parents=True)
    (assets.parent / "__init__.py").touch()
    (assets / "a.js").write_bytes(b'const main = getElement("main");\r\nmain.append("ran");\r\n')
    template = '{% extends "page.html" %}{% block body %}<main id="main">It </main>{% endblock %}'
    (assets / "a.html").write_text(template)
    monkeypatch.syspath_prepend(tmp_path)
    (path := tmp_path / "a.html").write_bytes(
        render_page(assets.parent.name, "a", ["a.js"]).encode()
    )
    expect(open_page(path.as_uri()).locator("main")).to_have_text("It ran")
