"""`pnps benchmark`, as a user runs it."""

import csv
import json
import shutil

import pytest
from PIL import Image

from pnps import Detector
from pnps.benchmark import studies
from pnps.detector import Settings, evaluate
from tests.benchmark.conftest import WORDS

PAPERS_BASELINES = (
    "energy mcm clipn neglabel msp odin gradnorm react vim knn maxlogit eoe vos coop cocoop locoop "
    "negprompt"
)
FAST_CONFIG = "alignment: {steps: 3}\ngraph: {epochs: 1, layers: 1}\nfine_tune: false"
SHORT_SCHEDULES = [f"--baseline={name}=2" for name in ("steps", "negative_steps", "cocoop_steps")]


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_all_methods_run_and_write_their_files(run_benchmark, task, tiny_siglip, tmp_path):
    pytest.importorskip("pytorch_ood")
    (tmp_path / "words.txt").write_text("\n".join(WORDS))
    (config := tmp_path / "config.yaml").write_text(FAST_CONFIG)
    options = ["--methods", "all", "--words", tmp_path / "words.txt", *SHORT_SCHEDULES]
    options += ["--config", config]
    run = run_benchmark(*options, "--json", "-o", tmp_path / "out")
    assert run.status == 0, run.err
    assert run.err.index("will take about") < run.err.index("AUROC")
    rows = json.loads(run.out)
    names = {*PAPERS_BASELINES.split(), "fdbd", "rmd", "pnps-paper", "pnps-auto"}
    assert sorted((row["method"], row["set"]) for row in rows) == sorted(
        (name, item) for name in names for item in ("white", "yellow", "mean")
    )
    assert list(rows[0])[:7] == ["task", "method", "set", "auroc", "aupr", "fpr95", "accuracy"]
    means = {row["method"]: row for row in rows if row["set"] == "mean"}
    assert all(means[name]["auroc"] > 90 for name in ("knn", "vim"))
    assert "2 Adam updates" in means["coop"]["note"] and "no LLM" in means["eoe"]["note"]

    for method in "paper", "auto":
        detector = Detector.fit(
            task / "train", backbone=tiny_siglip, method=method, settings=Settings.read(config)
        )
        evaluation = evaluate(detector, task / "test", [task / "ood/white", task / "ood/yellow"])
        scores = [
            s for s in read_json_lines(tmp_path / "out/scores.jsonl") if method in s["method"]
        ]
        known = {s["path"]: s["ood_score"] for s in scores if s["set"] == "known"}
        assert known == pytest.approx({r.path: r.ood_score for r in evaluation.known}, abs=1e-4)
        assert means[f"pnps-{method}"]["auroc"] == pytest.approx(evaluation.mean.auroc)
        assert means[f"pnps-{method}"]["accuracy"] == pytest.approx(evaluation.accuracy)

    assert json.loads((tmp_path / "out/results.json").read_text()) == rows
    assert f"| knn | {means['knn']['auroc']:.1f} |" in (tmp_path / "out/results.md").read_text()
    settings = {item["method"]: item for item in read_json_lines(tmp_path / "out/settings.jsonl")}
    assert settings["coop"]["baselines"]["steps"] == 2
    assert [settings[f"pnps-{x}"]["fit"]["method"] for x in ("paper", "auto")] == ["paper", "auto"]

    rerun = run_benchmark(*options)
    assert rerun.err.count("saved earlier") == len(names) and "will take" not in rerun.err
    assert "mean of the sets" in rerun.out and "* clipn: the frozen text tower" in rerun.out


def test_an_estimate_runs_nothing(run_benchmark):
    for _ in range(2):
        run = run_benchmark("--methods", "coop", "--estimate", "--baseline", "steps=1000000")
        assert run.status == 0 and "coop: " in run.out and "1 run to do" in run.out


def test_an_unreadable_file_is_skipped_and_reported(run_benchmark, task, tmp_path):
    copy = shutil.copytree(task, tmp_path / "copy")
    for directory in "train/blue_bar", "test/blue_bar":
        (copy / directory / "0.png").write_bytes(b"no image")
    run = run_benchmark("--methods", "clipn", "--json", task=copy)
    assert run.status == 1 and run.err.count("0.png") == 2
    assert (
        json.loads(run.out)[-1]["auroc"]
        == json.loads(run_benchmark("--methods", "clipn", "--json").out)[-1]["auroc"]
    )


