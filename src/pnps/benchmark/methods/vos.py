"""VOS (Du et al., 2022), from pytorch-ood. The embeddings are frozen, so one sample suffices."""

import torch
from torch import Tensor, nn

from pnps.benchmark.methods.post_hoc import compute_head_loss, fit_head, minimize_loss
from pnps.benchmark.trial import Method, Scores, Trial

LOSS_WEIGHT, SAMPLE_COUNT, TAIL_COUNT, OUTLIERS_PER_CLASS = 0.1, 10_000, 100, 5


def sample_virtual_outliers(vectors: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return (5 C, d) outliers. The classes share a covariance, and therefore one sampled tail."""
    from pytorch_ood.loss import VirtualOutlierSynthesizingRegLoss

    count, size = vectors.shape
    sums = torch.zeros(class_count, size).index_add_(0, labels, vectors)
    means = sums / labels.bincount()[:, None]
    counts = {"sample_number": count, "select": TAIL_COUNT, "sample_from": SAMPLE_COUNT}
    sampler = VirtualOutlierSynthesizingRegLoss(None, None, nn.Linear(size, 1), **counts)
    # The sampler adds 1e-4 to each variance, which would dominate those of unscaled unit vectors.
    sampler._update_queues((vectors - means[labels]) * size**0.5, torch.zeros_like(labels))
    tail = sampler._sample_virtual_outliers() / size**0.5
    rows = torch.randint(TAIL_COUNT, (class_count, OUTLIERS_PER_CLASS))
    return (means[:, None] + tail[rows]).flatten(0, 1)


def run_vos(trial: Trial) -> Scores:
    """Train the head against outliers from the tails of the class Gaussians."""
    from pytorch_ood.detector import WeightedEBO
    from pytorch_ood.loss import VOSRegLoss

    head, labels = fit_head(trial), trial.labels
    outliers = sample_virtual_outliers(trial.train.vectors, labels, len(trial.classes))
    vectors = torch.cat([trial.train.vectors, outliers])
    targets = torch.cat([labels, torch.full((len(outliers),), -1)])
    weights = nn.Linear(len(trial.classes), 1, bias=False).requires_grad_(False)
    nn.init.ones_(weights.weight)
    # It starts by classifying low energies as known. From a random start, it can collapse.
    classifier, signs = nn.Linear(1, 2), torch.tensor([1.0, -1.0])
    classifier.weight.data = signs[:, None].clone()
    classifier.bias.data = signs * head(vectors).logsumexp(1).mean()
    criterion = VOSRegLoss(classifier, weights)

    def compute_loss() -> Tensor:
        logits = head(vectors)  # The library's cross-entropy would average over outliers too.
        regularization = len(labels) * LOSS_WEIGHT * criterion._regularization(logits, targets)
        return compute_head_loss(head, logits[: len(labels)], labels) + regularization

    minimize_loss(compute_loss, [*head.requires_grad_().parameters(), *classifier.parameters()])
    logits = head.requires_grad_(False)(trial.images.vectors).double()
    return logits, WeightedEBO.score(logits, weights.weight)


METHOD = Method("vos", run_vos, (), True, lambda _: "trains only the head, on one outlier sample")
