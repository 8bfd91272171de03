"""Scoring and fitting on two real nodes. The expected values are those without Ray."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from pyarrow.parquet import read_table

from pnps import Detector, distributed
from pnps.distributed import embedding, mapping, scoring
from pnps.errors import PnpsError
from pnps.images import UnreadableImageError, find_images
from pnps.results import Result
from pnps.results.writers import convert_to_table
from tests.conftest import KNOWN, VISION, draw_images


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PNPS_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def scored_names(cluster, monkeypatch):
    """Run the actor's code in this process, and list the files that it scores."""
    names, stream = [], Detector.stream

    def map_on_actors(_cluster, start, items, _size):
        def record_paths(self, paths, rate):
            paths = list(paths)
            names.extend(Path(path).name for path in paths)
            return stream(self, paths, rate)

        function = start("cpu")
        for item in items:
            with patch.object(Detector, "stream", record_paths):
                [outcome] = function([item])
            yield outcome

    monkeypatch.setattr(scoring, "map_on_actors", map_on_actors)
    monkeypatch.setattr(scoring, "PART_ROW_COUNT", 4)
    return names


def test_killed_worker_loses_and_repeats_no_row(
    cluster, detector, images, tmp_path, monkeypatch, capfd
):
    start, killed = scoring._start_actor, tmp_path / "killed"

    def start_crashing_actor(*arguments):
        function = start(*arguments)

        def crash_once(rows):
            outputs = function(rows)
            if any("green_square" in row.path for row in rows) and not killed.exists():
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return outputs

        return crash_once

    monkeypatch.setattr(scoring, "_start_actor", start_crashing_actor)
    monkeypatch.chdir(images.parent)  # The workers are in other directories.
    paths = [*find_images([images.name]), "missing.png"]
    results = list(distributed.stream(cluster, detector, paths, 0.3))
    assert killed.exists()
    assert results == detector.predict(paths, 0.3)
    assert sum(result.error is not None for result in results) == 2
    assert capfd.readouterr().out == ""


def test_rows_from_s3_equal_rows_from_disk(cluster, s3, detector, images):
    root = s3.upload(images, "cluster")
    results = list(distributed.stream(cluster, detector, find_images([root])))
    expected = detector.predict(images)
    assert [r.path for r in results] == [r.path.replace(str(images), root) for r in expected]
    assert list(map(scoring._get_cells, results)) == list(map(scoring._get_cells, expected))


def test_embedding_pass_fills_the_drivers_cache(cluster, detector, images, monkeypatch):
    paths, extractor = list(find_images([images])), detector.extractor
    names = ["backbone.embedding", "backbone.layers", "backbone.patches"]
    extract = partial(extractor.extract_features, feature_names=names)
    extract(paths[5:9])  # These stay on the driver, and must keep their indices.
    with monkeypatch.context() as context:
        encoder = extractor.encoders["backbone"]
        context.setattr(encoder, "encode_images", lambda *_: pytest.fail("the driver encoded"))
        actual = extract(paths, embedder=distributed.embedder(cluster))
        tensors = dict(actual.features)
        context.setattr(embedding, "map_on_actors", lambda *_: pytest.fail("all are cached"))
        readable = [path for index, path in enumerate(paths) if index not in actual.failures]
        cached = dict(extract(readable, embedder=distributed.embedder(cluster)).features)
    extractor.cache.clear()
    expected = extract(paths)
    assert actual.failures == expected.failures != {}
    for name in names:
        assert torch.equal(tensors[name], expected.features[name])
        assert torch.equal(cached[name], expected.features[name])


def test_driver_embeds_a_few_files_that_workers_cannot_open(cluster, detector, task, monkeypatch):
    def fail_items(_cluster, _start_actor, items, _size):
        return (UnreadableImageError("no such file") for _ in items)

    monkeypatch.setattr(embedding, "map_on_actors", fail_items)
    paths, names = list(find_images([task / "train"])), ["backbone.embedding"]
    extract = partial(detector.extractor.extract_features, embedder=distributed.embedder(cluster))
    assert extract(paths[:3], names).features.image_count == 3
    with pytest.raises(PnpsError, match="workers cannot open"):
        extract(paths, names)


