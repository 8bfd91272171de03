"""`discover_classes`, its names, and `pnps discover`."""

import csv
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from pnps import Detector
from pnps.discovery import naming
from pnps.errors import PnpsError
from pnps.prompts.llm.providers import PROVIDERS
from tests.cli.running import pnps
from tests.conftest import draw_images
from tests.prompts.fakes import FakeEncoder, MockServer, make_completion


def list_directories(discovery):
    """Return the sorted directory names of each cluster's images."""
    paths = [[Path(discovery.rows[i].path) for i in x.indices] for x in discovery.clusters]
    return sorted(sorted(path.parent.name for path in cluster) for cluster in paths)


@pytest.mark.parametrize("sample_size", [4000, 14])
def test_each_new_class_is_one_cluster(detector, task, sample_size, monkeypatch):
    monkeypatch.setattr("pnps.discovery.discovery.SAMPLE_SIZE", sample_size)
    discovery = detector.discover_classes([task / "ood"])
    assert list_directories(discovery) == [["white"] * 10, ["yellow"] * 10]
    assert len({cluster.name for cluster in discovery.clusters} - set(detector.classes)) == 2


def test_rows_are_the_flagged_images_and_false_alarms_are_noise(detector, task):
    images = [task / "test", task / "ood" / "yellow"]
    discovery = detector.discover_classes(images, false_alarm_rate=0.3)
    flagged = {x.path: x.ood_score for x in detector.predict(images, 0.3) if x.unknown}
    assert len(flagged) > 12
    assert {x.path: x.ood_score for x in discovery.rows.values()} == pytest.approx(flagged)
    assert list_directories(discovery) == [["yellow"] * 10]
    noise = {(x.label, x.cluster_id) for x in discovery.rows.values() if "yellow" not in x.path}
    assert noise == {("", -1)}


def test_in_memory_result_is_added_as_classes(detector, task, tmp_path):
    paths = sorted((task / "ood").glob("*/*"))
    discovery = detector.discover_classes(np.asarray(Image.open(path)) for path in paths)
    detector.add(labels=discovery)
    results = detector.predict(draw_images(tmp_path, (225, 225, 30), 10, 99))
    assert {result.label for result in results} == {discovery.rows[19].label}
    assert len(detector.get_images()) == 80


def test_names_only_detector_without_accepted_images_finds_clusters(tiny_siglip, task, monkeypatch):
    detector = Detector.fit(classes=["cat", "dog"], backbone=tiny_siglip)
    monkeypatch.setattr(type(detector.calibrator), "get_threshold", lambda *_: -1e9)
    discovery = detector.discover_classes([task / "test" / x for x in ("blue_bar", "red_disc")])
    assert list_directories(discovery) == [["blue_bar"] * 10, ["red_disc"] * 10]


@pytest.mark.parametrize(
    ("known_name", "word"),
    [("T-Shirts", "tshirt"), ("003.Café", "cafe"), ("berry", "berries"), ("boxes", "box")],
)
def test_name_is_no_spelling_of_a_known_class(detector, known_name, word, monkeypatch):
    detector.rename_class("red_disc", known_name).rename_class("blue_bar", "Cluster 2")
    monkeypatch.setattr(naming, "_rank_words", lambda *_: [[word, "hat"], [word, "hats"], []])
    names = naming.suggest_names(detector, [torch.zeros(1)] * 3, None, None)
    assert names == ["hat", "cluster_3", "cluster_4"]


def test_name_is_the_word_that_matches_the_cluster(detector, monkeypatch):
    encoder = FakeEncoder()
    text_encoder = SimpleNamespace(encode_texts=encoder, has_shipped_texts=True)
    monkeypatch.setattr(Detector, "text_encoder", text_encoder)
    embeddings = list(encoder(["a photo of a piano", "a photo of a melon"]))
    assert naming.suggest_names(detector, embeddings, None, None) == ["piano", "melon"]


def test_clusters_are_numbered_without_a_text_encoder(detector, task, monkeypatch):
    monkeypatch.setattr(Detector, "text_encoder", None)
    assert detector.discover_classes(task / "ood").classes == ("cluster_1", "cluster_2")
    with pytest.raises(PnpsError, match="text encoder"):
        detector.discover_classes(task / "ood", llm="ollama/model")


def test_llm_receives_only_words_and_cannot_reuse_a_known_name(detector, task, monkeypatch):
    server, replies = MockServer(), iter([["one name"], ["lemon", "Red Discs"]])
    server.override = lambda _: make_completion({"names": next(replies)})
    monkeypatch.setenv(PROVIDERS["openai"].url_variable, server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "test-key-0123456789")
    try:
        discovery = detector.discover_classes(task / "ood", llm="openai/model", context="fruit")
    finally:
        server.shutdown()
        server.server_close()
    data = server.requests[-1].data
    assert discovery.classes == ("lemon", data["clusters"][1][0])
    assert data.keys() == {"context", "clusters", "known_classes"}
    assert ".png" not in json.dumps(server.requests[-1].body)


def test_command_writes_a_table_that_add_reads(saved, task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved, "detector")
    shutil.copytree(task / "ood", '=a;"b", 猫')
    draw_images(tmp_path / "other", (27, 27, 27), 1, 0)
    (tmp_path / "other" / "damaged.png").write_text("not an image")
    run = pnps("discover", "detector", '=a;"b", 猫', "other", "-o", "out/clusters.csv")
    assert run.status == 1
    assert "damaged.png" in run.err
    assert "pnps add detector --labels out/clusters.csv" in run.out
    rows = list(csv.DictReader(Path("out/clusters.csv").read_text("utf-8").splitlines()))
    assert list(rows[0]) == ["path", "label", "cluster_id", "ood_score"]
    assert rows[0]["path"].startswith("./=a")
    assert [row["cluster_id"] for row in rows] == ["1"] * 10 + ["2"] * 10 + ["-1"]
    assert pnps("add", "detector", "--labels", "out/clusters.csv").status == 0
    assert Detector.load("detector").get_images().labels.bincount().tolist()[3:] == [10, 10]


def test_command_writes_only_the_header_if_nothing_is_flagged(saved, detector, task, tmp_path):
    path = next(result.path for result in detector.predict(task / "test") if not result.unknown)
    run = pnps("discover", saved, path, "-o", tmp_path / "c.csv", "--report", tmp_path / "r.html")
    assert (run.status, run.out) == (0, "Flagged 0 of 1 image: 0 in 0 clusters.\n")
    assert (tmp_path / "c.csv").read_text() == "path,label,cluster_id,ood_score\n"
