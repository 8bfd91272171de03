"""Files that a release saved open whole in every later one. Never regenerate them.

Each numbered directory holds detectors of that format, for a tiny random backbone and drawn
images, with the results that they gave when they were saved.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pnps import Detector
from pnps.integrations.sklearn import UnknownGuard
from pnps.prompts import read_descriptions
from tests.cli.running import pnps
from tests.conftest import KNOWN, draw_images

FORMAT_1, FORMAT_2 = Path(__file__).parent / "1", Path(__file__).parent / "2"
NAMES = ["auto", "attention", "paper", "mixed"]


def load_sample(name):
    return Detector.load(FORMAT_1 / name, backbone=FORMAT_1 / "backbone", device="cpu")


def is_subset(expected, actual):
    if not isinstance(expected, dict):
        return expected == actual
    return all(is_subset(value, actual[key]) for key, value in expected.items())


@pytest.mark.parametrize("name", NAMES)
def test_format_1_gives_the_same_labels_and_flags(name):
    expected = json.loads((FORMAT_1 / "expected.json").read_text())[name]
    for result, row in zip(load_sample(name).predict(FORMAT_1 / "images"), expected, strict=True):
        assert (result.label, result.unknown) == (row["label"], row["unknown"])
        if name == "paper":  # The default method's scorer is refitted, on another scale.
            assert result.ood_score == pytest.approx(row["ood_score"], abs=0.02, rel=0.02)


@pytest.mark.parametrize("name", NAMES)
def test_format_1_migrates_whole(name, tmp_path):
    directory = shutil.copytree(FORMAT_1 / name, tmp_path / name)
    manifest = json.loads((directory / "detector.json").read_text())
    tensors = load_file(directory / manifest["tensors"])
    old_info = json.loads(pnps("info", directory, "--json").out)
    assert pnps("migrate", directory, "--backbone", FORMAT_1 / "backbone").status == 0
    new_info = json.loads(pnps("info", directory, "--json").out)
    assert (old_info["format"], new_info["format"]) == (1, 2)
    assert all(old_info[key] == new_info[key] for key in ("classes", "image_counts"))
    assert list(tmp_path.iterdir()) == [directory]

    detector, images = Detector.load(directory, device="cpu"), FORMAT_1 / "images"
    assert is_subset(manifest["settings"], detector.settings.model_dump(mode="json"))
    assert detector.descriptions.model_dump(mode="json") == manifest["descriptions"]
    for old_kind, paths in manifest["images"].items():
        stored = detector.get_images({"known": "calibration"}.get(old_kind, old_kind))
        assert list(stored.paths) == paths
        if paths:
            assert torch.equal(stored.labels, tensors[f"{old_kind}.labels"])
            embeddings = stored.features["backbone.embedding"]
            assert torch.equal(embeddings, tensors[f"{old_kind}.vectors"])
    assert detector.predict(images) == load_sample(name).predict(images)


@pytest.mark.parametrize("name", ["auto", "attention", "mixed"])
def test_format_1_can_add_and_remove_classes(name, tmp_path):
    detector, white = load_sample(name), FORMAT_1 / "images" / "white.png"
    image_count, outlier_count = len(detector.get_images()), len(detector.get_images("outliers"))
    detector.add("snow", white).save(tmp_path / "detector")
    loaded = Detector.load(tmp_path / "detector")
    assert len(loaded.get_images()) == image_count + 1
    assert len(loaded.get_images("outliers")) == outlier_count
    assert loaded.predict(white)[0].label == "snow"
    assert loaded.remove_class("snow").predict(white)[0].unknown


@pytest.mark.parametrize("name", NAMES)
def test_format_1_can_be_renamed_and_calibrated(name, tmp_path):
    known = draw_images(tmp_path / "known", KNOWN["red_disc"], 30, seed=40)
    load_sample(name).rename_class("red_disc", "red").calibrate(known).save(tmp_path / "detector")
    loaded = Detector.load(tmp_path / "detector")
    assert loaded.predict(FORMAT_1 / "images" / "red.png")[0].label == "red"
    assert [entry.operation for entry in loaded.history] == ["migrate", "rename", "calibrate"]
    assert loaded.guarantees()


def test_format_1_descriptions_file_opens():
    assert read_descriptions(FORMAT_1 / "descriptions.yaml") == load_sample("auto").descriptions


@pytest.mark.parametrize(
    "name", ["adapted", "paper", "mixed", "fine_tuned", "defects", "classifier"]
)
def test_format_2_gives_the_same_results_and_can_be_edited(name, tmp_path):
    if name == "classifier":
        pytest.importorskip("onnxruntime")
    expected = json.loads((FORMAT_2 / "expected.json").read_text())[name]
    backbone = FORMAT_2 / "patch_backbone" if name == "defects" else FORMAT_1 / "backbone"
    detector = Detector.load(FORMAT_2 / name, backbone=backbone, device="cpu")
    assert detector.detector_id == expected["detector_id"]
    for result, row in zip(detector.predict(FORMAT_1 / "images"), expected["results"], strict=True):
        assert (result.label, result.unknown) == (row["label"], row["unknown"])
        assert result.ood_score == pytest.approx(row["ood_score"], abs=0.02, rel=0.02)
    detector.rename_class(detector.classes[-1], "renamed").save(tmp_path / "detector")
    assert "renamed" in Detector.load(tmp_path / "detector").classes


def test_format_2_guard_and_descriptions_open():
    guard, rows = UnknownGuard.load(FORMAT_2 / "guard.safetensors"), 5 * np.eye(4)
    expected = json.loads((FORMAT_2 / "expected.json").read_text())["guard"]
    assert guard.ood_score(rows) == pytest.approx(expected, abs=0.01)
    assert guard.is_unknown(rows).tolist() == [False, False, False, True]
    assert read_descriptions(FORMAT_2 / "descriptions.yaml") == load_sample("auto").descriptions
