"""Learn an ensemble's weights from its members' held-out logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pnps.estimator.cross_validation import FoldResult
from pnps.estimator.members import MemberPrior
from pnps.estimator.settings import AutoSettings
from pnps.scorers.ensemble import CANDIDATE_COUNT, EnsembleWeights

_PAIR_COUNT = 1000
# A prior counts as this many images in a mean, and twice as many in a variance.
_PRIOR_IMAGE_COUNT = 4
# A member's prior weight is multiplied by its relative separation of hidden classes, to this power.
_SEPARATION_POWER = 3.0
_PENALTY_SCALE = 0.05
_MIN_CLASSES_TO_TUNE = 3


@dataclass(frozen=True)
class WeightLearner:
    """Fits `EnsembleWeights` for K members and C classes."""

    priors: Sequence[MemberPrior]
    trust: Tensor  # (K,) factors on the prior weights, from 0 to 1
    class_count: int
    settings: AutoSettings
    is_sparse: bool = False

    def get_prior_weights(self) -> EnsembleWeights:
        """Return the weights for want of any held-out image."""
        weights = self._get_prior("score_weight") * self.trust
        score_weights = weights / weights.sum() / self._get_prior("deviation")
        logit_weights = self._get_prior("logit_weight") * self.trust
        logit_weights = logit_weights if logit_weights.any() else score_weights.clone()
        offsets = torch.zeros(self.class_count)
        return EnsembleWeights(logit_weights, score_weights, 0 * weights, offsets, offsets + 1)

    def fit_weights(
        self, held_out: FoldResult, labels: Tensor, hidden_rounds: Sequence[FoldResult]
    ) -> tuple[EnsembleWeights, Tensor]:
        """Return the weights, and each member's (K,) share of the score.

        `labels` are those of the whole training set. Scores of known images have unit deviation.
        """
        weights, known = self.get_prior_weights(), held_out.select_rows(held_out.is_known)
        shares = self._get_prior("score_weight") * self.trust
        if not len(known.rows):
            return weights, shares / shares.sum()
        weights = weights._replace(logit_weights=self._fit_logit_weights(known, labels[known.rows]))
        values = _read_values(weights, known)
        squares = (values - values.mean(0)).square().sum(0) + self._get_prior("deviation") ** 2
        deviations = (squares / len(values)).sqrt()
        rounds = list(hidden_rounds) if self.class_count >= _MIN_CLASSES_TO_TUNE else []
        rounds = [x for x in [*rounds, held_out] if x.is_known.any() and not x.is_known.all()]
        if rounds and not self.is_sparse:
            gaps = [_sample_gaps(_read_values(weights, x) / deviations, x.is_known) for x in rounds]
            shares = self._fit_shares(torch.cat(gaps), shares)
        shares = shares / shares.sum()
        weights = weights._replace(score_weights=shares / deviations, means=values.mean(0))
        return self._fit_class_statistics(weights, known), shares

    def _fit_logit_weights(self, known: FoldResult, labels: Tensor) -> Tensor:
        """Return the non-negative weights whose class logits have the least cross-entropy."""
        prior, is_listed = self.get_prior_weights().logit_weights, known.classes == labels[:, None]
        logits, targets = known.member_logits[is_listed.any(1)], is_listed.nonzero()[:, 1]
        centred = logits - logits.mean(1, keepdim=True)
        deviations = centred.square().mean((0, 1)).sqrt()
        is_free = (deviations > 1e-6) & (
            self._get_prior("uses_names").bool() | (not self.is_sparse)
        )
        inputs, start = centred[..., is_free] / deviations[is_free], (prior * deviations)[is_free]

        def compute_loss(weights: Tensor) -> Tensor:
            penalty = (0.003 + 0.3 / len(targets)) * (weights - start).square().sum()
            return functional.cross_entropy(inputs @ weights, targets) + penalty

        weights = prior.masked_scatter(
            is_free, _minimise_loss(compute_loss, start) / deviations[is_free]
        )
        return weights if weights.any() else prior

    def _fit_shares(self, gaps: Tensor, prior: Tensor) -> Tensor:
        """Return non-negative weights that rank known images above OOD ones.

        `gaps` (pairs, K) are a known image's standardised logits minus an OOD image's.
        """
        is_free = self._get_prior("is_tunable").bool()
        if not is_free.any():
            return prior
        gaps, total = gaps[:, is_free], prior[is_free].sum()
        separations = torch.special.ndtri((gaps > 0).float().mean(0).clamp(0.51, 0.999))
        start = prior[is_free] * (separations / separations.max()) ** _SEPARATION_POWER
        start = start / start.sum()
        gaps = gaps * self.trust[is_free]

        def compute_loss(weights: Tensor) -> Tensor:
            penalty = (
                _PENALTY_SCALE * self.settings.prior_strength * (weights - start).square().sum()
            )
            return functional.softplus(-gaps @ weights).mean() + penalty

        shares = _minimise_loss(compute_loss, start) * self.trust[is_free]
        return (
            prior.masked_scatter(is_free, total * shares / shares.sum()) if shares.any() else prior
        )

    def _fit_class_statistics(self, weights: EnsembleWeights, known: FoldResult) -> EnsembleWeights:
        """Estimate each class's offset and scale from the images that are predicted as it."""
        scores, predicted = compute_scores(weights, known)
        counts = predicted.bincount(minlength=self.class_count)
        means = predicted.bincount(scores, self.class_count) / (counts + _PRIOR_IMAGE_COUNT)
        squares = (scores - means[predicted]).square()
        variance = (squares.sum() + 0.5) / (len(squares) + 1)
        prior_count = 2 * _PRIOR_IMAGE_COUNT
        ratios = (predicted.bincount(squares, self.class_count) / variance + prior_count) / (
            counts + prior_count
        )
        strength = 0 if self.is_sparse else 1
        return weights._replace(
            class_offsets=strength * self.settings.class_offsets * means,
            class_scales=variance.sqrt() * ratios ** (strength * self.settings.class_scaling / 2),
        )

    def _get_prior(self, field: str) -> Tensor:
        return torch.tensor([float(getattr(prior, field)) for prior in self.priors])


