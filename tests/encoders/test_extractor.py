import hashlib
import multiprocessing
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import joblib
import numpy as np
import pytest
import torch
from PIL import Image

from pnps.encoders import FeatureExtractor, extractor, load_encoder, map_in_order, workers
from pnps.errors import PnpsError
from pnps.images import PixelRanges, UnreadableImageError
from tests.encoders.helpers import (
    PIXELS,
    build_extractor,
    encode_files,
    record_batch_sizes,
    stream_embeddings,
)

NAMES = ["a.embedding", "a.layers", "a.patches"]
pytestmark = pytest.mark.usefixtures("cache_directory")
with_both_paths = pytest.mark.parametrize("batch_size", [None, 4])


def flatten_features(features):
    return torch.cat([features[name].flatten(1) for name in NAMES], 1)


@with_both_paths
def test_extracted_rows_follow_the_readable_sources(tiny_siglip, photographs, batch_size):
    first, batch_sizes = build_extractor(tiny_siglip, batch_size=batch_size)
    sources = [
        photographs[0],
        b"not an image",
        Image.open(photographs[1]),
        "missing",
        photographs[2],
    ]
    features, hashes, failures = first.extract_features(sources, NAMES)
    assert list(failures) == [1, 3] and "no such file" in failures[3]
    assert hashes[0] == hashlib.sha256(photographs[0].read_bytes()).hexdigest()
    assert features.is_lazy("a.patches") and features["a.patches"].dtype == torch.float16
    assert sum(batch_sizes) == 3
    expected = encode_files(first.encoders["a"], photographs)
    for kind, tensor in expected.items():
        torch.testing.assert_close(features[f"a.{kind}"].float(), tensor, atol=1e-3, rtol=0)


def test_cache_key_has_the_state_and_ranges_but_not_the_name(tiny_siglip, photographs):
    build_extractor(tiny_siglip)[0].extract_features(photographs, NAMES)
    encoder = load_encoder(tiny_siglip, precision="float32")
    batch_sizes = record_batch_sizes(encoder)
    FeatureExtractor({"b": encoder}, device="cpu").extract_features(photographs, ["b.patches"])
    assert batch_sizes == []
    for options in ({"precision": "auto"}, {"pixel_ranges": PixelRanges(integer_white=4095)}):
        other, batch_sizes = build_extractor(tiny_siglip, **options)
        other.extract_features(photographs, NAMES)
        assert sum(batch_sizes) == 3


def test_images_are_decoded_once_and_only_needed_encoders_run(
    tiny_siglip, tiny_clip, photographs, monkeypatch
):
    encoders = {"a": load_encoder(tiny_siglip), "b": load_encoder(tiny_clip)}
    encoders["unused"] = load_encoder(tiny_clip, fast=True)
    batch_sizes = [record_batch_sizes(encoder) for encoder in encoders.values()]
    calls, decode_image = [], extractor.decode_image
    monkeypatch.setattr(
        extractor, "decode_image", lambda *args, **kw: calls.append(1) or decode_image(*args, **kw)
    )
    combined = FeatureExtractor(encoders, device="cpu")
    result = combined.extract_features(photographs, ["a.embedding", "b.embedding"])
    assert [tensor.shape for tensor in result.features.values()] == [(3, 32), (3, 24)]
    assert len(calls) == 3 and list(map(sum, batch_sizes)) == [3, 3, 0]
    with pytest.raises(PnpsError, match=r"No encoder has the feature 'a\.logits'"):
        combined.extract_features(photographs, ["a.logits"])


def test_patches_are_recomputed_when_the_cache_is_too_small(tiny_siglip, photographs, monkeypatch):
    expected = build_extractor(tiny_siglip)[0].extract_features(photographs, NAMES).features
    expected_patches = expected["a.patches"]
    monkeypatch.setenv("PNPS_CACHE_LIMIT_GB", "0")
    uncached, batch_sizes = build_extractor(tiny_siglip)
    uncached.cache.clear()
    features = uncached.extract_features([b"unreadable", *photographs], NAMES).features
    rows = torch.tensor([2, 0, 2])
    assert torch.equal(features.select_rows(rows)["a.patches"], expected_patches[rows])
    assert sum(batch_sizes) == 3 + 2


def test_loader_needs_the_cache_or_the_unchanged_source(tiny_siglip, photographs):
    instance, _ = build_extractor(tiny_siglip)
    features, hashes, _ = instance.extract_features(photographs, NAMES)
    expected, rows = features["a.patches"], torch.arange(3)
    assert torch.equal(instance.build_loader([None] * 3, hashes, "a.patches")(rows), expected)
    instance.cache.clear()
    for sources, message in ([None] * 3, "is missing"), (photographs[1:] * 2, "has changed"):
        with pytest.raises(PnpsError, match=message):
            instance.build_loader(sources, hashes, "a.patches")(rows[:1])
    assert torch.equal(instance.build_loader(photographs, [""] * 3, "a.patches")(rows), expected)


