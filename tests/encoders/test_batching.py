"""The batching, float16 and memory logic of the GPU path, run on the CPU."""

import numpy as np
import pytest
import torch

from pnps.encoders import load_encoder, resolve_device
from pnps.errors import PnpsError
from tests.encoders.helpers import PIXELS, build_extractor, record_batch_sizes, stream_embeddings

pytestmark = pytest.mark.usefixtures("cache_directory")


def test_encoder_and_function_get_full_batches(tiny_siglip):
    extractor, batch_sizes = build_extractor(tiny_siglip, batch_size=8)
    outputs = extractor.stream_outputs(
        PIXELS, ["a.embedding"], lambda x: torch.full((x.image_count, 1), x.image_count), None
    )
    assert [row.item() for _, row in outputs] == [8] * 16 + [5] * 5
    assert sorted(batch_sizes) == [5, 8, 8]


def test_out_of_memory_halves_the_batch_and_loses_no_image(tiny_siglip):
    extractor, _ = build_extractor(tiny_siglip, batch_size=32)
    expected = extractor.encoders["a"].encode_images(PIXELS, ["embedding"])["embedding"]
    batch_sizes = record_batch_sizes(extractor.encoders["a"], max_batch_size=6)
    np.testing.assert_allclose(stream_embeddings(extractor, PIXELS), expected, atol=1e-5)
    assert batch_sizes == [5, 5, 5, 5, 1]


def test_out_of_memory_with_one_image_is_an_error(tiny_siglip):
    extractor, _ = build_extractor(tiny_siglip, batch_size=4)
    record_batch_sizes(extractor.encoders["a"], max_batch_size=0)
    with pytest.raises(PnpsError, match=r"batch_size=1.*--device cpu"):
        stream_embeddings(extractor, PIXELS)


def test_other_errors_do_not_change_the_batch_size(tiny_siglip):
    extractor, _ = build_extractor(tiny_siglip, batch_size=4)
    with pytest.raises(RuntimeError, match="shape"):
        list(extractor.stream_outputs(PIXELS, ["a.layers"], lambda x: x["a.layers"].view(7), None))
    assert extractor.batch_size == 4


@pytest.mark.parametrize(
    ("outlier", "expected_engines", "tolerance"),
    [(0, ["float16"], 3e-3), (40_000, ["float16"], 3e-3), (100_000, ["float16", "float32"], 1e-5)],
)
def test_only_overflow_in_a_layer_is_retried_in_float32(
    tiny_siglip, outlier, expected_engines, tolerance
):
    """Two blocks add `outlier` to one channel. Float16's maximum is 65,504."""
    encoder, engines = load_encoder(tiny_siglip), []
    build_module = encoder.build_module

    def build_with_outlier(engine):
        engines.append(engine)
        tower = build_module(engine)
        for block in tower.blocks[:2]:
            block.fc2.bias[3] = torch.tensor(float(outlier))
        return tower

    encoder.build_module, encoder.get_engine = build_with_outlier, lambda _: "float16"
    actual = encoder.encode_images(PIXELS, encoder.feature_names)
    assert engines == expected_engines
    for name, expected in build_with_outlier("float32")(PIXELS).items():
        atol = tolerance * max(1, expected.abs().max())
        torch.testing.assert_close(actual[name], expected, atol=atol, rtol=0)


def test_auto_skips_a_cuda_device_without_kernels(monkeypatch):
    def fail_to_launch(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail_to_launch)
    assert resolve_device("auto") == "cpu"
    with pytest.raises(PnpsError, match="no cuda device"):
        resolve_device("cuda")