def compute_scores(weights: EnsembleWeights, result: FoldResult) -> tuple[Tensor, Tensor]:
    """Return the (n,) OOD scores and predicted labels, exactly as the ensemble computes them."""
    terms = weights.compute_terms(result.member_logits, result.classes, CANDIDATE_COUNT)
    columns = (result.member_logits @ weights.logit_weights).argmax(1, keepdim=True)
    return terms.sum(1), result.classes.gather(1, columns)[:, 0]


def _read_values(weights: EnsembleWeights, result: FoldResult) -> Tensor:
    """Return each member's (n, K) logit at the most probable classes."""
    identity = weights._replace(score_weights=-torch.ones_like(weights.means))
    return identity.compute_terms(result.member_logits, result.classes, CANDIDATE_COUNT)[:, :-1]


def _sample_gaps(values: Tensor, is_known: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    sides = values[is_known], values[~is_known]
    known, ood = (x[torch.randint(len(x), (_PAIR_COUNT,), generator=generator)] for x in sides)
    return known - ood


def _minimise_loss(compute_loss: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    from scipy.optimize import minimize

    @torch.inference_mode(False)
    @torch.enable_grad()
    def compute_loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.tensor(point, dtype=torch.float32, requires_grad=True)
        loss = compute_loss(weights)
        return loss.item(), torch.autograd.grad(loss, weights)[0].double().numpy()

    if not len(start):
        return start
    bounds, options = [(0, None)] * len(start), {"maxiter": 60, "ftol": 1e-6}
    result = minimize(
        compute_loss_and_gradient, start.double().numpy(), jac=True, bounds=bounds, options=options
    )
    return torch.tensor(result.x, dtype=torch.float32)
