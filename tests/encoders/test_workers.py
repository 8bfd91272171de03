"""Idle cores share one image, and its features stay the same."""

import threading

import pytest
import torch

from pnps.encoders import load_encoder, map_in_order, workers
from pnps.encoders.workers import run_on_idle_cores
from tests.encoders.helpers import PIXELS


@pytest.fixture(autouse=True)
def two_workers(monkeypatch):
    monkeypatch.setattr(workers, "count_workers", lambda: 2)
    monkeypatch.setattr(workers, "_unfinished_futures", set())
    pool = workers._get_executor.__wrapped__(0, None)
    monkeypatch.setattr(workers, "_get_executor", lambda *_: pool)


def test_only_a_single_item_gets_several_threads():
    def count_threads(barrier):
        barrier.wait(timeout=60)
        thread_count = run_on_idle_cores(torch.get_num_threads)
        barrier.wait(timeout=60)
        return thread_count

    def yield_and_wait(barrier):
        yield from (barrier, barrier)
        count_threads(barrier)  # Both items are submitted before either continues.

    assert list(map_in_order(count_threads, [threading.Barrier(1)])) == [2]
    assert list(map_in_order(count_threads, yield_and_wait(threading.Barrier(3)))) == [1, 1]


def test_features_do_not_depend_on_the_thread_count(tiny_siglip, monkeypatch):
    encoder = load_encoder(tiny_siglip)

    def encode_image(pixels):
        return encoder.encode_images(pixels, ["layers"])["layers"]

    [actual] = map_in_order(encode_image, [PIXELS[:1]])
    monkeypatch.setattr(workers, "_unfinished_futures", {"other", "items"})
    [expected] = map_in_order(encode_image, [PIXELS[:1]])
    assert torch.equal(actual, expected)
