import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from pnps import PnpsError
from pnps.integrations.sklearn import UnknownGuard

NAMES = np.array(["ant", "bee", "cat", "dog"])
CENTRES = np.random.default_rng(0).normal(size=(6, 40)) * 1.2


def draw_blobs(classes, count, seed):
    labels = np.repeat(classes, count)
    return CENTRES[labels] + np.random.default_rng(seed).normal(size=(len(labels), 40)), labels


@parametrize_with_checks([UnknownGuard()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-9, 0), (30, 1e8)])
def test_rate_holds_and_new_classes_are_flagged_in_any_units(scale, shift):
    (x, y), (known, expected), (new, _) = [
        (rows * scale + shift, labels)
        for rows, labels in (
            draw_blobs(range(4), 150, 1),
            draw_blobs(range(4), 500, 2),
            draw_blobs([4, 5], 99, 3),
        )
    ]
    guard = UnknownGuard().fit(x, NAMES[y])
    assert guard.score(known, NAMES[expected]) > 0.99
    assert guard.is_unknown(new).mean() > 0.95
    for rate in (0.05, 0.2):
        flagged = guard.set_params(false_alarm_rate=rate).is_unknown(known)
        assert 0.5 * rate < flagged.mean() < 1.4 * rate
        assert (flagged == (guard.p_value(known) <= rate)).all()


def test_near_duplicates_do_not_lower_the_threshold():
    x, y = draw_blobs(range(4), 30, 1)
    bursts = x.repeat(5, 0) + 0.05 * np.random.default_rng(2).normal(size=(600, 40))
    guard = UnknownGuard().fit(bursts, y.repeat(5))
    assert guard.is_unknown(draw_blobs(range(4), 300, 3)[0]).mean() < 0.1


def test_logits_detect_rows_that_embeddings_do_not():
    (x, y), (queries, expected) = draw_blobs(range(4), 50, 1), draw_blobs(range(4), 100, 2)
    rng = np.random.default_rng(3)
    unknown = rng.random(400) < 0.5
    logits = 8 * np.eye(4)[y] + rng.normal(size=(200, 4))
    query_logits = 8 * np.eye(4)[expected] * ~unknown[:, None] + rng.normal(size=(400, 4))
    baseline, guard = UnknownGuard().fit(x, y), UnknownGuard().fit(x, y, logits)
    assert roc_auc_score(unknown, baseline.ood_score(queries)) < 0.6
    assert roc_auc_score(unknown, guard.ood_score(queries, query_logits)) > 0.9
    assert guard.signals_["logits"] > 0


def test_calibrate_corrects_overconfident_training_logits():
    rng = np.random.default_rng(0)
    sets = draw_blobs(range(2), 100, 1), draw_blobs(range(2), 200, 2), draw_blobs(range(2), 500, 3)
    (x, y, logits), (held_out, _, held_out_logits), (queries, _, query_logits) = (
        (rows, labels, (2 * labels - 1) * margin + rng.normal(size=len(labels)))
        for (rows, labels), margin in zip(sets, (12, 5, 5), strict=True)
    )
    guard = UnknownGuard().fit(x, y, logits)
    assert guard.is_unknown(queries, query_logits).mean() > 0.15
    assert (
        0.02
        < guard.calibrate(held_out, held_out_logits).is_unknown(queries, query_logits).mean()
        < 0.08
    )


def test_too_few_rows_guarantee_no_rate():
    x, y = draw_blobs(range(2), 5, 1)
    guard = UnknownGuard().fit(x, y)
    assert np.isnan(guard.p_value(x)).all()
    with pytest.warns(UserWarning, match="at least 19 known rows"):
        guard.is_unknown(x)
    with pytest.raises(PnpsError, match="at least 19 known rows"):
        guard.calibrate(x[:2]).is_unknown(x)


def test_invalid_arguments_raise():
    x, y = draw_blobs(range(3), 10, 1)
    with pytest.raises(PnpsError, match="between 0 and 1"):
        UnknownGuard(5).fit(x, y)
    with pytest.raises(PnpsError, match=r"expected \(30, 3\)"):
        UnknownGuard().fit(x, y, np.eye(4)[y])
    with pytest.raises(PnpsError, match="Pass them to both"):
        UnknownGuard().fit(x, y, np.eye(3)[y]).is_unknown(x)
    with pytest.raises(PnpsError, match="PCA"):
        UnknownGuard().fit(np.zeros((30, 8193)), y)


def test_predict_keeps_the_labels_of_the_logits():
    x, y = draw_blobs(range(3), 20, 1)
    guard = UnknownGuard().fit(x, NAMES[y], np.eye(3)[y])
    logits = np.log(np.array([[0.2, 0.7, 0.1], [0.1, 0.3, 0.6]]))
    assert guard.predict(x[:2], logits).tolist() == ["bee", "cat"]
    assert guard.predict_proba(x[:2], logits) == pytest.approx(np.exp(logits))


def test_each_group_counts_once():
    x, y = draw_blobs(range(2), 60, 1)
    guard = UnknownGuard().fit(x, y, groups=np.arange(120) // 10)
    assert guard.calibrator_.group_count == 12 and np.isnan(guard.p_value(x)).all()
    held_out = draw_blobs(range(2), 40, 2)[0]
    assert guard.calibrate(held_out, groups=np.arange(80) // 2).calibrator_.group_count == 40
    with pytest.raises(ValueError, match="inconsistent numbers"):
        guard.fit(x, y, groups=[1, 2])


@pytest.mark.parametrize("has_logits", [False, True])
def test_loaded_guard_gives_the_same_outputs(has_logits, tmp_path):
    x, y = draw_blobs(range(3), 20, 1)
    x = pytest.importorskip("pandas").DataFrame(x).add_prefix("column_")
    logits, path = x.to_numpy() @ CENTRES[:3].T if has_logits else None, tmp_path / "guard"
    guard = UnknownGuard(0.2, random_state=3).fit(x, NAMES[y] if has_logits else y, logits)
    guard.save(path)
    loaded = UnknownGuard.load(path)
    assert vars(loaded).keys() == vars(guard).keys() and loaded.get_params() == guard.get_params()
    for method in ("predict", "predict_proba", "ood_score", "p_value", "is_unknown"):
        actual, expected = (getattr(item, method)(x * 1.1, logits) for item in (loaded, guard))
        np.testing.assert_array_equal(actual, expected, strict=True)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(PnpsError, match="damaged"):
        UnknownGuard.load(path)
