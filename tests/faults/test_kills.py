"""Killed processes, full disks and concurrent commands. PNPS_KILLS sets the number of kills."""

import os
import random
import shutil
import signal
import time
from functools import cache, partial
from itertools import count

import pytest

from pnps import Detector
from pnps.manifest import read_info
from pnps.storage import TEMPORARY_DIRECTORY_PATTERN
from tests.conftest import KNOWN, draw_images
from tests.faults.processes import Process, kill_at_step, limit_file_size

COMMANDS = ("fit", "add", "calibrate", "score", "remove", "rename", "adapt")
KILL_COUNT = int(os.environ.get("PNPS_KILLS", len(COMMANDS)))


class Job:
    """One command that replaces an old detector or an old output in `directory`."""

    def __init__(self, command, root, task, saved, backbone):
        self.directory, self.cache, self._saved = root / "work", root / "cache", saved
        self.detector, self.output = self.directory / "detector", self.directory / "out.csv"
        for seed, colour in enumerate([*KNOWN.values(), (225, 225, 30)] * (command == "adapt")):
            draw_images(root / "unlabelled" / str(seed), colour, 30, 50 + seed)
        self.arguments = {
            "fit": ["fit", task / "test", "-o", self.detector, "--backbone", backbone],
            "add": ["add", self.detector, "white", task / "ood" / "white"],
            "calibrate": ["calibrate", self.detector, task / "test"],
            "score": ["score", self.detector, task / "train", "-o", self.output],
            "remove": ["remove", self.detector, "--class", "red_disc"],
            "rename": ["rename", self.detector, "red_disc", "red"],
            "adapt": ["adapt", self.detector, root / "unlabelled"],
        }[command]
        self.reset_files()
        self.old_state = self.read_state()
        process, start_time = self.start_process(), time.monotonic()
        assert (run := process.wait()).status == 0, run.err
        self.seconds, self.encoded_count = time.monotonic() - start_time, process.encoded_count
        self.new_state = self.read_state()
        assert self.new_state != self.old_state

    def reset_files(self, keep_cache=False):
        for directory in [self.directory] if keep_cache else [self.directory, self.cache]:
            shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree(self._saved, self.detector)
        self.output.write_text("old")

    def start_process(self, prepare=None):
        return Process(*self.arguments, cache=self.cache, prepare=prepare)

    def read_state(self):
        """Return the detector's id, after both checksums have passed, and the output."""
        return read_info(self.detector)["detector_id"], self.output.read_text()

    def check_recovery(self):
        """Check that the state is whole, and that a rerun completes it and removes stale files."""
        state = self.read_state()
        assert state in (self.old_state, self.new_state)
        if state == self.new_state and self.arguments[0] in ("remove", "rename", "adapt"):
            return 0  # These are not idempotent.
        process = self.start_process()
        assert (run := process.wait()).status == 0, run.err
        assert self.read_state() == self.new_state
        assert len(list(self.detector.glob("tensors-*"))) == 1
        assert not [
            path
            for path in self.directory.parent.rglob("*")
            if TEMPORARY_DIRECTORY_PATTERN.fullmatch(path.parent.name) and path.stat().st_size
        ]
        return process.encoded_count


@pytest.fixture(scope="module")
def get_job(tmp_path_factory, task, saved, tiny_siglip):
    return cache(lambda name: Job(name, tmp_path_factory.mktemp(name), task, saved, tiny_siglip))


@pytest.mark.parametrize("trial", range(KILL_COUNT))
def test_kill_at_a_random_time_loses_nothing(get_job, trial):
    job = get_job(COMMANDS[trial % len(COMMANDS)])
    delay = random.Random(trial).uniform(0, job.seconds)
    while True:
        job.reset_files()
        process = job.start_process()
        time.sleep(delay)
        if process.kill().status == -signal.SIGKILL:
            break
        delay *= 0.7  # It had already finished.
    # The image that was being encoded is encoded again.
    assert process.encoded_count + job.check_recovery() <= job.encoded_count + 1


@pytest.mark.parametrize("command", ["calibrate", "rename", "score"])
def test_kill_at_each_write_loses_nothing(get_job, command):
    job, states = get_job(command), set()
    for step in count():
        job.reset_files(keep_cache=True)
        run = job.start_process(partial(kill_at_step, job.directory, step)).wait()
        if run.status != -signal.SIGKILL:
            break
        states.add(job.read_state())
        job.check_recovery()
    assert run.status == 0 and states == {job.old_state, job.new_state}


@pytest.mark.parametrize("command", ["calibrate", "remove", "score"])
def test_full_disk_keeps_the_old_files(get_job, command):
    job = get_job(command)
    job.reset_files(keep_cache=True)
    run = job.start_process(partial(limit_file_size, 2_000)).wait()
    assert run.is_rejected("cannot be written", "unchanged"), run
    assert job.read_state() == job.old_state and not list(job.directory.rglob("*.part"))
    job.check_recovery()


def test_processes_share_a_new_cache(saved, task, tmp_path):
    def start_scoring(name):
        return Process("score", saved, task / name, cache=tmp_path)

    runs = [process.wait() for process in list(map(start_scoring, ["train", "test", "train"]))]
    assert [run.status for run in runs] == [0, 0, 0] and runs[0].out == runs[2].out
    for name, first_run in [("train", runs[0]), ("test", runs[1])]:
        process = start_scoring(name)
        assert (process.wait().out, process.encoded_count) == (first_run.out, 0)


def test_concurrent_edits_are_both_saved(detector_copy, task, tmp_path):
    processes = [
        Process("add", detector_copy, "white", task / "ood" / "white", cache=tmp_path / "cache"),
        Process("calibrate", detector_copy, task / "test", cache=tmp_path / "cache"),
    ]
    assert [process.wait().status for process in processes] == [0, 0]
    detector = Detector.load(detector_copy)
    assert "white" in detector.classes and len(detector.get_images("calibration")) == 30
