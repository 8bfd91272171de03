"""The reports, in Chromium and Firefox."""

import base64
import csv
import io
import json
import re
import shlex
import shutil
import subprocess
import tracemalloc
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

from pnps import Detector, Result, evaluate
from pnps.calibration import ConformalCalibrator, ResultBuilder
from pnps.cli import main
from pnps.report import ScoreReport, write_evaluation
from pnps.results import DriftMonitor
from pnps.results.writers import write_csv
from tests.conftest import draw_images
from tests.report.browser import fits_phone_viewport

expect = pytest.importorskip("playwright.sync_api").expect

SPECIAL_NAMES = ["<b>x.jpg", "<img src=x onerror=alert(1)>.png", 'a;"b", 猫.png', "=1+1.png"]
NEW_CLASSES = {
    "yellow": ((225, 225, 30), 30),
    "white": ((228, 228, 228), 15),
    "black": ((27, 27, 27), 10),
}
# Returns the text whose WCAG contrast ratio is under 4.5, and the controls under 24 px high.
FIND_ACCESSIBILITY_ERRORS = """() => {
    const getLuminance = (colour) => colour.match(/[\\d.]+/g).slice(0, 3)
        .map((x) => (x <= 10 ? x / 3294.6 : ((x / 255 + 0.055) / 1.055) ** 2.4))
        .reduce((sum, x, i) => sum + x * [0.2126, 0.7152, 0.0722][i], 0.05);
    const getBackground = (element) => {
        const colour = getComputedStyle(element).backgroundColor;
        return colour.startsWith("rgba") ? getBackground(element.parentElement) : colour;
    };
    return [...document.querySelectorAll("body *")].filter((element) => {
        if (!element.checkVisibility()) return false;
        const isControl = element.matches("button, input, select, summary");
        if (isControl && element.getBoundingClientRect().height < 24) return true;
        const hasText = [...element.childNodes].some((node) => node.data?.trim());
        const { color } = getComputedStyle(element);
        const ratio = getLuminance(color) / getLuminance(getBackground(element));
        return hasText && Math.max(ratio, 1 / ratio) < 4.5;
    }).map((element) => element.outerHTML.slice(0, 80));
}"""


def write_report(detector, results, path, rate=None):
    report = ScoreReport(detector, rate)
    for result in results:
        report.add(result)
    report.write(path)
    return path.as_uri()


def read_page_data(path):
    return json.loads(re.search('application/json">(.*?)</script>', path.read_text())[1])


def parse_csv(text):
    """Return the rows by path, with numeric cells as floats."""
    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    for row in rows:
        for column in ("confidence", "ood_score", "p_value"):
            row[column] = row.get(column) and float(row[column])
    return {row["path"]: row for row in rows}


def get_expected_rows(results):
    write_csv(results, file := io.BytesIO())
    return parse_csv(file.getvalue().decode())


def download_rows(page, selector="#download"):
    with page.expect_download() as download_info:
        page.locator(selector).click()
    return parse_csv(download_info.value.path().read_bytes().decode())


def set_rate(page, percent):
    """Move the slider to `percent`, one stop at a time."""
    page.evaluate(
        """(expected) => {
            const [slider, output] = ["rate", "rate-text"].map((id) => document.getElementById(id));
            for (let i = 0; i < 99 && output.textContent !== expected; i++) {
                slider.stepUp(Math.sign(parseFloat(expected) - parseFloat(output.textContent)));
                slider.dispatchEvent(new Event("input"));
            }
        }""",
        f"{percent}%",
    )
    expect(page.locator("#rate-text")).to_have_text(f"{percent}%")


def replace_calibrator(detector, scores, labels=None, groups=None, **options):
    indices = np.arange(len(scores))
    columns = indices % 3 if labels is None else labels, indices if groups is None else groups
    calibrator = ConformalCalibrator(0.5, **options).fit(np.array(scores), *columns)
    return Detector(replace(detector._state, calibrator=calibrator))


def create_results(detector, scores):
    return [
        Result(f"missing/{i}.jpg", detector.classes[i % 3], 0.5, False, float(np.float32(score)))
        for i, score in enumerate(scores)
    ]


