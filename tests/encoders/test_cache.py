import os
import random
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from pnps.encoders import Cache
from tests.encoders.helpers import build_extractor, stream_embeddings


@pytest.fixture
def score(tiny_siglip, task, cache_directory):
    """A function that returns the outputs for ten images, and how many of them were encoded."""

    def score_images(paths=None):
        extractor, batch_sizes = build_extractor(tiny_siglip)
        rows = stream_embeddings(extractor, paths or sorted(task.glob("ood/white/*")), b"key")
        extractor.cache.close()
        return np.stack(rows).tolist(), sum(batch_sizes)

    return score_images


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE entries SET value = zeroblob(length(value))",
        "UPDATE entries SET value = CAST(x'fffe' AS TEXT)",
        "UPDATE entries SET value = NULL, day = 'x', size = NULL",
        "ALTER TABLE entries RENAME COLUMN crc TO cxc",
    ],
)
def test_corrupt_entry_is_recomputed_and_stored(score, cache_directory, statement):
    expected, _ = score()
    with closing(sqlite3.connect(cache_directory / "entries.sqlite", autocommit=True)) as database:
        database.execute(statement)
    assert score() == (expected, 10)
    assert score() == (expected, 0)


@pytest.mark.parametrize("pattern", ["entries.sqlite", "engines/vision-*"])
@pytest.mark.parametrize("corruption", ["truncated", "overwritten", "header", "scattered"])
def test_corrupt_file_changes_no_result_and_is_replaced(
    score, cache_directory, pattern, corruption
):
    expected, _ = score()
    [path] = cache_directory.glob(pattern)
    data, generator = bytearray(path.read_bytes()), random.Random(0)
    if corruption == "truncated":
        del data[len(data) // 2 :]
    else:
        offsets = {"overwritten": range(len(data)), "header": range(18, 20)}
        for offset in offsets.get(corruption, range(2_000, len(data), 97)):
            data[offset] = generator.randrange(3, 256)
    path.write_bytes(data)
    if pattern != "entries.sqlite":
        Cache().clear()
    assert score()[0] == expected
    score()
    assert score() == (expected, 0)
    assert pattern == "entries.sqlite" or path.read_bytes() != data


def test_unwritable_cache_changes_no_result(score, cache_directory):
    expected, _ = score()
    shutil.rmtree(cache_directory)
    cache_directory.write_text("a file instead of a directory")
    assert score() == (expected, 10)


def test_edited_image_with_the_same_size_and_time_is_recomputed(score, task, tmp_path):
    path, sources, rows = tmp_path / "a.png", sorted(task.glob("test/*/000.png")), []
    for source in sources:
        path.write_bytes(source.read_bytes().ljust(20_000, b"\0"))
        os.utime(path, (0, 0))
        rows += score([path])[0]
    assert rows == score(sources)[0]
    assert len(set(map(tuple, rows))) == 3


def test_limit_holds_and_patches_are_evicted_first(cache_directory, monkeypatch):
    monkeypatch.setenv("PNPS_CACHE_LIMIT_GB", "0.002")
    cache = Cache()
    cache.put("vectors", b"first", b"value")
    for index in range(200):
        cache.put("patches", bytes([index]), bytes(50_000))
    assert cache.get("vectors", b"first") == b"value"
    assert 1.5e6 < cache.get_usage()["patches"][1] <= 2.1e6
    cache.close()
    assert sum(path.stat().st_size for path in cache_directory.iterdir()) < 2.5e6


def test_limit_is_at_most_half_of_the_free_space(cache_directory, monkeypatch):
    usage = shutil.disk_usage(cache_directory.parent)._replace(free=1_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert Cache().limit == 500


def test_zero_limit_changes_no_result(score, monkeypatch):
    expected, _ = score()
    Cache().clear()
    monkeypatch.setenv("PNPS_CACHE_LIMIT_GB", "0")
    assert score() == score() == (expected, 10)