def test_embedder_fills_the_cache_under_its_own_engine(tiny_siglip, photographs):
    remote, _ = build_extractor(tiny_siglip)
    remote.engine = "cuda float16"
    outcomes = pickle.loads(pickle.dumps(list(remote.encode_sources(photographs, NAMES))))
    remote.cache.clear()
    driver, batch_sizes = build_extractor(tiny_siglip)
    features = driver.extract_features(photographs, NAMES, embedder=lambda *_: outcomes).features
    assert np.array_equal(features["a.patches"][1], outcomes[1].arrays["a.patches"])
    assert batch_sizes == []
    assert remote.is_cached(photographs[0], NAMES) and not driver.is_cached(photographs[0], NAMES)


@with_both_paths
def test_stream_reuses_features_and_caches_rows(tiny_siglip, photographs, batch_size):
    instance, batch_sizes = build_extractor(tiny_siglip, batch_size=batch_size)
    sources = [*photographs, b"unreadable"]
    expected = list(instance.stream_outputs(sources, NAMES, flatten_features, None))
    assert [path for path, _ in expected] == [*map(str, photographs), None]
    assert isinstance(expected[3][1], UnreadableImageError)
    instance.extract_features(photographs[1:2], NAMES)
    batch_sizes.clear()
    for function in (flatten_features, None):  # The second pass must not call its function.
        actual = list(instance.stream_outputs(sources, NAMES, function, b"key"))
        for index in range(3):
            np.testing.assert_allclose(
                actual[index][1], expected[index][1], atol=1e-3 if batch_size else 0
            )
        assert sum(batch_sizes) == 2
    other = instance.stream_outputs(photographs[:1], NAMES, lambda _: torch.ones(1, 1), b"other")
    assert next(other)[1].tolist() == [1]


@with_both_paths
def test_stream_copies_reused_arrays_and_reads_a_bounded_prefix(tiny_siglip, batch_size):
    instance, _ = build_extractor(tiny_siglip, batch_size=batch_size)
    buffer, indices = np.empty((32, 32, 3), np.uint8), count()

    def generate_frames():
        for index in indices:
            buffer[:] = PIXELS[index % len(PIXELS)].numpy()
            yield buffer

    outputs = instance.stream_outputs(
        generate_frames(), NAMES[:1], lambda x: x["a.embedding"], None
    )
    actual = np.stack([row for _, row in islice(outputs, len(PIXELS))])
    expected = instance.encoders["a"].encode_images(PIXELS, ["embedding"])["embedding"]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert next(indices) < 100


def test_in_memory_image_is_rotated_once(tiny_siglip, photographs, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(photographs[0]).save(path := tmp_path / "rotated.png", exif=exif)
    instance, _ = build_extractor(tiny_siglip)
    expected = Image.open(photographs[0]).rotate(-90, expand=True).resize((32, 32))
    assert np.array_equal(instance.load_pixels(Image.open(path), "a"), expected)


@with_both_paths
def test_concurrent_streams_get_their_own_rows(tiny_siglip, batch_size):
    instance, _ = build_extractor(tiny_siglip, batch_size=batch_size)
    with ThreadPoolExecutor(3) as executor:
        parts = executor.map(lambda part: stream_embeddings(instance, part), PIXELS.split(7))
    expected = instance.encoders["a"].encode_images(PIXELS, ["embedding"])["embedding"]
    np.testing.assert_allclose(np.concatenate(list(parts)), expected, atol=1e-5)


def test_moved_checkpoint_keeps_its_cache_entries(tiny_siglip, photographs, tmp_path):
    build_extractor(tiny_siglip)[0].extract_features(photographs, NAMES)
    moved, _ = build_extractor(str(shutil.copytree(tiny_siglip, tmp_path / "moved")))
    assert moved.is_cached(photographs[0], NAMES)


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_forked_child_computes_and_shares_the_cache(tiny_siglip, photographs):
    instance = FeatureExtractor({"a": load_encoder(tiny_siglip)}, device="cpu")
    instance.extract_features(photographs[:1], NAMES)
    torch.ones(2_000_000).exp().sum()  # This starts the OpenMP threads that a child lacks.

    def run_child():
        torch.ones(2_000_000).exp().sum()
        instance.extract_features(photographs[:2], NAMES)
        pickle.loads(pickle.dumps(instance)).extract_features(photographs, NAMES)

    child = multiprocessing.get_context("fork").Process(target=run_child)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert all(instance.is_cached(path, NAMES) for path in photographs)


def test_nested_map_does_not_deadlock():
    totals = map_in_order(lambda n: sum(map_in_order(abs, range(n))), range(40))
    assert list(totals) == [n * (n - 1) // 2 for n in range(40)]


def test_worker_count_respects_the_cpu_quota(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 3)
    assert workers.count_workers() == 3
