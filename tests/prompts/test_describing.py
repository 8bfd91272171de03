"""Phase 1 without an LLM, on synthetic embeddings with known results."""

import subprocess
import sys
from functools import partial

import pytest
import torch

from pnps.errors import PnpsError
from pnps.prompts import (
    ClassDescription,
    Descriptions,
    PromptSettings,
    build_attribute_prompts,
    build_negative_prompt,
    build_plain_prompts,
    build_positive_prompts,
    describe_classes,
    encode_prompts,
    grouping,
    read_descriptions,
    write_descriptions,
)
from pnps.prompts.attributes import load_attributes
from tests.prompts.fakes import FakeEncoder

SETTINGS = PromptSettings()


def make_descriptions(*classes: dict, **fields) -> Descriptions:
    return Descriptions(classes=[ClassDescription(**entry) for entry in classes], **fields)


def get_partition(descriptions: Descriptions) -> set[frozenset[str]]:
    classes = descriptions.classes
    return {frozenset(c.name for c in classes if c.group == entry.group) for entry in classes}


def test_the_papers_example_prompts():
    carnivores = make_descriptions(
        {"name": "T", "words": "tiger", "features": ["striped fur"]},
        {"name": "W", "words": "wolf", "features": ["a long muzzle"]},
    )
    assert build_plain_prompts(carnivores) == ["a photo of a tiger", "a photo of a wolf"]
    assert build_positive_prompts(carnivores)[0] == ["a photo of a tiger, which has striped fur"]
    assert (
        build_negative_prompt(carnivores, 1, 0, 0) == "a photo of a wolf, which has no striped fur"
    )
    assert (
        build_negative_prompt(carnivores, 0, 1, 0) == "a photo of a tiger, which has no long muzzle"
    )


@pytest.mark.parametrize("source", ["names", "images"])
def test_each_class_selects_its_distinguishing_attribute(source):
    encode = FakeEncoder(dimension=256)
    vector = dict(zip(load_attributes(), encode(build_attribute_prompts()), strict=True))
    # "whiskers" is the nearest attribute of both, but does not distinguish them.
    embeddings = 1.2 * vector["whiskers"] + torch.stack([vector["striped fur"], vector["a mane"]])
    if source == "names":
        encode.embeddings |= {
            "a photo of a tiger": embeddings[0],
            "a photo of a lion": embeddings[1],
        }
        result = describe_classes(["tiger", "lion"], encode, PromptSettings(features=1))
    else:
        result = describe_classes(
            ["01", "02"], encode, PromptSettings(features=1), class_means=embeddings
        )
    assert [entry.features for entry in result.classes] == [("striped fur",), ("a mane",)]
    assert result.source == "built-in attributes"


@pytest.mark.parametrize("source", ["names", "images"])
def test_clustering_recovers_groups_of_unequal_size(source):
    encode = FakeEncoder()
    kinds = "abcabababa"
    embeddings = torch.stack(
        [3 * encode.encode_text(x) + encode.encode_text(f"{x}{i}") for i, x in enumerate(kinds)]
    )
    if source == "names":
        names, means = [f"kind {i}" for i in range(10)], None
        encode.embeddings |= {
            f"a photo of a {name}": v for name, v in zip(names, embeddings, strict=True)
        }
    else:
        names, means = (
            [str(i) for i in range(10)],
            embeddings + 9 * encode.encode_text("the modality gap"),
        )
    result = describe_classes(names, encode, PromptSettings(group_size=4), class_means=means)
    expected = [{name for name, x in zip(names, kinds, strict=True) if x == y} for y in "abc"]
    actual = get_partition(result)
    assert expected[1] in actual and expected[2] in actual
    assert all(len(group) <= 4 and any(group <= kind for kind in expected) for group in actual)


def test_large_sets_are_bisected_before_clustering(monkeypatch):
    monkeypatch.setattr(grouping, "_MAX_WARD_SIZE", 4)
    line = torch.tensor([[0.0], [30], [10], [20], [1], [31], [11], [21]])
    assert grouping.cluster_rows(line, range(8), 2) == [[0, 4], [1, 5], [2, 6], [3, 7]]


@pytest.mark.parametrize(
    "names",
    [["cat"], ["cat", "dog"], ["crane"] * 20, [f"n{i:08}" for i in range(1000)]],
    ids=["one", "two", "repeated", "a thousand without words"],
)
def test_every_class_gets_distinct_prompts(names):
    result = describe_classes(names, FakeEncoder(), SETTINGS)
    assert [entry.name for entry in result.classes] == names
    positives = [prompt for prompts in build_positive_prompts(result) for prompt in prompts]
    in_groups = {(entry.group, feature) for entry in result.classes for feature in entry.features}
    assert len(set(positives)) == len(in_groups) == 3 * len(names)
    assert not any(character.isdigit() for character in "".join(positives))
    assert describe_classes(names, FakeEncoder(), SETTINGS) == result


def test_a_group_too_large_for_the_attribute_list_still_gets_features():
    given = make_descriptions(*({"name": f"part {i}", "group": "parts"} for i in range(200)))
    result = describe_classes(
        [entry.name for entry in given.classes], FakeEncoder(), SETTINGS, given=given
    )
    assert {len(set(entry.features)) for entry in result.classes} == {3}
    assert {f for entry in result.classes for f in entry.features} == set(load_attributes())


def test_only_the_class_names_and_the_fixed_texts_are_encoded():
    encode = FakeEncoder()
    result = describe_classes(["cat", "dog"], encode, SETTINGS)
    assert encode.calls == [["a photo of a cat", "a photo of a dog"], build_attribute_prompts()]
    assert describe_classes(["cat", "dog"], encode, SETTINGS, given=result) == result
    assert len(encode.calls) == 2