def test_studies_change_what_they_name_and_draw_it(run_benchmark, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(studies, "FEATURE_COUNTS", (1, 3))
    monkeypatch.setattr(studies, "SHOT_COUNTS", (1, 4))
    (tmp_path / "c.yaml").write_text(FAST_CONFIG)
    (tmp_path / "d.yaml").write_text("classes:\n- name: red_disc\n  features: [a $\\red rim$]")
    out = tmp_path / "out"
    run = run_benchmark(
        *("--study", ",".join(studies.STUDIES), "--shots", 4, "-o", out),
        *("--config", tmp_path / "c.yaml", "--descriptions", tmp_path / "d.yaml"),
    )
    assert run.status == 0, run.err
    settings = {(s["study"], s["variant"]): s for s in read_json_lines(out / "settings.jsonl")}
    assert not settings["ablation", "no negative prompts"]["fit"]["alignment"]["negative_prompts"]
    assert settings["ablation", "no graph (MCM)"]["fit"]["graph"]["score"] == "mcm"
    assert settings["features", "1"]["fit"]["prompts"]["features"] == 1
    assert settings["shots", "1"]["shots"] == 1
    assert settings["descriptions", "built-in"]["descriptions"] is None
    assert settings["descriptions", "d.yaml"]["descriptions"]["classes"][0]["name"] == "red_disc"
    first = {}
    for score in read_json_lines(out / "scores.jsonl"):
        first.setdefault((score["study"], score["variant"]), score["ood_score"])
    assert settings["ablation", "no message passing"]["fit"]["graph"]["layers"] == 0
    assert len({first["ablation", variant] for variant in studies.ABLATIONS}) >= 5
    figures = {path.stem.rpartition("-")[2]: Image.open(path) for path in out.glob("*.png")}
    assert set(figures) == {"ablation", "features", "shots", "match", "tsne"}
    assert all(len(image.getcolors(1 << 20)) > 100 for image in figures.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--methods", "mcn"], "no method 'mcn'"),
        (["--methods", ","], "--methods is empty"),
        (["--methods", "absent.py:f"], "absent.py does not exist"),
        (["--study", "nothing"], "no study 'nothing'"),
        (["--study", "prompts"], "-o DIR"),
        (["--methods", "coop", "--baseline", "step=1"], "step=1"),
        (["--methods", "coop", "--baseline", "steps=-1"], "steps=-1"),
        (["--methods", "pnps-paper:graph.layer=1"], "graph.layer"),
        (["--methods", "pnps-paper:graph"], "KEY=VALUE"),
        (["--methods", "coop:steps=1"], "takes no parameters"),
        (["--methods", "coop", "--backbone", "a,b"], "one model"),
        (["--seeds", "0"], "--seeds"),
        (["--methods", "coop", "no-such-task"], "no train/"),
    ],
)
def test_invalid_options_get_a_one_line_error(run_benchmark, options, message):
    assert run_benchmark(*options).is_rejected(message)


def test_two_tasks_of_one_name_are_refused(run_benchmark, task):
    assert run_benchmark(task, "--methods", "coop").is_rejected("Two tasks")


def test_a_missing_extra_is_named(run_benchmark, monkeypatch):
    monkeypatch.setattr("pnps.errors.find_spec", lambda _: None)
    assert run_benchmark().is_rejected("bench extra")


def test_deterministic_method_runs_once_and_tables_have_every_seed(run_benchmark, tmp_path):
    pytest.importorskip("pytorch_ood")
    options = "--methods", "knn,vos", "--seeds", 3, "--seed", 5, "-o", tmp_path
    lines = run_benchmark(*options).out.splitlines()
    assert {line.split()[0] for line in lines if "±" in line} == {"vos*"}
    rows = json.loads((tmp_path / "results.json").read_text())
    means, seeds = (
        list(csv.DictReader((tmp_path / name).read_text().splitlines()))
        for name in ("results.csv", "seeds.csv")
    )
    assert [float(row["auroc"]) for row in means] == [row["auroc"] for row in rows]
    assert (means[0]["seeds"], means[0]["auroc_std"], means[-1]["seeds"]) == ("1", "", "3")
    seeds = [row for row in seeds if row["set"] == "mean"]
    assert [row["method"] + row["seed"] for row in seeds] == ["knn5", "vos5", "vos6", "vos7"]
    assert sum(float(row["aupr"]) for row in seeds[1:]) / 3 == pytest.approx(rows[-1]["aupr"])
    aurocs = [f"{row['auroc']:.1f}" for row in rows[:3]]
    for name, separator in ("results.md", " | "), ("results.tex", " & "):
        text = (tmp_path / name).read_text()
        assert separator.join(["method", "white", "yellow", "mean"]) in text
        assert separator.join(["knn", *aurocs]) in text
    # With --shots, the seed selects the training images.
    assert json.loads(run_benchmark(*options, "--shots", 2, "--json").out)[0]["seeds"] == 3


def test_data_hash_depends_on_content_and_not_on_location(run_benchmark, task, tmp_path):
    def get_data_hash(directory):
        run_benchmark("--methods", "clipn", "-o", tmp_path / "out", task=directory)
        return read_json_lines(tmp_path / "out/settings.jsonl")[0]["data_hash"]

    copy = shutil.copytree(task, tmp_path / "copy")
    assert (expected := get_data_hash(task)) == get_data_hash(copy)
    (copy / "test/red_disc/000.png").replace(copy / "test/green_square/zz.png")
    assert get_data_hash(copy) != expected


def test_method_parameters_are_settings(run_benchmark, tmp_path):
    methods = "pnps-paper:graph.score=mcm:alignment.steps=0:graph.width=8"
    run = run_benchmark("--methods", methods, "--shots", 2, "-o", tmp_path)
    [settings] = (line["fit"] for line in read_json_lines(tmp_path / "settings.jsonl"))
    assert run.status == 0 and (settings["method"], settings["alignment"]["steps"]) == ("paper", 0)
    assert (settings["graph"]["score"], settings["graph"]["width"]) == ("mcm", 8)
