"""The full protocols, on a few drawn images in each data set's own format."""

import json
import pickle
import socket
from typing import get_args

import numpy as np
import pytest
import torch
from PIL import Image

from pnps.benchmark.protocols import get_protocol_options, read_protocol
from pnps.cli.benchmark import ProtocolName
from pnps.errors import PnpsError
from tests.cli.running import pnps
from tests.conftest import draw_images

pytest.importorskip("pytorch_ood")
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def block_network(monkeypatch, tmp_path):
    """Block downloads, and skip the checksums, since these files are synthetic."""
    from torchvision.datasets import utils

    def fail_test(*args, **kwargs):
        pytest.fail("a protocol tried to reach the network")

    monkeypatch.setattr(socket, "getaddrinfo", fail_test)
    monkeypatch.setattr(socket.socket, "connect", fail_test)
    monkeypatch.setattr(utils, "check_md5", lambda *args, **kwargs: True)
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path / "hub"))


def write_sets(root, **directories):
    for archive in "textures-r1_0_1.tar.gz", "places365.zip", "iNaturalist.zip":
        (root / archive).touch()
    for seed, directory in enumerate(["dtd/images/banded", *directories.values()]):
        draw_images(root / directory, (200, 200, 0), 2, seed)


def test_cifar100_and_its_four_unknown_sets(tmp_path, tiny_siglip):
    from scipy.io import savemat

    rows = PIXELS.transpose(0, 3, 1, 2).reshape(4, -1)
    files = {
        "cifar-100-python/train": {"data": rows, "fine_labels": [1, 0, 1, 0]},
        "cifar-100-python/test": {"data": rows[:2], "fine_labels": [1, 0]},
        "cifar-100-python/meta": {"fine_label_names": ["apple", "maple_tree"]},
        "cifar-10-batches-py/test_batch": {"data": rows[1:], "labels": [0, 0, 0]},
        "cifar-10-batches-py/batches.meta": {"label_names": ["airplane"]},
    } | {f"cifar-10-batches-py/data_batch_{n}": {} for n in range(1, 6)}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(pickle.dumps(content))
    savemat(tmp_path / "test_32x32.mat", {"X": PIXELS.transpose(1, 2, 3, 0), "y": np.ones((4, 1))})
    write_sets(tmp_path, places="places365/abbey")

    task = read_protocol("cifar100", tmp_path)
    assert [task.train.classes[y] for y in task.train.labels[:2]] == ["maple_tree", "apple"]
    sizes = {name: len(paths) for name, paths in task.ood_sets.items()}
    assert sizes == {"cifar10": 3, "svhn": 4, "texture": 2, "places365": 2}
    for path in task.train.paths[3], task.ood_sets["svhn"][3], task.ood_sets["cifar10"][2]:
        assert np.array_equal(Image.open(path), PIXELS[3])

    options = "--protocol", "cifar100", "--methods", "knn", "--backbone", tiny_siglip
    run = pnps("benchmark", tmp_path, *options, "--json", "-o", tmp_path / "out")
    assert run.status == 0, run.err
    assert [row["set"] for row in json.loads(run.out)] == [*sizes, "mean"]
    assert json.loads((tmp_path / "out/settings.jsonl").read_text())["precision"] == "float32"


def test_imagenet_classes_get_their_words(tmp_path):
    write_sets(tmp_path, a="iNaturalist/images", b="SUN/images", c="Places/images")
    content = (tmp_path / "SUN/images/000.png").read_bytes()
    directories = [f"train/n{number:08}" for number in range(1000)] + ["val/n00000001"]
    for directory in directories:
        (tmp_path / "imagenet" / directory).mkdir(parents=True)
        (tmp_path / "imagenet" / directory / "0.png").write_bytes(content)
    task = read_protocol("imagenet", tmp_path)
    assert (task.train.classes[0], task.test.classes[task.test.labels[0]]) == ("tench", "goldfish")
    assert list(task.ood_sets) == ["inaturalist", "sun", "places", "texture"]
    assert all(Image.open(path).size == (40, 40) for s in task.ood_sets.values() for path in s)


@pytest.mark.parametrize(
    ("name", "classes", "sets"),
    [
        ("cifar100", 2, "cifar10 tin mnist svhn texture places365"),
        ("imagenet", 1000, "ssb_hard ninco inaturalist textures openimage_o"),
    ],
)
def test_openood_lists_have_near_and_far_sets(tmp_path, name, classes, sets):
    directory = tmp_path / "hub/openood_benchmark_imglist/benchmark_imglist" / name
    directory.mkdir(parents=True)
    for split in "train", "val", "test":
        listed = [f"{name}/{split}/class{y}/0001.png {y}" for y in reversed(range(classes))]
        (directory / f"{split}_{name}.txt").write_text("\n".join(listed))
    for file in "val_tin", "val_openimage_o", *(f"test_{set_name}" for set_name in sets.split()):
        (directory / f"{file}.txt").write_text(f"{file}/1.png -1\n")
    task = read_protocol(f"openood-{name}", tmp_path)
    assert task.train.classes[task.test.labels[-1]] == ("class0" if classes == 2 else "tench")
    assert task.test.paths[-1] == str(tmp_path / name / "test/class0/0001.png")
    expected = [[str(tmp_path / f"test_{set_name}/1.png")] for set_name in sets.split()]
    assert list(task.ood_sets.values()) == expected
    near = ["cifar10", "tinyimagenet"] if name == "cifar100" else ["ssbhard", "ninco"]
    assert task.subsets["near-OOD"] == near
    assert [*near, *task.subsets["far-OOD"]] == list(task.ood_sets)


@pytest.mark.parametrize("name", get_args(ProtocolName))
def test_absent_data_is_refused_and_not_fetched(tmp_path, name):
    with pytest.raises(PnpsError, match="downloads no data set"):
        read_protocol(name, tmp_path)


def test_the_presets_are_the_papers_settings():
    for name, classes, sizes in (
        ("cifar100", 100, (4, 2, 10, 8)),
        ("imagenet", 1000, (5, 2, 20, 18)),
    ):
        fit = get_protocol_options(name).fit
        graph = fit.graph.resolve_sizes(classes)
        assert (graph.layers, graph.k_text, graph.k_patch, graph.k_cross) == sizes
        assert (fit.alignment.lambda_positive, fit.alignment.lambda_negative) == (1e-5, 1e-3)
        assert (fit.backbone, fit.prompts.siblings) == ("openai/clip-vit-base-patch16", None)
