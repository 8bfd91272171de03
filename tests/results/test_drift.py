import tracemalloc
from dataclasses import asdict

import numpy as np
import pytest
from scipy.stats import betabinom, binom

from pnps.results import DriftMonitor, Result, compute_drift_limit, estimate_ood_fraction
from pnps.results.drift import compute_drift_p_value
from tests.results.fake_predictor import FakePredictor


def create_result(p_value):
    return Result(label="cat", unknown=p_value <= 0.05, p_value=p_value)


def compute_statistics(results, group_count=199, window_size=0):
    predictor = FakePredictor(calibration_group_count=group_count)
    monitor = DriftMonitor(predictor, window_size=window_size)
    for result in results:
        monitor.add_result(result)
    return monitor.compute_statistics()


@pytest.mark.parametrize(
    ("image_count", "group_count", "rate", "rank"),
    [
        (1, 19, 0.05, 1),
        (20, 1, 0.05, 1),
        (500, 60, 0.05, 3),
        (5000, 19, 0.05, 1),
        (300, 100_000, 0.05, 5000),
        (50, 10, 0.99, 10),
        (200, 99, 0.29, 29),
    ],
)
def test_p_value_and_limit_match_beta_binomial(image_count, group_count, rate, rank):
    distribution = betabinom(image_count, rank, group_count + 1 - rank)
    for flag_count in {0, 1, image_count // 20, image_count // 3, image_count}:
        expected = distribution.pmf(np.arange(flag_count, image_count + 1)).sum()
        p_value = compute_drift_p_value(flag_count, image_count, group_count, rate)
        assert p_value == pytest.approx(expected, rel=1e-6)
    expected_limit = max(distribution.ppf(0.99), int(1.5 * rate * image_count))
    assert compute_drift_limit(image_count, group_count, rate) == expected_limit


def simulate_runs(group_count, known_count, ood_count, run_count):
    """Return the statistics of runs on normal scores, each with a new calibration set."""
    generator, runs = np.random.default_rng(0), []
    for _ in range(run_count):
        calibration_scores = generator.normal(size=group_count)
        scores = np.r_[generator.normal(size=known_count), generator.normal(2.5, size=ood_count)]
        p_values = (1 + (calibration_scores >= scores[:, None]).sum(1)) / (group_count + 1)
        runs.append(compute_statistics(map(create_result, p_values.tolist()), group_count))
    return runs


def test_small_calibration_set_causes_no_false_drift_unlike_binomial_test():
    runs = simulate_runs(60, 1000, 0, 200)
    assert np.mean([run.drift_detected for run in runs]) <= 0.03
    assert np.mean([run.unknown_count > binom.ppf(0.99, 1000, 0.05) for run in runs]) > 0.15


def test_one_fifth_ood_is_detected_and_estimated():
    assert np.mean([run.drift_detected for run in simulate_runs(280, 200, 0, 200)]) <= 0.07
    runs = simulate_runs(280, 160, 40, 200)
    assert np.mean([run.drift_detected for run in runs]) >= 0.95
    assert np.mean([run.estimated_ood_fraction for run in runs]) == pytest.approx(0.2, abs=0.03)


def test_slight_excess_in_large_run_is_not_drift_and_needs_no_memory():
    tracemalloc.start()
    try:
        assert compute_drift_limit(10**9, 10_000, 0.05) == 75_000_000
        compute_statistics(create_result(0.7) for _ in range(20_000))
        assert tracemalloc.get_traced_memory()[1] < 300_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("p_values", "expected"),
    [
        ([0.01] * 5 + [0.2, 0.2, 0.3, 0.6, 0.9], 0.5),
        ([0.9] * 4, 0),
        ([], 0),
        ([0.01] * 100, 0.9875),
    ],
)
def test_storey_estimate_matches_manual_calculation(p_values, expected):
    assert estimate_ood_fraction(p_values) == pytest.approx(expected)


def test_unreadable_images_are_not_flags():
    results = [create_result(0.7)] * 3 + [create_result(0.01)] + [Result(error="empty")] * 50
    assert asdict(compute_statistics(results)) == {
        "detector_id": "0123456789abcdef",
        "false_alarm_rate": 0.05,
        "image_count": 54,
        "known_count": 3,
        "unknown_count": 1,
        "unreadable_count": 50,
        "drift_detected": False,
        "drift_limit": 2,
        "drift_p_value": pytest.approx(betabinom.sf(0, 4, 10, 190)),
        "estimated_ood_fraction": 0,
    }


def test_window_drops_old_results():
    results = [create_result(0.01)] * 50 + [create_result(0.7)] * 49
    assert compute_statistics(results).drift_detected
    statistics = compute_statistics(results, window_size=50)
    assert (statistics.unknown_count, statistics.image_count) == (1, 50)
    assert not statistics.drift_detected


def test_flags_from_higher_class_rate_are_not_drift():
    assert not compute_statistics([Result(unknown=True, p_value=0.2)] * 50).drift_detected


def test_missing_p_values_give_no_estimate_and_no_calibration_gives_no_test():
    results = [Result(unknown=True)] * 50
    statistics = compute_statistics(results, group_count=10)
    assert (statistics.drift_detected, statistics.estimated_ood_fraction) == (True, None)
    statistics = compute_statistics(results, group_count=0)
    assert (statistics.drift_detected, statistics.drift_p_value) == (False, None)
