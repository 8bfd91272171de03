import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from pnps import Detector, PnpsError, evaluate
from tests.conftest import KNOWN, draw_images

YELLOW = (225, 225, 30)


def get_scores(results):
    return [result.ood_score for result in results]


def count_images(detector):
    counts = detector.get_images().labels.bincount(minlength=len(detector.classes))
    return dict(zip(detector.classes, counts.tolist(), strict=True))


@pytest.fixture
def unlabelled(tmp_path):
    """Ninety known images and thirty yellow ones."""
    for seed, colour in enumerate([*KNOWN.values(), YELLOW]):
        draw_images(tmp_path / "unlabelled" / str(seed), colour, 30, 50 + seed)
    return tmp_path / "unlabelled"


def test_edits_need_no_old_file_and_no_cache(
    task, tiny_siglip, encoded_images, tmp_path, monkeypatch
):
    root = shutil.copytree(task, tmp_path / "task")
    Detector.fit(root / "train", backbone=tiny_siglip).calibrate(root / "test").save(tmp_path / "d")
    shutil.rmtree(root)
    monkeypatch.setenv("PNPS_CACHE", str(tmp_path / "empty"))
    detector = Detector.load(tmp_path / "d")
    assert all(result.unknown for result in detector.predict(task / "ood" / "yellow"))
    encoded_images.clear()
    detector.add("yellow", draw_images(tmp_path / "yellow", YELLOW, 20, seed=30))
    detector.remove_images(root / "train" / "red_disc" / "000.png").remove_class("green_square")
    assert len(encoded_images) == 20
    assert count_images(detector) == {"blue_bar": 20, "red_disc": 19, "yellow": 20}
    results = detector.predict(task / "ood" / "yellow")
    assert {result.label for result in results} == {"yellow"}
    assert sum(result.unknown for result in results) <= 3
    assert all(result.unknown for result in detector.predict(task / "test" / "green_square"))


def test_calibration_images_are_rescored_after_add(detector, task, tmp_path):
    detector.calibrate(task / "test").add(
        "red_disc", draw_images(tmp_path, KNOWN["red_disc"], 5, seed=31)
    )
    expected = sorted(get_scores(detector.predict(task / "test")))
    assert detector.calibrator.scores.tolist() == pytest.approx(expected, abs=0.01)


def test_added_class_joins_the_calibration_scores(detector, task, tmp_path):
    detector.calibrate(task / "test").add("yellow", draw_images(tmp_path, YELLOW, 20, seed=30))
    assert (detector.calibrator.labels == 3).sum() == pytest.approx(10, abs=1)
    assert len(detector.get_images("calibration")) == 30 and detector.guarantees()


def test_added_image_no_longer_calibrates(detector, task):
    detector.calibrate(task / "test").add("red_disc", task / "test" / "red_disc")
    assert (len(detector.get_images()), len(detector.get_images("calibration"))) == (70, 20)


@pytest.mark.parametrize(
    ("path", "message"), [("train", "training image"), ("test/red_disc/000.png", "at least 19")]
)
def test_rejected_calibration_changes_nothing(path, message, detector, task):
    before = detector.detector_id, detector.history, detector.threshold()
    with pytest.raises(PnpsError, match=message):
        detector.calibrate(task / path)
    assert (detector.detector_id, detector.history, detector.threshold()) == before


def test_add_matches_other_spellings_of_a_class(detector, task):
    decomposed = unicodedata.normalize("NFD", "carré")
    detector.rename_class("green_square", decomposed)
    detector.add("Red_Disc", task / "test" / "red_disc").add("carré", task / "test/green_square")
    assert count_images(detector) == {"blue_bar": 20, decomposed: 30, "red_disc": 30}


@pytest.mark.parametrize("in_memory", [False, True])
def test_add_relabels_a_known_image(in_memory, task, tiny_siglip, tmp_path, caplog):
    train = shutil.copytree(task / "train", tmp_path / "train")
    paths = [
        path.rename(train / "blue_bar" / f"red{path.name}") for path in train.glob("r*/00[0-2].png")
    ]
    detector = Detector.fit(train, backbone=tiny_siglip)
    assert detector.summary.suspect_labels == dict.fromkeys(map(str, paths), "red_disc")
    detector.add("red_disc", [np.array(Image.open(x)) for x in paths] if in_memory else paths)
    assert "Relabelled 3 images" in caplog.text and "from blue_bar to red_disc" in caplog.text
    assert count_images(detector) == dict.fromkeys(KNOWN, 20)
    assert detector.summary.accuracy == 100 and not detector.summary.suspect_labels


def test_add_rejects_labels_that_may_be_indices(detector, task):
    with pytest.raises(PnpsError, match="class index or a new class"):
        detector.add(list(task.glob("test/red_disc/*")), labels=[2] * 10)


