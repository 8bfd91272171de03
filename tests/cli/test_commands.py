import json
import os
import re
import shutil

import pytest
import yaml
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score, roc_auc_score

from pnps import Detector
from pnps.detector.summary import ClassStatistics, Summary
from tests.cli.running import pnps
from tests.conftest import KNOWN, draw_images


def read_info(directory):
    return json.loads(pnps("info", directory, "--json").out)


def split_lines(text):
    return [line.split() for line in text.splitlines()]


@pytest.fixture
def evaluate_arguments(saved, task):
    return ["evaluate", saved, "--known", task / "test"]


def test_score_prints_the_detectors_results_and_counts(saved, detector, task):
    paths = [task / "ood" / "white", task / "test" / "red_disc" / "000.png"]
    run, results = pnps("score", saved, *paths), detector.predict(paths)
    assert run.status == 0
    assert [(r["path"], r["label"], r["unknown"] == "true") for r in run.rows] == [
        (r.path, r.label, r.unknown) for r in results
    ]
    assert [float(r["ood_score"]) for r in run.rows] == pytest.approx(
        [r.ood_score for r in results]
    )
    unknown = run.out.count(",true,")
    assert run.err.endswith(f"\n11 images: {11 - unknown} known, {unknown} unknown.\n")


def test_an_unreadable_file_is_a_row_and_status_1(saved, task, tmp_path):
    (tmp_path / "bad.jpg").write_text("no image")
    out = tmp_path / "new" / "out.jsonl"
    run = pnps("score", saved, tmp_path / "bad.jpg", task / "ood" / "white", "-o", out)
    rows = list(map(json.loads, out.read_text().splitlines()))
    assert (run.status, run.out, len(rows)) == (1, "", 11)
    assert {column for column, cell in rows[0].items() if cell is not None} == {"path", "error"}
    assert run.err.endswith("1 unreadable.\n")


def test_score_takes_another_rate_and_warns_if_it_is_not_guaranteed(saved, task):
    loose = pnps("score", saved, task / "test", "--false-alarm-rate", 0.5)
    assert all((float(r["p_value"]) <= 0.5) == (r["unknown"] == "true") for r in loose.rows)
    assert "true" in loose.out and "guaranteed" not in loose.err
    strict = pnps("score", saved, task / "test", "--false-alarm-rate", 0.001)
    assert "0.1% is not guaranteed" in strict.err and "at least 999" in strict.err
    assert {row["p_value"] for row in strict.rows} == {""}


def test_fit_lists_skipped_files_and_conflicting_labels_once(task, tiny_siglip, tmp_path):
    train = shutil.copytree(task / "test", tmp_path / "train")
    (train / "red_disc" / "[bold]\x1b[2J.png").write_text("no image")
    shutil.copy(train / "red_disc" / "000.png", train / "blue_bar" / "copy.png")
    run = pnps("fit", train, "-o", tmp_path / "d", "--backbone", tiny_siglip, terminal=True)
    assert run.status == 1
    assert "3 classes, from 31 images" in run.out
    assert run.err.count("Skipped 1") == run.err.count(r"[bold]\x1b[2J.png") == 1
    assert "\x1b[2J" not in run.out + run.err
    assert re.search(r"one label.*\n.*copy\.png.*000\.png", run.err)
    assert len(Detector.load(tmp_path / "d").classes) == 3


def test_fit_prints_the_summary(detector, tiny_siglip, tmp_path, monkeypatch):
    classes = {
        f"c{index}": ClassStatistics(image_count=20, correct_count=20 - index, flagged_count=1)
        for index in range(12)
    }
    suspects = {"train/a/1.png": "b"}
    summary = Summary(
        accuracy=91.26, auroc_interval=(83, 94), classes=classes, suspect_labels=suspects
    )
    monkeypatch.setattr(Detector, "summary", summary)
    monkeypatch.setattr(Detector, "fit", lambda *_, **__: detector)
    monkeypatch.setenv("COLUMNS", "200")
    run = pnps("fit", "train", "-o", tmp_path / "d")
    for fragment in ("91.3%", "83 to 94", "about 5%", tiny_siglip, "10 worst of 12"):
        assert fragment in run.out
    rows = [row for row in split_lines(run.out) if row and row[0] in classes]
    assert [row[0] for row in rows] == [f"c{index}" for index in range(11, 1, -1)]
    # Wilson's intervals of 10/20 and 1/20 are 29.9 to 70.1 and 0.9 to 23.6.
    assert " ".join(rows[1]) == "c10 20 50.0 (30 to 70) 5.0 (1 to 24)"
    assert "train/a/1.png: more like b" in run.err


def test_fit_gives_no_accuracy_for_one_class(task, tiny_siglip, tmp_path):
    shutil.copytree(task / "train" / "red_disc", tmp_path / "train" / "red_disc")
    run = pnps("fit", tmp_path / "train", "-o", tmp_path / "d", "--backbone", tiny_siglip)
    assert run.status == 0 and "1 class, from 20" in run.out and "100.0" not in run.out


