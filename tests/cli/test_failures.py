import errno
import logging
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from pnps import Detector
from pnps.progress import track_progress
from tests.cli.running import pnps
from tests.conftest import draw_images

EXPECTED_ERRORS = {
    "fit -o d": "training images or class names",
    "fit train --classes a,b -o d": "not both",
    "fit missing -o d": "does not exist",
    "fit empty -o d": "no images",
    "fit train": "--output",
    "fit train -o train": "not a detector",
    "fit train -o labels.csv": "not a detector",
    "fit train -o labels.csv/d": "cannot be written",
    "fit train -o d --false-alarm-rate 5": "false_alarm_rate",
    "fit train -o d --method best": "--method",
    "fit train -o d --config missing.toml": "missing.toml",
    "fit train -o d --context steel": "--llm",
    "fit train -o d --backbone ./missing": "does not exist",
    "fit train -o d --outliers missing": "does not exist",
    "score train train": "not a detector",
    "score detector missing": "does not exist",
    "score detector empty": "no images",
    "score detector train -o out.xlsx": ".parquet",
    "score detector train -o empty": "is a directory",
    "score detector train -o labels.csv/out.csv": "cannot be written",
    "score detector labels.csv -o ./labels.csv": "another file",
    "score detector labels.csv -o link.csv": "another file",
    "score detector train --report train/red_disc/000.png": ".html",
    "score detector train --false-alarm-rate 0": "false_alarm_rate",
    "score detector train --backbone other/model": "not a directory",
    "evaluate detector --known train": "--unknown",
    "evaluate detector --known train --unknown missing": "does not exist",
    "evaluate detector --known labels.csv --unknown train --report labels.csv": "another file",
    "describe labels.csv -o labels.csv": "another file",
    "describe train --descriptions notes.yaml -o notes.yaml": "another file",
    "calibrate empty train": "not a detector",
    "calibrate detector missing": "does not exist",
    "fit train -o d --backbone none": "needs a classifier",
    "fit train -o d --unlabelled missing": "does not exist",
    "fit train -o d --class-false-alarm-rate 0.1": "CLASS=R",
    "fit train -o d --class-false-alarm-rate red_disc=2": "class_false_alarm_rates",
    "fit train -o d --class-false-alarm-rate cat=0.1 --backbone backbone": "'cat'",
    "adapt detector missing": "does not exist",
    "add detector train": "name first",
    "add detector": "--labels",
    "add detector cat --labels train": "not both",
    "remove detector": "--class",
    "remove detector --class cat": "no class 'cat'",
    "remove detector missing.png": "missing.png",
    "rename detector cat dog": "no class 'cat'",
    "rename detector red_disc Blue_Bar": "already has",
    "info train": "not a detector",
    "migrate train": "not a detector",
    "add missing cat train": "not a detector",
    "scor": "score",
}


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory, task, saved, tiny_siglip):
    root = tmp_path_factory.mktemp("work")
    shutil.copytree(task / "test", root / "train")
    shutil.copytree(saved, root / "detector")
    (root / "empty").mkdir()
    (root / "backbone").symlink_to(tiny_siglip)
    (root / "labels.csv").write_text("path,label\ntrain/red_disc/000.png,red_disc\n")
    (root / "link.csv").symlink_to("labels.csv")
    (root / "notes.yaml").write_text("mine")
    return root


def read_files(root):
    return {p: p.is_file() and p.read_bytes() for p in root.rglob("*") if p.name != ".lock"}


@pytest.mark.parametrize("line", EXPECTED_ERRORS)
def test_invalid_arguments_fail_before_any_image_is_encoded(line, working_directory, monkeypatch):
    monkeypatch.chdir(working_directory)
    monkeypatch.setattr(
        "pnps.encoders.FeatureExtractor._run_job", lambda *_: pytest.fail("encoded")
    )
    before, run = read_files(working_directory), pnps(*line.split())
    assert run.is_rejected(EXPECTED_ERRORS[line]), run
    assert read_files(working_directory) == before


@pytest.mark.parametrize(
    ("error", "status", "fragment"),
    [
        (KeyboardInterrupt(), 130, "Interrupted"),
        (MemoryError(), 2, "Out of memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: 1 TB"), 2, "Out of memory"),
        (OSError(errno.ENOSPC, "No space left on device"), 2, "free disk space"),
        (PermissionError(errno.EACCES, "Permission denied", "a\x1b\nb"), 2, r"a\x1b\x0ab"),
        (ZeroDivisionError("first\nsecond"), 2, "--traceback"),
    ],
)
def test_any_failure_is_one_line(error, status, fragment, monkeypatch):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(Detector, "load", raise_error)
    run = pnps("score", "detector", "new")
    assert (run.status, len(run.err.splitlines())) == (status, 1) and fragment in run.err
    if not isinstance(error, KeyboardInterrupt):
        with pytest.raises(type(error)):
            pnps("--traceback", "score", "detector", "new")


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_and_warnings_go_to_standard_error(terminal, detector, task, monkeypatch):
    def load_with_progress(*_, **__):
        for _ in track_progress(range(2), "Counting [files]", 2):
            logging.getLogger("pnps.somewhere").warning("Slow [red]%s", "disk")
        return detector

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("pnps.cli.progress._LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(Detector, "load", load_with_progress)
    run = pnps("score", "detector", task / "ood" / "white", terminal=terminal)
    assert "Counting [files]" in run.err and run.err.count("Warning: Slow [red]disk") == 2
    assert ("\x1b" in run.err) == terminal
    assert len(run.rows) == 10 and "\x1b" not in run.out


def test_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert pnps("--version").out == f"pnps {project['version']}\n"


def list_imports(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "pnps", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    return {
        line.rpartition("|")[2].strip().partition(".")[0] for line in process.stderr.splitlines()
    }


@pytest.mark.parametrize("arguments", [["--help"], ["fit", "--help"]])
def test_help_imports_no_large_library(arguments):
    assert list_imports(*arguments) & {"typer", "torch", "transformers", "numpy"} == {"typer"}


def test_info_imports_no_torch(saved):
    assert list_imports("info", saved) & {"typer", "torch", "transformers"} == {"typer"}


def test_a_warm_score_imports_only_torch(saved, tmp_path):
    [new_image] = draw_images(tmp_path, (90, 30, 130), 1, seed=77)
    libraries = {
        "torch",
        "transformers",
        "sklearn",
        "scipy",
        "huggingface_hub",
        "pyarrow",
        "openai",
    }
    assert list_imports("score", saved, new_image) & libraries == {"torch"}


def test_a_closed_pipe_exits_141_without_a_message(saved, task):
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-m", "pnps", "score", saved, task / "test"]
    process = subprocess.run(command, stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (process.returncode, process.stderr) == (141, b"")
