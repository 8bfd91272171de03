import base64
import io
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from pnps import Detector, PnpsError
from pnps.cli import main
from pnps.detector.image_set import ImageSet
from pnps.explain import Explainer, explain
from pnps.explain.explainer import detect_features
from pnps.features import Features
from pnps.prompts import ClassDescription, Descriptions

MARKUP_LABEL = "<b>x</b>\x1b[31m[red]"


@pytest.fixture
def photo(task):
    return task / "test" / "red_disc" / "000.png"


@pytest.mark.parametrize(("method", "fast"), [("auto", False), ("auto", True), ("paper", False)])
def test_result_equals_prediction(task, tiny_siglip, method, fast):
    detector = Detector.fit(
        task / "train", backbone=tiny_siglip, method=method, fast=fast, graph={"layers": 1}
    )
    paths = sorted(task.glob("*/*/00[01].png"))
    explanations = list(map(Explainer(detector), paths))
    assert [e.result for e in explanations] == detector.predict(paths)
    assert len({e.result.unknown for e in explanations}) == 2
    for e in explanations:
        assert e.text.startswith("Unknown." if e.result.unknown else f"Known: {e.result.label}")
        assert e.maps
        for heatmap in e.maps.values():
            assert (
                heatmap.shape == ((3, 3) if fast else (4, 4))
                and 0 <= heatmap.min() < heatmap.max() == 1
            )
    # The signals account for every difference in score between two images.
    residuals = [e.result.ood_score - sum(e.signals.values()) for e in explanations]
    assert np.ptp(residuals) < 1e-3 and len(explanations[0].signals) > 1


@pytest.mark.parametrize("names", [["cat"], ["cat", "dog", "bus"]])
def test_names_only_detector_on_clip(tiny_clip, photo, names):
    detector = Detector.fit(classes=names, backbone=tiny_clip)
    wide = Image.open(photo).resize((90, 40))
    with torch.inference_mode():
        explanation = explain(detector, wide)
    assert explanation.result == detector.predict(wide)[0]
    assert "default rule" in explanation.text and not explanation.neighbours
    assert explanation.picture.width == explanation.picture.height  # CLIP sees the centre
    assert explanation.draw().width > 1000


def test_moved_or_changed_neighbours_have_no_picture(task, tiny_siglip, tmp_path):
    shutil.copytree(task / "train", tmp_path / "train")
    detector = Detector.fit(tmp_path / "train", backbone=tiny_siglip)
    image = task / "train" / "blue_bar" / "007.png"
    before = explain(detector, image).neighbours
    assert before[0].path == str(tmp_path / "train" / "blue_bar" / "007.png")
    assert before[0].similarity == pytest.approx(1, abs=1e-5)
    assert before[0].picture.tobytes() == Image.open(image).tobytes()
    assert {item.label for item in before} == {"blue_bar"}
    shutil.move(before[0].path, tmp_path / "moved.png")
    shutil.copy(task / "ood" / "yellow" / "000.png", before[1].path)
    after = explain(detector, image)
    assert [item.picture is None for item in after.neighbours] == [True, True] + [False] * 4
    assert after.text.count("moved or changed") == 2 and after.draw()


@pytest.mark.parametrize("trained", [True, False])
def test_features_depend_on_image_and_not_on_label(trained):
    """Each feature has an axis of its own: a cat with whiskers, a snout, and no fur or collar."""
    phrases = ["whiskers", "fur", "a snout", "a collar"]
    classes = (
        ClassDescription(name="cat", features=phrases[:2]),
        ClassDescription(name="dog", features=phrases[2:]),
    )
    vectors = torch.tensor([[1.0, 1, 0, 0], [0, 0, 1, 1]])
    training = ImageSet(labels=torch.arange(2), features=Features({"backbone.embedding": vectors}))

    def encode_texts(prompts):
        return torch.tensor([[float(text.endswith(p)) for p in phrases] for text in prompts])

    detector = SimpleNamespace(
        descriptions=Descriptions(classes=classes),
        get_images=lambda: training if trained else ImageSet(),
        text_encoder=SimpleNamespace(encode_texts=encode_texts),
    )
    found = detect_features(detector, torch.tensor([1.0, 0, 1, 0]), [0, 1])
    assert [(f.label, f.phrase, f.present) for f in found] == [
        ("cat", "whiskers", True),
        ("cat", "fur", False),
        ("dog", "a snout", True),
        ("dog", "a collar", False),
    ]


