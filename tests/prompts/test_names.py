import pytest

from pnps.prompts import clean_name
from pnps.prompts.names import is_non_visual_name


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("n01440764_tench", "tench"),
        ("n02085620-Chihuahua", "chihuahua"),
        ("001.Black_footed_Albatross", "black footed albatross"),
        ("3_cat", "cat"),
        ("7 - dog", "dog"),
        ("01 cat", "cat"),
        ("maple_tree", "maple tree"),
        ("GrannySmith", "granny smith"),
        ("CDPlayer", "cd player"),
        ("iPod", "ipod"),
        ("SUVs", "suvs"),
        ("Tomato___Late_blight", "tomato late blight"),
        ("jack-o'-lantern", "jack o lantern"),
        ("potter’s_wheel", "potter's wheel"),
        ("3-toed sloth", "3 toed sloth"),
        ("7 Up", "7 up"),
        ("Boeing_747", "boeing 747"),
        ("cafe\u0301", "café"),
        ("बिल्ली", "बिल्ली"),
        ("猫", "猫"),
        ("no", "no"),
        ("NA", "na"),
        ("C", "c"),
        ("n01440764", ""),
        ("007", ""),
        ("3.14", ""),
        ("class_12", ""),
        ("c0", ""),
        ("__", ""),
    ],
)
def test_clean_name(name, words):
    assert clean_name(name) == words


def test_non_visual_names_contain_only_status_words():
    assert all(map(is_non_visual_name, ["good", "OK", "not_ok", "defect-free", "pass 2", "NG"]))
    assert not any(map(is_non_visual_name, ["good apple", "okra", "mountain pass", "train"]))
