"""Planning, caching and resuming runs, and their metrics."""

import shutil
import statistics
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from sklearn.metrics import roc_auc_score

from pnps.benchmark import Method, Options, store
from pnps.benchmark.rows import summarize_outcomes
from pnps.benchmark.runs import Entry, plan_runs
from pnps.benchmark.tables import Table, format_latex, format_markdown
from pnps.benchmark.task import read_task, sample_shots
from pnps.detector import Settings
from pnps.errors import PnpsError
from tests.conftest import draw_images


@pytest.fixture
def options(tiny_siglip):
    return Options(fit=Settings(backbone=tiny_siglip))


def score_randomly(trial):
    return torch.randn(len(trial.images), 3), torch.randn(len(trial.images))


def test_rows_hold_scikit_learns_figures_and_their_spread(task, options):
    outcomes = [
        r.compute_outcome()
        for r in plan_runs(read_task(task), [Entry(Method("x", score_randomly), options)], 3)
    ]
    rows = {row["set"]: row for row in summarize_outcomes(outcomes)}
    assert list(rows) == ["white", "yellow", "mean"]
    truth = [0] * 30 + [1] * 10
    white = [100 * roc_auc_score(truth, outcome.scores[:40]) for outcome in outcomes]
    yellow = [
        100 * roc_auc_score(truth, [*outcome.scores[:30], *outcome.scores[40:]])
        for outcome in outcomes
    ]
    means = [(a + b) / 2 for a, b in zip(white, yellow, strict=True)]
    assert rows["white"]["auroc"] == pytest.approx(statistics.mean(white))
    assert rows["mean"]["auroc"] == pytest.approx(statistics.mean(means))
    assert rows["mean"]["spread"]["auroc"] == pytest.approx(statistics.stdev(means))
    assert len(set(means)) == 3
    correct_count = sum(
        int(outcome.labels[i]) == i // 10 for outcome in outcomes for i in range(30)
    )
    assert rows["mean"]["accuracy"] == pytest.approx(100 * correct_count / 90)


def test_a_result_is_reused_until_something_that_it_depends_on_changes(task, options, tmp_path):
    calls = []
    method = Method("counted", lambda trial: calls.append(1) or score_randomly(trial))

    def is_recomputed(directory=task, options=options, force=False):
        before = len(calls)
        next(
            plan_runs(read_task(directory), [Entry(method, options)], force=force)
        ).compute_outcome()
        return len(calls) > before

    assert is_recomputed() and not is_recomputed() and is_recomputed(force=True)
    assert is_recomputed(options=options.replace_settings(seed=1))
    assert is_recomputed(options=options.replace_settings(graph={"epochs": 7}))
    assert is_recomputed(options=options.replace_settings(precision="float32"))
    assert is_recomputed(options=options.replace_fields(shots=3))
    assert is_recomputed(options=options.replace_fields(words=("cat",)))
    copy = shutil.copytree(task, tmp_path / "copy")
    assert not is_recomputed(copy)
    draw_images(copy / "ood" / "white", (0, 0, 0), 1, 0)
    assert is_recomputed(copy)
    (copy / "train" / "red_disc" / "000.png").rename(copy / "train" / "green_square" / "zz.png")
    assert is_recomputed(copy)
    for part in "train", "test":
        (copy / part / "red_disc").rename(copy / part / "ruby")
    assert is_recomputed(copy)


def test_an_interrupted_benchmark_keeps_what_it_finished(task, options):
    def raise_interrupt(trial):
        raise KeyboardInterrupt

    entries = [
        Entry(Method("first", score_randomly), options),
        Entry(Method("second", raise_interrupt), options),
    ]
    with pytest.raises(KeyboardInterrupt):
        [run.compute_outcome() for run in plan_runs(read_task(task), entries)]
    assert [bool(run.store.get_data(run.key)) for run in plan_runs(read_task(task), entries)] == [
        True,
        False,
    ]


