"""The light distribution: its wheel runs with only the packages that it requires."""

import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.cli.running import pnps

ROOT = Path(__file__).parents[2]
# Importing a name that is None in sys.modules fails, as it does for a missing package.
LAUNCHER = """
import sys
sys.path.insert(0, sys.argv.pop(1))
sys.modules |= dict.fromkeys(
    "torch scipy sklearn pyarrow safetensors yaml joblib huggingface_hub onnx matplotlib".split()
)
import pnps.serve.reloading
from pnps.__main__ import run
run()
"""


def build_distribution(target, project_directory, output_directory):
    command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", output_directory]
    subprocess.run(command, cwd=project_directory, check=True, capture_output=True)
    (path,) = output_directory.iterdir()
    return path


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    pytest.importorskip("hatchling")
    return build_distribution("wheel", ROOT / "runtime", tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def run_light(wheel, tmp_path_factory):
    zipfile.ZipFile(wheel).extractall(directory := tmp_path_factory.mktemp("site"))
    command = [sys.executable, "-c", LAUNCHER, directory]
    return lambda *arguments: subprocess.run([*command, *arguments], capture_output=True, text=True)


def test_version_and_requirements_match_the_full_distribution():
    full, light = (
        tomllib.loads((directory / "pyproject.toml").read_text())["project"]
        for directory in (ROOT, ROOT / "runtime")
    )
    for key in ("version", "requires-python", "scripts", "license"):
        assert light[key] == full[key]

    def list_requirements(project):
        lists = project["dependencies"], *project["optional-dependencies"].values()
        return {requirement.partition(";")[0] for items in lists for requirement in items}

    assert list_requirements(light) <= list_requirements(full)


def test_sdist_builds_the_same_wheel(wheel, tmp_path):
    with tarfile.open(build_distribution("sdist", ROOT / "runtime", tmp_path / "sdist")) as file:
        file.extractall(tmp_path / "source")
    (source_directory,) = (tmp_path / "source").iterdir()
    rebuilt = build_distribution("wheel", source_directory, tmp_path / "wheel")
    actual, expected = (
        {entry.filename: entry.CRC for entry in zipfile.ZipFile(path).infolist()}
        for path in (rebuilt, wheel)
    )
    assert actual == expected and "pnps/serve/assets/index.html" in actual
    assert not any("__pycache__" in name or "pnps/detector" in name for name in actual)


@pytest.mark.parametrize("rate", ["0.05", "0.001"])
def test_light_score_prints_the_rows_of_the_full_install(run_light, exported, task, rate):
    arguments = "score", exported, task / "test", task / "ood", "--false-alarm-rate", rate
    run = run_light(*arguments)
    assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines() == pnps(*arguments).out.splitlines()


def test_missing_features_name_what_to_install(run_light, exported, saved, task, tmp_path):
    assert run_light("--version").stdout.startswith("pnps 0.")
    for arguments, expected in {
        ("fit", task / "train", "-o", tmp_path / "detector"): "`pip install .`",
        ("score", saved, task / "ood"): "`pip install .`",
        ("score", exported, task / "ood", "-o", tmp_path / "a.parquet"): "./runtime[parquet]",
    }.items():
        run = run_light(*arguments)
        assert run.returncode == 2 and expected in run.stderr and run.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())
