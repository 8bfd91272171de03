import sys
from copy import deepcopy

import pytest
import timm
import torch
import transformers
from torchvision import transforms as v1
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

from pnps import errors
from pnps.encoders import ENCODERS, load_classifier
from pnps.encoders.transforms import ColorTransform, convert_transform
from pnps.errors import PnpsError
from pnps.images.pixels import apply_preprocessing
from tests.encoders.helpers import PIXELS, SmallNetwork, encode_files, open_images

NORMALIZE = v1.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.25])
TRANSFORM = v1.Compose([v1.Resize(37), v1.CenterCrop(32), v1.ToTensor(), NORMALIZE])


@pytest.fixture
def images(photographs):
    return open_images(photographs)


@pytest.mark.parametrize(
    ("transform", "tolerance"),
    [
        (TRANSFORM, 1e-5),
        (
            v1.Compose(
                [v1.Resize((35, 35)), v1.CenterCrop(32), v1.ToTensor(), lambda x: x.flip(0)]
            ),
            1e-5,
        ),
        (v1.Compose([v1.Grayscale(), v1.Resize((28, 28)), v1.ToTensor()]), 0.01),
        (v2.Compose([v2.ToImage(), v2.Resize((32, 32)), v2.ToDtype(torch.float32, True)]), 0.01),
        (ResNet18_Weights.DEFAULT.transforms(), 1e-5),
        (timm.data.create_transform(32, interpolation="bicubic", crop_pct=0.9), 1e-5),
    ],
)
def test_converted_transform_gives_the_same_tensor(transform, tolerance, images):
    config = convert_transform(transform, images[:1])
    image = images[1].resize((47, 62))
    pixels = torch.tensor(apply_preprocessing(image, config["preprocessing"]))
    assert (ColorTransform(config)(pixels[None])[0] - transform(image)).abs().max() < tolerance


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([TRANSFORM, v1.RandomHorizontalFlip(0.01)], "RandomHorizontalFlip is random"),
        ([TRANSFORM, lambda x: x.flip(2)], "differs by .* grey levels"),
        ([v1.Resize((32, 48)), v1.ToTensor()], "a square is required"),
        ([v1.Resize((32, 32))], "returns a Image"),
    ],
)
def test_unsupported_transform_is_rejected(steps, message, images):
    with pytest.raises(PnpsError, match=message):
        load_classifier(SmallNetwork(), transform=v1.Compose(steps), sample_images=images)


@pytest.mark.parametrize("as_module", [False, True])
@pytest.mark.parametrize("name", ["vit", "resnet", "timm_vit"])
def test_library_classifier_keeps_logits_and_names(
    name, as_module, library_models, photographs, images
):
    directory = library_models[name]
    if "timm" in name:
        model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        logits, head = model(torch.stack([transform(image) for image in images])), model.head
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained(directory)
        processor = transformers.AutoImageProcessor.from_pretrained(directory, backend="pil")
        logits, head = model(**processor(images, return_tensors="pt")).logits, model.classifier
    state = load_classifier(model if as_module else directory, sample_images=images[:1]).get_state()
    assert state.type == "library_classifier" and directory not in str(state.config)
    encoder = ENCODERS.load_component(state)
    features = encode_files(encoder, photographs)
    assert encoder.class_names == ["x", "y", "z"]
    torch.testing.assert_close(features["logits"], logits, atol=1e-5, rtol=0)
    torch.testing.assert_close(head(features["embedding"]), logits, atol=1e-5, rtol=0)


def test_custom_module_is_saved_as_onnx_and_left_unchanged(photographs, images, monkeypatch):
    pytest.importorskip("onnxruntime")
    model = SmallNetwork().double().train()
    weights = deepcopy(model.state_dict())
    encoder = load_classifier(
        model, transform=TRANSFORM, class_names="abc", sample_images=images[:1]
    )
    assert model.training and not model.head._forward_pre_hooks
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert encoder.class_names == ["a", "b", "c"] and b"helpers.py" not in encoder.get_model_bytes()
    x, model = torch.stack([TRANSFORM(image) for image in images]), model.float().eval()
    expected = {"embedding": model.embed(x), "logits": model(x)}
    torch.testing.assert_close(
        dict(encode_files(encoder, photographs)), expected, atol=1e-5, rtol=0
    )
    with monkeypatch.context() as patch, pytest.raises(PnpsError, match=r"Use Python 3\.14"):
        patch.setattr(errors, "find_spec", lambda _: None)
        patch.setattr(sys, "version_info", (3, 15, 0))
        ENCODERS.load_component(encoder.get_state()).encode_images(PIXELS, ["logits"])


@pytest.mark.parametrize("has_custom_head", [False, True])
def test_replaced_timm_head_is_preserved(has_custom_head, photographs, images):
    pytest.importorskip("onnxruntime")
    model = timm.create_model("test_resnet").eval()
    head = torch.nn.Linear(model.num_features, 4)
    model.fc = torch.nn.Sequential(torch.nn.Tanh(), head) if has_custom_head else head
    encoder = load_classifier(model, transform=TRANSFORM, sample_images=images)
    assert encoder.get_state().type == (
        "onnx_classifier" if has_custom_head else "library_classifier"
    )
    assert encoder.class_names is None
    expected = model(torch.stack([TRANSFORM(image) for image in images]))
    torch.testing.assert_close(
        encode_files(encoder, photographs)["logits"], expected, atol=1e-5, rtol=0
    )


class BatchDependentNetwork(SmallNetwork):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class BranchingNetwork(SmallNetwork):
    def forward(self, x):
        return super().forward(x if x.max() > 0 else -x)


@pytest.mark.parametrize(
    ("classifier", "options", "message"),
    [
        (SmallNetwork(), {"transform": None}, "transform=None"),
        (SmallNetwork(), {"class_names": ["a", "b"]}, "has 2 names.* has 3 logits"),
        (SmallNetwork(), {"class_names": ["a", "b", "a"]}, "2 of them distinct"),
        (SmallNetwork(1), {}, "cannot be saved .*channels"),
        (torch.nn.Conv2d(3, 3, 1), {}, r"\(batch, classes\) logits"),
        (BatchDependentNetwork(), {}, "saved form gives another"),
        (BranchingNetwork(), {}, "BranchingNetwork cannot be saved"),
        (len, {}, "Pass a torch.nn.Module"),
    ],
)
def test_unsupported_classifier_is_rejected(classifier, options, message, images):
    pytest.importorskip("onnxruntime")
    with pytest.raises(PnpsError, match=message):
        load_classifier(classifier, **{"transform": TRANSFORM} | options, sample_images=images)


def test_checkpoint_without_a_head_is_rejected(library_models, images):
    with pytest.raises(PnpsError, match=r"the weight classifier\.bias is missing"):
        load_classifier(library_models["dinov2"], sample_images=images)
