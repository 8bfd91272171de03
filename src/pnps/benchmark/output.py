"""The files of a benchmark: its tables, its resolved settings and each image's score."""

import json
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from itertools import zip_longest
from pathlib import Path
from typing import Any

from pnps.benchmark.rows import DIFFERENCE, METRIC_NAMES, Row
from pnps.benchmark.runs import Outcome, Run
from pnps.benchmark.tables import build_tables, format_latex, format_markdown
from pnps.encoders import compute_digest
from pnps.escaping import escape_surrogates
from pnps.results.writers import format_csv_cell
from pnps.storage import open_atomically

_COLUMNS = ("task", "method", "study", "variant", "set", *METRIC_NAMES, DIFFERENCE)


def write_results(directory: Path, rows: Sequence[Row], outcomes: Sequence[Outcome]) -> None:
    """Write every file but the figures."""
    tables = list(build_tables(rows))
    spreads = {f"{key}_std": key for key in (*METRIC_NAMES, DIFFERENCE)}
    means = (row | {x: row["spread"].get(key) for x, key in spreads.items()} for row in rows)
    seeds = (
        row | {key: values[index] for key, values in row["per_seed"].items()}
        for row in rows
        for index in range(row["seeds"])
    )
    files: dict[str, Iterable[str]] = {
        "results.json": [json.dumps(rows, indent=1)],
        "results.md": map(format_markdown, tables),
        "results.tex": map(format_latex, tables),
        "results.csv": _format_csv(means, [*_COLUMNS, *spreads, "seeds", "processor_seconds"]),
        "seeds.csv": _format_csv(seeds, [*_COLUMNS, "seed"]),
        "settings.jsonl": (json.dumps(_get_settings(outcome.run)) for outcome in outcomes),
        "scores.jsonl": (json.dumps(x) for outcome in outcomes for x in _iterate_scores(outcome)),
    }
    for name, lines in files.items():
        with open_atomically(directory / name) as file:
            file.writelines(f"{escape_surrogates(line)}\n".encode() for line in lines)


def _format_csv(rows: Iterable[Row], columns: list[str]) -> Iterator[str]:
    yield ",".join(columns)
    for row in rows:
        yield ",".join(format_csv_cell(column, row.get(column)) for column in columns)


def _get_settings(run: Run) -> dict[str, Any]:
    encoder: Any = run.extractor.encoders["backbone"]
    (method, options, *_), hashes = run.entry, (run.training.data_hash, run.testing.data_hash)
    return {
        **run.identity,
        "seed": run.seed,
        "data_hash": compute_digest(*hashes, str(run.true_labels)).hex(),
        "backbone": encoder.config["checkpoint"],
        "precision": encoder.get_engine(run.extractor.device),
        "grid": encoder.config.get("grid"),
        "device": run.extractor.device,
        "revision": method.revision,
        **{package: version(package) for package in ("pnps", "torch")},
        **options.model_dump(mode="json", include={*method.option_names, "shots"}),
    }


def _iterate_scores(outcome: Outcome) -> Iterator[dict[str, Any]]:
    run, classes, images = outcome.run, outcome.run.task.train.classes, outcome.run.testing.images
    columns = images.labels, run.true_labels, outcome.labels.tolist(), outcome.scores.tolist()
    for path, set_index, truth, label, score in zip_longest(images.paths, *columns):
        yield run.identity | {
            "seed": run.seed,
            "set": images.classes[set_index],
            "path": path,
            "truth": None if truth is None else classes[truth],
            "label": classes[label],
            "ood_score": score,
        }