def test_remove_class_matches_a_new_fit(task, tiny_siglip, tmp_path):
    options = {"backbone": tiny_siglip, "seed": 2, "false_alarm_rate": 0.2}
    detector = Detector.fit(task / "train", class_false_alarm_rates={"blue_bar": 0.3}, **options)
    detector.remove_class("blue_bar")
    root = shutil.copytree(task, tmp_path / "task", ignore=shutil.ignore_patterns("blue_bar"))
    expected = Detector.fit(root / "train", **options)
    assert (detector.classes, detector.settings) == (expected.classes, expected.settings)
    actual, reference = (
        evaluate(x, root / "test", [task / "test" / "blue_bar", task / "ood"])
        for x in (detector, expected)
    )
    assert actual.mean.auroc == pytest.approx(reference.mean.auroc, abs=0.5)
    assert actual.accuracy == actual.unknown["blue_bar"].caught == 100
    assert actual.false_alarms == pytest.approx(reference.false_alarms, abs=15)


def test_remove_class_drops_only_its_calibration_images(detector, task):
    detector.calibrate(task / "test").remove_class("blue_bar")
    expected = sorted(map(str, task.glob("test/[gr]*/*")))
    assert sorted(detector.get_images("calibration").paths) == expected and detector.guarantees()


def test_remove_images_matches_by_path_or_else_by_content(detector, task, tmp_path):
    first, second = (task / "train" / "red_disc" / f"00{index}.png" for index in range(2))
    detector.calibrate(task / "test")
    detector.remove_images([shutil.copy(first, tmp_path), task / "test" / ".." / "test/blue_bar"])
    detector.remove_images(Image.open(second))
    assert not {str(first), str(second)} & set(detector.get_images().paths)
    assert (len(detector.get_images()), len(detector.get_images("calibration"))) == (58, 20)


def test_removing_a_mislabelled_copy_keeps_the_original(task, tiny_siglip, tmp_path):
    train = shutil.copytree(task / "test", tmp_path / "train")
    copy = shutil.copy(train / "red_disc" / "000.png", train / "blue_bar" / "copy.png")
    detector = Detector.fit(train, backbone=tiny_siglip).remove_images(copy)
    assert count_images(detector) == dict.fromkeys(KNOWN, 10) and not detector.summary.conflicts


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["train/red_disc/000.png", "typo.png"], "typo.png"),
        (["ood/white"], "no image that matches"),
        (["train/red_disc"], "every image of 'red_disc'"),
    ],
)
def test_rejected_removal_changes_nothing(paths, message, detector, task):
    with pytest.raises(PnpsError, match=message):
        detector.remove_images([task / path for path in paths])
    assert len(detector.get_images()) == 60


def test_rename_changes_no_prediction(task, tiny_siglip):
    rates = {"red_disc": 0.5}
    detector = Detector.fit(task / "train", backbone=tiny_siglip, class_false_alarm_rates=rates)
    before = detector.predict(task / "test")
    after = detector.rename_class("Red_disc", "zebra").predict(task / "test")
    assert [x.label for x in after] == [x.label.replace("red_disc", "zebra") for x in before]
    assert [(x.ood_score, x.p_value, x.unknown) for x in after] == [
        (x.ood_score, x.p_value, x.unknown) for x in before
    ]
    assert detector.settings.class_false_alarm_rates == {"zebra": 0.5}
    assert detector.threshold(label="zebra") < detector.threshold(label="blue_bar")


def test_adaptation_survives_saving_renaming_and_removal(detector, unlabelled, task, tmp_path):
    adaptation = detector.adapt_to_images(unlabelled).summary.adaptation
    assert adaptation.changed and adaptation.estimated_ood_fraction == pytest.approx(0.25, abs=0.15)
    expected, count = detector.predict(task / "ood"), len(detector.get_images("unlabelled"))
    detector.rename_class("green_square", "green").save(tmp_path / "adapted")
    loaded = Detector.load(tmp_path / "adapted")
    assert get_scores(loaded.predict(task / "ood")) == get_scores(expected)
    loaded.remove_images(task / "train" / "red_disc" / "000.png")
    assert len(loaded.get_images("unlabelled")) == count > 0
    assert loaded.scorer.scorer is not loaded.base_scorer
    assert sum(result.unknown for result in loaded.predict(task / "test")) <= 5


def test_history_records_each_operation_and_its_images(detector, task):
    ids, white = {detector.detector_id}, task / "ood" / "white"
    for edit in (
        lambda: detector.add("white", white),
        lambda: detector.calibrate(task / "test"),
        lambda: detector.rename_class("white", "snow"),
        lambda: detector.remove_class("snow"),
    ):
        ids.add(edit().detector_id)
    fit, add, calibrate, _, remove = detector.history
    assert [(entry.operation, entry.image_count) for entry in detector.history] == [
        *[("fit", 60), ("add", 10), ("calibrate", 30), ("rename", 0), ("remove", 10)]
    ]
    assert add.images_hash == remove.images_hash not in (fit.images_hash, calibrate.images_hash)
    assert len(ids) == 5
