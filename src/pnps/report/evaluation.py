"""The report of `pnps evaluate`, which adds ROC curves and the worst errors."""

from dataclasses import asdict
from itertools import chain

import numpy as np

from pnps.detector import Detector, Evaluation
from pnps.escaping import escape_surrogates
from pnps.metrics import compute_roc_curve
from pnps.report.document import PathLike, write_document
from pnps.report.rows import ResultTable
from pnps.results import Results

_PREVIEWS_PER_ERROR_TYPE, _CURVE_STEP_COUNT = 40, 500


def write_evaluation(
    detector: Detector,
    evaluation: Evaluation,
    path: PathLike,
    false_alarm_rate: float | None = None,
) -> None:
    """Write an evaluation as a page, atomically.

    Args:
        detector: The evaluated detector.
        evaluation: The result of `pnps.evaluate`.
        path: The HTML file.
        false_alarm_rate: The slider's initial rate, in place of the detector's own.
    """
    rate, table = detector.get_false_alarm_rate(false_alarm_rate), ResultTable(detector.classes)
    misclassified, sets = [], []
    for row, (result, truth) in enumerate(zip(evaluation.known, evaluation.truth, strict=True)):
        table.add_result(result, truth=truth)
        if truth not in (None, result.label):
            misclassified.append((-(result.confidence or 0), row))
    for set_index, (name, unknown) in enumerate(evaluation.unknown.items(), start=1):
        curve = _compute_curve(evaluation.known, unknown.results)
        sets.append({"name": escape_surrogates(name), "curve": curve} | asdict(unknown.metrics))
        for result in unknown.results:
            table.add_result(result, set_index)
    is_known = (ranking := table.rank_rows()) < len(evaluation.known)
    for result in evaluation.unreadable:
        table.add_result(result, -1)
    worst_ranks = (
        np.flatnonzero(~is_known)[::-1],
        np.flatnonzero(is_known),
        np.argsort(ranking)[[row for _, row in sorted(misclassified)]],
    )
    previewed = chain(*(ranks[:_PREVIEWS_PER_ERROR_TYPE].tolist() for ranks in worst_ranks))
    summary = {"sets": sets, "mean": asdict(evaluation.mean), "accuracy": evaluation.accuracy}
    known_count = len(evaluation.known)
    write_document(path, detector, rate, table, known_count, previewed, {"evaluation": summary})


def _compute_curve(known: Results, unknown: Results) -> list[list[float]]:
    """Return the ROC curve, without the points that are within a pixel of both neighbours."""
    scores = (np.array([result.ood_score for result in side]) for side in (known, unknown))
    points = np.column_stack(compute_roc_curve(*scores))
    is_step = np.diff(np.floor(_CURVE_STEP_COUNT * points.sum(1))) > 0
    return points[np.r_[True, is_step] | np.r_[is_step, True]].round(4).tolist()
