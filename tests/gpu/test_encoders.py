"""The encoders on the batched path, with the CPU's float32 features as the expected values."""

import pytest
import torch

from pnps.encoders import FeatureExtractor, load_encoder
from tests.encoders.helpers import PIXELS

NAMES = ["a.embedding", "a.layers", "a.patches"]


def build_extractor(name, precision, device):
    return FeatureExtractor({"a": load_encoder(name, precision=precision)}, device=device)


@pytest.mark.parametrize(("precision", "tolerance"), [("auto", 1e-2), ("float32", 1e-3)])
def test_features_and_texts_match_the_cpu(device, precision, tolerance, tiny_siglip):
    def flatten_features(features):
        assert {tensor.device.type for tensor in features.values()} == {device}
        return torch.cat([features[name].flatten(1) for name in NAMES], 1)

    extractor = build_extractor(tiny_siglip, precision, device)
    texts = extractor.encoders["a"].encode_texts(["a", "b"])
    extracted = extractor.extract_features(PIXELS[:5], NAMES).features
    outputs = extractor.stream_outputs(PIXELS, NAMES, flatten_features, b"key")
    streamed = torch.stack([torch.tensor(row) for _, row in outputs])
    extractor.cache.clear()
    reference = load_encoder(tiny_siglip, precision="float32")
    expected = reference.encode_images(PIXELS, reference.feature_names)
    tolerances = {"atol": tolerance, "rtol": 0}
    for kind, tensor in expected.items():
        torch.testing.assert_close(extracted[f"a.{kind}"].float(), tensor[:5], **tolerances)
    expected_rows = torch.cat([tensor.flatten(1) for tensor in expected.values()], 1)
    torch.testing.assert_close(streamed, expected_rows, **tolerances)
    torch.testing.assert_close(texts, reference.encode_texts(["a", "b"]), **tolerances)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_allocation_failure_reduces_the_batch_size(device, tiny_siglip):
    extractor = build_extractor(tiny_siglip, "float32", device)
    encode_images, image_bytes = (
        extractor.encoders["a"].encode_images,
        torch.cuda.mem_get_info()[0] // 6,
    )

    def allocate_and_encode(pixels, feature_names):
        torch.empty(len(pixels) * image_bytes, dtype=torch.uint8, device="cuda")
        return encode_images(pixels, feature_names)

    extractor.encoders["a"].encode_images = allocate_and_encode
    actual = extractor.extract_features(PIXELS, ["a.embedding"]).features["a.embedding"]
    torch.cuda.empty_cache()
    assert extractor.batch_size <= 5
    expected = encode_images(PIXELS, ["embedding"])["embedding"]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
