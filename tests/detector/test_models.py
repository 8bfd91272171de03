"""Detectors with several backbones, no text encoder, a classifier or third-party components."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from pnps import Detector, PnpsError, evaluate
from pnps.encoders import ENCODERS
from pnps.export import export
from pnps.scorers import SCORERS
from tests.cli.running import pnps
from tests.conftest import KNOWN
from tests.encoders.conftest import library_models  # noqa: F401


@pytest.fixture
def models(request):
    return request.getfixturevalue("library_models")


def save_and_load(detector, directory, monkeypatch):
    detector.save(directory / "detector")
    monkeypatch.setenv("PNPS_CACHE", str(directory / "empty"))
    return Detector.load(directory / "detector")


def assert_detects(detector, task):
    evaluation = evaluate(detector, task / "test", task / "ood" / "white")
    assert evaluation.accuracy == 100 and evaluation.mean.auroc > 98
    assert evaluation.false_alarms <= 20


def test_backbone_without_a_text_encoder(models, task, tmp_path, monkeypatch):
    fitted = Detector.fit(task / "train", backbone=models["dinov2"])
    detector = save_and_load(fitted, tmp_path, monkeypatch)
    assert detector.text_encoder is None
    assert_detects(detector.add("yellow", task / "ood" / "yellow"), task)
    with pytest.raises(PnpsError, match="no text encoder"):
        detector.add("cat")
    with pytest.raises(PnpsError, match="text encoder"):
        Detector.fit(task / "train", backbone=models["dinov2"], method="paper")


def test_several_backbones_are_combined(detector, models, task, tiny_siglip, tmp_path, monkeypatch):
    fitted = Detector.fit(task / "train", backbone=f"{tiny_siglip},{models['dinov2']}")
    combined = save_and_load(fitted, tmp_path, monkeypatch)
    assert {x.split(".")[0] for x in combined.scorer.required_features} == {"backbone", "backbone2"}
    assert_detects(combined, task)
    embeddings = combined.embed_images(task / "ood")
    assert embeddings.shape == (20, 64)
    np.testing.assert_allclose(embeddings[:, :32], detector.embed_images(task / "ood"), atol=1e-5)


@pytest.mark.parametrize(
    ("has_backbone", "has_calibration", "threshold"),
    [
        (True, False, "from the backbone alone"),
        (False, False, "not guaranteed"),
        (True, True, "from the calibration images"),
        (False, True, "from the calibration images"),
    ],
)
def test_fit_keeps_a_pretrained_classifiers_labels(
    has_backbone, has_calibration, threshold, models, task, tiny_siglip, tmp_path
):
    import transformers

    names, paths = list(KNOWN), sorted(task.glob("test/*/*"))
    options = ["--classifier", models["vit"], "--class-names", ",".join(names)]
    options += ["--backbone", tiny_siglip if has_backbone else "none"]
    options += ["--calibration", task / "test"] * has_calibration
    run = pnps("fit", task / "train", "-o", tmp_path / "d", *options)
    assert run.status in (0, 1) and threshold in run.out, run
    processor = transformers.ViTImageProcessorPil.from_pretrained(models["vit"])
    model = transformers.ViTForImageClassification.from_pretrained(models["vit"])
    logits = model(**processor(list(map(Image.open, paths)), return_tensors="pt")).logits
    rows = pnps("score", tmp_path / "d", *paths).rows
    assert [row["label"] for row in rows] == [names[index] for index in logits.argmax(1)]
    assert bool(rows[0]["p_value"]) == (has_backbone or has_calibration)


def test_custom_classifier_is_saved_and_edited(task, tiny_siglip, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    # Logit i is the mean of channel i + 1, so it misclassifies every image in a known way.
    head = torch.nn.Linear(3, 3, bias=False)
    head.weight.data = torch.eye(3).roll(1, 1)
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), head)
    transform = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
    options = {"classifier": model, "transform": transform, "class_names": list(KNOWN)}
    fitted = Detector.fit(task / "train", backbone=tiny_siglip, **options)
    detector = save_and_load(fitted, tmp_path, monkeypatch)
    images = [task / "test" / name / "000.png" for name in KNOWN]
    assert [x.label for x in detector.predict(images)] == ["blue_bar", "red_disc", "green_square"]
    assert all(result.unknown for result in detector.predict(task / "ood"))
    with pytest.raises(PnpsError, match="classifier's labels"):
        detector.add("white", task / "ood" / "white")
    detector.add(images[:1], labels=[0]).calibrate(task / "test").remove_class("red_disc")
    assert [x.label for x in detector.predict(images[::2])] == ["blue_bar", "green_square"]


def test_third_party_encoder_and_scorer(task, tmp_path, monkeypatch):
    for registry in (ENCODERS, SCORERS):  # Other tests iterate over the registries.
        monkeypatch.setattr(registry, "entries", dict(registry.entries))
    from tests.detector.colour_encoder import ColourEncoder
    from tests.detector.manhattan_scorer import ManhattanScorer

    def embed_directory(directory):
        images = [
            Image.open(x).resize((16, 16), Image.BILINEAR) for x in sorted(directory.iterdir())
        ]
        return np.stack(images).reshape(-1, 2, 8, 2, 8, 3).mean((2, 4)) / 255

    fitted = Detector.fit(task / "train", encoder=ColourEncoder(), scorer=ManhattanScorer())
    detector = save_and_load(fitted, tmp_path, monkeypatch)
    means = np.stack([embed_directory(task / "train" / name).mean(0) for name in KNOWN])
    white = task / "ood" / "white"
    expected = np.abs(embed_directory(white)[:, None] - means).sum((2, 3, 4)).min(1)
    assert [x.ood_score for x in detector.predict(white)] == pytest.approx(expected, abs=1e-4)
    assert_detects(detector.add("yellow", task / "ood" / "yellow"), task)

    pytest.importorskip("onnxruntime")
    export(fitted, tmp_path / "model.onnx")
    rows = pnps("score", tmp_path / "model.onnx", white).rows
    assert [float(row["ood_score"]) for row in rows] == pytest.approx(expected, abs=1e-4)
