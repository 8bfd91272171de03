import errno
import fcntl
import os
import stat
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from pnps import storage
from pnps.errors import PnpsError
from pnps.storage import (
    check_writable,
    lock_directory,
    remove_stale_files,
    replace_together,
    write_atomically,
)
from tests.cli.running import pnps


def write_text(path, text):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def read_directory(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def raise_os_error(code):
    def raise_error(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return raise_error


def test_permissions_are_preserved_and_default_for_a_new_file(tmp_path):
    (tmp_path / "default").touch()
    write_text(tmp_path / "file", "old")
    assert get_mode(tmp_path / "file") == get_mode(tmp_path / "default")
    (tmp_path / "file").chmod(0o640)
    write_text(tmp_path / "file", "new")
    assert get_mode(tmp_path / "file") == 0o640


@pytest.mark.parametrize(("os_name", "is_private"), [("posix", True), ("nt", False)])
def test_temporary_directory_is_private_except_on_windows(
    os_name, is_private, tmp_path, monkeypatch
):
    (tmp_path / "default").mkdir()
    monkeypatch.setattr(storage, "os", SimpleNamespace(**vars(os) | {"name": os_name}))
    with write_atomically(tmp_path / "file") as temporary_path:
        temporary_path.touch()
        mode = get_mode(temporary_path.parent)
    assert mode == (0o700 if is_private else get_mode(tmp_path / "default"))


def test_check_writable_reports_denied_access_and_leaves_no_file(tmp_path, monkeypatch):
    check_writable(tmp_path / "new" / "directory", Path("out.csv"))
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(os, "mkdir", raise_os_error(errno.EACCES))
    with pytest.raises(PnpsError, match=r"out.csv cannot be written \(Permission denied"):
        check_writable(tmp_path, Path("out.csv"))


def test_symlink_target_is_replaced(tmp_path):
    (tmp_path / "link").symlink_to("file")
    write_text(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "file").read_text() == "new"


def test_file_name_of_maximum_length(tmp_path):
    write_text(tmp_path / ("n" * 255), "new")
    assert read_directory(tmp_path) == {"n" * 255: "new"}


def test_only_stale_temporary_directories_are_removed(tmp_path):
    killed, expired, starting = (tmp_path / f".pnps-{digit * 32}.part" for digit in "012")
    foreign = tmp_path / ".download.part"
    for directory in (killed, expired, starting, foreign):
        directory.mkdir()
    for directory in (killed, foreign):
        (directory / "partial").write_text("partial")
    os.utime(expired, (0, 0))
    with write_atomically(tmp_path / "active") as temporary_path:
        temporary_path.write_text("complete")
        remove_stale_files(tmp_path)
    assert set(tmp_path.iterdir()) == {starting, foreign, tmp_path / "active"}


@pytest.fixture(params=["write_atomically", "score"])
def write_output(request):
    """Return a function that writes text beginning with "path" to a destination."""
    if request.param == "write_atomically":
        return lambda path: write_text(path, "path")
    saved, task = map(request.getfixturevalue, ("saved", "task"))
    return lambda path: pnps("score", saved, task / "ood" / "white", "-o", path)


def test_named_pipe_is_written_and_not_replaced(write_output, tmp_path):
    pipe, received = tmp_path / "pipe", []
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: received.append(pipe.read_text()), daemon=True)
    reader.start()
    write_output(pipe)
    assert pipe.is_fifo()
    reader.join(30)
    assert received[0].startswith("path")


def test_open_descriptor_is_appended_to(write_output, tmp_path):
    log, link = tmp_path / "log", tmp_path / "stdout"
    log.write_text("earlier ")
    with log.open("a") as file:
        link.symlink_to(f"/dev/fd/{file.fileno()}")
        write_output(link)
    assert link.is_symlink() and log.read_text().startswith("earlier path")


def test_replace_together_defers_only_the_listed_paths(tmp_path):
    first, second, unlisted = (tmp_path / name for name in "abc")
    first.write_text("old")
    with replace_together(first, None, second, tmp_path / "never written"):
        for path in (first, second, unlisted):
            write_text(path, "new")
        remove_stale_files(tmp_path)
        assert (first.read_text(), second.exists(), unlisted.read_text()) == ("old", False, "new")
    assert read_directory(tmp_path) == dict.fromkeys("abc", "new")


def test_score_keeps_both_outputs_if_the_report_fails(saved, task, tmp_path, monkeypatch):
    output, report = tmp_path / "out.csv", tmp_path / "out.html"
    for path in (output, report):
        path.write_text("old")

    def sync_until_report(descriptor):
        if list(tmp_path.glob(".pnps-*/out.html")):
            raise_os_error(errno.ENOSPC)()

    monkeypatch.setattr(os, "fsync", sync_until_report)
    run = pnps("score", saved, task / "ood" / "white", "-o", output, "--report", report)
    assert run.status == 2 and "out.html cannot be written (No space left" in run.err
    assert read_directory(tmp_path) == {"out.csv": "old", "out.html": "old"}


def test_lock_is_reentrant_and_logs_while_another_thread_waits(tmp_path, monkeypatch):
    events, is_waiting = [], threading.Event()
    monkeypatch.setattr(storage._log, "warning", lambda *args: is_waiting.set())

    def append_under_lock():
        with lock_directory(tmp_path):
            events.append("second")

    thread = threading.Thread(target=append_under_lock, daemon=True)
    with lock_directory(tmp_path):
        with lock_directory(tmp_path / "child" / ".."):
            thread.start()
        assert is_waiting.wait(30)
        events.append("first")
    thread.join(30)
    assert events == ["first", "second"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_waits_for_the_lock_of_its_parent(tmp_path, monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    monkeypatch.setattr(storage._log, "warning", lambda *args: os.write(write_descriptor, b"W"))
    with lock_directory(tmp_path):
        if (pid := os.fork()) == 0:
            try:
                threading.Timer(30, os._exit, [1]).start()
                with lock_directory(tmp_path):
                    os.write(write_descriptor, b"L")
            finally:
                os._exit(0)
        os.close(write_descriptor)
        assert os.read(read_descriptor, 1) == b"W"
    assert os.read(read_descriptor, 1) == b"L"
    os.waitpid(pid, 0)
    os.close(read_descriptor)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_detector_is_saved_on_a_file_system_without_locks(code, detector, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", raise_os_error(code))
    for _ in range(2):
        detector.save(tmp_path / "detector")
    assert type(detector).load(tmp_path / "detector").classes == detector.classes


def test_other_lock_errors_propagate(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", raise_os_error(errno.EIO))
    with pytest.raises(OSError, match="Input/output"), lock_directory(tmp_path):
        pass


def test_cache_clear_keeps_llm_replies_until_requested(tmp_path, monkeypatch):
    monkeypatch.setenv("PNPS_CACHE", str(tmp_path))
    reply, unrelated = tmp_path / "llm" / f"{'a' * 64}.txt", tmp_path / "llm" / "notes.txt"
    reply.parent.mkdir()
    for path in (reply, unrelated):
        path.write_text("{}")
    assert "--clear-llm" in pnps("cache", "--clear").out and reply.exists()
    assert pnps("cache", "--clear-llm").status == 0
    assert list(reply.parent.iterdir()) == [unrelated]