def test_a_shared_stage_runs_once_and_counts_for_each_user(task, options, monkeypatch):
    now = [0.0]
    clock = SimpleNamespace(perf_counter=lambda: now[0], process_time=lambda: now[0])
    monkeypatch.setattr(store, "time", clock)

    def run_slow_stage():
        now[0] += 10
        return (torch.randn(5),)

    def run_method(trial):
        trial.run_stage("slow", run_slow_stage)
        now[0] += 1
        return score_randomly(trial)

    runs = plan_runs(read_task(task), [Entry(Method(name, run_method), options) for name in "ab"])
    first, second = (run.compute_outcome() for run in runs)
    assert (first.processor_seconds, second.processor_seconds, now[0]) == (11, 11, 12)
    assert torch.equal(first.scores, second.scores)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (torch.zeros(50), "shapes"),
        ((torch.zeros(50, 3), torch.zeros(50, 1)), "shapes"),
        ((torch.zeros(50, 3), torch.full((50,), torch.nan)), "NaN"),
    ],
)
def test_invalid_output_is_rejected(task, options, result, message):
    [run] = plan_runs(read_task(task), [Entry(Method("bad", lambda _: result), options)])
    with pytest.raises(PnpsError, match=message):
        run.compute_outcome()


def test_shots_are_nested_and_differ_by_seed(task):
    train = read_task(task).train
    two, four, other = (
        sample_shots(train, 2, 0),
        sample_shots(train, 4, 0),
        sample_shots(train, 4, 1),
    )
    assert Counter(four.labels) == {0: 4, 1: 4, 2: 4}
    assert set(two.paths) < set(four.paths) != set(other.paths)
    assert all(four.classes[y] in path for path, y in zip(four.paths, four.labels, strict=True))
    assert sample_shots(train, 99, 0).paths == train.paths


def test_test_images_keep_their_class_when_another_has_none(task, tmp_path):
    copy = shutil.copytree(task, tmp_path / "copy")
    shutil.rmtree(copy / "test" / "blue_bar")
    assert set(read_task(copy).test.labels) == {1, 2}
    (copy / "test" / "red_disc").rename(copy / "test" / "other")
    with pytest.raises(PnpsError, match="'other'"):
        read_task(copy)


def test_names_stay_text_in_markdown():
    text = format_markdown(Table("<b>", [["a", "b"], ["x|y\n[z](u)", "1"]]))
    assert text.splitlines()[0] == r"## \<b\>"
    assert text.splitlines()[-1] == r"| x\|y\\x0a\[z\](u) | 1 |"


def test_names_stay_text_in_latex():
    text = format_latex(Table("50%", [["a_b", "c"], [r"[x]\input{y}&", "1.0 ± 0.5"]]))
    assert r"\caption{50\%}" in text and r"a\_b & c \\" in text
    assert r"{[}x{]}\textbackslash{}input\{y\}\& & 1.0 $\pm$ 0.5 \\" in text


def test_variants_are_paired_by_seed(task, options):
    def shift_scores(trial):
        logits, scores = score_randomly(trial)
        return logits, scores + (torch.arange(50) >= 30)

    entries = [Entry(Method(*x), options) for x in [("p", score_randomly), ("p:a=1", shift_scores)]]
    outcomes = [run.compute_outcome() for run in plan_runs(read_task(task), entries, 3)]
    aurocs = [100 * roc_auc_score([0] * 30 + [1] * 20, outcome.scores) for outcome in outcomes]
    differences = [aurocs[seed + 3] - aurocs[seed] for seed in range(3)]
    first, second = (row for row in summarize_outcomes(outcomes) if row["set"] == "mean")
    assert "auroc_difference" not in first
    assert second["per_seed"]["auroc_difference"] == pytest.approx(differences)
    assert second["spread"]["auroc_difference"] == pytest.approx(statistics.stdev(differences))
