"""The clustering, on Gaussian classes."""

import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from pnps.discovery.clustering import NOISE, ClusterModel
from pnps.features import Features

WIDTH, KNOWN_CLASS_COUNT = 384, 20
MEANS = torch.randn(200, WIDTH, generator=torch.Generator().manual_seed(0))


def draw_features(labels, seed, deviation=1.0):
    noise = torch.randn(len(labels), WIDTH, generator=torch.Generator().manual_seed(seed))
    return Features({"embedding": MEANS[labels] + deviation * noise})


def fit_model(labels, false_alarm_limit=1e9, deviation=1.0):
    known_labels = torch.arange(KNOWN_CLASS_COUNT).repeat(15)
    sample, limits = (
        draw_features(labels, 1, deviation),
        torch.full([KNOWN_CLASS_COUNT], false_alarm_limit),
    )
    model = ClusterModel(draw_features(known_labels, 2), known_labels, sample, limits)
    return model, model.assign_clusters(sample)


@pytest.mark.parametrize("deviation", [0.0, 0.3, 1.3])
@pytest.mark.parametrize("sizes", [[40], [6], [60, 20, 8], [15] * 10])
def test_cluster_count_is_found_at_any_spread(sizes, deviation):
    labels = torch.repeat_interleave(torch.tensor(sizes)) + KNOWN_CLASS_COUNT
    clusters = fit_model(labels, deviation=deviation)[1]
    assert NOISE not in clusters
    assert adjusted_rand_score(labels, clusters) == 1


def test_false_alarms_and_isolated_images_are_noise():
    labels = torch.tensor([30] * 30 + [0] * 10 + [1, 2, 3] + list(range(100, 120)))
    model, clusters = fit_model(labels)
    assert (clusters != NOISE).tolist() == [True] * 30 + [False] * 33
    later = model.assign_clusters(draw_features(torch.tensor([30, 0, 150]), 3))
    assert later.tolist() == [clusters[0], NOISE, NOISE]


@pytest.mark.parametrize(("limit", "is_cluster"), [(10.0, True), (100.0, False)])
def test_class_near_a_known_one_must_exceed_the_false_alarm_limit(limit, is_cluster, monkeypatch):
    means = MEANS.clone()
    means[30] = MEANS[0] + 0.6 * MEANS[30]
    monkeypatch.setitem(globals(), "MEANS", means)
    clusters = fit_model(torch.full([40], 30), limit)[1]
    assert (clusters != NOISE).tolist() == [is_cluster] * 40


@pytest.mark.parametrize("count", [1, 2, 3])
def test_fewer_than_four_images_are_noise(count):
    assert fit_model(torch.full([count], 30))[1].tolist() == [NOISE] * count


def test_classes_that_share_a_direction_are_split(monkeypatch):
    monkeypatch.setitem(globals(), "MEANS", MEANS + MEANS[50] * (torch.arange(200) >= 30)[:, None])
    labels = torch.tensor([30, 31, 32]).repeat(25)
    assert adjusted_rand_score(labels, fit_model(labels, deviation=0.5)[1]) == 1
