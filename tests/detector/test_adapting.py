import numpy as np
import pytest

from pnps import Detector, PnpsError
from tests.conftest import KNOWN, draw_images

# Close enough to the red discs that the detector misses some before it adapts.
ORANGE = (220, 85, 30)


def draw_mixture(directory, colour, seed):
    for index, (name, known_colour) in enumerate(KNOWN.items()):
        draw_images(directory / name, known_colour, 20, seed + index)
    draw_images(directory / "new", colour, 30, seed + 9)
    return directory


def compute_margins(detector, images):
    return (
        np.array([result.ood_score for result in detector.predict(images)]) - detector.threshold()
    )


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("unlabelled")
    return [draw_mixture(root / str(seed), ORANGE, seed) for seed in (200, 300)]


@pytest.fixture
def adapted(detector, directories):
    return detector.adapt_to_images(directories[0])


def test_adaptation_raises_the_new_class_and_changes_no_label(saved, adapted, directories):
    before, summary = Detector.load(saved), adapted.summary.adaptation
    assert summary.changed and summary.estimated_ood_fraction == pytest.approx(1 / 3, abs=0.15)
    new = directories[1] / "new"
    assert np.median(compute_margins(adapted, new) - compute_margins(before, new)) > 2
    results = [item.predict(directories[1]) for item in (before, adapted)]
    assert [x.label for x in results[0]] == [x.label for x in results[1]]
    assert sum(x.unknown for x in results[1] if "/new/" not in x.path) <= 9
    assert adapted.guarantees() and adapted.detector_id != before.detector_id


def test_adaptation_survives_saving_calibration_and_renaming(adapted, directories, task, tmp_path):
    new = directories[1] / "new"
    expected = np.median(compute_margins(adapted, new))
    adapted.save(tmp_path / "detector")
    loaded = Detector.load(tmp_path / "detector")
    assert loaded.predict(new) == adapted.predict(new)
    loaded.calibrate(task / "test").rename_class("blue_bar", "blue").remove_class("green_square")
    assert "adaptation" in loaded.scorer.compute_contributions(loaded.get_images().features)
    assert np.median(compute_margins(loaded, new)) > expected / 4


def test_added_class_stops_counting_as_ood(adapted, directories, tmp_path):
    adapted.add("orange", draw_images(tmp_path, ORANGE, 20, seed=400))
    assert sum(result.unknown for result in adapted.predict(directories[1] / "new")) <= 6


def test_repeated_runs_accumulate_in_bounded_size(adapted, directories, tmp_path, monkeypatch):
    assert len(adapted.adapt_to_images(directories[0]).get_images("unlabelled")) == 90
    for module in ("estimator.adaptation", "detector.adapting"):
        monkeypatch.setattr(f"pnps.{module}.MAX_RETAINED_IMAGES", 120)
    adapted.adapt_to_images(draw_mixture(tmp_path, (225, 225, 30), 500))
    assert len(adapted.get_images("unlabelled")) == 120
    terms = adapted.scorer.compute_contributions(adapted.get_images("unlabelled").features)
    paths = adapted.get_images("unlabelled").paths
    for directory in (directories[0] / "new", tmp_path / "new"):
        assert terms["adaptation"][[x.startswith(str(directory)) for x in paths]].median() > 1


def test_set_of_known_images_changes_nothing(detector, directories):
    detector_id = detector.detector_id
    detector.adapt_to_images([directories[0] / name for name in KNOWN])
    assert detector.summary.adaptation.outcome == "no_ood_found"
    assert detector.detector_id == detector_id and len(detector.history) == 1


def test_too_few_images_are_rejected(detector, task):
    with pytest.raises(PnpsError, match="0 unlabelled images"):
        detector.adapt_to_images(task / "train")


def test_fit_adapts_to_its_unlabelled_argument(adapted, task, tiny_siglip, directories):
    fitted = Detector.fit(task / "train", backbone=tiny_siglip, unlabelled=directories[0])
    assert [entry.operation for entry in fitted.history] == ["fit", "adapt"]
    assert fitted.detector_id == adapted.detector_id
