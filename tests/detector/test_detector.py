import multiprocessing
import pickle
import shutil

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from pnps import Detector, PnpsError, Settings, evaluate
from tests.conftest import KNOWN, draw_images


def get_scores(results):
    return [result.ood_score for result in results]


def test_known_images_are_classified_and_ood_images_are_flagged(detector, task):
    for name in KNOWN:
        assert {result.label for result in detector.predict(task / "test" / name)} == {name}
    known, ood = detector.predict(task / "test"), detector.predict(task / "ood")
    assert sum(result.unknown for result in known) <= 4
    assert min(get_scores(ood)) > max(get_scores(known))
    # Each is above every calibration score, so it has the smallest possible p-value.
    smallest = 1 / (detector.calibration_group_count + 1)
    assert [(x.unknown, x.p_value) for x in ood] == [(True, pytest.approx(smallest))] * 20


def test_false_alarms_follow_the_requested_rate(detector, tmp_path):
    for seed, (name, colour) in enumerate(KNOWN.items()):
        draw_images(tmp_path / name, colour, 60, 40 + seed)
    # With 60 calibration scores and 180 images, the deviation at 50% is 7.5 points.
    for rate, low, high in [(0.05, 0, 0.14), (0.5, 0.32, 0.68)]:
        assert low <= np.mean([x.unknown for x in detector.predict(tmp_path, rate)]) <= high


@pytest.mark.parametrize("method", ["auto", "paper"])
def test_fit_is_deterministic_and_survives_saving(method, task, tiny_siglip, tmp_path, monkeypatch):
    options = {"method": method, "seed": 3, "alignment": {"steps": 10}, "graph": {"layers": 1}}
    first, second = (
        Detector.fit(task / "train", backbone=tiny_siglip, **options) for _ in range(2)
    )
    assert first.detector_id == second.detector_id
    first.save(tmp_path / "detector")
    expected = first.predict(task / "test")
    monkeypatch.setenv("PNPS_CACHE", str(tmp_path / "empty"))
    assert Detector.load(tmp_path / "detector").predict(task / "test") == expected


def test_unreadable_image_is_one_error_result(detector, task):
    bad, good = detector.predict([b"no image", task / "test" / "red_disc" / "000.png"])
    assert bad.error and (bad.label, bad.unknown, bad.ood_score) == (None, True, None)
    assert good.label == "red_disc" and good.error is None


def test_cached_images_are_not_encoded_again(tiny_siglip, encoded_images, tmp_path):
    new_images = draw_images(tmp_path, KNOWN["red_disc"], 3, seed=61)
    for seed, (name, colour) in enumerate(KNOWN.items()):
        draw_images(tmp_path / "train" / name, colour, 8, 62 + seed)
    detector = Detector.fit(tmp_path / "train", backbone=tiny_siglip)
    encoded_images.clear()
    detector.predict([tmp_path / "train", *new_images])
    assert len(encoded_images) == 3
    Detector.fit(tmp_path / "train", backbone=tiny_siglip, seed=1)
    detector.predict(new_images, false_alarm_rate=0.2)
    assert len(encoded_images) == 3


def test_result_cache_depends_on_the_scorer_version(
    detector, saved, encoded_images, tmp_path, monkeypatch
):
    images, scorer_class = (
        draw_images(tmp_path, (90, 90, 10), 2, seed=60),
        type(detector.base_scorer),
    )
    detector.predict(images)
    Detector.load(saved).predict(images)
    assert len(encoded_images) == 2
    monkeypatch.setattr(scorer_class, "version", scorer_class.version + 1)
    Detector.load(saved).predict(images)
    assert len(encoded_images) == 4


