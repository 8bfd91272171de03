"""Cross-fitted training of the two matrices, with early stopping."""

from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pnps.alignment import losses
from pnps.alignment.model import Alignment
from pnps.alignment.settings import AlignmentSettings
from pnps.progress import track_progress
from pnps.prompts import Prompts

# NND and NPD are sums, and their λs suit CIFAR-100's 400 sibling pairs. Over ImageNet's 19,000
# they would dominate the image losses, so their scale is capped at CIFAR-100's.
MAX_SUMMED_PAIRS = 400
VALIDATION_INTERVAL = 10
MAX_VALIDATION_IMAGES = 2_000


@dataclass(frozen=True)
class CrossFitResult:
    """An alignment trained on every image, and for each fold one trained without that fold."""

    alignment: Alignment
    fold_alignments: dict[int, Alignment]
    step_count: int


def select_prompts(prompts: Prompts, settings: AlignmentSettings) -> Prompts:
    """Return the prompts that remain after the ablations in `settings`."""
    if not settings.positive_prompts:
        prompts = replace(prompts, positive=prompts.plain[:, None].expand_as(prompts.positive))
    if not settings.negative_prompts:
        prompts = replace(prompts, pairs=prompts.pairs[:0], negative=prompts.negative[:0])
    return prompts


def cross_fit_alignment(
    prompts: Prompts,
    embeddings: Tensor,  # (n, d)
    labels: Tensor,  # (n,)
    folds: Tensor,  # (n,), with -1 for an image that is never held out
    settings: AlignmentSettings,
    *,
    seed: int,
    device: str = "cpu",
) -> CrossFitResult:
    """Train without each fold until the held-out PIR stops falling, then as long on all images."""

    def create_trainer(rows: Tensor) -> AlignmentTrainer:
        return AlignmentTrainer(prompts, embeddings[rows], labels[rows], settings, seed, device)

    def compute_validation_loss() -> float:
        rows = {fold: validation_rows[folds[validation_rows] == fold] for fold in trainers}
        return sum(trainers[f].sum_pir_loss(embeddings[r], labels[r]) for f, r in rows.items())

    trainers = {fold: create_trainer(folds != fold) for fold in folds[folds >= 0].unique().tolist()}
    order = torch.randperm(len(folds), generator=torch.Generator().manual_seed(seed))
    validation_rows = order[folds[order] >= 0][:MAX_VALIDATION_IMAGES]
    best_step = min(settings.blind_steps, settings.steps)
    best_models = {fold: trainer.copy_model() for fold, trainer in trainers.items()}
    if trainers:
        best_step, best_loss = 0, compute_validation_loss()
        steps = range(1, settings.steps + 1)
        for step in track_progress(steps, "Aligning held-out folds", settings.steps):
            for trainer in trainers.values():
                trainer.run_step()
            if step % VALIDATION_INTERVAL and step < settings.steps:
                continue
            if (loss := compute_validation_loss()) < best_loss:
                best_step, best_loss = step, loss
                best_models = {fold: trainer.copy_model() for fold, trainer in trainers.items()}
            elif step - best_step >= 2 * VALIDATION_INTERVAL:
                break
    trainer = create_trainer(torch.arange(len(labels)))
    for _ in track_progress(range(best_step), "Aligning prompts", best_step):
        trainer.run_step()
    return CrossFitResult(trainer.copy_model(), best_models, best_step)


def find_opposite_pairs(pairs: Tensor) -> Tensor:
    """Return, for each of the sorted `pairs` (a, b), the index of the pair (b, a)."""
    first, second = pairs.T
    return torch.searchsorted((first << 32) + second, (second << 32) + first)


