"""The inputs that `cases/make_cases.py`, beside the benchmark data, writes."""

import json
import runpy
import shutil
import sys
import unicodedata
from pathlib import Path

import pytest
import tifffile
from PIL import Image, ImageSequence

from pnps import Detector
from tests.cli.running import pnps

CLASS_COUNTS = {"dress": 10, "pants": 10, "shoes": 10}
TABLES = ["metadata.jsonl", "_classes.csv", "ids.csv", "list.txt", "label_studio.csv"]


@pytest.fixture(scope="module")
def cases(data, tmp_path_factory):
    script, directory = data.parent / "cases" / "make_cases.py", tmp_path_factory.mktemp("cases")
    if not script.is_file():
        pytest.skip(f"{script} is absent")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [str(script), str(directory)])
        runpy.run_path(str(script))
    return directory


@pytest.fixture
def run_fit(cases, tiny_siglip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["-o", "detector", "--no-fine-tune", "--backbone", tiny_siglip]
    return lambda path: pnps("fit", cases / path, *options)


def read_class_counts():
    return json.loads(pnps("info", "detector", "--json").out)["classes"]


def score_column(path, column):
    return [row[column] for row in pnps("score", "detector", path).rows]


@pytest.mark.parametrize("path", ["hub", *(f"tables/{name}" for name in TABLES)])
def test_label_file_gives_three_classes(path, run_fit):
    assert run_fit(path).status == 0 and read_class_counts() == CLASS_COUNTS


def test_integer_and_float_labels_are_one_class(run_fit):
    assert run_fit("tables/floats.csv").status == 0
    assert read_class_counts() == dict.fromkeys("012", 10)


def test_only_the_training_split_is_fitted(run_fit):
    assert "only the 15 rows" in run_fit("tables/split.csv").err
    assert read_class_counts() == dict.fromkeys(CLASS_COUNTS, 5)


@pytest.mark.parametrize(
    ("path", "fragments"),
    [
        ("splits", ["pnps fit", "train_images"]),
        ("mvtec", ["pnps fit", "train"]),
        ("yolo", ["YOLO"]),
        ("tables/multi_label.csv", ["lines 2, 3, 4"]),
        ("archive/train.zip", ["npack"]),
    ],
)
def test_unusable_input_is_an_error(path, fragments, run_fit):
    assert run_fit(path).is_rejected(*fragments) and not Path("detector").exists()


def test_nested_directories_are_merged_with_a_warning(run_fit):
    warning = run_fit("nested").err
    assert read_class_counts() == {"footwear": 10, "garments": 20}
    assert "dress" in warning and "pants" in warning


def test_decomposed_names_match_composed_ones(run_fit, cases, data):
    run_fit("accents")
    counts = read_class_counts()
    assert (
        pnps("add", "detector", "dréss", max((data / "clothing/train/dress").iterdir())).status == 0
    )
    assert read_class_counts() == counts | {min(counts): 11}
    rows = [f"{path},{path.parent.name}" for path in cases.glob("accents/*/*")]
    text = unicodedata.normalize("NFC", "\n".join(["path,label", *rows]))
    Path("table.csv").write_text(text, "utf-8")
    assert run_fit(Path("table.csv").absolute()).status == 0
    assert list(read_class_counts().values()) == [10] * 3


def test_no_data_pixel_changes_no_label(run_fit, cases, tmp_path):
    clean = shutil.copytree(cases / "no-data", tmp_path / "clean")
    pixels = tifffile.imread(path := min(clean.glob("dress/*")))
    assert pixels[0, 0] == -9999
    pixels[0, 0] = pixels[0, 1]
    tifffile.imwrite(path, pixels)
    assert run_fit("no-data").status == 0
    actual = score_column(cases / "no-data", "label")
    run_fit(clean)
    assert actual == score_column(clean, "label") and set(actual) == set(CLASS_COUNTS)


def test_tiff_layouts_give_the_same_results(run_fit, cases):
    run_fit("hub")
    originals = sorted(cases.glob("nested/*/*/*"), key=lambda path: path.parts[-2:])
    expected = [row["label"] for row in pnps("score", "detector", *originals).rows]
    assert score_column(cases / "imagej", "label") == expected
    rgb_score, rgbn_score = score_column(cases / "infrared", "ood_score")
    assert rgb_score == rgbn_score != ""

    detector = Detector.load("detector")
    with Image.open(sequence := cases / "frames" / "sequence.tif") as image:
        frames = [frame.copy() for frame in ImageSequence.Iterator(image)]
        results = detector.predict(ImageSequence.Iterator(image))
    assert results == detector.predict(frames) and len({x.ood_score for x in results}) == 6
    run = pnps("score", "detector", sequence)
    assert "6 frames" in run.out + run.err
