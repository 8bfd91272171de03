"""The five losses of phase 2. Every embedding is already projected by W^T or W^I.

`negative[p, n]` is "a, which has no {feature n of b}" for `(a, b) = pairs[p]`, and
`opposite[p, n]` is "b, which has no {feature n of a}".
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid

from pnps.alignment.model import compute_positive_logits


def compute_pir_loss(
    images: Tensor,  # (b, d)
    labels: Tensor,  # (b,)
    positive: Tensor,  # (C, N, d)
    temperature: float,
) -> Tensor:
    """Return the positive-image related loss (Eq. 5)."""
    return cross_entropy(compute_positive_logits(images, positive, temperature), labels)


def compute_ppd_loss(positive: Tensor) -> Tensor:  # (C, N, d)
    """Return the positive-positive distant loss (Eq. 6)."""
    return (positive @ positive.mT).triu(1).abs().sum()


def compute_log_matching_scores(
    images: Tensor,  # (b, d)
    negative: Tensor,  # (P, N, d)
    opposite: Tensor,  # (P, N, d)
    temperature: float,
) -> Tensor:
    """Return the (b, P, N) logarithm of the matching score s− (Eq. 8)."""
    # A softmax over two logits is the sigmoid of their difference.
    return logsigmoid(torch.einsum("bd,pnd->bpn", images, negative - opposite) / temperature)


def compute_nir_loss(
    log_scores: Tensor,  # (b, P, N), from `compute_log_matching_scores`
    labels: Tensor,  # (b,)
    pairs: Tensor,  # (P, 2)
    *,
    as_written: bool,
) -> Tensor:
    """Return the negative-image related loss (Eq. 7, 9) of the images whose class has a sibling.

    With `as_written` it is the logarithm of a sum of scores, which one easy prompt satisfies.
    Otherwise it is the mean of their logarithms.
    """
    pair_mask = labels[:, None] == pairs[:, 0]
    has_sibling = pair_mask.any(1)
    pair_mask, log_scores = pair_mask[has_sibling, :, None], log_scores[has_sibling]
    if as_written:
        total = log_scores.masked_fill(~pair_mask, -torch.inf).logsumexp((1, 2))
    else:
        total = (log_scores * pair_mask).sum((1, 2))
    prompt_count = pair_mask.sum((1, 2)) * log_scores.shape[2]
    return -(total / prompt_count).sum() / has_sibling.sum().clamp(min=1)


def compute_nnd_loss(negative: Tensor) -> Tensor:  # (P, N, d)
    """Return the negative-negative distant loss (Eq. 10), which has the form of Eq. 6."""
    return compute_ppd_loss(negative)


def compute_npd_loss(
    positive: Tensor,  # (C, N, d)
    negative: Tensor,  # (P, N, d)
    pairs: Tensor,  # (P, 2)
) -> Tensor:
    """Return the negative-positive distant loss (Eq. 11): each feature against its negations."""
    return (positive.index_select(0, pairs[:, 1]) * negative).sum(-1).abs().sum()