def test_cache_too_small_for_patches_changes_no_result(
    detector, task, tiny_siglip, tmp_path, monkeypatch
):
    expected = get_scores(detector.predict(task / "test"))
    monkeypatch.setenv("PNPS_CACHE", str(tmp_path))
    monkeypatch.setenv("PNPS_CACHE_LIMIT_GB", "0.00002")
    refitted = Detector.fit(task / "train", backbone=tiny_siglip)
    actual = get_scores(evaluate(refitted, task / "test", task / "ood").known)
    assert actual == pytest.approx(expected, abs=0.01)


def test_pickled_detector_gives_the_same_results(detector, task, tmp_path, monkeypatch):
    expected = detector.predict(task / "test")
    monkeypatch.setenv("PNPS_CACHE", str(tmp_path))
    restored = pickle.loads(pickle.dumps(detector))
    assert restored.predict(task / "test") == expected
    assert (restored.detector_id, restored.history) == (detector.detector_id, detector.history)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_can_load_and_add(detector, detector_copy, task, tmp_path):
    def add_class():
        Detector.load(detector_copy).add("grey", images).save(detector_copy)

    images = draw_images(tmp_path / "grey", (60, 60, 60), 10, seed=33)
    detector.add("yellow", task / "ood" / "yellow").predict(task / "test")  # This starts threads.
    child = multiprocessing.get_context("fork").Process(target=add_class)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0 and Detector.load(detector_copy).classes[-1] == "grey"


def test_documented_keywords(detector, task, tmp_path):
    detector.calibrate(paths=task / "test").add(name="white", paths=task / "ood" / "white")
    detector.save(folder=tmp_path / "detector")
    loaded = Detector.load(folder=tmp_path / "detector", device="cpu", backbone=None)
    assert loaded.threshold(rate=0.5) < loaded.threshold(rate=0.1)
    assert loaded.guarantees(rate=0.1) and not loaded.guarantees(rate=0.001)
    arguments = {"images": task / "test", "false_alarm_rate": 0.5}
    assert list(loaded.stream(**arguments)) == loaded.predict(**arguments)


@pytest.mark.parametrize("method", ["auto", "paper"])
def test_class_names_alone_guarantee_no_rate_until_calibrated(method, task, tiny_siglip):
    detector = Detector.fit(classes=list(KNOWN), backbone=tiny_siglip, method=method)
    assert not detector.guarantees() and np.isfinite(threshold := detector.threshold())
    for result in detector.predict(task / "test"):
        assert (result.p_value, result.unknown) == (None, result.ood_score > threshold)
    results = detector.calibrate(task / "test").predict(task / "test", false_alarm_rate=0.5)
    assert detector.guarantees() and 11 <= sum(result.unknown for result in results) <= 16


def test_one_image_per_class_guarantees_no_rate(task, tiny_siglip):
    images = [task / "train" / name / "000.png" for name in KNOWN]
    detector = Detector.fit(images, list(KNOWN), backbone=tiny_siglip)
    results = detector.predict(task / "test" / "red_disc")
    assert not detector.guarantees() and detector.summary.accuracy is None
    assert {(result.label, result.p_value) for result in results} == {("red_disc", None)}


def test_classes_with_and_without_images(task, tiny_siglip, tmp_path):
    detector = Detector.fit(classes=["cat", "dog"], backbone=tiny_siglip)
    detector.add("red_disc", task / "train" / "red_disc").add("fox").save(tmp_path / "mixed")
    loaded = Detector.load(tmp_path / "mixed")
    assert loaded.classes == ("cat", "dog", "red_disc", "fox") and not loaded.guarantees()
    assert [x.label for x in loaded.predict(task / "test" / "red_disc")].count("red_disc") >= 8
    assert "red_disc" not in {x.label for x in loaded.predict(task / "test" / "blue_bar")}


