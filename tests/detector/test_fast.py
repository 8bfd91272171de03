"""The encoder that `fast=True` selects, with a tiny model as the default backbone."""

from collections import Counter
from pathlib import Path

import pytest
import torch

from pnps import Detector
from pnps.detector import fast, fine_tuning, fitting, learning
from pnps.images import LabelledImages


@pytest.fixture
def fit_fast(task, tiny_siglip, tiny_dinov2, monkeypatch):
    """A function that returns the type and input size of the selected encoder."""
    for module in (fast, fine_tuning, fitting, learning):
        monkeypatch.setattr(module, "DEFAULT_BACKBONE", tiny_siglip)
    monkeypatch.setattr(fast, "_MIN_SAMPLE_SIZE", 60)

    def fit_detector(train=task / "train", auto=(), **options):
        auto = {"small_encoder": tiny_dinov2, "fast_image_sizes": (20, 16)} | dict(auto)
        detector = Detector.fit(train, backbone=tiny_siglip, fast=True, auto=auto, **options)
        [encoder] = detector.extractor.encoders.values()
        return encoder.get_state().type, encoder.input_size

    return fit_detector


@pytest.mark.parametrize(
    ("corrupted_sizes", "expected"),
    [((), ("library", 16)), ((16,), ("library", 20)), ((16, 20), ("vision_language", 24))],
)
def test_cheapest_encoder_that_separates_the_classes_is_selected(
    fit_fast, corrupted_sizes, expected, monkeypatch, tmp_path
):
    load_encoder, generator = fast.load_encoder, torch.Generator().manual_seed(0)

    def load_corrupted_encoder(name, **options):
        encoder = load_encoder(name, **options)
        if (size := encoder.input_size) in corrupted_sizes:
            noise = iter(torch.randint(256, (60, size, size, 3), generator=generator).byte())
            encoder.preprocess_image = lambda _: next(noise).numpy()
        return encoder

    monkeypatch.setenv("PNPS_CACHE", str(tmp_path))
    monkeypatch.setattr(fast, "load_encoder", load_corrupted_encoder)
    assert fit_fast() == expected


def test_backbone_is_kept_without_a_comparison(fit_fast, task, tmp_path, caplog):
    expected, paths = ("vision_language", 24), sorted((task / "train").glob("*/*"))[::2]
    assert fit_fast(None, classes=["red disc", "blue bar"]) == expected
    assert fit_fast([(path, path.parent.name) for path in paths]) == expected
    assert fit_fast(auto={"fast_image_sizes": ()}) == expected
    assert fit_fast(auto={"small_encoder": str(tmp_path / "missing")}) == expected
    assert "missing does not exist" in caplog.text


@pytest.mark.usefixtures("fit_fast")
def test_fine_tuned_encoder_replaces_the_small_one(
    task, tiny_siglip, tiny_dinov2, tmp_path, monkeypatch
):
    monkeypatch.setattr(fine_tuning, "_MAX_HIDDEN_AUROC", 101)
    monkeypatch.setattr(fine_tuning, "_MIN_HELD_OUT_GROUPS", 10)
    auto = {"small_encoder": tiny_dinov2, "small_image_size": 16, "fast_image_sizes": (16,)}
    options = {"backbone": tiny_siglip, "fast": True, "auto": auto | {"fine_tuning_steps": 2}}
    Detector.fit(task / "train", **options).save(tmp_path / "detector")
    detector = Detector.load(tmp_path / "detector")
    assert detector.scorer.required_features == ("finetuned.embedding", "finetuned.layers")
    assert detector.calibrator.group_count <= 18  # Fine-tuning has seen 70% of the 60 images.
    detector.add("yellow", task / "ood/yellow")
    assert detector.scorer.required_features == ("finetuned.embedding", "finetuned.layers")
    results = detector.predict(task / "test", return_reasons=True)
    assert [x.label for x in results] == [Path(x.path).parent.name for x in results]


def test_sample_is_bounded_and_keeps_labels_and_groups():
    labels = [index % 100 for index in range(5000)]
    paths = [f"{label}/{index}" for index, label in enumerate(labels)]
    images = LabelledImages(paths, tuple(labels), tuple(map(str, range(100))), tuple(paths))
    sample = fast._sample_images(images, seed=0)
    assert Counter(sample.labels) == dict.fromkeys(range(40), 10)
    assert tuple(sample.sources) == sample.groups == sample.paths
    assert [sample.classes[x] for x in sample.labels] == [x.split("/")[0] for x in sample.paths]
