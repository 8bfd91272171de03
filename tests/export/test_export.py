"""The expected values come from `Detector.predict`, which shares no runtime with the export."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

import pnps
from pnps import Detector, PnpsError
from pnps.calibration import ConformalCalibrator
from pnps.calibration.conformal import compute_t_quantile
from pnps.export import export, writing
from pnps.export.module import CalibratorModule, DetectorModule
from pnps.features import ScorerOutput
from pnps.images.pixels import apply_preprocessing
from pnps.onnx_predictor import OnnxPredictor
from pnps.scorers.base import SCORERS, TensorComponent

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


def read_metadata(path):
    return {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}


def run_model(path, image_paths, input_names=("image",)):
    session, inputs = onnxruntime.InferenceSession(path), read_metadata(path)["inputs"]
    feed = {
        name: np.stack([apply_preprocessing(Image.open(x), inputs[name]) for x in image_paths])
        for name in input_names
    }
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def get_column(results, name):
    return np.array([getattr(result, name) for result in results])


def assert_export_matches(detector, path, image_paths, rate=None):
    """Export a float32 detector, and compare the graph and the predictor with it."""
    export(detector, path, false_alarm_rate=rate)
    onnx.checker.check_model(path, full_check=True)
    expected = detector.predict(image_paths, rate, return_reasons=True)
    results = OnnxPredictor(path).predict(image_paths, return_reasons=True)
    outputs = run_model(path, image_paths, read_metadata(path)["inputs"])
    for name in ("ood_score", "confidence", "p_value", "unknown"):
        values = pytest.approx(get_column(expected, name).astype(float), 1e-3, 5e-3, nan_ok=True)
        assert outputs[name].astype(float) == values
        assert get_column(results, name).astype(float) == values
    assert [detector.classes[index] for index in outputs["label"]] == [x.label for x in expected]
    assert [(x.path, x.reason) for x in results] == [(x.path, x.reason) for x in expected]
    return outputs


@pytest.fixture(scope="module")
def image_paths(task):
    return sorted([*task.glob("test/*/*"), *task.glob("ood/*/*")])


def test_default_export_matches_predict(exported, detector, image_paths):
    results, outputs = detector.predict(image_paths), run_model(exported, image_paths)
    assert list(outputs)[:5] == ["label", "ood_score", "p_value", "unknown", "confidence"]
    scores, flags = get_column(results, "ood_score"), get_column(results, "unknown")
    tolerance = 0.05 * scores.std()
    is_clear = abs(scores - detector.threshold()) > tolerance
    assert is_clear.mean() > 0.5 and len(set(flags[is_clear])) == 2
    assert outputs["ood_score"] == pytest.approx(scores, abs=tolerance)
    assert outputs["contributions"].sum(1) == pytest.approx(outputs["ood_score"], 1e-4, 1e-4)
    assert (outputs["unknown"] == flags)[is_clear].all()
    labels = np.array(read_metadata(exported)["classes"])[outputs["label"]]
    assert (labels == get_column(results, "label"))[get_column(results, "confidence") > 0.6].all()
    assert (outputs["unknown"] == (outputs["p_value"] <= 0.05)).all()


def test_every_batch_size_gives_the_same_bits(exported, image_paths):
    expected = run_model(exported, image_paths)
    for rows in ([4], [49, 0], list(range(10, 17))):
        for name, values in run_model(exported, [image_paths[row] for row in rows]).items():
            assert values.tobytes() == expected[name][rows].tobytes()


def test_file_is_self_contained_and_has_no_local_path(exported, detector, tiny_siglip, task):
    onnx.checker.check_model(exported, full_check=True)
    assert list(exported.parent.iterdir()) == [exported]
    (image,) = onnxruntime.InferenceSession(exported).get_inputs()
    assert (image.name, image.type, image.shape) == ("image", "tensor(uint8)", ["batch", 32, 32, 3])
    content = exported.read_bytes()
    for text in (tiny_siglip, str(task), *pnps.__path__, *torch.__path__, "stack_trace", '.py"'):
        assert text.encode() not in content
    metadata = read_metadata(exported)
    assert metadata["precision"] == detector.extractor.encoders["backbone"].get_engine()
    assert metadata["classes"] == ["blue_bar", "green_square", "red_disc"]
    expected = {"size": 32, "resize": "squash", "resample": "bicubic"}
    assert metadata["preprocessing"].items() >= expected.items()
    assert metadata["threshold"] == detector.threshold() and metadata["guaranteed"]
    assert metadata["method"] == "auto" and metadata["backbone_revision"]


def test_paper_scorer_on_fast_clip(task, tiny_clip, image_paths, tmp_path):
    options = {"method": "paper", "precision": "float32", "fast": True, "graph": {"layers": 1}}
    detector = Detector.fit(task / "train", backbone=tiny_clip, **options)
    assert_export_matches(detector, tmp_path / "paper.onnx", image_paths, 0.3)
    metadata = read_metadata(tmp_path / "paper.onnx")
    assert metadata["preprocessing"]["resize"] == "short_side_then_centre_crop"
    assert metadata["false_alarm_rate"] == 0.3


def test_names_only_detector_has_no_p_value(tiny_siglip, image_paths, tmp_path):
    detector = Detector.fit(classes=["cat", "dög"], backbone=tiny_siglip, precision="float32")
    outputs = assert_export_matches(detector, tmp_path / "names.onnx", image_paths)
    assert np.isnan(outputs["p_value"]).all()
    assert read_metadata(tmp_path / "names.onnx")["classes"] == ["cat", "dög"]


def test_hybrid_scorer(task, tiny_siglip, image_paths, tmp_path):
    detector = Detector.fit(task / "train", backbone=tiny_siglip, precision="float32").add("cat")
    assert detector.scorer.get_state().children["scorer"].type == "hybrid"
    assert_export_matches(detector, tmp_path / "hybrid.onnx", image_paths)


def test_adapted_scorer(task, tiny_siglip, image_paths, tmp_path):
    detector = Detector.fit(task / "train", backbone=tiny_siglip, precision="float32")
    detector.adapt_to_images(image_paths)
    assert detector.scorer.get_state().children["scorer"].type == "adapted"
    assert_export_matches(detector, tmp_path / "adapted.onnx", image_paths)


def test_fine_tuned_encoder_needs_only_image(task, tiny_siglip, tiny_dinov2, image_paths, tmp_path):
    auto = {"small_encoder": tiny_dinov2, "small_image_size": 16, "fine_tuning_steps": 2}
    options = {"backbone": tiny_siglip, "precision": "float32", "fine_tune": True, "auto": auto}
    wide_paths = [tmp_path / f"{index}.png" for index in range(len(image_paths))]
    for source, target in zip(image_paths, wide_paths, strict=True):
        Image.open(source).resize((90, 40)).save(target)
    detector, path = Detector.fit(task / "train", **options), tmp_path / "tuned.onnx"
    expected = assert_export_matches(detector, path, wide_paths)["ood_score"]
    assert read_metadata(path)["inputs"]["image_finetuned"]["resize"] == "squash"
    assert np.corrcoef(run_model(path, wide_paths)["ood_score"], expected)[0, 1] > 0.99


def test_anomaly_maps(task, tiny_dinov2, image_paths, tmp_path):
    options = {"backbone": tiny_dinov2, "precision": "float32", "detect_defects": True}
    detector, path = Detector.fit(task / "train", **options), tmp_path / "defects.onnx"
    assert assert_export_matches(detector, path, image_paths)["anomaly_map"].shape == (50, 8, 8)
    images = [Image.open(image_paths[0]).resize((300, 200))]
    (actual,), (expected,) = (
        item.predict(images, return_anomaly_maps=True) for item in (OnnxPredictor(path), detector)
    )
    assert actual.anomaly_map.shape == (200, 300)
    np.testing.assert_allclose(actual.anomaly_map, expected.anomaly_map, rtol=0.02, atol=0.02)


class CentroidScorer(TensorComponent):
    type_name, default_config = "centroid", {"features": ["backbone.embedding"]}

    def fit(self, training_set):
        embeddings = training_set.features["backbone.embedding"]
        return self.with_tensors(means=training_set.compute_class_means(embeddings))

    def forward(self, features):
        logits = -100 * (features["backbone.embedding"][:, None] - self["means"]).norm(dim=2)
        return ScorerOutput(logits, -logits.amax(1))


def test_registered_scorer(task, tiny_siglip, image_paths, tmp_path, monkeypatch):
    monkeypatch.setitem(SCORERS.entries, "centroid", CentroidScorer)
    options = {"backbone": tiny_siglip, "precision": "float32", "scorer": CentroidScorer()}
    detector = Detector.fit(task / "train", **options)
    assert "contributions" not in assert_export_matches(detector, tmp_path / "a.onnx", image_paths)


def test_classifier_with_a_smaller_optional_input(task, tiny_siglip, image_paths, tmp_path):
    transforms = pytest.importorskip("torchvision.transforms")
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 4, 4), torch.nn.Flatten(), torch.nn.Linear(128, 3)
    transform = transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()])
    options = {"classifier": torch.nn.Sequential(*layers).eval(), "transform": transform}
    options["class_names"] = ["red_disc", "blue_bar", "green_square"]
    detector = Detector.fit(task / "train", backbone=tiny_siglip, precision="float32", **options)
    exact = assert_export_matches(detector, tmp_path / "two.onnx", image_paths)
    assert list(read_metadata(tmp_path / "two.onnx")["inputs"]) == ["image", "image_classifier"]
    derived = run_model(tmp_path / "two.onnx", image_paths)
    assert derived["confidence"] == pytest.approx(exact["confidence"], abs=2e-3)
    assert (derived["confidence"] != exact["confidence"]).any()


@pytest.mark.parametrize(
    "options",
    [{}, {"class_conditional": True}, {"class_rates": {1: 0.3, 2: 0.001}}, {"is_exact": False}],
)
def test_calibrator_module_matches_the_calibrator(options):
    rng = np.random.default_rng(0)
    scores, labels = rng.normal(size=200).round(1), rng.choice(3, 200, p=[0.6, 0.37, 0.03])
    calibrator = ConformalCalibrator(**options).fit(scores, labels, rng.integers(90, size=200))
    module = CalibratorModule(calibrator, 0.1, 4)
    for label in range(4):
        for score in np.float32([-9, 9, *scores[:40]]):
            p_value, flag = module(torch.tensor([label]), torch.tensor([score]))
            expected = float(calibrator.compute_p_values(score, 0.1, label))
            assert p_value.item() == pytest.approx(expected, nan_ok=True)
            assert flag.item() == (score > calibrator.get_threshold(0.1, label))


@pytest.mark.parametrize("degrees_of_freedom", [2, 3, 17, 5000])
def test_t_quantile_matches_scipy(degrees_of_freedom):
    for rate in (0.7, 0.2, 0.05, 1e-3, 1e-6):
        expected = stats.t.isf(rate, degrees_of_freedom)
        assert compute_t_quantile(rate, degrees_of_freedom) == pytest.approx(expected, 1e-4)


def test_size_limit_counts_int8_weights(detector, tmp_path, monkeypatch):
    tensors = DetectorModule(detector, "auto", 0.05).state_dict().values()
    int8_bytes = sum(tensor.nbytes for tensor in tensors if tensor.dtype == torch.int8)
    if detector.extractor.encoders["backbone"].get_engine() == "int8":
        assert int8_bytes == 4 * (4 * 32 * 32 + 2 * 32 * 64)
    monkeypatch.setattr(writing, "MAX_WEIGHT_BYTES", sum(x.nbytes for x in tensors) - 1)
    with pytest.raises(PnpsError, match="2 GB"):
        export(detector, tmp_path / "large.onnx")
    assert not list(tmp_path.iterdir())


def test_invalid_arguments_leave_the_existing_file(detector, tmp_path, monkeypatch):
    path = tmp_path / "old.onnx"
    path.write_text("old")
    with pytest.raises(PnpsError, match="is a directory"):
        export(detector, tmp_path)
    with pytest.raises(PnpsError, match="cannot be written"):
        export(detector, path / "child.onnx")
    with pytest.raises(PnpsError, match="false_alarm_rate"):
        export(detector, path, false_alarm_rate=5)
    with pytest.raises(PnpsError, match="precision='int4'"):
        export(detector, path, precision="int4")
    monkeypatch.setattr("pnps.errors.find_spec", lambda name: None)
    with pytest.raises(PnpsError, match="export extra"):
        export(detector, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
