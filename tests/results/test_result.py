from dataclasses import replace

import numpy as np
from PIL import Image

from pnps.results import COLUMNS, Result, Results, render_overlay


def test_unreadable_image_is_always_unknown():
    assert Result(error="empty").unknown is True
    assert Result("a.png", None, None, None, None, None, "empty").unknown is True
    assert replace(Result(unknown=False), error="empty").unknown is True


def test_anomaly_map_and_reason_are_neither_compared_nor_columns():
    result = Result("a.png", "cat", 0.5, False, 1.0)
    detailed = replace(result, anomaly_map=np.ones((2, 2), np.float32), reason="It is a cat.")
    assert {result, detailed} == {result}
    assert tuple(Results([detailed]).to_dataframe().columns) == COLUMNS


def test_overlay_draws_nothing_up_to_one_and_saturates_at_two():
    image = Image.new("L", (60, 10), 100)
    anomaly_map = np.array([[-3, 1, 1.2, 1.6, 2, 50]], np.float32).repeat(10, axis=1)
    pixels = np.asarray(render_overlay(image, anomaly_map), int)[5, 5::10]
    assert pixels[:2].tolist() == [[100, 100, 100]] * 2
    redness = pixels[:, 0] - pixels[:, 1]
    assert 0 < redness[2] < redness[3] < redness[4] == redness[5]


def test_overlay_stretches_map_over_image_and_leaves_input_unchanged():
    image, anomaly_map = Image.new("RGB", (200, 80)), np.zeros((4, 4), np.float32)
    anomaly_map[3, 0] = 2
    rows, columns = np.asarray(render_overlay(image, anomaly_map)).any(axis=2).nonzero()
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (60, 79, 0, 49)
    assert image.getbbox() is None