def test_fit_sets_a_rate_for_one_class(task, tiny_siglip, tmp_path):
    options = ["--backbone", tiny_siglip, "--class-conditional", "--no-fine-tune"]
    options += [
        "--class-false-alarm-rate",
        "red_disc=0.6",
        "--class-false-alarm-rate=blue_bar=1e-3",
    ]
    run = pnps("fit", task / "train", "-o", tmp_path / "d", *options)
    assert run.status == 0 and "0.1% is not guaranteed" in run.err
    settings = read_info(tmp_path / "d")["settings"]
    assert (settings["class_conditional"], settings["fine_tune"]) == (True, False)
    rows = pnps("score", tmp_path / "d", task / "test").rows
    flagged = [row["label"] for row in rows if row["unknown"] == "true"]
    assert flagged.count("red_disc") >= 3 and flagged.count("blue_bar") == 0


def test_flags_override_the_config_only_when_given(tiny_siglip, tmp_path):
    config = tmp_path / "settings.yaml"
    values = {"backbone": tiny_siglip, "seed": 3, "false_alarm_rate": 0.1, "precision": "float32"}
    config.write_text(yaml.safe_dump(values))
    run = pnps("fit", "--classes", "cat,dog", "-o", tmp_path / "d", "--config", config, "--seed", 0)
    settings = Detector.load(tmp_path / "d").settings
    assert (settings.seed, settings.false_alarm_rate, settings.precision) == (0, 0.1, "float32")
    assert run.status == 0
    assert (
        "10% is not guaranteed" in run.err
        and "no held-out images" in run.err
        and "at least 9 " in run.err
    )


def test_names_that_are_not_utf8_work_throughout(tiny_siglip, tmp_path):
    name, train, directory = os.fsdecode(b"caf\xe9"), tmp_path / "train", tmp_path / "d"
    try:
        for path in draw_images(train / name, (220, 30, 30), 3, 0):
            path.rename(path.with_stem(name + path.stem))
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    shutil.copy(draw_images(train / "tea", (30, 30, 220), 3, 1)[0], train / name / "copy.png")
    (train / "tea" / f"{name}.jpg").write_text("no image")
    fit = pnps("fit", train, "-o", directory, "--backbone", tiny_siglip)
    assert fit.status == 1, fit.err
    assert Detector.load(directory).classes == (name, "tea")
    row = pnps("score", directory, train / name).rows[0]
    assert row["path"].endswith(r"caf\xe9/caf\xe9000.png") and not row["error"]
    run = pnps("evaluate", directory, "--known", train, "--unknown", train / name, "--json")
    assert list(json.loads(run.out)["unknown"]) == [r"caf\xe9"]


def test_evaluate_agrees_with_scikit_learn(evaluate_arguments, saved, task):
    white, yellow = task / "ood" / "white", task / "ood" / "yellow"
    metrics = json.loads(pnps(*evaluate_arguments, "--unknown", white, yellow, "--json").out)
    known, unknown = (pnps("score", saved, path).rows for path in (task / "test", white))
    scores, truth = [float(r["ood_score"]) for r in known + unknown], [0] * 30 + [1] * 10
    entry = metrics["unknown"]["white"]
    assert entry["auroc"] == pytest.approx(100 * roc_auc_score(truth, scores))
    assert entry["aupr_unknown"] == pytest.approx(100 * average_precision_score(truth, scores))
    assert entry["caught"] == 10 * sum(row["unknown"] == "true" for row in unknown)
    correct = sum(f"/{row['label']}/" in row["path"] for row in known)
    assert metrics["accuracy"] == pytest.approx(100 * correct / 30)
    for name, counts in metrics["false_alarms_by_class"].items():
        flagged = sum(row["unknown"] == "true" for row in known if f"/{name}/" in row["path"])
        interval = binomtest(flagged, 10).proportion_ci(method="wilson")
        assert counts.pop("interval") == pytest.approx([100 * bound for bound in interval])
        assert counts == {"flagged": flagged, "images": 10}
        assert metrics["accuracy_by_class"][name]["interval"] == pytest.approx(
            [72.25, 100], abs=0.01
        )
    assert metrics["training_duplicates"] == []

    output = pnps(*evaluate_arguments, "--unknown", white, yellow).out
    order = ["caught", "auroc", "aupr", "aupr_unknown", "fpr95", "fpr95_openood"]
    assert ["white", "10", *(f"{entry[key]:.1f}" for key in order)] in split_lines(output)
    assert "FPR95 OpenOOD" in output and "red_disc" in output


def test_evaluate_names_duplicates_of_training_images(saved, task):
    run = pnps("evaluate", saved, "--known", task / "train", "--unknown", task / "ood", "--json")
    assert len(json.loads(run.out)["training_duplicates"]) == 60
    assert run.err.count("60 of the 60 known images are training images") == 1