def test_fit_reports_unreadable_and_mislabelled_images(task, tiny_siglip, tmp_path, caplog):
    train = shutil.copytree(task / "train", tmp_path / "train")
    (truncated := train / "red_disc" / "truncated.png").write_bytes(b"\x89PNG")
    original, copy = train / "red_disc" / "000.png", train / "blue_bar" / "copy.png"
    shutil.copy(original, copy)
    summary = Detector.fit(train, backbone=tiny_siglip, outliers=task / "ood" / "white").summary
    assert list(summary.skipped) == [str(truncated)] and str(truncated) in caplog.text
    assert summary.conflicts == ((str(copy), str(original)),)
    assert summary.suspect_labels == {str(copy): "red_disc"}
    assert summary.accuracy == pytest.approx(100 * 60 / 61)


def test_class_with_no_readable_image_is_an_error(task, tiny_siglip, tmp_path):
    train = shutil.copytree(task / "test", tmp_path / "train")
    (train / "cat").mkdir()
    (train / "cat" / "a.png").write_bytes(b"\x89PNG")
    with pytest.raises(PnpsError, match=r"'cat'.*a\.png"):
        Detector.fit(train, backbone=tiny_siglip)


def test_evaluate_agrees_with_predict_and_scikit_learn(detector, task):
    # Both halves are known images, so that the AUROC is neither 0 nor 100.
    paths = sorted(task.glob("test/*/*"))
    known, other = paths[::2], paths[1::2]
    evaluation = evaluate(detector, known, {"other": other, "white": task / "ood" / "white"}, 0.5)
    results = detector.predict(known + other, 0.5)
    expected = 100 * roc_auc_score([0] * 15 + [1] * 15, get_scores(results))
    assert 5 < expected < 95
    assert evaluation.unknown["other"].metrics.auroc == pytest.approx(expected)
    assert evaluation.mean.auroc == pytest.approx((expected + 100) / 2)
    assert evaluation.false_alarms == pytest.approx(100 * sum(x.unknown for x in results[:15]) / 15)
    assert evaluation.accuracy is None and evaluation.unknown["white"].caught == 100


def test_evaluate_counts_wrong_labels_and_training_duplicates(detector, task):
    copy = task / "train" / "red_disc" / "000.png"
    pairs = [(path, "Red_Disc") for path in [copy, *task.glob("test/[br]*/*")]]
    evaluation = evaluate(detector, pairs, task / "ood")
    assert evaluation.accuracy_by_class == {"red_disc": (11, 21)}
    assert evaluation.training_duplicates == (str(copy),)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either training images or class names"),
        ({"classes": ["a"], "sed": 1}, "no setting 'sed'"),
        ({"classes": ["a"], "false_alarm_rate": 5}, "false_alarm_rate is 5"),
        ({"classes": ["a"], "graph": {"epochs": -1}}, "graph.epochs"),
        ({"classes": ["a"], "auto": {"without": ["colour"]}}, "choose some of"),
        ({"classes": ["n01440764", "cat"]}, "name in words"),
    ],
)
def test_invalid_arguments_raise(arguments, message, tiny_siglip):
    with pytest.raises(PnpsError, match=message):
        Detector.fit(backbone=tiny_siglip, **arguments)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", "seed = 4\n[graph]\nepochs = 7\n"),
        ("a.yaml", "\ufeffseed: 4\r\ngraph:\r\n  epochs: 7\r\n"),
        ("a.json", '{"seed": 4, "graph": {"epochs": 7}}'),
    ],
)
def test_settings_are_read_from_a_file(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    settings = Settings.read(tmp_path / name)
    assert (settings.seed, settings.graph.epochs, settings.graph.k_text) == (4, 7, 2)


def test_default_backbone_separates_garments_from_steel(data):
    def list_images(directory):
        return sorted((data / directory).iterdir())[:5]

    detector = Detector.fit(classes=["hat", "shoes"])
    results = detector.predict(
        list_images("clothing/train/hat") + list_images("clothing/train/shoes")
    )
    assert [result.label for result in results] == ["hat"] * 5 + ["shoes"] * 5
    assert sum(result.unknown for result in results) <= 1
    assert all(result.unknown for result in detector.predict(list_images("steel/train/patches")))
