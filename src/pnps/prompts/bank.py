"""The encoded prompts: the output of phase 1, and the input of phases 2 and 3."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Prompts:
    """Unit text embeddings (Eq. 2) for C classes with N features each, and P sibling pairs.

    `negative[p, n]` is "a photo of a {a}, which has no {feature n of b}", where `(a, b)` is
    `pairs[p]`. The reverse of every pair is a pair too. A class that is alone in its super-class
    is in no pair, and P may be 0.
    """

    plain: Tensor  # (C, d) "a photo of a {class}"
    positive: Tensor  # (C, N, d)
    pairs: Tensor  # (P, 2) int64, sorted
    negative: Tensor  # (P, N, d)
