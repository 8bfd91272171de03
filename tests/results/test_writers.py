import csv
import io
import json
import os
import tracemalloc

import numpy as np
import pytest
from pyarrow import parquet

from pnps.images.rows import unescape_formula
from pnps.results import Result
from pnps.results.writers import convert_to_table, write_csv, write_results

HEADER = "path,label,confidence,unknown,ood_score,p_value,error"
RESULTS = [
    Result("a.png", "007", float(np.float32(0.9)), False, -1.5, 0.05),
    Result("b.png", "no", 1.0, True, 2.0, None),
    Result("c.png", error="not an image"),
]
ROWS = [
    dict(zip(HEADER.split(","), cells, strict=True))
    for cells in [
        ("a.png", "007", 0.9, False, -1.5, 0.05, None),
        ("b.png", "no", 1.0, True, 2.0, None, None),
        ("c.png", None, None, None, None, None, "not an image"),
    ]
]


class Terminal(io.BytesIO):
    def isatty(self):
        return True


def format_csv(results, file=None):
    file = file or io.BytesIO()
    write_csv(results, file)
    return file.getvalue().decode()


def round_trip_csv(results):
    return list(csv.DictReader(io.StringIO(format_csv(results), newline="")))


def test_csv_matches_documented_format():
    assert format_csv(RESULTS).splitlines() == [
        HEADER,
        "a.png,007,0.9,false,-1.5,0.05,",
        "b.png,no,1.0,true,2.0,,",
        "c.png,,,,,,not an image",
    ]


def test_jsonl_and_parquet_have_typed_cells(tmp_path):
    write_results(RESULTS, tmp_path / "out.jsonl")
    write_results(RESULTS, tmp_path / "out.PARQUET")
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == ROWS
    assert parquet.read_table(tmp_path / "out.PARQUET").to_pylist() == ROWS
    assert convert_to_table(RESULTS[2:]).schema == convert_to_table(RESULTS).schema


def test_scores_round_trip_as_float32():
    generator = np.random.default_rng(0)
    scores = (generator.normal(size=500) * 10 ** generator.uniform(-20, 20, 500)).astype(np.float32)
    cells = [row["ood_score"] for row in round_trip_csv(Result(ood_score=float(s)) for s in scores)]
    assert (np.array(cells, dtype=np.float32) == scores).all()


@pytest.mark.parametrize("name", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "＝1"])
def test_formulas_are_escaped(name):
    [row] = round_trip_csv([Result(name, name, error=name)])
    assert (row["path"], row["label"], row["error"]) == (f"./{name}", f"'{name}", f"'{name}")


@pytest.mark.parametrize("name", ["-1", "+0.5", "-", "a=b", 'a,"b"', "a\nb", "a\rb", "猫", "\x1b"])
def test_other_names_are_unchanged(name):
    [row] = round_trip_csv([Result(name, name)])
    assert row["path"] == row["label"] == name


def test_label_escaping_is_reversible():
    labels = ["+ve", "'+ve", "''+ve", "'tis", "'-1"]
    cells = [row["label"] for row in round_trip_csv(Result(label=label) for label in labels)]
    assert cells == ["'+ve", "''+ve", "'''+ve", "'tis", "''-1"]
    assert list(map(unescape_formula, cells)) == labels


def test_semicolon_in_path_is_quoted():
    line = format_csv([Result("a;=1+1;.png")]).splitlines()[1]
    assert len(next(csv.reader([line], delimiter=";"))) == 1


def test_control_characters_are_escaped_in_terminal():
    name = "a\x1b[2J\x9b\r\n\u202e.png"
    row = format_csv([Result(name)], Terminal()).split("\n")[1]
    assert row == r"a\x1b[2J\u009b\x0d\x0a\u202e.png,,,true,,,"


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_non_utf8_name_is_escaped(tmp_path, suffix):
    path = tmp_path / f"out.{suffix}"
    write_results([Result(os.fsdecode(b"caf\xe9.png"))], path)
    read = {
        "csv": lambda: next(csv.DictReader(path.read_text("utf-8").splitlines())),
        "jsonl": lambda: json.loads(path.read_text("utf-8")),
        "parquet": lambda: parquet.read_table(path).to_pylist()[0],
    }
    assert read[suffix]()["path"] == r"caf\xe9.png"


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_memory_is_constant(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("pnps.results.writers._ROW_GROUP_SIZE", 50)
    path = tmp_path / f"out.{suffix}"
    write_results(RESULTS, path)
    tracemalloc.start()
    try:
        write_results((Result(f"{i:02000}") for i in range(2_000)), path)  # 4 MB of names
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
    if suffix == "parquet":
        assert [int(p.as_py()) for p in parquet.read_table(path)["path"]] == list(range(2_000))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_interrupted_write_keeps_existing_file(tmp_path, suffix):
    def raise_interrupt():
        yield from RESULTS
        raise KeyboardInterrupt

    path = tmp_path / f"out.{suffix}"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_results(raise_interrupt(), path)
    assert [p.read_text() for p in tmp_path.iterdir()] == ["old"]
