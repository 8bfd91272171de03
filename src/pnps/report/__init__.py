"""One self-contained HTML file in which to review a run's results."""

from pnps.report.document import ScoreReport
from pnps.report.evaluation import write_evaluation

__all__ = ["ScoreReport", "write_evaluation"]
