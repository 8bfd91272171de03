import sys

import pytest

from pnps import PnpsError, Result, Results

COLUMNS = ["path", "label", "confidence", "unknown", "ood_score", "p_value", "error"]
ROWS = Results(
    [
        Result("a.jpg", "007", 0.9, False, -1.5, 0.4),
        Result("b.jpg", error="not an image"),
        Result(None, "NA", 0.5, True, 2.0, None),
    ]
)


def test_dataframe_has_the_columns_of_score_and_flags_unreadable_files():
    pytest.importorskip("pandas")
    frame = ROWS.to_dataframe()
    assert list(frame.columns) == list(Results().to_dataframe().columns) == COLUMNS
    assert frame[frame.unknown].index.tolist() == [1, 2]
    assert frame[~frame.unknown].label.tolist() == ["007"]
    assert frame.ood_score.mean() == 0.25
    assert frame.p_value.isna().tolist() == [False, True, True]


def test_error_names_missing_pandas(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(PnpsError, match="pip install pandas"):
        ROWS.to_dataframe()
