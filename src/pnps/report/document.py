"""The report of `score` and `discover`, which that of `evaluate` extends."""

import json
import os
import shlex
from collections.abc import Iterable
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from pnps.calibration import count_required_groups
from pnps.detector import Detector
from pnps.discovery import Discovery, discover_classes
from pnps.escaping import escape_surrogates
from pnps.images import LabelledImages
from pnps.pages import render_page
from pnps.report.previews import build_previews
from pnps.report.rows import ResultTable, encode_array
from pnps.results import Result, compute_drift_limit
from pnps.storage import open_atomically

type PathLike = str | os.PathLike[str]

MAX_PREVIEWS = 600
"""Each previewed image goes through the encoders again, since `score` stores no features."""
# Long paths reduce the previews' share, so that 100,000 rows stay under 20 MB.
_MAX_FILE_BYTES, _MIN_PREVIEW_BYTES, _MAX_PREVIEW_BYTES = 19_500_000, 2_000_000, 10_000_000
_RATES_PER_THOUSAND = (*range(1, 10), *range(10, 50, 5), *range(50, 200, 10), *range(200, 501, 50))
_SCRIPTS = [
    f"{x}.js" for x in ("rows", "csv", "charts", "gallery", "clusters", "evaluation", "report")
]


class ScoreReport:
    """Collects a detector's results one at a time, then writes them as a page.

    Args:
        detector: The detector that computed the results.
        false_alarm_rate: The slider's initial rate, in place of the detector's own.
        detector_path: The detector's directory, for the `pnps add` command on the page.
    """

    def __init__(
        self,
        detector: Detector,
        false_alarm_rate: float | None = None,
        *,
        detector_path: PathLike = "DETECTOR",
    ) -> None:
        self._detector, self._rate = detector, detector.get_false_alarm_rate(false_alarm_rate)
        self._table, self._detector_path = ResultTable(detector.classes), detector_path

    def add(self, result: Result) -> None:
        """Append the row of one image."""
        self._table.add_result(result)

    def write(self, path: PathLike, discovery: Discovery | None = None) -> None:
        """Write the page atomically. Thumbnails are read from the results' paths.

        Args:
            path: The HTML file.
            discovery: The clusters, if the rows are `discovery.results`. By default the flagged
                images with the highest scores are clustered.
        """
        detector, table = self._detector, self._table
        ranking = table.rank_rows()
        rows: Any = range(len(ranking))
        if discovery is None:
            limits = [
                detector.calibrator.get_threshold(self._rate, i)
                for i in range(len(detector.classes))
            ]
            is_flagged = np.array(table.scores, float) > np.array(limits)[table.labels]
            rows = [row for row in ranking[is_flagged[ranking]][:MAX_PREVIEWS] if table.paths[row]]
            images = LabelledImages([table.paths[row] for row in rows])
            discovery = discover_classes(detector, images, false_alarm_rate=self._rate)
        ranks, clusters = np.argsort(ranking), dict[str, list[int]]()
        for index, row in discovery.rows.items():
            if row.path:
                clusters.setdefault(row.label, []).append(int(ranks[rows[index]]))
        # Each cluster gets its first thumbnail before any gets its second.
        previewed = (x for x in chain(*zip_longest(*clusters.values())) if x is not None)
        extras = {
            "clusters": [{"name": x, "rows": encode_array(y, "<i4")} for x, y in clusters.items()],
            "command": escape_surrogates(format_add_command(self._detector_path)),
        }
        readable_count = int(np.isfinite(table.scores).sum())
        write_document(path, detector, self._rate, table, readable_count, previewed, extras)


def format_add_command(detector_path: PathLike, *label_paths: PathLike) -> str:
    """Return the `pnps add --labels` command, quoted for a POSIX shell."""
    paths = [os.fspath(path) for path in (detector_path, *label_paths)]
    directory, *labels = (f"./{x}" if x.startswith("-") else x for x in paths)
    return shlex.join(["pnps", "add", directory, "--labels", *labels])


def write_document(
    path: PathLike,
    detector: Detector,
    rate: float,
    table: ResultTable,
    drift_image_count: int,
    previewed_ranks: Iterable[int],
    extras: dict[str, Any],
) -> None:
    """Write the page, which identifies a row by its rank. `extras` are added to its data."""
    rates = sorted({rate, *(count / 1000 for count in _RATES_PER_THOUSAND)})
    data = extras | {
        "classes": list(map(escape_surrogates, detector.classes)),
        "rate": rate,
        "stops": [_build_slider_stop(detector, x, drift_image_count) for x in rates],
        "group_count": detector.calibration_group_count,
        "calibration": encode_array(detector.calibrator.scores, "<f4"),
        "rows": table.encode_columns(detector.calibrator, rates[-1]),
    }
    max_bytes = _MAX_FILE_BYTES - len(json.dumps(data))
    max_bytes = min(max(max_bytes, _MIN_PREVIEW_BYTES), _MAX_PREVIEW_BYTES)
    ranking = table.rank_rows()
    ranks = dict.fromkeys(chain(previewed_ranks, range(len(ranking))[:MAX_PREVIEWS]))
    paths = {x: file for x in islice(ranks, MAX_PREVIEWS) if (file := table.paths[ranking[x]])}
    data |= build_previews(detector, paths, rate, max_bytes)
    page = render_page("pnps.report", "report", _SCRIPTS, data=data, detector=detector)
    with open_atomically(Path(path)) as stream:
        stream.write(page.encode())


def _build_slider_stop(detector: Detector, rate: float, image_count: int) -> dict[str, Any]:
    """Return the calibrator's rule at `rate`, and that of each class whose rule differs."""
    calibrator = detector.calibrator

    def build_rule(label: int | None) -> dict[str, Any]:
        return {
            "threshold": calibrator.get_threshold(rate, label),
            "is_guaranteed": calibrator.guarantees_rate(rate, label),
            "has_class_p_values": calibrator.get_reference(rate, label) is not calibrator,
        }

    labels = (
        range(len(detector.classes)) if calibrator.class_conditional else calibrator.class_rates
    )
    return build_rule(None) | {
        "rate": rate,
        "class_rules": {label: build_rule(label) for label in labels},
        "required_group_count": count_required_groups(rate),
        "drift_limit": compute_drift_limit(image_count, detector.calibration_group_count, rate),
    }
