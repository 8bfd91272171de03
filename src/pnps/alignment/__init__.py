"""Phase 2: the two matrices that align prompts with images, and their five losses."""

from pnps.alignment.model import Alignment, compute_positive_logits
from pnps.alignment.settings import AlignmentSettings
from pnps.alignment.training import CrossFitResult, cross_fit_alignment, select_prompts

__all__ = [
    "Alignment",
    "AlignmentSettings",
    "CrossFitResult",
    "compute_positive_logits",
    "cross_fit_alignment",
    "select_prompts",
]
