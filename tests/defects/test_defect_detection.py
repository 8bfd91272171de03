"""Defect detection from end to end, on a random ViT whose patches still reflect local colour."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from pnps import Detector, PnpsError
from pnps.cli import main
from pnps.detector import evaluate
from pnps.detector.defects import DEFECT_BACKBONE, choose_image_size
from pnps.encoders import DEFAULT_BACKBONE
from pnps.encoders.checkpoint import Checkpoint
from pnps.explain import explain
from pnps.images import PixelRanges, collect_images

WIDTH, HEIGHT = 96, 64
DEFECT = np.s_[8:16, 84:96]  # At the edge, which a centre crop would lose.
GREY, BLUE, GREEN = (120, 120, 120), (30, 60, 200), (20, 220, 40)


def create_parts(count, seed, colour=GREY, has_defect=False):
    noise = np.random.default_rng(seed).normal(0, 12, (count, HEIGHT, WIDTH, 3))
    parts = (noise + colour).clip(0, 255).astype(np.uint8)
    if has_defect:
        parts[:, *DEFECT] = (250, 20, 20)
    return list(parts)


def write_images(directory, arrays, suffix=""):
    directory.mkdir(parents=True)
    for index, array in enumerate(arrays):
        Image.fromarray(array).save(directory / f"{index:03}{suffix}.png")


def compute_peak(detector, images):
    return max(x.anomaly_map.max() for x in detector.predict(images, return_anomaly_maps=True))


@pytest.fixture(scope="module")
def category(tmp_path_factory):
    """A category in MVTec AD's layout."""
    root, mask = tmp_path_factory.mktemp("category"), np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[DEFECT] = 255
    write_images(root / "train" / "good", create_parts(30, 0))
    write_images(root / "test" / "good", create_parts(10, 1))
    write_images(root / "test" / "spot", create_parts(4, 2, has_defect=True))
    write_images(root / "ground_truth" / "spot", [mask] * 4, "_mask")
    return root


@pytest.fixture(scope="module")
def saved(category, tiny_dinov2, tmp_path_factory):
    """A detector whose training images and cached patches are gone."""
    root = tmp_path_factory.mktemp("defects")
    train = shutil.copytree(category, root / "category")
    arguments = ["fit", str(train), "-o", str(root / "detector"), "--backbone", tiny_dinov2]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PNPS_CACHE", str(root / "cache"))
        assert main([*arguments, "--detect-defects"]) == 0
    shutil.rmtree(train)
    return root / "detector"


def test_map_covers_upright_image_and_peaks_at_defect(detector, tmp_path):
    (part,), exif = create_parts(1, 3, has_defect=True), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(part)).save(tmp_path / "rotated.png", exif=exif)
    images = [b"not an image", part, tmp_path / "rotated.png"]
    unreadable, *results = detector.predict(images, return_anomaly_maps=True, return_reasons=True)
    assert detector.classes == ("good",) and unreadable.error and unreadable.anomaly_map is None
    for result in results:
        assert result.anomaly_map.shape == (HEIGHT, WIDTH) and result.anomaly_map.dtype == "float32"
        assert result.anomaly_map[DEFECT].max() == result.anomaly_map.max() > 1.5
        assert result.anomaly_map[32:, :48].max() < 1
        assert result.unknown and "a region" in result.reason
    assert detector.predict(part)[0] == results[0] and detector.predict(part)[0].anomaly_map is None


def test_new_good_parts_score_like_held_out_ones(detector):
    results = detector.predict(create_parts(100, 4), return_anomaly_maps=True)
    assert 0.3 < np.mean([result.p_value for result in results]) < 0.75
    assert np.mean([result.unknown for result in results]) < 0.15
    assert np.mean([result.anomaly_map.max() > 1 for result in results]) < 0.15


def test_add_and_remove_change_memory_without_training_files(detector):
    blue_parts, new_parts = create_parts(12, 5, BLUE), create_parts(3, 6, BLUE)
    before = compute_peak(detector, new_parts)
    detector.add("blue", blue_parts)
    assert compute_peak(detector, new_parts) < before / 2
    assert [result.label for result in detector.predict(new_parts)] == ["blue"] * 3
    assert detector.predict(create_parts(1, 7, BLUE, has_defect=True))[0].unknown
    assert compute_peak(detector.remove_class("blue"), new_parts) == pytest.approx(before, rel=0.1)
    added, other = create_parts(2, 8, has_defect=True)
    before = compute_peak(detector, other)
    assert compute_peak(detector.add("good", [added]), other) < before / 2
    assert compute_peak(detector.remove_images([added]), other) == pytest.approx(before, rel=0.1)


def test_add_recomputes_held_out_distances_of_earlier_images(category, tiny_dinov2):
    paths = sorted(category.glob("train/good/*"))
    detector = Detector.fit(paths[:3], ["good"] * 3, backbone=tiny_dinov2)
    before = detector.get_images().features["defects.distances"]
    after = detector.add("good", paths[3:]).get_images().features["defects.distances"]
    assert after[:3].mean() == pytest.approx(after[3:].mean().item(), rel=0.05)
    assert after[:3].mean() < 0.9 * before.mean()