def test_labels_are_escaped_in_html_and_text(detector, photo):
    plain = explain(detector, photo)
    explanation = replace(plain, result=replace(plain.result, label=MARKUP_LABEL * 200))
    page = explanation._repr_html_()
    assert "<b>" not in page and "&lt;b&gt;x" in page and "\x1b" not in page + str(explanation)
    (source,) = re.findall(r'src="data:image/jpeg;base64,([^"]+)"', page)
    assert Image.open(io.BytesIO(base64.b64decode(source))).size == plain.draw().size


def test_command_prints_text_and_writes_figure(saved, detector, photo, tmp_path, capsys):
    arguments = ["explain", str(saved), str(photo), "--false-alarm-rate", "0.5"]
    assert main([*arguments, "-o", str(tmp_path / "why.png")]) == 0
    explanation = explain(detector, photo, 0.5)
    assert explanation.result == detector.predict(photo, 0.5)[0]
    assert capsys.readouterr().out == explanation.text + "\n"
    assert Image.open(tmp_path / "why.png").tobytes() == explanation.draw().tobytes()


def test_invalid_images_and_output_paths_raise(detector, photo, tmp_path):
    for invalid in (tmp_path, tmp_path / "absent.jpg", b"not an image", [photo]):
        with pytest.raises(PnpsError, match="cannot be read"):
            explain(detector, invalid)
    copy = shutil.copy(photo, tmp_path / "photo.png")
    explanation = explain(detector, copy)
    for path, cause in [(copy, "one of the images"), ("a.jpg", "PNG"), (copy / "b.png", "written")]:
        with pytest.raises(PnpsError, match=cause):
            explanation.save(tmp_path / path)
    assert copy.read_bytes() == photo.read_bytes()


def test_classifier_only_detector_with_in_memory_images(task, photo):
    paths = sorted(task.glob("train/*/*.png"))
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 3),
        torch.nn.AdaptiveAvgPool2d(1),
        torch.nn.Flatten(),
        torch.nn.Linear(8, 3),
    )
    transforms = pytest.importorskip("torchvision.transforms")
    pytest.importorskip("onnxruntime")
    detector = Detector.fit(
        [np.array(Image.open(path)) for path in paths],
        [path.parent.name for path in paths],
        backbone=None,
        classifier=model.eval(),
        transform=transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()]),
        class_names=["blue_bar", "green_square", "red_disc"],
    )
    explanation = explain(detector, photo)
    assert explanation.result == detector.predict(photo)[0]
    assert not explanation.maps and not explanation.features
    assert [item.label for item in explanation.neighbours] == ["red_disc"] * 6
    assert explanation.text.count("(in memory)") == 6 and explanation.draw()


def test_class_rate_sets_threshold_and_status_name_has_no_features(task, tiny_siglip, photo):
    paths = sorted(task.glob("train/*/*.png"))
    labels = [path.parent.name.replace("red_disc", "good") for path in paths]
    detector = Detector.fit(
        paths, labels, backbone=tiny_siglip, class_false_alarm_rates={"good": 0.5}
    )
    explanation = explain(detector, photo)
    assert explanation.result.label == "good" and explanation.false_alarm_rate == 0.5
    assert explanation.threshold == detector.threshold(label="good") != detector.threshold()
    assert len(explanation.known_scores) == 20
    assert not explanation.maps and "Features of good" not in explanation.text