@pytest.fixture(scope="module")
def inputs(task, tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    shutil.copytree(task / "test", directory / "test")
    shutil.copytree(task / "ood", directory / "ood")
    for name, source in zip(SPECIAL_NAMES, (task / "ood" / "yellow").iterdir(), strict=False):
        shutil.copy(source, directory / name)
    (directory / "<i>broken.jpg").write_text("no image")
    return directory


@pytest.fixture(scope="module")
def report(saved, inputs, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    rows = path.with_suffix(".csv")
    assert main(["score", str(saved), str(inputs), "-o", str(rows), "--report", str(path)]) == 1
    return path


def test_download_equals_score_output_at_each_rate(open_page, report, detector, inputs):
    page, flag_counts = open_page(report.as_uri()), set()
    page.get_by_label("All", exact=True).check()
    for percent in (5, 1, 2.5, 10, 50):
        set_rate(page, percent)
        results = detector.predict(inputs, percent / 100)
        assert download_rows(page) == get_expected_rows(results)
        flagged = sum(result.unknown and not result.error for result in results)
        expect(page.locator("h1")).to_contain_text(f"{flagged} of 54 images")
        assert page.locator("#unguaranteed").is_visible() == (percent == 1)
        flag_counts.add(flagged)
    assert len(flag_counts) > 1


def test_every_stop_follows_the_conformal_rule_on_ties(open_page, detector, tmp_path):
    known = np.repeat(np.linspace(0, 1, 333, dtype=np.float32), 3)
    scores = np.r_[known[::3], np.nextafter(known[::3], np.float32(2))]
    detector = replace_calibrator(detector, known)
    page = open_page(
        write_report(detector, create_results(detector, scores), tmp_path / "r.html", 0.0123)
    )
    expect(page.locator("#rate-text")).to_have_text("1.23%")
    output = page.locator("#rate").evaluate(
        """(slider) => Array.from({ length: +slider.max + 1 }, (_, stop) => {
            slider.value = stop;
            slider.dispatchEvent(new Event("input"));
            return ["#rate-text", "h1"].map((q) => document.querySelector(q).textContent);
        })"""
    )
    p_values = ((known >= scores[:, None]).sum(1) + 1) / 1000
    assert len(output) > 30
    for rate, headline in output:
        assert int(headline.split()[0]) == (p_values <= float(f"{rate[:-1]}e-2")).sum()


def test_file_names_are_not_interpreted_as_markup(open_page, report):
    page = open_page(report.as_uri())
    page.get_by_label("All", exact=True).check()
    for name in SPECIAL_NAMES:
        page.get_by_label("Filter by path").fill(name)
        page.locator("#images .tile").click()
        expect(page.locator("#viewer code")).to_contain_text(name)
        assert page.locator("#viewer img").first.evaluate(
            "i => i.decode().then(() => i.naturalWidth)"
        )
        assert page.locator("#viewer code *").count() == 0
        page.keyboard.press("Escape")
    page.get_by_text("1 unreadable file").click()
    expect(page.locator("#unreadable")).to_contain_text("<i>broken.jpg")


def test_download_escapes_formulas_as_score_does(open_page, detector, tmp_path):
    names = ["=1+1", " +x", "-1", "@a", "＝b", "\tc", "a\nb", "</script><b>", "\udcff", "\ufeffa"]
    detector.rename_class(detector.classes[0], "=SUM(A1)</script>")
    detector = replace_calibrator(detector, [])
    rows = [Result(name, detector.classes[0], 0.5, True, 1.5) for name in names]
    downloaded = download_rows(open_page(write_report(detector, rows, tmp_path / "r.html")))
    assert downloaded == get_expected_rows(rows)
    assert downloaded["./=1+1"]["label"] == "'=SUM(A1)</script>"


def test_filters_select_rows_in_descending_score_order(open_page, report, detector, inputs):
    page = open_page(report.as_uri())
    results = [result for result in detector.predict(inputs) if result.unknown is False]
    label = results[0].label
    page.get_by_label("Known", exact=True).check()
    page.locator("#classes").get_by_text(label).click()
    selection = download_rows(page)
    assert selection == get_expected_rows(result for result in results if result.label == label)
    scores = [row["ood_score"] for row in selection.values()]
    assert scores == sorted(scores, reverse=True)
    page.get_by_text("Show all").click()
    expect(page.locator("#download")).to_have_text(f"Download {len(results)} rows")


@pytest.mark.parametrize("options", [{}, {"class_conditional": True}, {"class_rates": {1: 0.3}}])
def test_slider_follows_group_weights_and_class_thresholds(open_page, detector, tmp_path, options):
    random = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], [200, 120, 12])
    groups = np.r_[np.zeros(100, int), np.arange(1, 233)]
    detector = replace_calibrator(
        detector, random.normal(labels - 2.0 * (groups == 0)), labels, groups, **options
    )
    results = create_results(detector, random.normal(np.arange(300) % 3 + 0.3))
    page = open_page(write_report(detector, results, tmp_path / "r.html"))
    page.get_by_label("All", exact=True).check()
    for percent in (0.2, 1, 5, 10, 30):
        set_rate(page, percent)
        builder = ResultBuilder(detector.classes, detector.calibrator, percent / 100)
        monitor = DriftMonitor(detector, percent / 100)
        expected = [
            builder.build_result(x.path, index % 3, 0.5, x.ood_score)
            for index, x in enumerate(results)
        ]
        for result in expected:
            monitor.add_result(result)
        assert download_rows(page) == get_expected_rows(expected)
        assert page.locator("#drift").is_visible() == monitor.compute_statistics().drift_detected


