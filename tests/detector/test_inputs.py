"""Every method takes every type of input, with the same result."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from pnps import Detector, PnpsError, evaluate

INPUT_TYPES = ["paths", "PIL", "array", "tensor", "pairs", "generator", "torch", "HF", "DataFrame"]


def build_input(input_type, directory):
    """Return the images in `directory` as `input_type`, and their labels if it cannot hold them."""
    paths = sorted(map(str, directory.rglob("*.png")))
    labels = [path.split("/")[-2] for path in paths]
    images = [Image.open(path).copy() for path in paths]
    match input_type:
        case "paths":
            return paths, labels
        case "PIL":
            return images, labels
        case "array":
            return np.stack(images), np.array(labels)
        case "tensor":
            return torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255, labels
        case "pairs":
            return list(zip(images, labels, strict=True)), None
        case "generator":
            return zip(images, labels, strict=True), None
        case "torch":
            from torchvision.datasets import ImageFolder

            return ImageFolder(directory), None
        case "HF":
            datasets = pytest.importorskip("datasets")
            dataset = datasets.Dataset.from_dict({"image": images, "label": labels})
            return dataset.class_encode_column("label"), None
    return pytest.importorskip("pandas").DataFrame({"path": paths, "label": labels}), None


def assert_same_results(actual, expected):
    assert [(x.label, x.unknown) for x in actual] == [(x.label, x.unknown) for x in expected]
    assert [x.ood_score for x in actual] == pytest.approx([x.ood_score for x in expected], abs=1e-3)


@pytest.fixture(scope="module")
def expected_results(saved, task):
    detector = Detector.load(saved).add(labels=task / "ood").calibrate(task / "test")
    return Detector.load(saved).predict(task / "test"), detector.predict(task / "test")


@pytest.mark.parametrize("input_type", INPUT_TYPES)
def test_methods_take_the_input_type(input_type, expected_results, task, tiny_siglip):
    def load_input(name):
        return build_input(input_type, task / name)

    detector = Detector.fit(*load_input("train"), backbone=tiny_siglip)
    assert_same_results(detector.predict(load_input("test")[0]), expected_results[0])
    known, labels = load_input("test")
    evaluation = evaluate(detector, known, load_input("ood")[0])
    assert_same_results(evaluation.known, expected_results[0])
    assert evaluation.accuracy == (100 if labels is None else None)
    assert [len(entry.results) for entry in evaluation.unknown.values()] == [20]
    images, labels = load_input("ood")
    detector.add(images, labels=labels).calibrate(load_input("test")[0])
    assert detector.classes[3:] == ("white", "yellow")
    assert_same_results(detector.predict(task / "test"), expected_results[1])
    embeddings = detector.embed_images(load_input("test")[0])
    np.testing.assert_allclose(embeddings, detector.embed_images(task / "test"), atol=1e-5)


@pytest.mark.parametrize("method", ["fit", "add", "calibrate", "predict", "embed_images"])
def test_unsupported_input_lists_the_accepted_types(method, detector):
    with pytest.raises(PnpsError, match=r"PIL.*DataFrame"):
        getattr(detector, method)(3.5)


def test_integer_labels_index_the_class_names(task, tiny_siglip):
    names = ["red_disc", "green_square", "blue_bar"]
    train, test = (
        [(path, names.index(path.parent.name)) for path in task.glob(f"{split}/*/*")]
        for split in ("train", "test")
    )
    detector = Detector.fit(train, class_names=names, backbone=tiny_siglip)
    assert detector.classes == tuple(names)
    assert evaluate(detector, test, task / "ood").accuracy_by_class == dict.fromkeys(
        names, (10, 10)
    )


def test_single_image_gets_one_result_in_any_form(detector, task):
    path = task / "test" / "red_disc" / "000.png"
    array, content = np.array(Image.open(path)), path.read_bytes()
    forms = [str(path), content, bytearray(content), io.BytesIO(content), Image.open(path), array]
    for image in forms:
        assert_same_results(detector.predict(image), detector.predict([task / "ood", path])[-1:])


def test_iterator_may_reuse_or_close_its_image(detector, task, tmp_path):
    def iterate_closing():
        for path in paths:
            with Image.open(path) as image:
                yield image

    def iterate_buffer():
        buffer = np.empty((40, 40, 3), np.uint8)
        for frame in frames:
            buffer[:] = frame
            yield buffer

    paths = sorted(task.glob("test/*/00[01].png"))
    frames = [Image.open(path).copy() for path in paths]
    frames[0].save(tmp_path / "frames.tif", save_all=True, append_images=frames[1:])
    with Image.open(tmp_path / "frames.tif") as sequence:
        for images in (ImageSequence.Iterator(sequence), iterate_closing(), iterate_buffer()):
            assert_same_results(detector.predict(images), detector.predict(paths))


def test_embed_images_keeps_every_row_in_order(detector, task):
    paths = list(map(str, sorted(task.glob("test/*/000.png"), reverse=True)))
    paths.append(paths[0])
    columns = {"path": paths, "label": "a", "split": ["test", "train", "val", "train"]}
    table = pytest.importorskip("pandas").DataFrame(columns)
    expected = np.vstack([detector.embed_images(path) for path in paths])
    assert expected.shape == (4, 32) and len(np.unique(expected, axis=0)) == 3
    np.testing.assert_array_equal(detector.embed_images(table), expected)


def test_embed_images_rejects_an_unreadable_image(detector, task):
    with pytest.raises(PnpsError, match="index 1"):
        detector.embed_images([task / "test" / "red_disc" / "000.png", b"no image"])
