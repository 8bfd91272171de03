import numpy as np
import pytest
import torch

from pnps.estimator import fit_calibrator
from pnps.estimator.adaptation import SAMPLE_WEIGHTS, Adaptation, sample_unlabelled_rows
from pnps.estimator.propagation import LabelPropagator, Reference
from pnps.features import Features
from tests.estimator.synthetic import compute_flag_rate, draw_features, draw_labels, fit_estimator

SEPARATION = 0.6
LABELS = draw_labels(range(4), 40)


def draw_images(classes, count, seed):
    return draw_features(draw_labels(classes, count), seed, SEPARATION)


def build_adaptation(unlabelled, seed=0, separation=SEPARATION):
    known = draw_features(LABELS, seed, separation)
    result = fit_estimator(known, LABELS)
    weighted = unlabelled | {SAMPLE_WEIGHTS: torch.ones(unlabelled.image_count)}
    return result, Adaptation(result.scorer, result.scores, known, LABELS, weighted, 0.0)


def test_adaptation_flags_more_of_the_new_class_at_the_same_false_alarm_rate():
    rates = []
    for seed in range(5):
        known, ood = draw_images(range(4), 40, seed + 10), draw_images([8], 60, seed + 20)
        result, adaptation = build_adaptation(Features.concatenate([known, ood]), seed)
        assert adaptation.assess_images() == ("adapted", pytest.approx(60 / 220, abs=0.13))
        scorer, scores = adaptation.fit_scorer()
        sets = (
            draw_images([8], 300, 1),
            draw_images([9, 10], 150, 2),
            draw_images(range(4), 200, 3),
            known,
        )
        pairs = (
            (result.scorer, result.calibrator),
            (scorer, fit_calibrator(result.calibrator, scores)),
        )
        rates.append([[compute_flag_rate(*pair, features) for features in sets] for pair in pairs])
    before, after = np.mean(rates, 0)
    assert 1 - after[0] < (1 - before[0]) / 3
    assert after[1] > before[1] - 0.2
    assert 0.025 < after[2] < 0.07 and after[3] < 0.07


@pytest.mark.parametrize("seed", range(4))
def test_set_without_ood_images_is_not_learnt(seed):
    outcome, fraction = build_adaptation(draw_images(range(4), 50, seed + 10), seed)[
        1
    ].assess_images()
    assert outcome == "no_ood_found" and fraction < 0.1


@pytest.mark.parametrize("label", range(4))
def test_known_class_that_dominates_the_set_is_not_learnt(label):
    parts = [draw_images([label], 400, label + 10), draw_images(range(4), 10, label + 20)]
    assert (
        build_adaptation(Features.concatenate(parts), label)[1].assess_images()[0] == "no_ood_found"
    )


@pytest.mark.parametrize("unshifted_count", [0, 40])
def test_known_classes_from_another_camera_are_not_learnt(unshifted_count):
    features = draw_features(draw_labels(range(4), 40), 5, separation=1.5)
    features["backbone.embedding"][torch.randperm(160)[unshifted_count:]] += 1.2
    assert build_adaptation(features, separation=1.5)[1].assess_images()[0] == "possible_shift"


def test_leave_group_out_predictions_equal_refitting_without_the_group():
    points = torch.randn(30, 5, generator=torch.Generator().manual_seed(0))
    kernel, groups = (-torch.cdist(points, points).square() / 8).exp(), torch.arange(30) // 2
    labels = torch.arange(30) % 2
    propagator = LabelPropagator.create(
        kernel, groups, 2 + points[20:, 0], labels[20:], torch.ones(10)
    )
    weights, predictions, *_ = propagator.propagate_labels(
        Reference(points[:20, 1], labels[:20], torch.arange(20))
    )
    regularised = torch.linalg.inv(propagator.inverse)
    for row in (0, 25):
        rest = groups != groups[row]
        refitted = torch.linalg.solve(regularised[rest][:, rest], (regularised @ weights)[rest])
        assert abs(predictions[row] - kernel[row, rest] @ refitted) < 1e-3
    rest = torch.arange(30) >= 4
    expected = torch.linalg.inv(regularised[rest][:, rest])
    assert torch.allclose(propagator.without_rows(~rest).inverse, expected, atol=1e-4)


def test_sampling_keeps_rare_images_and_unbiased_totals():
    p_values = (torch.arange(50_000) + 1) / 50_000
    rows, weights = sample_unlabelled_rows(torch.ones(50_000), p_values, seed=0)
    is_rare = p_values[rows] <= 0.01
    assert len(rows) == 2000 and is_rare.sum() > 3 * 20
    assert weights.sum() == pytest.approx(50_000, rel=0.08)
    assert weights[is_rare].sum() == pytest.approx(500, rel=0.25)


def test_known_images_gain_nothing_without_training_images():
    generator, is_ood = torch.Generator().manual_seed(0), torch.arange(300) >= 200
    points = draw_images([0] * 2 + [8], 100, 0)["backbone.embedding"]
    points = torch.nn.functional.normalize(points - points.mean(0))
    scores = torch.randn(300, generator=generator) + 2.5 * is_ood
    columns = torch.arange(300), scores, torch.zeros(300, dtype=torch.int64), torch.ones(300)
    propagator = LabelPropagator.create((3 * (points @ points.T - 1)).exp(), *columns)
    synthetic = Reference(torch.randn(500, generator=generator), torch.full((500,), -1), None)
    result = propagator.propagate_labels(synthetic)
    assert result.predictions[~is_ood].mean().abs() < 0.2 and result.predictions[is_ood].mean() > 1
    assert propagator.estimate_known_fraction(result.p_values) == pytest.approx(2 / 3, abs=0.15)
