"""Training of the graph head (Eq. 17)."""

import math
from copy import deepcopy

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from pnps.graph.energy import compute_energy, compute_energy_loss, compute_ranking_loss
from pnps.graph.examples import FAR_OOD_VIEW, KNOWN_VIEW, MASKED_LOGIT, NEAR_OOD_VIEW, GraphExamples
from pnps.graph.head import GraphHead
from pnps.graph.settings import GraphSettings
from pnps.progress import track_progress

# The energy loss drives the softplus penalty into saturation, where its gradient vanishes. Without
# this regulariser, one of two cifar100 seeds ended with a constant ViG.
SATURATION_WEIGHT = 0.1
VALIDATION_FRACTION, MAX_VALIDATION_IMAGES = 0.1, 200
# Each batch repeats this pattern: half known graphs, and three near-OOD ones for each far-OOD one.
VIEW_PATTERN = (KNOWN_VIEW, NEAR_OOD_VIEW) * 3 + (KNOWN_VIEW, FAR_OOD_VIEW)


@torch.enable_grad()
def fit_base_weights(base_logits: Tensor, labels: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    """Return the (2,) weights of `base_logits`, and the offset that puts 80% below `margin`."""
    prior = torch.tensor([0.5, 10.0])
    log_ratio = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.LBFGS([log_ratio], max_iter=20, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = cross_entropy(base_logits @ (prior * log_ratio.exp()), labels)
        loss = loss + log_ratio.square().sum() * 10 / len(labels)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    weights = prior * log_ratio.detach().exp()
    return weights, compute_energy(base_logits @ weights).quantile(0.8) - margin


def compute_head_loss(
    head: GraphHead, examples: GraphExamples, rows: Tensor, settings: GraphSettings
) -> Tensor:
    """Return Eq. 17 on the known views at `rows`, plus the ranking loss of the OOD views."""
    class_count, device = examples.base_logits.shape[1], str(head.offset.device)
    has_ood_views = settings.lambda_unknown > 0 and class_count > 1 and not head.vig_only
    views = torch.tensor(VIEW_PATTERN)[torch.arange(len(rows)) % len(VIEW_PATTERN)] * has_ood_views
    vig_logits = head.compute_vig_logits(examples.get_graphs(rows, views, device))
    logits = head.combine_logits(vig_logits, examples.base_logits[rows].to(device))
    # With the log prior in the loss, the ViG gains nothing by penalising a rare class.
    counts = examples.labels.bincount(minlength=class_count).float()
    logits = logits + (counts / counts.mean()).clamp(min=1e-9).log().to(device)
    energies = compute_energy(
        logits.masked_fill(examples.class_masks[rows, views].to(device), MASKED_LOGIT)
    )
    is_known, margin = views == KNOWN_VIEW, settings.resolve_sizes(class_count).margin
    loss = cross_entropy(logits[is_known], examples.labels[rows[is_known]].to(device))
    loss += settings.lambda_energy * compute_energy_loss(energies[is_known], margin)
    if not head.vig_only:
        loss += SATURATION_WEIGHT * vig_logits.relu().square().mean()
    if not is_known.all():
        loss += settings.lambda_unknown * compute_ranking_loss(
            energies[is_known], energies[~is_known]
        )
    return loss


@torch.enable_grad()
def train_head(
    head: GraphHead, examples: GraphExamples, settings: GraphSettings, seed: int, device: str
) -> None:
    """Train `head` in place, and restore its initial weights if the held-out loss does not fall."""
    generator, initial_state = torch.Generator().manual_seed(seed), deepcopy(head.state_dict())
    order = torch.randperm(len(examples.labels), generator=generator)
    count = min(math.ceil(VALIDATION_FRACTION * len(order)), MAX_VALIDATION_IMAGES)
    validation_rows, rows = order[:count], order[count:]
    batches = [
        batch
        for _ in range(settings.epochs)
        for batch in rows[torch.randperm(len(rows), generator=generator)].split(settings.batch_size)
    ]

    @torch.no_grad()
    def compute_validation_loss() -> Tensor:
        # Three consecutive views of each image, so at least one known and one OOD.
        return compute_head_loss(head, examples, validation_rows.repeat_interleave(3), settings)

    head.to(device).requires_grad_().train()
    initial_loss = compute_validation_loss()
    optimizer = torch.optim.AdamW(
        head.parameters(), settings.learning_rate, weight_decay=settings.weight_decay, fused=True
    )
    for step, batch in enumerate(track_progress(batches, "Training the ViG", len(batches))):
        optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - step / len(batches))
        optimizer.zero_grad()
        compute_head_loss(head, examples, batch, settings).backward()
        optimizer.step()
    if not compute_validation_loss() < initial_loss:
        head.load_state_dict(initial_state)
    head.cpu().requires_grad_(False).eval()
