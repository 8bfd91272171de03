"""Estimate a threshold from class names alone."""

import math

from pnps.features import TrainingSet
from pnps.scorers.negative_label import find_synonyms

# A linear fit to the 95th percentile of the training images' scores, over 45 class subsets of five
# datasets, on the default backbone with its 9,600 words.
_INTERCEPT, _CLASS_COUNT_SLOPE, _SYNONYM_COUNT_SLOPE, _WORD_COUNT = 0.8, -0.22, 0.47, 9600
# The fit is not extrapolated beyond the percentiles that were seen.
_MIN_THRESHOLD, _MAX_THRESHOLD = 1.6, 3.3
SCORE_DEVIATION = 1.1


def estimate_name_threshold(training_set: TrainingSet) -> float:
    """Return the score that about 5% of known images exceed under the text scorers' priors.

    A generic name, which has many near-synonyms, matches its images weakly, and so raises the
    threshold. More classes give an image more names to match, and so lower it.
    """
    is_synonym = find_synonyms(training_set)
    synonym_term = _SYNONYM_COUNT_SLOPE * math.log1p(_WORD_COUNT * is_synonym.float().mean().item())
    threshold = _INTERCEPT + _CLASS_COUNT_SLOPE * math.log(training_set.class_count) + synonym_term
    return min(max(threshold, _MIN_THRESHOLD), _MAX_THRESHOLD)
