import errno
import fcntl
import json
import shutil
import socket

import pytest

from tests.cli.running import pnps


@pytest.fixture
def score(task):
    return lambda path, *options: pnps("score", path, task / "ood" / "white", *options)


def edit_manifest(directory, change):
    manifest = json.loads((directory / "detector.json").read_text())
    change(manifest)
    (directory / "detector.json").write_text(json.dumps(manifest))


def test_detector_works_moved_and_offline_without_its_images(
    task, tiny_siglip, tiny_clip, score, tmp_path, monkeypatch
):
    train = shutil.copytree(task / "test", tmp_path / "train")
    backbone = shutil.copytree(tiny_siglip, tmp_path / "backbone")
    assert pnps("fit", train, "-o", tmp_path / "a", "--backbone", backbone).status == 0
    before = score(tmp_path / "a")

    renamed = (tmp_path / "a").rename(tmp_path / "b")
    shutil.rmtree(train)
    monkeypatch.setenv("PNPS_CACHE", str(tmp_path / "empty cache"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a socket was opened"))
    assert len(before.rows) == 10 and score(renamed) == before

    info = pnps("info", renamed, "--json")
    moved = backbone.rename(tmp_path / "moved")
    assert pnps("info", renamed, "--json") == info
    assert score(renamed).is_rejected("--backbone")
    assert score(renamed, "--backbone", tiny_clip).is_rejected("other weights")
    assert score(renamed, "--backbone", moved) == before
    assert pnps("rename", renamed, "red_disc", "red", "--backbone", moved).status == 0
    assert score(renamed).status == 0

    weights = bytearray((moved / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (moved / "model.safetensors").write_bytes(weights)
    assert score(renamed).is_rejected("other weights")


def test_a_newer_format_is_rejected(detector_copy, score):
    edit_manifest(detector_copy, lambda manifest: manifest.update(version=3))
    assert score(detector_copy).is_rejected("format 3", "Upgrade")


def test_reformatted_manifest_is_accepted(detector_copy, saved, score):
    edit_manifest(detector_copy, lambda _: None)
    assert score(detector_copy) == score(saved)


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest["detector"]["config"]["descriptions"]["classes"].pop(),
        lambda manifest: manifest["detector"]["config"]["settings"].update(seed=7),
        lambda manifest: manifest.update(tensors="../elsewhere.safetensors"),
        lambda manifest: manifest.update(version=None),
        lambda manifest: manifest.clear(),
    ],
)
def test_an_altered_manifest_is_rejected(detector_copy, score, change):
    edit_manifest(detector_copy, change)
    assert score(detector_copy).is_rejected("damaged") and pnps("info", detector_copy).is_rejected(
        "damaged"
    )


@pytest.mark.parametrize("name", ["detector.json", "tensors-*"])
@pytest.mark.parametrize("damage", ["missing", "empty", "truncated", "bit"])
def test_a_damaged_file_is_rejected_and_can_be_overwritten(
    detector_copy, saved, detector, score, name, damage
):
    [path] = detector_copy.glob(name)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes({"empty": b"", "truncated": data[:100]}.get(damage, data))
    if damage == "missing":
        path.unlink()
    assert score(detector_copy).is_rejected("fit")
    detector.save(detector_copy)
    assert score(detector_copy) == score(saved)


@pytest.mark.parametrize("name", ["notes.txt", "detector.json", ".git"])
def test_a_directory_with_other_files_is_never_replaced(tmp_path, task, name):
    (tmp_path / name).write_text("{}")
    assert pnps("fit", task / "train", "-o", tmp_path).is_rejected("not a detector")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_saving_again_keeps_permissions_and_the_users_own_files(detector_copy, task):
    (detector_copy / "notes.txt").write_text("mine")
    for path in detector_copy.iterdir():
        path.chmod(0o600)
    assert pnps("calibrate", detector_copy, task / "test").status == 0
    assert {path.stat().st_mode & 0o777 for path in detector_copy.glob("[dnt]*")} == {0o600}
    assert (detector_copy / "notes.txt").read_text() == "mine"


def test_adding_the_same_images_twice_equals_adding_them_once(detector_copy, task):
    """A rerun does that, after a kill that came just after the save."""
    states = []
    for _ in range(2):
        assert pnps("add", detector_copy, "white", task / "ood" / "white").status == 0
        states.append(json.loads(pnps("info", detector_copy, "--json").out) | {"history": None})
    assert states[0] == states[1] and states[0]["classes"]["white"] == 10


def test_fit_backs_up_an_edited_detector(detector_copy, task, tiny_siglip):
    def fit_and_list_backups():
        run = pnps("fit", task / "test", "-o", detector_copy, "--backbone", tiny_siglip)
        backups = list(detector_copy.parent.glob("detector.backup-*"))
        assert run.status == 0 and all(str(path) in run.err for path in backups)
        return backups

    assert not fit_and_list_backups()
    assert pnps("add", detector_copy, "white", task / "ood" / "white").status == 0
    expected = pnps("info", detector_copy, "--json")
    [backup] = fit_and_list_backups()
    assert pnps("info", backup, "--json") == expected != pnps("info", detector_copy, "--json")
    assert pnps("score", backup, task / "ood" / "white").rows[0]["label"] == "white"


def test_fit_and_add_work_without_file_locks(task, tiny_siglip, tmp_path, monkeypatch):
    def raise_no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", raise_no_locks)
    monkeypatch.setenv("PNPS_CACHE", str(tmp_path / "cache"))
    assert pnps("fit", task / "test", "-o", tmp_path / "d", "--backbone", tiny_siglip).status == 0
    assert pnps("add", tmp_path / "d", "white", task / "ood" / "white").status == 0
    assert json.loads(pnps("info", tmp_path / "d", "--json").out)["classes"]["white"] == 10