def test_a_rerun_scores_only_what_is_unfinished_or_changed(
    cluster, scored_names, detector, tmp_path
):
    files = draw_images(tmp_path / "new", (220, 30, 30), 10, 0)
    paths, names = list(map(str, files)), [file.name for file in files]

    def score_again(paths=paths, rate=None):
        scored_names.clear()
        assert list(distributed.stream(cluster, detector, paths, rate)) == detector.predict(
            paths, rate
        )
        return scored_names

    interrupted = distributed.stream(cluster, detector, paths)
    for _ in range(6):
        next(interrupted)
    interrupted.close()
    assert score_again() == names[4:]
    assert score_again() == []

    # An edit that keeps the size and the modification time.
    before, other = (
        files[1].stat(),
        draw_images(tmp_path / "other", (30, 40, 220), 1, 1)[0].read_bytes(),
    )
    size = max(before.st_size, len(other))
    files[1].write_bytes(files[1].read_bytes().ljust(size))
    os.utime(files[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert score_again() == [names[1]]
    files[1].write_bytes(other.ljust(size))
    os.utime(files[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert score_again() == [names[1]]

    files[2].unlink()
    assert score_again() == []
    files[2].write_bytes(b"damaged")
    assert score_again() == score_again() == [names[2]]
    assert score_again(paths[4:8] + paths[:2]) == names[:2]
    assert score_again(rate=0.5) == names
    detector.calibrate(draw_images(tmp_path / "known", (30, 200, 40), 25, 2))
    assert score_again() == names


def test_s3_edit_within_one_second_is_detected(cluster, scored_names, s3, detector, tmp_path):
    red, blue = (
        draw_images(tmp_path / str(c), c, 1, 0)[0].read_bytes().ljust(8000)
        for c in [(220, 30, 30), (30, 40, 220)]
    )
    for content, times in [(red, 1), (red, 1), (blue, 2)]:
        s3.write("edited.png", content)
        [result] = distributed.stream(cluster, detector, ["s3://photos/edited.png"])
        assert result.ood_score == detector.predict(content)[0].ood_score
        assert len(scored_names) == times


def test_driver_scores_a_few_files_that_workers_cannot_open(cluster, detector, images, monkeypatch):
    def fail_rows(_cluster, _start_actor, rows, _size):
        cells = scoring._get_cells(Result(error="no such file or directory"))
        return (row._replace(file_version="", cells=cells) for row in rows)

    monkeypatch.setattr(scoring, "map_on_actors", fail_rows)
    paths = list(find_images([images]))
    assert list(distributed.stream(cluster, detector, paths[:3])) == detector.predict(paths[:3])
    with pytest.raises(PnpsError, match=r"workers cannot open .* though this machine can"):
        list(distributed.stream(cluster, detector, paths))


@pytest.mark.parametrize("kind", ["backbones", "classifier", "adapted"])
def test_workers_need_no_model_directory(
    kind, cluster, task, tiny_siglip, tiny_clip, tmp_path, monkeypatch
):
    from transformers import ViTConfig, ViTForImageClassification

    models = tmp_path / "models"
    options = {"backbone": str(shutil.copytree(tiny_siglip, models / "siglip")), "fine_tune": False}
    if kind == "backbones":
        options["backbone"] += f",{shutil.copytree(tiny_clip, models / 'clip')}"
    elif kind == "classifier":
        config = ViTConfig(**VISION, id2label=dict(enumerate(KNOWN)))
        ViTForImageClassification(config).save_pretrained(models / "classifier")
        shutil.copy(Path(tiny_siglip, "preprocessor_config.json"), models / "classifier")
        options["classifier"] = models / "classifier"

    def map_without_models(_cluster, start, items, _size):
        with monkeypatch.context() as context:
            context.setenv("PNPS_CACHE", str(tmp_path / "worker"))
            models.rename(tmp_path / "moved")
            outputs = start("cpu")(list(items))
            (tmp_path / "moved").rename(models)
        yield from outputs

    monkeypatch.setattr(scoring, "map_on_actors", map_without_models)
    monkeypatch.setattr(embedding, "map_on_actors", map_without_models)
    detector = Detector.fit(task / "train", embedder=distributed.embedder(cluster), **options)
    if kind == "adapted":
        original_id = detector.detector_id
        detector.adapt_to_images([task / "test", task / "ood"])
        assert detector.detector_id != original_id
    paths = list(find_images([task / "test", task / "ood"]))[::5]
    assert list(distributed.stream(cluster, detector, paths)) == detector.predict(paths)


def test_the_command_joins_a_cluster_and_writes_parts(nodes, saved, detector, images, tmp_path):
    out = tmp_path / "out.parquet"
    command = [sys.executable, "-m", "pnps", "score", saved, images, "-o", out]
    assert subprocess.run([*command, "--ray-address", nodes.address]).returncode == 1
    assert out.is_dir() and read_table(out).equals(convert_to_table(detector.predict(images)))


def test_a_stream_is_read_a_window_at_a_time(cluster, monkeypatch):
    read = []

    def generate_numbers():
        for number in range(1000):
            read.append(number)
            yield number

    def run(_cluster, _start_actor, blocks):
        return (n for block in blocks for part in mapping._decode_block(block) for n in part)

    monkeypatch.setattr(mapping, "MAX_WINDOW_SIZE", 30)
    monkeypatch.setattr(mapping, "_map_blocks", run)
    for expected, number in zip(
        range(1000), mapping.map_on_actors(cluster, None, generate_numbers(), 8), strict=True
    ):
        assert number == expected and len(read) <= number + 60


def test_removed_node_loses_and_repeats_no_row(
    nodes, cluster, detector, images, tmp_path, monkeypatch
):
    """This test is last, since it removes a node."""
    [target_node] = nodes.worker_nodes
    start, marker_path, node = scoring._start_actor, tmp_path / "marker_path", target_node.node_id

    def start_blocking_actor(*arguments):
        import ray

        function = start(*arguments)

        def block_rows(rows):
            if ray.get_runtime_context().get_node_id() == node:
                marker_path.touch()
                time.sleep(60)
            wait_for_file(marker_path)  # Or this node might finish alone.
            return function(rows)

        return block_rows

    def wait_for_file(path):
        for _ in range(600):
            if not path.exists():
                time.sleep(0.1)

    def remove_node():
        wait_for_file(marker_path)
        nodes.remove_node(target_node, allow_graceful=False)

    monkeypatch.setattr(scoring, "_start_actor", start_blocking_actor)
    killer = threading.Thread(target=remove_node)
    killer.start()
    results = list(distributed.stream(cluster, detector, find_images([images])))
    killer.join()
    assert marker_path.exists() and not nodes.worker_nodes
    assert results == detector.predict(images)
