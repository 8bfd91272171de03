"""Tasks from OpenOOD's `path label` lists."""

import json

import pytest

from pnps.benchmark.task import read_task
from pnps.errors import PnpsError

CLASSES = ("red_disc", "blue_bar", "green_square")


@pytest.fixture
def task_file(task, tmp_path):
    for split in "train", "test":
        lines = [
            f"{path.relative_to(task)} {CLASSES.index(path.parent.name)}\r\n"
            for path in sorted(task.glob(f"{split}/*/*"))
        ]
        (tmp_path / f"{split}.txt").write_text("".join(lines), "utf-8-sig")
    (tmp_path / "a.txt").write_text("".join(f"ood/white/{i:03}.png -1\n" for i in range(4)))
    layout = {"root": str(task), "train": "train.txt", "test": "test.txt", "near": {"a": "a.txt"}}
    layout["far"] = {name: str(task / "ood" / name) for name in ("white", "yellow")}
    (tmp_path / "lists.yaml").write_text(json.dumps(layout))
    return tmp_path / "lists.yaml"


def test_lists_match_directories_and_have_near_and_far_means(task_file, run_benchmark):
    options = "--methods", "clipn", "--json"
    expected = {row["set"]: row for row in json.loads(run_benchmark(*options).out)}
    rows = {row["set"]: row for row in json.loads(run_benchmark(*options, task=task_file).out)}
    assert list(rows) == ["a", "white", "yellow", "near-OOD", "far-OOD", "mean"]
    for key in "auroc", "fpr95", "accuracy":
        assert rows["far-OOD"][key] == pytest.approx(expected["mean"][key])
        assert rows["near-OOD"][key] == rows["a"][key]
        assert rows["mean"][key] == pytest.approx((rows["a"][key] + 2 * rows["far-OOD"][key]) / 3)


def test_class_names_come_from_the_directories_or_a_file(task_file):
    assert read_task(task_file).train.classes == CLASSES
    task_file.with_name("names.txt").write_text("x\ny\nz\n")
    task_file.write_text(json.dumps(json.loads(task_file.read_text()) | {"classes": "names.txt"}))
    test = read_task(task_file).test
    assert "blue_bar" in test.paths[0] and test.classes[test.labels[0]] == "y"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("test.txt", "a.png 7", "label 7"),
        ("train.txt", "a.png 0\nb.png -1", "label -1"),
        ("a.txt", "a.png 0\nb.png", "line 2"),
        ("lists.yaml", "train: train.txt", "test Field required"),
        ("lists.yaml", "train: train.txt\ntest: test.txt", "1 OOD set"),
        ("lists.yaml", "[", "not a task file"),
    ],
)
def test_invalid_file_is_rejected(task_file, name, text, message):
    task_file.with_name(name).write_text(text)
    with pytest.raises(PnpsError, match=message):
        read_task(task_file)
