import numpy as np
import pytest
import torch
from PIL import Image

from pnps.encoders import load_encoder
from pnps.explain.figure import render_heatmap
from pnps.explain.grad_cam import (
    compute_grad_cam,
    compute_prompt_directions,
    normalize_heatmap,
)
from pnps.prompts import ClassDescription, Descriptions


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_grad_cam_matches_transformers(family, request):
    from transformers import AutoModel

    directory = request.getfixturevalue(f"tiny_{family}")
    tower = load_encoder(directory, precision="float32").build_module()
    model = AutoModel.from_pretrained(directory)
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (32, 32, 3), generator=generator)
    vision, outputs = model.vision_model, []
    if family == "clip":
        layer = vision.encoder.layers[-1].layer_norm1
        normalized = (pixels / 255 - torch.tensor([0.481, 0.458, 0.408])) / torch.tensor(
            [0.269, 0.261, 0.276]
        )
    else:
        layer, normalized = vision.post_layernorm, pixels / 127.5 - 1
    layer.register_forward_hook(lambda _, __, output: outputs.append(output))
    vector = model.get_image_features(pixel_values=normalized.permute(2, 0, 1)[None]).pooler_output[
        0
    ]
    directions = torch.randn(2, len(vector), generator=generator)

    maps = compute_grad_cam(tower, pixels, lambda embedding: directions @ embedding)
    for direction, actual in zip(directions, maps, strict=True):
        (gradient,) = torch.autograd.grad(
            direction @ vector / vector.norm(), outputs, retain_graph=True
        )
        expected = (outputs[0][0, -16:] @ gradient[0, -16:].mean(0)).detach().view(4, 4)
        torch.testing.assert_close(
            actual, expected - expected.mean(), atol=1e-3 * expected.std(), rtol=0
        )


def test_heatmap_peaks_at_highest_patch():
    raw = torch.zeros(1, 8, 8)
    raw[0, 2, 5], raw[0, 6, 1] = 3, -9
    level = normalize_heatmap(raw[0].numpy())
    assert level[2, 5] == 1 and level[6, 1] == 0
    lightness = np.array(render_heatmap(Image.new("RGB", (160, 80)), level).convert("L"))
    rows, columns = np.nonzero(lightness == lightness.max())
    assert (rows.mean() // 10, columns.mean() // 20) == (2, 5)
    assert not normalize_heatmap(np.zeros((4, 4))).any()


def test_prompt_directions_subtract_other_classes():
    descriptions = Descriptions(
        classes=tuple(
            ClassDescription(name=name, words=name, group=group, features=(feature,))
            for name, group, feature in [
                ("cat", "pet", "whiskers"),
                ("dog", "pet", "a snout"),
                ("bus", "vehicle", "wheels"),
            ]
        )
    )
    texts = [
        "a photo of a cat, which has whiskers",
        "a photo of a dog, which has a snout",
        "a photo of a bus, which has wheels",
        "a photo of a cat, which has no snout",
        "a photo of a dog, which has no whiskers",
    ]

    def encode_texts(prompts):
        return torch.eye(5)[[texts.index(text) for text in prompts]]

    cat = compute_prompt_directions(descriptions, [0, 2, 1], encode_texts)
    assert cat["positive"].tolist() == [1, -0.5, -0.5, 0, 0]
    assert cat["negative"].tolist() == [0, 0, 0, 1, -1]
    assert cat["all"].tolist() == [0.5, -0.25, -0.25, 0.5, -0.5]
    assert list(compute_prompt_directions(descriptions, [2, 0, 1], encode_texts)) == ["positive"]
