"""The checks that every registered encoder must pass."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from torchvision import transforms

from pnps.encoders import (
    ENCODERS,
    FeatureExtractor,
    link_onnx_classifiers,
    load_classifier,
    load_encoder,
)
from pnps.encoders.onnx_classifier import ONNX_OPSET
from pnps.images.pixels import apply_preprocessing
from tests.encoders.helpers import PIXELS, SmallNetwork, encode_files, open_images

CASES = {
    "vision_language": ["tiny_siglip", "tiny_clip"],
    "library": ["dinov2", "timm_vit", "resnet"],
    "library_classifier": ["vit", "timm_resnet"],
    "onnx_classifier": ["custom"],
}


@pytest.fixture(
    scope="module", params=[(kind, name) for kind in CASES for name in CASES[kind]], ids="-".join
)
def encoder(request, library_models, photographs):
    (kind, name), images = request.param, open_images(photographs)
    if kind == "onnx_classifier":
        pytest.importorskip("onnxruntime")
        transform = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
        result = load_classifier(SmallNetwork(), transform=transform, sample_images=images)
    elif kind == "library_classifier":
        result = load_classifier(library_models[name], sample_images=images)
    else:
        result = load_encoder(library_models.get(name) or request.getfixturevalue(name))
    assert result.get_state().type == kind
    return result


def test_every_builtin_encoder_has_a_case():
    assert CASES.keys() == {k for k, entry in ENCODERS.entries.items() if isinstance(entry, str)}


def test_state_and_pickle_round_trips_keep_the_features(encoder, photographs):
    state, expected = encoder.get_state(), encode_files(encoder, photographs)
    config = json.loads(json.dumps(state.config, sort_keys=True))
    state = replace(state, config=config, tensors=load(save(dict(state.tensors))))
    for copy in (ENCODERS.load_component(state), pickle.loads(pickle.dumps(encoder))):
        torch.testing.assert_close(
            dict(encode_files(copy, photographs)), dict(expected), atol=0, rtol=0
        )


def test_rows_do_not_depend_on_their_batch_or_thread(encoder, cache_directory):
    batched = encoder.encode_images(PIXELS, encoder.feature_names)
    assert tuple(batched) == encoder.feature_names
    assert not torch.allclose(batched["embedding"][0], batched["embedding"][1], atol=1e-6, rtol=0)
    alone = encoder.encode_images(PIXELS[3:4], encoder.feature_names)
    for name, tensor in alone.items():
        torch.testing.assert_close(tensor, batched[name][3:4], atol=2e-3, rtol=0)
    extractor = FeatureExtractor({"a": encoder}, device="cpu")
    features = extractor.extract_features(PIXELS, ["a.embedding"]).features
    for pixels, row in zip(PIXELS, features["a.embedding"], strict=True):
        resized = torch.tensor(extractor.load_pixels(pixels, "a"))[None]
        expected = encoder.encode_images(resized, ["embedding"])["embedding"][0]
        torch.testing.assert_close(row, expected, atol=2e-3, rtol=0)


def test_preprocessing_is_reproducible_from_json(encoder, photographs):
    [image] = open_images(photographs[:1])
    pixels = apply_preprocessing(image, json.loads(json.dumps(encoder.get_preprocessing())))
    assert pixels.shape == (encoder.input_size, encoder.input_size, 3)
    assert np.array_equal(pixels, encoder.preprocess_image(image))


class ExportWrapper(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.module, self.names = encoder.build_export_module("auto"), encoder.feature_names

    def forward(self, pixels):
        features = self.module(pixels, self.names)
        return [features[name] for name in self.names]


def test_onnx_export_gives_the_same_features(encoder):
    onnxruntime = pytest.importorskip("onnxruntime")
    with torch.no_grad():
        program = torch.onnx.export(
            ExportWrapper(encoder).eval(), (PIXELS[:1],), opset_version=ONNX_OPSET, verbose=False
        )
    link_onnx_classifiers(model := program.model_proto, [encoder])
    has_int8_nodes = any(node.op_type == "MatMulInteger" for node in model.graph.node)
    assert has_int8_nodes == (encoder.get_engine() == "int8")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    outputs = session.run(None, {"pixels": PIXELS[1:2].numpy()})
    expected = encoder.encode_images(PIXELS[1:2], encoder.feature_names)
    for actual, tensor in zip(outputs, expected.values(), strict=True):
        np.testing.assert_allclose(actual, tensor, atol=2e-2 if has_int8_nodes else 1e-4)
