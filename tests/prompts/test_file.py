import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pnps.errors import PnpsError
from pnps.prompts import (
    ClassDescription,
    Descriptions,
    PromptSettings,
    describe_classes,
    read_descriptions,
    write_descriptions,
)
from pnps.prompts.llm.replies import validate_features
from tests.cli.running import pnps
from tests.prompts.fakes import FakeEncoder

ROOT = Path(__file__).parents[2]
EDITED = """\
format: 1
classes:
- name: no
  group: 1.10
  features: [null, 007]
- name: NA
  words:
- name: 007
- name: NA  # the second one
  features:
  - striped fur
lookalikes: [yes]
"""
EXPECTED = Descriptions(
    classes=[
        ClassDescription(name="no", group="1.10", features=["null", "007"]),
        ClassDescription(name="NA"),
        ClassDescription(name="007"),
        ClassDescription(name="NA", features=["striped fur"]),
    ],
    lookalikes=["yes"],
)


@pytest.fixture
def parse_text(tmp_path):
    def parse_text(text: str) -> Descriptions:
        (tmp_path / "d.yaml").write_bytes(text.encode())
        return read_descriptions(tmp_path / "d.yaml")

    return parse_text


@pytest.mark.parametrize(
    "text",
    [
        EDITED,
        "\ufeff" + EDITED,
        EDITED.replace("\n", "\r\n"),
        EDITED.replace("\n", "  \n\n"),
        EDITED.replace("\n", "\t\n"),
        EDITED.replace(": ", ":\xa0").replace("- ", "-\xa0").replace("\n  ", "\n\xa0\xa0"),
        EDITED.replace("name:", "Name:").replace("classes:", "CLASSES:"),
        EDITED.replace("format: 1", "---\n# My classes"),
        EDITED.replace("- striped fur", "- striped   fur\n  -\n  - striped fur"),
    ],
)
def test_editor_variants_parse_equally(text, parse_text):
    assert parse_text(text) == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nothing\n", "is empty"),
        ("format: 1\n", "no classes"),
        ("cat\ndog\n", "line 1: expected `key: value`"),
        ("format: 2\ncolours: []\n", "line 1: format 2 is newer.*Upgrade"),
        ("format: one\n", "not a format"),
        ("classes:\n- name: a\n  name: b\n", "line 3: 'name' appears twice"),
        ("classes:\n- name: a\n  feature:\n  - x\n", "line 3: unknown key.*mean 'features'"),
        ("classes:\n- words: a\n", "line 2: this class has no name"),
        ("classes:\n- name: a\n  features: fur, claws\n", "line 3: expected a list"),
        ("classes:\n- name: a\n  features:\n  - colour: red\n", "line 4: expected text"),
        ("classes:\n- name: a\n  features:\n  - fur\n    - claws\n", "line 4: .*indent"),
        ("classes:\n- &a {name: a}\n- *a\n", "line 3: .*alias"),
        ("classes:\n\t- name: a\n", "line 2: not valid YAML"),
        ("classes: \x1b", "not YAML text"),
        ("[" * 600, "not YAML text"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_files_raise_one_line_errors(text, cause, parse_text):
    with pytest.raises(PnpsError, match=cause) as error_info:
        parse_text(text)
    assert "\n" not in str(error_info.value)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.text(min_size=1).filter(str.strip) | st.sampled_from(["no", "~", "007", "a: b", "#1"]))
def test_any_name_round_trips_through_yaml_and_json(tmp_path_factory, name):
    entry = ClassDescription(name=name, words="on", group="1e3", features=["0x1f", "- x", "a - b"])
    original = Descriptions(classes=[entry, entry], lookalikes=["null"], source="me: 2")
    path = tmp_path_factory.getbasetemp() / "round.yaml"
    write_descriptions(original, path)
    assert read_descriptions(path) == original
    assert Descriptions.model_validate_json(original.model_dump_json()) == original


def test_unwritable_path_raises_pnps_error(tmp_path):
    with pytest.raises(PnpsError, match="Cannot write"):
        write_descriptions(EXPECTED, tmp_path)


@pytest.mark.parametrize("task", ["cifar100", "grocery", "clothing"])
def test_the_benchmark_files_are_complete_and_pass_reply_validation(task):
    descriptions = read_descriptions(ROOT / "benchmarks" / "descriptions" / f"{task}.yaml")
    names = [entry.name for entry in descriptions.classes]
    assert descriptions.source.startswith("model-written")
    assert (
        describe_classes(names, FakeEncoder(), PromptSettings(), given=descriptions) == descriptions
    )
    sizes = Counter(entry.group for entry in descriptions.classes)
    assert task != "cifar100" or list(sizes.values()) == [5] * 20
    for group in sizes:
        members = {i: c for i, c in enumerate(descriptions.classes) if c.group == group}
        reply = [SimpleNamespace(id=i, features=c.features) for i, c in members.items()]
        empty = {i: c.replace(features=()) for i, c in members.items()}
        assert validate_features(reply, empty, 3, []) == [c.features for c in members.values()]

    train = Path(os.environ.get("PNPS_DATA", ROOT.parent / "shared" / "data")) / task / "train"
    if not train.is_dir():
        pytest.skip(f"{train} is absent: set PNPS_DATA to check the class names too")
    assert sorted(names) == sorted(directory.name for directory in train.iterdir())


def test_describe_backs_up_each_edited_output(tiny_siglip, tmp_path):
    output = tmp_path / "classes.yaml"
    arguments = "describe", "--classes", "cat,dog", "--backbone", tiny_siglip, "-o", output
    for _ in range(2):
        assert pnps(*arguments).status == 0
    assert list(tmp_path.iterdir()) == [output]
    generated = output.read_text()
    for number in (1, 2):
        output.write_text(f"{generated}# edit {number}\n")
        assert f"classes.backup-{number}.yaml" in pnps(*arguments).err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "classes.yaml": generated,
        "classes.backup-1.yaml": f"{generated}# edit 1\n",
        "classes.backup-2.yaml": f"{generated}# edit 2\n",
    }