def test_calibrate_rescales_maps_and_adapt_keeps_them(detector):
    shifted = create_parts(50, 9, (128, 120, 116))
    assert compute_peak(detector, shifted[30:]) > 1.5
    assert compute_peak(detector.calibrate(shifted[:30]), shifted[30:]) < 1.5
    defective = create_parts(21, 10, (128, 120, 116), has_defect=True)
    detector.adapt_to_images(shifted[30:] + defective[1:])
    assert detector.predict(defective[0])[0].unknown and compute_peak(detector, defective[0]) > 1


@pytest.mark.parametrize("count", [1, 2, 8])
def test_one_class_enables_maps_by_default(tiny_clip, count):
    detector = Detector.fit(create_parts(count, 0), ["good"] * count, backbone=tiny_clip)
    (result,) = detector.predict(create_parts(1, 1, has_defect=True), return_anomaly_maps=True)
    assert np.isfinite(result.ood_score) and result.anomaly_map.shape == (HEIGHT, WIDTH)
    assert count == 1 or result.anomaly_map[DEFECT].max() > 2 * result.anomaly_map[:, :48].max()
    assert not detector.descriptions.classes[0].features


def test_settings_disable_detection_or_set_resolution(category, tiny_dinov2):
    options = {"train": category / "train", "backbone": tiny_dinov2}
    assert not Detector.fit(**options, detect_defects=False).has_anomaly_maps
    detector = Detector.fit(**options, defect_image_size=48)
    assert detector.get_images().features["defects.distances"].shape == (30, 12, 12)
    with pytest.raises(PnpsError, match="requires training images"):
        Detector.fit(classes=["good"], detect_defects=True)


@pytest.mark.parametrize(
    ("class_count", "is_requested", "expected"),
    [
        (1, True, [DEFECT_BACKBONE]),
        (1, None, [DEFAULT_BACKBONE, DEFECT_BACKBONE]),
        (2, True, [DEFAULT_BACKBONE, DEFECT_BACKBONE]),
    ],
)
def test_default_backbones(
    tiny_clip, tiny_defect_backbone, monkeypatch, class_count, is_requested, expected
):
    models = {DEFAULT_BACKBONE: tiny_clip, DEFECT_BACKBONE: tiny_defect_backbone}
    find = Checkpoint.find
    monkeypatch.setattr(Checkpoint, "find", lambda name: find(models[name]))
    parts, count = create_parts(8, 0, BLUE) + create_parts(8, 1, GREEN), 8 * class_count
    labels = ["blue"] * 8 + ["green"] * 8
    detector = Detector.fit(parts[:count], labels[:count], detect_defects=is_requested)
    assert detector.settings.backbone.split(",") == expected
    (result,) = detector.predict(create_parts(1, 2, BLUE, True), return_anomaly_maps=True)
    assert result.label == "blue" and result.unknown and result.anomaly_map[DEFECT].max() > 1


@pytest.mark.parametrize(("side", "expected"), [(64, 224), (700, 336), (1024, 448), (3000, 672)])
def test_resolution_follows_image_size(side, expected):
    images = collect_images([b"unreadable", Image.new("L", (side, side))])
    assert choose_image_size(images, PixelRanges()) == expected


def test_evaluate_reports_pixel_metrics(saved, detector, category, capsys):
    known, unknown = category / "test" / "good", category / "test" / "spot"
    arguments = ["evaluate", saved, "--known", known, "--unknown", unknown, "--json"]
    assert main([*map(str, arguments), "--mask-directory", str(category / "ground_truth")]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert metrics["pixel_auroc"] > 99 and metrics["aupro"] > 95
    with pytest.raises(PnpsError, match=r"0 masks for .*004\.png"):
        evaluate(detector, known, known, mask_directory=category / "ground_truth")


def test_explain_and_score_draw_anomaly_map(saved, detector, category, tmp_path):
    explanation = explain(detector, category / "test" / "spot" / "000.png")
    assert list(explanation.maps) == ["anomaly"] and next(iter(explanation.signals)) == "defects"
    assert not explanation.features and explanation.draw()
    arguments = ["score", saved, category / "test" / "spot", "--anomaly-map-directory", tmp_path]
    assert main(list(map(str, arguments))) == 0
    assert len(list(tmp_path.rglob("*.*"))) == 4


def test_export_gives_same_map(saved, detector, tmp_path):
    pytest.importorskip("onnxruntime")
    from pnps.onnx_predictor import OnnxPredictor

    assert main(["export", str(saved), "-o", str(tmp_path / "model.onnx")]) == 0
    parts, predictor = create_parts(1, 3, has_defect=True), OnnxPredictor(tmp_path / "model.onnx")
    actual, expected = (
        x.predict(parts, return_anomaly_maps=True)[0] for x in (predictor, detector)
    )
    np.testing.assert_allclose(actual.anomaly_map, expected.anomaly_map, rtol=0.1, atol=0.1)
    assert actual.unknown
