"""A researcher's own method, through the command."""

import json
import random

import numpy as np
import pytest
import torch

HEADER = """
import random, sys
import numpy as np
import torch

def nearest(trial, sign=-1):
    cosines = trial.images.vectors @ trial.train.vectors.T
    return torch.eye(len(trial.classes))[trial.labels[cosines.argmax(1)]], sign * cosines.amax(1)
"""


@pytest.fixture
def write_plugin(tmp_path):
    def write_plugin(code="", name="mine.py"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(HEADER + code)
        return path

    return write_plugin


@pytest.fixture
def get_means(run_benchmark):
    def get_means(methods, *options):
        run = run_benchmark("--methods", methods, "--json", *options)
        assert run.status == 0, run.err
        return [row for row in json.loads(run.out) if row["set"] == "mean"]

    return get_means


def test_parameters_reach_the_function_and_name_the_row(write_plugin, get_means):
    path = write_plugin()
    default, inverted = get_means(f"{path}:nearest,{path}:nearest:sign=1.0")
    assert (default["method"], inverted["method"]) == ("nearest", "nearest:sign=1.0")
    assert default["accuracy"] == 100 and default["auroc"] > 90
    assert inverted["auroc"] == pytest.approx(100 - default["auroc"])


def test_mutations_do_not_reach_other_methods(write_plugin, get_means):
    pytest.importorskip("pytorch_ood")
    path = write_plugin("""
def mutate(trial):
    for tensor in trial.train.vectors, trial.images.vectors, trial.texts, trial.train.patches([0]):
        tensor.normal_()
    trial.labels.zero_()
    trial.train_files.sources.clear()
    trial.backbone.encode_texts = None
    result = nearest(trial)
    torch.set_grad_enabled(False)
    torch.set_default_dtype(torch.float64)
    print("This must not corrupt the JSON.")
    return result
""")
    names = "knn,energy,mcm"
    actual = get_means(f"{path}:mutate,{names}", "--force")[1:]
    expected = get_means(names, "--force")
    assert [row["per_seed"] for row in actual] == [row["per_seed"] for row in expected]


@pytest.mark.parametrize("statement", ["1 / 0", "sys.exit(0)"])
def test_exception_shows_its_traceback_and_other_methods_run(
    statement, write_plugin, run_benchmark
):
    path = write_plugin(
        f"def fail(trial):\n    return {statement} if trial.seed else nearest(trial)"
    )
    run = run_benchmark("--methods", f"{path}:fail,{path}:nearest", "--seeds", 2, "--json")
    assert run.status == 2 and "has a bug" not in run.err
    assert f'File "{path}", line 10, in fail' in run.err
    assert {row["method"] for row in json.loads(run.out)} == {"nearest"}


@pytest.mark.parametrize(
    ("code", "reference", "message"),
    [
        ("", "absent", "'absent'"),
        ("", "nearest:k=3", "unexpected keyword argument 'k'"),
        ("def (", "nearest", "mine.py, line 9"),
        ("import absent", "nearest", "No module named 'absent'"),
        ("knn = nearest", "knn", "built-in"),
    ],
)
def test_invalid_plugin_is_rejected(code, reference, message, write_plugin, run_benchmark):
    assert run_benchmark("--methods", f"{write_plugin(code)}:{reference}").is_rejected(message)


@pytest.mark.parametrize("module", ["constants", "package.constants"])
def test_plugins_import_their_own_modules_and_rerun_after_edits(module, write_plugin, get_means):
    references = []
    for name, sign in ("first", "-1"), ("second", "+1"):
        code = f"from {module} import SIGN\n{name} = lambda trial: nearest(trial, SIGN)"
        references.append(f"{write_plugin(code, f'{name}/mine.py')}:{name}")
        write_plugin(f"SIGN = {sign}", f"{name}/{module.replace('.', '/')}.py")
    first, second = (row["auroc"] for row in get_means(",".join(references)))
    assert second == pytest.approx(100 - first) != first
    write_plugin("SIGN = -1", f"second/{module.replace('.', '/')}.py")
    assert get_means(references[1])[0]["auroc"] == first


@pytest.mark.parametrize("rows", [[3, 1], (3, 1), np.array([3, 1]), range(3, 0, -2)])
def test_patches_takes_any_sequence_of_rows(trial, rows):
    pixels = [trial.shared_extractor.load_pixels(trial.image_files[i], "backbone") for i in rows]
    expected = trial.backbone.encode_images(torch.tensor(np.stack(pixels)), ["patches"])["patches"]
    torch.testing.assert_close(trial.images.patches(rows), expected, atol=1e-3, rtol=0)


def test_seed_applies_to_python_numpy_and_torch(write_plugin, get_means, tmp_path):
    path = write_plugin("""
def sample(trial):
    return torch.zeros(50, 3), [random.random(), np.random.rand(), torch.rand(1).item()] + [0] * 47
""")
    get_means(f"{path}:sample", "--seed", 7, "-o", tmp_path / "out")
    lines = (tmp_path / "out/scores.jsonl").read_text().splitlines()[:3]
    expected = [
        random.Random(7).random(),
        np.random.RandomState(7).rand(),
        torch.rand(1, generator=torch.Generator().manual_seed(7)).item(),
    ]
    assert [json.loads(line)["ood_score"] for line in lines] == pytest.approx(expected)