class AlignmentTrainer:
    """Minimises L+ + L− + λ·NPD for one alignment, on class-balanced batches."""

    def __init__(
        self,
        prompts: Prompts,
        embeddings: Tensor,  # (n, d)
        labels: Tensor,  # (n,)
        settings: AlignmentSettings,
        seed: int,
        device: str = "cpu",
    ) -> None:
        self.prompts = select_prompts(prompts, settings)
        self.positive = self.prompts.positive.to(device)
        self.opposite_pairs = find_opposite_pairs(self.prompts.pairs)
        self.sibling_counts = self.prompts.pairs[:, 0].bincount(minlength=len(self.positive))
        self.embeddings, self.labels = embeddings, labels
        self.classes = labels.unique().to(device)
        self.settings, self.device = settings, device
        self.model = Alignment(self.positive.shape[-1])
        self.model.initialise_image_matrix(self.prompts.positive, len(labels)).to(device)
        parameters = self.model.parameters()
        self.optimizer = torch.optim.Adam(parameters, settings.learning_rate, fused=True)
        self.generator = torch.Generator().manual_seed(seed)

    @torch.enable_grad()
    def run_step(self) -> None:
        """Update the matrices on one batch."""
        weights = 1 / self.labels.bincount()[self.labels]
        batch_size = min(self.settings.batch_size, 4 * len(weights))
        rows = torch.multinomial(weights, batch_size, replacement=True, generator=self.generator)
        self.optimizer.zero_grad()
        self.compute_loss(self.embeddings[rows], self.labels[rows]).backward()
        self.optimizer.step()

    def copy_model(self) -> Alignment:
        """Return a frozen copy of the alignment on the CPU."""
        return deepcopy(self.model).cpu().requires_grad_(False)

    @torch.no_grad()
    def sum_pir_loss(self, embeddings: Tensor, labels: Tensor) -> float:
        """Return the sum of the PIR loss over the images."""
        images = self.model.project_images(embeddings.to(self.device))
        positive, labels = self.model.project_texts(self.positive), labels.to(self.device)
        return len(labels) and len(labels) * float(self._compute_pir_loss(images, labels, positive))

    def compute_loss(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return the weighted sum of the five losses on one batch."""
        settings, rows = self.settings, self._sample_pairs(labels)
        images = self.model.project_images(embeddings.to(self.device))
        positive, labels = self.model.project_texts(self.positive), labels.to(self.device)
        loss = self._compute_pir_loss(images, labels, positive)
        if settings.positive_prompts:
            loss = loss + settings.lambda_positive * losses.compute_ppd_loss(positive)
        if not len(rows):
            return loss

        pairs = self.prompts.pairs[rows].to(self.device)
        prompts = self.prompts.negative[torch.stack([rows, self.opposite_pairs[rows]])]
        negative, opposite = self.model.project_texts(prompts.to(self.device))
        as_written = settings.nir == "as_written"
        temperature = 1.0 if as_written else settings.temperature
        log_scores = losses.compute_log_matching_scores(images, negative, opposite, temperature)
        loss = loss + losses.compute_nir_loss(log_scores, labels, pairs, as_written=as_written)
        pair_loss = settings.lambda_negative * losses.compute_nnd_loss(negative)
        if settings.positive_prompts:
            pair_loss += settings.lambda_npd * losses.compute_npd_loss(positive, negative, pairs)
        return loss + pair_loss * min(len(self.opposite_pairs), MAX_SUMMED_PAIRS) / len(rows)

    def _compute_pir_loss(self, images: Tensor, labels: Tensor, positive: Tensor) -> Tensor:
        # A class without images stays out of the softmax, which would only ever lower its logit.
        labels, positive = torch.searchsorted(self.classes, labels), positive[self.classes]
        return losses.compute_pir_loss(images, labels, positive, self.settings.temperature)

    def _sample_pairs(self, labels: Tensor) -> Tensor:
        """Return all pairs of a few classes in `labels`, so that a step's cost is bounded."""
        classes = labels.unique()
        classes = classes[torch.randperm(len(classes), generator=self.generator)]
        offsets = self.sibling_counts[classes].cumsum(0) - self.sibling_counts[classes]
        sampled_classes = classes[offsets < self.settings.pairs_per_step]
        return torch.isin(self.prompts.pairs[:, 0], sampled_classes).nonzero()[:, 0]