def test_viewer_shows_reason_and_nearest_training_images(open_page, report, detector, inputs):
    page, path = open_page(report.as_uri()), inputs / "test" / "red_disc" / "000.png"
    expect(page.locator("#detector-id")).to_have_text(detector.detector_id)
    page.get_by_label("All", exact=True).check()
    page.get_by_label("Filter by path").fill(str(path))
    page.locator("#images .tile").click()
    reason = detector.predict(path, return_reasons=True)[0].reason
    expect(page.locator("#viewer .reason")).to_have_text(reason)
    training_paths = np.array(detector.get_images().paths)
    cosines = detector.embed_images(list(training_paths)) @ detector.embed_images(path)[0]
    names = page.locator(".neighbours img").evaluate_all("(images) => images.map((x) => x.alt)")
    assert names == training_paths[np.argsort(-cosines)[:3]].tolist()


def test_replaced_training_file_has_no_thumbnail(tiny_siglip, task, tmp_path):
    shutil.copytree(task / "train", tmp_path / "train")
    detector = Detector.fit(tmp_path / "train", backbone=tiny_siglip)
    draw_images(tmp_path / "train" / "red_disc", (90, 90, 90), 20, 0)
    write_report(detector, detector.predict(task / "test"), tmp_path / "r.html")
    previews = read_page_data(tmp_path / "r.html")["training_previews"].values()
    expected = {("red_disc", False), ("green_square", True), ("blue_bar", True)}
    assert {(x["label"], bool(x["url"])) for x in previews} == expected


def test_thumbnail_has_anomaly_overlay(detector, tmp_path, monkeypatch):
    Image.new("RGB", (64, 64), "grey").save(tmp_path / "a.png")
    stream, anomaly_map = Detector.stream, np.repeat([[0, 2]], 8, 1).astype(np.float32)

    def stream_with_maps(*arguments, return_anomaly_maps=False, **options):
        fields = {"anomaly_map": anomaly_map} if return_anomaly_maps else {}
        return (replace(result, **fields) for result in stream(*arguments, **options))

    monkeypatch.setattr(Detector, "stream", stream_with_maps)
    write_report(detector, detector.predict(tmp_path / "a.png"), tmp_path / "r.html")
    url = read_page_data(tmp_path / "r.html")["previews"]["0"]["url"]
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))), int)
    redness = pixels[..., 0] - pixels[..., 1]
    assert abs(redness[:, :24]).max() < 10 < 100 < redness[:, 40:].min()


