import pytest
import torch

from pnps import Detector
from pnps.detector import fine_tuning
from pnps.encoders import load_encoder
from pnps.encoders.fine_tuning import Symmetries, augment_images, fine_tune_module
from tests.conftest import draw_images


@pytest.fixture
def options(tiny_siglip, tiny_dinov2):
    auto = {"small_encoder": tiny_dinov2, "small_image_size": 32, "fine_tuning_steps": 3}
    return {"backbone": tiny_siglip, "auto": auto}


def test_fine_tuning_separates_the_classes(tiny_dinov2, monkeypatch):
    monkeypatch.setattr("pnps.encoders.fine_tuning._LEARNING_RATE", 3e-3)
    generator, labels = torch.Generator().manual_seed(0), torch.arange(64) % 2
    pixels = torch.randint(200, (64, 1, 1, 3), generator=generator).expand(-1, 32, 32, -1).clone()
    pixels[..., 0] = pixels[..., 0] // 4 + 80 * labels[:, None, None]
    module = load_encoder(tiny_dinov2, image_size=32).build_trainable_module()

    def compute_fisher_ratio():
        embeddings = module(pixels[32:].float(), ())["embedding"].detach()
        first, second = embeddings[::2], embeddings[1::2]
        return (first.mean(0) - second.mean(0)).square().sum() / (
            first.var(0) + second.var(0)
        ).sum()

    before = compute_fisher_ratio()
    fine_tune_module(module, pixels[:32].byte(), labels[:32], 32, 100, seed=0)
    assert compute_fisher_ratio() > 2 * before


@pytest.mark.parametrize(
    ("symmetries", "expected_count"),
    [(Symmetries(False, False), 1), (Symmetries(True, False), 2), (Symmetries(True, True), 4)],
)
def test_augmentation_moves_a_corner_only_as_the_symmetries_allow(symmetries, expected_count):
    images = torch.zeros(64, 3, 40, 40)
    images[..., :20, :20] = 255
    crops = augment_images(images, 32, symmetries, torch.Generator().manual_seed(0))
    brightest_quadrants = torch.nn.functional.avg_pool2d(crops[:, 0], 16).flatten(1).argmax(1)
    assert len(brightest_quadrants.unique()) == expected_count


def test_only_images_that_it_never_saw_set_the_threshold(task, options, tmp_path, monkeypatch):
    seen_counts, train = [], fine_tuning.fine_tune_module
    monkeypatch.setattr(
        fine_tuning, "fine_tune_module", lambda *x: seen_counts.append(len(x[1])) or train(*x)
    )
    detector = Detector.fit(task / "train", fine_tune=True, **options)
    assert "finetuned.embedding" in detector.scorer.required_features
    assert (seen_counts, len(detector.calibrator.scores)) == ([42], 18)
    detector.save(tmp_path / "detector")
    loaded = Detector.load(tmp_path / "detector")
    assert "checkpoint" not in loaded.extractor.encoders["finetuned"].config
    assert loaded.predict(task / "test") == detector.predict(task / "test")
    loaded.add("yellow", draw_images(tmp_path / "yellow", (225, 225, 30), 20, seed=30))
    assert len(seen_counts) == 1 and loaded.guarantees()
    assert {result.label for result in loaded.predict(task / "ood" / "yellow")} == {"yellow"}


@pytest.mark.parametrize(
    ("changes", "frozen_error", "is_tuned"),
    [({}, 0.0, True), ({}, 0.2, False), ({"fine_tune": False}, 0.0, False)],
)
def test_default_fine_tunes_only_if_the_frozen_encoder_is_competitive(
    changes, frozen_error, is_tuned, task, options, monkeypatch
):
    monkeypatch.setattr(fine_tuning, "DEFAULT_BACKBONE", options["backbone"])
    monkeypatch.setattr(fine_tuning, "_MAX_HIDDEN_AUROC", 101)
    monkeypatch.setattr(fine_tuning, "_MIN_HELD_OUT_GROUPS", 10)
    monkeypatch.setattr(fine_tuning, "_compute_error_rate", lambda _: frozen_error)
    detector = Detector.fit(task / "train", **options, **changes)
    assert ("finetuned" in detector.extractor.encoders) == is_tuned