def test_given_fields_are_kept_and_empty_ones_filled(caplog):
    given = make_descriptions(
        {"name": "crane", "words": "crane bird", "features": ["a", "b", "c", "d"]},
        {"name": "caf\u00e9", "group": "places", "features": ["tables"]},
        {"name": "crane", "words": "tower crane"},
        source="me",
    )
    result = describe_classes(
        ["cafe\u0301", "crane", "new", "crane"], FakeEncoder(), SETTINGS, given=given
    )
    cafe, bird, new, tower = result.classes
    assert (cafe.name, cafe.group, cafe.features[0]) == ("cafe\u0301", "places", "tables")
    assert (bird.words, new.words, tower.words) == ("crane bird", "new", "tower crane")
    assert bird.features == ("a", "b", "c") and "Set `features` to 4" in caplog.text
    assert all(entry.group and len(entry.features) == 3 for entry in result.classes)
    assert result.source == "me; built-in attributes"


def test_added_class_joins_its_nearest_group_and_changes_no_other():
    encode = FakeEncoder()
    encode.embeddings["a photo of a lynx"] = encode.encode_text(
        "a photo of a cat"
    ) + 0.3 * encode.encode_text("wild")
    given = make_descriptions(
        {"name": "bus", "group": "vehicles"},
        {"name": "cat", "group": "animals"},
        lookalikes=["Lynx", "tram"],
    )
    old = describe_classes(["bus", "cat"], encode, SETTINGS, given=given)
    new = describe_classes(["bus", "cat", "lynx"], encode, SETTINGS, given=old)
    assert new.classes[:2] == old.classes
    assert new.classes[2].group == "animals"
    assert not set(new.classes[2].features) & set(old.classes[1].features)
    assert new.lookalikes == ("tram",)


@pytest.mark.parametrize(
    ("listed", "cause"),
    [(["Maple tre"], "'Maple tre'.*nearest is 'maple_tree'"), (["oak", "oak"], "more often")],
)
def test_a_given_class_that_is_not_in_the_data_is_rejected(listed, cause):
    given = make_descriptions(*({"name": name} for name in listed))
    with pytest.raises(PnpsError, match=cause):
        describe_classes(["oak", "maple_tree"], FakeEncoder(), SETTINGS, given=given)


@pytest.mark.parametrize(
    ("siblings", "expected"),
    [
        (None, [(0, 2), (0, 3), (2, 0), (2, 3), (3, 0), (3, 2)]),
        (1, [(0, 2), (2, 0), (2, 3), (3, 2)]),
        (0, []),
    ],
)
def test_encoded_prompts_match_their_strings(siblings, expected):
    groups = {"ant": "x", "bus": "alone", "cow": "x", "doe": "X"}
    descriptions = make_descriptions(
        *(
            {"name": n, "words": n, "group": g, "features": [n * 2, n * 3]}
            for n, g in groups.items()
        )
    )
    encode = FakeEncoder()
    # The ant and the doe are both nearest to the cow, and the cow is nearest to the doe.
    cow = encode.encode_text("a photo of a cow")
    encode.embeddings["a photo of a ant"] = cow + 0.8 * encode.encode_text("six legs")
    encode.embeddings["a photo of a doe"] = cow + 0.1 * encode.encode_text("slim")
    prompts = encode_prompts(descriptions, encode, PromptSettings(features=2, siblings=siblings))
    assert [tuple(pair) for pair in prompts.pairs.tolist()] == expected
    assert prompts.pairs.shape == (len(expected), 2)
    assert prompts.negative.shape == (len(expected), 2, 64)
    names = list(groups)
    for c, name in enumerate(names):
        assert torch.allclose(prompts.plain[c], encode.encode_text(f"a photo of a {name}"))
        text = f"a photo of a {name}, which has {name * 3}"
        assert torch.allclose(prompts.positive[c, 1], encode.encode_text(text))
    for p, (a, b) in enumerate(expected):
        text = f"a photo of a {names[a]}, which has no {names[b] * 2}"
        assert torch.allclose(prompts.negative[p, 0], encode.encode_text(text))


@pytest.mark.parametrize(
    ("names", "expected_counts"),
    [(["shoe"], [0]), (["good", "Not_OK"], [0, 0]), (["normal", "crack", "007"], [0, 3, 3])],
)
def test_meaningless_features_are_optional(names, expected_counts, tmp_path):
    describe = partial(describe_classes, names, FakeEncoder(), SETTINGS)
    result = describe(require_features=False)
    assert [len(entry.features) for entry in result.classes] == expected_counts
    assert bool(result.source) == any(expected_counts)
    write_descriptions(result, tmp_path / "classes.yaml")
    loaded = read_descriptions(tmp_path / "classes.yaml")
    assert describe(given=loaded, require_features=False) == loaded == result
    assert {len(entry.features) for entry in describe(given=loaded).classes} == {3}


def test_non_visual_class_keeps_given_features_and_uses_given_words():
    given = make_descriptions(
        {"name": "good", "features": ["a seal"]}, {"name": "ok", "words": "bottle"}
    )
    result = describe_classes(
        ["good", "ok"], FakeEncoder(), SETTINGS, given=given, require_features=False
    )
    assert result.classes[0].features == ("a seal",) and len(result.classes[1].features) == 3


def test_importing_the_package_imports_no_slow_library():
    code = "import sys, pnps.prompts; print({'openai', 'scipy', 'sklearn'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
