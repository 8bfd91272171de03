"""Results as compact columns, and their encoding for the page."""

import base64
import math
import zlib
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from pnps.calibration import ConformalCalibrator
from pnps.escaping import escape_surrogates
from pnps.results import Result


class TextColumn:
    """Stores strings in one buffer, since a list would take 60 more bytes for each."""

    def __init__(self) -> None:
        self._bytes, self._ends = bytearray(), array("Q", [0])

    def __getitem__(self, index: int) -> str:
        return self._bytes[self._ends[index] : self._ends[index + 1]].decode(errors="surrogatepass")

    def append(self, text: str) -> None:
        self._bytes += text.encode(errors="surrogatepass")
        self._ends.append(len(self._bytes))

    def encode_rows(self, order: np.ndarray) -> dict[str, str]:
        text, lengths = bytearray(), array("I")
        for index in order:
            text += (encoded := escape_surrogates(self[index]).encode())
            lengths.append(len(encoded))
        return {"text": encode_array(text, "u1"), "lengths": encode_array(lengths, "<i4")}


class ResultTable:
    """Stores a row for each result. A missing class is -1, and a missing score is NaN."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._class_indices: dict[str | None, int] = {x: i for i, x in enumerate(classes)}
        self.paths, self._errors = TextColumn(), TextColumn()
        self.scores, self._confidences = array("f"), array("f")
        self.labels, self._truths, self._sets = array("i"), array("i"), array("i")

    def add_result(self, result: Result, set_index: int = 0, truth: str | None = None) -> None:
        self.paths.append(result.path or "")
        self._errors.append(result.error or "")
        self.scores.append(math.nan if result.ood_score is None else result.ood_score)
        self._confidences.append(result.confidence or 0)
        self.labels.append(self._class_indices.get(result.label, -1))
        self._truths.append(self._class_indices.get(truth, -1))
        self._sets.append(set_index)

    def rank_rows(self) -> np.ndarray:
        """Return the row indices by descending score, with unreadable images last."""
        return np.argsort(-np.array(self.scores), kind="stable")

    def encode_columns(self, calibrator: ConformalCalibrator, max_rate: float) -> dict[str, Any]:
        """Return the columns in ranked order, with p-values among all classes and within each."""
        order = self.rank_rows()
        scores, labels = np.array(self.scores)[order], np.array(self.labels)[order]
        class_p_values = np.full(len(scores), np.nan)
        for label in np.unique(labels).tolist():
            if calibrator.get_reference(max_rate, label) is not calibrator:
                mask = labels == label
                class_p_values[mask] = calibrator.compute_p_values(scores[mask], max_rate, label)
        return {
            "paths": self.paths.encode_rows(order),
            "errors": self._errors.encode_rows(order),
            "scores": encode_array(scores, "<f4"),
            "p_values": encode_array(calibrator.compute_p_values(scores, max_rate), "<f8"),
            "class_p_values": encode_array(class_p_values, "<f8"),
            "confidences": encode_array(np.array(self._confidences)[order], "<f4"),
            "labels": encode_array(labels, "<i4"),
            "truths": encode_array(np.array(self._truths)[order], "<i4"),
            "sets": encode_array(np.array(self._sets)[order], "<i4"),
        }


def encode_array(values: Any, dtype: str) -> str:
    """Return the text that `decodeArray` in rows.js converts to a typed array."""
    return base64.b64encode(zlib.compress(np.ascontiguousarray(values, dtype).data)).decode()
