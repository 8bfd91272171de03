import numpy as np
import pytest
from scipy import stats

from pnps.calibration import ConformalCalibrator, count_required_groups
from pnps.calibration.contamination import find_gross_outliers


def fit_calibrator(scores, labels=None, groups=None, **options):
    count = len(scores)
    columns = np.zeros(count) if labels is None else labels, groups or range(count)
    return ConformalCalibrator(**options).fit(np.array(scores), *map(np.array, columns))


@pytest.mark.parametrize(("rate", "expected"), [(0.05, 19), (0.01, 99), (0.1, 9), (0.3, 3)])
def test_required_group_count(rate, expected):
    assert count_required_groups(rate) == expected
    assert fit_calibrator(range(expected)).guarantees_rate(rate)
    assert not fit_calibrator(range(expected - 1)).guarantees_rate(rate)


def test_each_group_has_weight_one():
    calibrator = fit_calibrator([1, 2, 3, 4, 5], groups=[0, 1, 2, 2, 2])
    p_values = calibrator.compute_p_values(np.array([0, 2, 2.5, 4.5, 6]), 0.5)
    assert p_values == pytest.approx([4 / 4, 3 / 4, 2 / 4, (1 + 1 / 3) / 4, 1 / 4])
    assert not fit_calibrator(range(90), groups=[i // 10 for i in range(90)]).guarantees_rate(0.05)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("rate", [0.05, 0.1, 0.37])
def test_threshold_flags_exactly_the_scores_whose_p_value_is_within_the_rate(seed, rate):
    random = np.random.default_rng(seed)
    calibrator = fit_calibrator(
        random.integers(30, size=79), groups=list(random.integers(60, size=79))
    )
    scores = np.arange(-1, 31, 0.5)
    expected = calibrator.compute_p_values(scores, rate) <= rate
    assert ((scores > calibrator.get_threshold(rate)) == expected).all() and expected.any()


def test_class_conditional_thresholds_use_the_class_if_it_has_enough_groups():
    scores, labels = [*range(19), *range(100, 119), 50], [0] * 19 + [1] * 19 + [2]
    calibrator = fit_calibrator(scores, labels, class_conditional=True, class_rates={1: 0.25})
    assert [calibrator.get_threshold(0.05, label) for label in range(3)] == [18, 114, 117]
    restored = ConformalCalibrator.from_json(calibrator.to_json())
    assert [restored.get_threshold(0.05, label) for label in range(3)] == [18, 114, 117]


def test_few_scores_give_students_prediction_bound_and_no_p_value():
    calibrator = fit_calibrator([1.0, 2.0, 3.0])
    assert calibrator.get_threshold(0.05) == pytest.approx(
        2 + stats.t.isf(0.05, 2) * (4 / 3) ** 0.5
    )
    assert np.isnan(calibrator.compute_p_values(np.array(1.0), 0.05))


def test_estimated_scores_set_a_threshold_but_guarantee_nothing():
    calibrator = fit_calibrator(range(39), is_exact=False)
    assert calibrator.get_threshold(0.05) == 37 and not calibrator.guarantees_rate(0.05)


def test_fallback_threshold_follows_the_rate():
    calibrator = ConformalCalibrator(fallback_threshold=2.0, fallback_deviation=2.0)
    assert calibrator.get_threshold(0.5) == pytest.approx(2 - 2 * 1.6449, abs=1e-3)


def test_gross_outliers_are_found_and_clean_tails_are_kept():
    random = np.random.default_rng(0)
    scores = np.concatenate([random.normal(size=50), [7, 7.5, 8, 9, 9, 12]])
    assert np.flatnonzero(find_gross_outliers(scores)).tolist() == list(range(50, 56))
    for draw_scores in (random.standard_normal, lambda size: random.gamma(6, size=size)):
        assert np.mean([find_gross_outliers(draw_scores(100)) for _ in range(200)]) < 0.004