@pytest.fixture(scope="module")
def review(saved, tmp_path_factory):
    """Return a directory with a detector, three new classes, and the report of `discover`."""
    root = tmp_path_factory.mktemp("review")
    shutil.copytree(saved, root / "it's $a detector")
    for seed, (name, (colour, count)) in enumerate(NEW_CLASSES.items()):
        draw_images(root / "new" / name, colour, count, seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        assert (
            main(["discover", "it's $a detector", "new", "-o", "c.csv", "--report", "r.html"]) == 0
        )
    return root


def count_labels(page):
    rows = download_rows(page, "#download-labels")
    return Counter((Path(path).parent.name, row["label"]) for path, row in rows.items())


def test_downloaded_labels_add_a_class(open_page, review, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(review, tmp_path / "copy"))
    page = open_page((review / "r.html").as_uri())
    assert download_rows(page, "#download-labels") == parse_csv(Path("c.csv").read_text())
    yellow, white, black = page.locator(".cluster").all()
    yellow.get_by_role("combobox").fill('=<b>"lemon", 猫')
    yellow.get_by_role("checkbox").first.uncheck()
    white.get_by_role("button", name="Drop").click()
    black.get_by_role("combobox").fill("")
    with page.expect_download() as download_info:
        page.get_by_role("button", name="Download 29 labels").click()
    download_info.value.save_as(Path.cwd() / download_info.value.suggested_filename)
    assert main(shlex.split(page.locator("#add-command").inner_text())[1:]) == 0
    detector = Detector.load("it's $a detector")
    assert detector.classes[3:] == ('=<b>"lemon", 猫',)
    results = detector.predict(draw_images(tmp_path / "later", NEW_CLASSES["yellow"][0], 10, 99))
    assert sum(x.label == detector.classes[3] and not x.unknown for x in results) >= 8


def test_clusters_are_merged_renamed_and_restored(open_page, review):
    page = open_page((review / "r.html").as_uri())
    yellow, white, black = page.locator(".cluster").all()
    white.get_by_role("button", name="Merge into").press("Enter")
    page.locator("#viewer").get_by_role("button", name="Cluster 1").press("Enter")
    expect(yellow.get_by_role("combobox")).to_be_focused()
    yellow.get_by_role("combobox").fill("light")
    black.get_by_role("combobox").fill("Blue_Bar ")
    set_rate(page, 1)
    page.get_by_label("Filter by path").fill("no such path")
    expected = {("yellow", "light"): 30, ("white", "light"): 15, ("black", "blue_bar"): 10}
    assert count_labels(page) == expected
    yellow.get_by_role("button", name="Undo merge").click()
    white.get_by_role("combobox").fill("LIGHT")
    for name in ("Drop", "Restore"):
        black.get_by_role("button", name=name).click()
    assert count_labels(page) == expected


def test_score_report_has_the_clusters_of_discover(review, monkeypatch, tmp_path):
    monkeypatch.chdir(review)
    assert main(["score", "it's $a detector", "new", "--report", str(tmp_path / "r.html")]) == 0
    assert read_page_data(tmp_path / "r.html") == read_page_data(review / "r.html")


def test_show_more_keeps_focus_and_survives_a_resize(open_page, review):
    page = open_page((review / "r.html").as_uri())
    card = page.locator(".cluster").first
    card.get_by_role("button", name="Show more (20 of 30 shown)").press("Enter")
    expect(card.locator(".tile").nth(20)).to_be_focused()
    assert fits_phone_viewport(page, 320)
    expect(card.locator(".tile")).to_have_count(30)


def test_review_works_in_firefox(review):
    executable = shutil.which("firefox-esr") or shutil.which("firefox")
    if not executable or not (Path(__file__).parents[2] / "node_modules").is_dir():
        pytest.skip("it requires Firefox and `npm ci`")
    script, url = Path(__file__).with_name("firefox.js"), (review / "r.html").as_uri()
    state = json.loads(subprocess.check_output(["node", script, executable, url]))
    assert state["errors"] == []
    assert state["scrollWidth"] <= 320
    assert state["reason"].startswith("Unknown")
    assert Counter(row["label"] for row in parse_csv(state["csv"]).values())["lemon"] == 29


@pytest.mark.parametrize(("ood_count", "drift"), [(0, False), (100, True)])
def test_drift_notice_requires_excess_flags(open_page, detector, tmp_path, ood_count, drift):
    random = np.random.default_rng(0)
    detector = replace_calibrator(detector, random.normal(size=200))
    scores = np.r_[random.normal(size=400), random.normal(4, size=ood_count)]
    page = open_page(write_report(detector, create_results(detector, scores), tmp_path / "r.html"))
    assert page.locator("#drift").is_visible() == drift


def test_slider_is_disabled_without_calibration(open_page, detector, tmp_path):
    detector = replace_calibrator(detector, [])
    page = open_page(
        write_report(detector, create_results(detector, [0, 1, 2]), tmp_path / "r.html")
    )
    expect(page.locator("h1")).to_have_text("2 of 3 images are unknown")
    expect(page.locator("#rate")).to_be_disabled()
    expect(page.locator("#unguaranteed")).to_contain_text("19 calibration images")
    expect(page.locator("#drift")).to_be_hidden()


@pytest.mark.parametrize("images", [[b"no image"], [Image.new("RGB", (9, 9))]])
def test_report_opens_without_readable_files(open_page, detector, tmp_path, images):
    results = detector.predict(images)
    page = open_page(write_report(detector, results, tmp_path / "r.html"))
    expect(page.locator("h1")).to_contain_text(f"of {int(not results[0].error)} image")


def test_thumbnails_are_upright_and_carry_no_metadata(detector, tmp_path):
    exif = Image.Exif()
    exif[0x0112], exif[0x013B] = 6, "the photographer"
    Image.new("RGB", (1000, 500)).save(tmp_path / "a.jpg", exif=exif, xmp=b"the photographer")
    write_report(detector, detector.predict(tmp_path / "a.jpg"), tmp_path / "r.html")
    thumbnail = base64.b64decode(
        read_page_data(tmp_path / "r.html")["previews"]["0"]["url"].partition(",")[2]
    )
    assert Image.open(io.BytesIO(thumbnail)).size == (128, 256)
    assert b"photographer" not in thumbnail


def test_100_000_rows_take_under_20_mb(open_page, detector, tmp_path):
    """This is the worst case: incompressible paths, and thumbnails that exceed their budget."""
    random, report = np.random.default_rng(0), ScoreReport(detector)
    Image.fromarray(random.integers(0, 256, (256, 256, 3), np.uint8)).save(tmp_path / "noise.bmp")
    for _ in range(100):
        report.add(Result(str(tmp_path / "noise.bmp"), detector.classes[0], 0.5, True, 1e3))
    for index, (confidence, score) in enumerate(random.random((99_900, 2)).tolist()):
        if index == 95_000:
            tracemalloc.start()
        label = detector.classes[index % 3]
        report.add(Result(random.bytes(100).hex(), label, confidence, False, score))
    allocation_count = len(tracemalloc.take_snapshot().traces)
    tracemalloc.stop()
    assert allocation_count < 1000, "rows are kept as objects"
    report.write(path := tmp_path / "r.html")
    assert path.stat().st_size < 20_000_000
    assert 20 < len(read_page_data(path)["previews"]) < 100
    expect(open_page(path.as_uri()).locator("h1")).to_contain_text("of 100,000 images")


@pytest.fixture(scope="module")
def evaluation_report(saved, task, tmp_path_factory):
    """Return an evaluation with one error of each type, and the path of its report."""
    root, detector = tmp_path_factory.mktemp("evaluation_report"), Detector.load(saved)
    shutil.copytree(task / "test", root / "test")
    shutil.copytree(task / "ood" / "yellow", root / "<b>yellow")
    results = detector.predict([task / "test", task / "ood"])
    lowest, *_, highest = sorted(results, key=lambda result: result.ood_score)
    other = next(name for name in detector.classes if name != lowest.label)
    shutil.copy(lowest.path, root / "<b>yellow" / "<b>x.jpg")
    shutil.copy(highest.path, root / "test" / highest.label / "outlier.png")
    shutil.copy(lowest.path, root / "test" / other / "mislabelled.png")
    evaluation = evaluate(detector, root / "test", [root / "<b>yellow", task / "ood" / "white"])
    write_evaluation(detector, evaluation, root / "r.html")
    return evaluation, root / "r.html"


def test_evaluation_shows_metrics_and_worst_errors(open_page, evaluation_report):
    evaluation, path = evaluation_report
    page, yellow = open_page(path.as_uri()), evaluation.unknown["<b>yellow"]
    expect(page.locator("#metrics")).to_contain_text(f"False alarms{evaluation.false_alarms:.1f}%")
    cells = page.locator("#sets tr").first.locator("td").all_inner_texts()
    assert cells[:3] == ["<b>yellow", "11", f"{yellow.caught:.1f}%"]
    assert float(cells[3]) == pytest.approx(yellow.metrics.auroc, abs=0.051)
    assert page.locator("#roc polyline").count() == 2
    false_negatives, flagged, misclassified = page.locator("#errors section").all()
    assert false_negatives.locator(".tile").first.get_attribute("title").endswith("<b>x.jpg")
    assert flagged.locator(".tile").first.get_attribute("title").endswith("outlier.png")
    assert misclassified.locator("[title$='mislabelled.png'] img").count() == 1
    page.get_by_label("All", exact=True).check()
    page.get_by_label("Set", exact=True).select_option(label="<b>yellow")
    rows = download_rows(page)
    assert set(rows) == {result.path for result in yellow.results}
    assert {row["set"] for row in rows.values()} == {"<b>yellow"}


def test_area_under_drawn_curve_equals_auroc(evaluation_report):
    evaluation, path = evaluation_report
    scores = [r.ood_score for r in [*evaluation.known, *evaluation.unknown["<b>yellow"].results]]
    x, y = np.array(read_page_data(path)["evaluation"]["sets"][0]["curve"]).T
    expected = roc_auc_score([0] * 32 + [1] * 11, scores)
    assert np.trapezoid(y, x) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("colour_scheme", ["light", "dark"])
def test_reports_are_accessible_at_320_px(open_page, report, evaluation_report, colour_scheme):
    for path in (report, evaluation_report[1]):
        page = open_page(path.as_uri())
        page.emulate_media(color_scheme=colour_scheme)
        for view in ("Grid", "Table"):
            page.get_by_label(view, exact=True).check()
            assert fits_phone_viewport(page, 320)
            assert page.evaluate(FIND_ACCESSIBILITY_ERRORS) == []
        expect(page.locator("#images td .badge").first).to_be_visible()