def test_unknown_takes_several_directories_in_any_form(evaluate_arguments, task):
    a, b = task / "ood" / "white", task / "ood" / "yellow"
    for form in (["--unknown", a, "--unknown", b], [f"--unknown={a}", b], ["--unknown", a, b]):
        assert list(json.loads(pnps(*evaluate_arguments, *form, "--json").out)["unknown"]) == [
            "white",
            "yellow",
        ]
    assert pnps(*evaluate_arguments, b, "--unknown", a).is_rejected("extra argument")


def test_an_edited_description_reaches_the_detector(tiny_siglip, tmp_path):
    file, common = tmp_path / "classes.yaml", ["--classes", "cat,dog", "--backbone", tiny_siglip]
    assert pnps("describe", *common, "-o", file).status == 0
    written = yaml.safe_load(file.read_text())
    written["classes"][0]["features"][0] = "long whiskers"
    file.write_text(yaml.safe_dump(written))
    assert pnps("fit", *common, "--descriptions", file, "-o", tmp_path / "d").status == 0
    assert "long whiskers" in Detector.load(tmp_path / "d").descriptions.classes[0].features


def test_calibrate_reports_only_its_own_skipped_files(detector_copy, task, tmp_path):
    (tmp_path / "bad.jpg").write_text("no image")
    first = pnps("calibrate", detector_copy, task / "test", tmp_path / "bad.jpg")
    assert first.status == 1 and first.err.count("bad.jpg") == 1
    second = pnps("calibrate", detector_copy, task / "test")
    assert (second.status, second.err) == (0, "") and "calibrated on 30 images" in second.out


def test_calibrate_on_one_image_keeps_the_saved_detector(detector_copy, saved, task):
    assert pnps("calibrate", detector_copy, task / "test/red_disc/000.png").is_rejected(
        "at least 19"
    )
    assert read_info(detector_copy) == read_info(saved)


@pytest.mark.parametrize("source", ["class", "table", "directory"])
def test_add_learns_a_class(source, detector_copy, task, tmp_path):
    white = task / "ood" / "white"
    rows = [f"{path},{path.parent.name * (path.parent == white)}" for path in task.glob("ood/*/*")]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label", *rows]))
    shutil.copytree(white, tmp_path / "labelled" / "white")
    arguments = {
        "class": ["white", white],
        "table": ["--labels", tmp_path / "labels.csv"],
        "directory": ["--labels", tmp_path / "labelled"],
    }
    run = pnps("add", detector_copy, *arguments[source])
    assert run.status == 0 and "4 classes, from 70 images" in run.out
    rows = pnps(
        "score", detector_copy, *draw_images(tmp_path / "new", (228, 228, 228), 10, 22)
    ).rows
    assert [(row["label"], row["unknown"]) for row in rows].count(("white", "false")) >= 7


def test_info_follows_the_edits(detector_copy, task):
    before = read_info(detector_copy)
    assert before["classes"] == dict.fromkeys(KNOWN, 20)
    assert pnps("rename", detector_copy, "red_disc", "red").status == 0
    image = task / "train" / "red_disc" / "000.png"
    assert pnps("remove", detector_copy, "--class", "blue_bar", image).status == 0
    after = read_info(detector_copy)
    assert after["classes"] == {"green_square": 20, "red": 19}
    assert after["detector_id"] == Detector.load(detector_copy).detector_id != before["detector_id"]
    assert after["settings"] == before["settings"] and after["history"][:1] == before["history"]
    assert [entry["operation"] for entry in after["history"]] == ["fit", "rename", *["remove"] * 2]
    assert all(
        entry[key] for entry in after["history"] for key in ("time", "version", "images_hash")
    )
    output = pnps("info", detector_copy).out
    assert all(x in output for x in (after["detector_id"], "red: 19", "red_disc to red", "seed: 0"))


def test_failed_edit_saves_none_of_its_steps(detector_copy, saved):
    assert pnps("remove", detector_copy, "--class", "red_disc", "--class", "cat").status == 2
    assert read_info(detector_copy) == read_info(saved)


def test_adapt_saves_only_if_it_learns(detector_copy, task, tiny_siglip, tmp_path):
    manifest = (detector_copy / "detector.json").read_bytes()
    for seed, colour in enumerate(KNOWN.values()):
        draw_images(tmp_path / "pool" / str(seed), colour, 30, 50 + seed)
    run = pnps("adapt", detector_copy, tmp_path / "pool")
    assert run.status == 0 and "is unchanged" in run.out and "too few" in run.out
    assert (detector_copy / "detector.json").read_bytes() == manifest
    draw_images(tmp_path / "pool" / "yellow", (225, 225, 30), 30, 53)
    options = ["--unlabelled", tmp_path / "pool", "--backbone", tiny_siglip]
    for run in (
        pnps("adapt", detector_copy, tmp_path / "pool"),
        pnps("fit", task / "train", "-o", tmp_path / "d", *options),
    ):
        assert 15 <= int(re.search(r"estimated (\d+)%", run.out)[1]) <= 40
    assert read_info(detector_copy)["history"][-1]["operation"] == "adapt"
    assert read_info(detector_copy)["detector_id"] == read_info(tmp_path / "d")["detector_id"]
