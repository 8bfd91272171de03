import pytest
import torch


@pytest.fixture(params=["cuda", "mps", "cpu"])
def device(request, tmp_path, monkeypatch):
    """Each available device, with an empty cache. The CPU runs the GPUs' batched float16 path."""
    from pnps.encoders import FeatureExtractor, module_encoder

    monkeypatch.setenv("PNPS_CACHE", str(tmp_path / "cache"))
    if not getattr(torch, request.param).is_available():
        pytest.skip(f"there is no {request.param} device")
    if request.param == "cpu":
        initialize, select_engine = FeatureExtractor.__init__, module_encoder.select_engine

        def initialize_with_batches(extractor, *arguments, **options):
            initialize(extractor, *arguments, **options)
            extractor.batch_size = 8

        monkeypatch.setattr(FeatureExtractor, "__init__", initialize_with_batches)
        monkeypatch.setattr(module_encoder, "select_engine", lambda x, _: select_engine(x, "cuda"))
    return request.param
