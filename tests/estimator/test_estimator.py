import numpy as np
import pytest
import torch

from pnps.estimator import CalibrationSet, Estimator
from pnps.features import Features
from pnps.scorers.mahalanobis import MahalanobisScorer
from pnps.scorers.pipeline import score_features
from tests.estimator.synthetic import compute_flag_rate, draw_features, draw_labels, fit_estimator

LABELS = draw_labels(range(4), 20)


def get_flag_rate(result, classes, rate=0.05, seed=0):
    features = draw_features(draw_labels(classes, 200), seed=99 + seed)
    return compute_flag_rate(result.scorer, result.calibrator, features, rate)


@pytest.mark.parametrize(("class_count", "image_count"), [(4, 20), (2, 20), (8, 5), (1, 40)])
def test_false_alarm_rate_matches_the_requested_rate(class_count, image_count):
    labels = draw_labels(range(class_count), image_count)
    results = [fit_estimator(draw_features(labels, seed), labels) for seed in range(8)]
    rates = [get_flag_rate(result, range(class_count), 0.2, i) for i, result in enumerate(results)]
    assert 0.1 < np.mean(rates) < 0.25
    assert all(result.calibrator.guarantees_rate(0.05) for result in results)
    # The threshold is the second highest of 40 scores, so one seed can be far from the others.
    assert np.median([get_flag_rate(result, range(8, 12)) for result in results]) > 0.7


def test_no_scorer_is_fitted_on_the_group_that_it_scores():
    class RecordingScorer(MahalanobisScorer):
        def fit(self, training_set):
            fitted = super().fit(training_set)
            fitted.groups = set(training_set.features["group"].tolist())
            return fitted

        def forward(self, features):
            overlaps.append(self.groups & set(features["group"].tolist()))
            return super().forward(features)

    overlaps, groups = [], torch.arange(80) // 4
    estimator = Estimator(RecordingScorer(features=["backbone.embedding"]))
    result = fit_estimator(draw_features(LABELS, 0) | {"group": groups}, LABELS, groups, estimator)
    assert overlaps == [set()] * 5 and result.calibrator.group_count == 20
    assert result.scorer.groups == set(range(20))


def test_changing_an_image_does_not_change_the_weights_that_score_its_fold(monkeypatch):
    from pnps.estimator import tuning

    evidence = []
    monkeypatch.setattr(
        tuning,
        "weigh_ensemble",
        lambda x, weigh=tuning.weigh_ensemble: evidence.append(x) or weigh(x),
    )
    before = fit_estimator(draw_features(LABELS, 0), LABELS).validation
    held_out, folds = evidence[0].held_out, evidence[0].plan.folds
    held_out.member_logits[0] -= 0.5
    is_changed = ~torch.isclose(tuning.weigh_ensemble(evidence[0]).scores, before.scores)
    is_same_fold = folds[held_out.rows] == folds[held_out.rows[0]]
    assert (
        is_changed[is_same_fold].tolist() == [True] + [False] * 3
        and is_changed[~is_same_fold].any()
    )


def test_bursts_guarantee_nothing_and_flag_few_new_images():
    bursts, labels = torch.arange(9).repeat_interleave(10), draw_labels(range(3), 3)
    frames = draw_features(labels, 0)["backbone.embedding"][bursts] + 0.1 * torch.randn(90, 32)
    result = fit_estimator(Features({"backbone.embedding": frames}), labels[bursts], bursts)
    assert not result.calibrator.guarantees_rate(0.05) and get_flag_rate(result, range(3)) < 0.1


def test_one_image_a_class_guarantees_nothing():
    labels = torch.arange(24)
    result = fit_estimator(Features({"backbone.embedding": torch.randn(24, 32)}), labels)
    assert not result.calibrator.guarantees_rate(0.05)


def test_wrong_labels_are_listed_and_cost_no_detection():
    labels, rows = LABELS.clone(), torch.arange(0, 80, 10)
    labels[rows] = (labels[rows] + 1) % 4
    clean, noisy = (fit_estimator(draw_features(LABELS, 0), x) for x in (LABELS, labels))
    assert noisy.validation.suspect_labels == dict(
        zip(rows.tolist(), LABELS[rows].tolist(), strict=True)
    )
    assert get_flag_rate(noisy, range(8, 12)) > get_flag_rate(clean, range(8, 12)) - 0.05


def test_gross_outlier_among_training_images_does_not_set_the_threshold():
    labels = draw_labels(range(3), 10)
    features = draw_features(labels, 0, separation=2)
    features["backbone.embedding"][4] = 9.0
    result = fit_estimator(features, labels)
    assert result.gross_outlier_rows.tolist() == [4] and len(result.calibrator.scores) == 29
    ood = draw_features(draw_labels(range(8, 12), 50), 1, separation=2)
    assert compute_flag_rate(result.scorer, result.calibrator, ood) > 0.95


def test_calibration_images_set_the_threshold_with_a_share_of_later_classes():
    features = draw_features(draw_labels(range(3), 10), 1)
    result = fit_estimator(
        draw_features(LABELS, 0), LABELS, calibration_set=CalibrationSet(features, np.arange(30), 3)
    )
    expected = score_features(result.scorer, features).scores
    assert torch.equal(result.scores.scores[:30], expected) and result.calibrator.is_exact
    assert LABELS[result.scores.rows[30:]].tolist() == [3] * 10


def test_later_class_that_cannot_be_held_out_removes_the_guarantee():
    labels = torch.cat([LABELS[:60], torch.tensor([3])])
    calibration_set = CalibrationSet(draw_features(draw_labels(range(3), 10), 1), np.arange(30), 3)
    result = fit_estimator(draw_features(labels, 0), labels, calibration_set=calibration_set)
    assert not result.calibrator.guarantees_rate(0.05)


def test_uninformative_encoder_gets_little_weight():
    features = draw_features(LABELS, 0) | {"backbone2.embedding": torch.randn(80, 32)}
    shares = fit_estimator(features, LABELS).validation.member_shares
    assert sum(share for name, share in shares.items() if name.startswith("backbone2")) < 0.1


def test_images_that_the_fine_tuned_encoder_saw_do_not_set_the_threshold():
    labels = draw_labels(range(4), 40)
    is_unseen = torch.arange(160) % 3 == 0

    def add_tuned_feature(features, labels, is_unseen, seed):
        centres = draw_features(labels, seed)["backbone.embedding"]
        means = 2 * centres - draw_features(labels, seed, separation=0)["backbone.embedding"] * 2
        return features | {
            "finetuned.embedding": torch.where(
                is_unseen[:, None], centres, 0.4 * means + 0.2 * centres
            )
        }

    features = add_tuned_feature(draw_features(labels, 0), labels, is_unseen, 1)
    result = fit_estimator(features, labels, is_eligible=is_unseen)
    assert sorted(result.scores.rows.tolist()) == is_unseen.nonzero()[:, 0].tolist()
    assert "finetuned.embedding" in result.scorer.required_features
    new = add_tuned_feature(draw_features(labels, 2), labels, labels >= 0, 3)
    assert compute_flag_rate(result.scorer, result.calibrator, new) < 0.15
