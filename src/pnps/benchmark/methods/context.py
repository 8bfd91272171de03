"""What the four prompt learners share: learned tokens before a class name, and their training."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from pnps.benchmark.methods.towers import load_tower, measure_pass_seconds
from pnps.benchmark.trial import Trial
from pnps.progress import track_progress

OPTION_NAMES = ("baselines", "descriptions")


class ContextEncoder:
    """Encodes "[context] {class}", where the context is (length, width) token embeddings."""

    def __init__(self, trial: Trial) -> None:
        self.tower = load_tower(trial.shared_extractor, "text")
        names = [entry.words for entry in trial.descriptions.classes]
        self.ids, self.end_indices = trial.backbone.tokenize_texts(names, self.tower.config.size)
        self.prefix_ids = trial.backbone.tokenizer(
            "a photo of a", add_special_tokens=False
        ).input_ids
        self.offset = int(self.tower.is_clip)  # CLIP's start token precedes the context.
        # CLIP's published 0.002 underfits with SigLIP, whose token embeddings are larger.
        self.learning_rate = trial.options.baselines.learning_rate * self.tower.tokens.std().item()

    def create_context(self, length: int) -> Tensor:
        """Return "a photo of a", repeated, because a short schedule needs a good initialisation."""
        return self.tower.tokens[(self.prefix_ids * length)[-length:]].cpu()

    def __call__(self, context: Tensor, classes: Tensor) -> Tensor:
        """Return (k, d) unit vectors on the CPU, for the (k,) indices `classes`."""
        limit = self.ids.shape[1] - len(context)
        ids, ends = self.ids[classes, :limit], self.end_indices[classes].clamp(max=limit - 1)
        # A truncated name keeps its end token.
        ids[torch.arange(len(ids)), ends] = self.ids[classes, self.end_indices[classes]]
        # CLIP's tower is causal, so the tokens after the end have no effect.
        tokens = self.tower.tokens[ids[:, : int(ends.max()) + 1] if self.tower.is_clip else ids]
        learned = context.to(tokens).expand(len(ids), -1, -1)
        prompts = torch.cat([tokens[:, : self.offset], learned, tokens[:, self.offset :]], 1)
        return self.tower.encode_embeddings(prompts, ends + len(context)).cpu()

    @torch.no_grad()
    def encode_classes(self, context: Tensor) -> Tensor:
        """Return the (C, d) vectors of all classes, without gradients."""
        return torch.cat([self(context, batch) for batch in torch.arange(len(self.ids)).split(16)])

    def train_parameters(
        self, parameters: Iterable[Any], get_loss: Callable[[], Tensor], steps: int
    ) -> None:
        """Run Adam with cosine decay, because the published SGD needs thousands of updates."""
        optimizer = torch.optim.Adam(parameters, self.learning_rate)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for _ in track_progress(range(steps), "Learning prompts", steps):
            optimizer.zero_grad()
            get_loss().backward()
            optimizer.step()
            schedule.step()


def sample_batch(trial: Trial) -> tuple[Tensor, Tensor, Tensor]:
    """Return a few classes, since each costs a pass, and their images' rows and targets."""
    settings = trial.options.baselines
    classes = torch.randperm(len(trial.classes))[: settings.classes_per_step].sort().values
    rows = torch.isin(trial.labels, classes).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows))[: settings.batch_size]]
    return classes, rows, torch.searchsorted(classes, trial.labels[rows])


def estimate_context_seconds(trial: Trial, steps: int) -> float:
    """Return the time to learn one context, and to encode every class with it."""
    count = len(trial.classes)
    pass_count = 2 * steps * min(count, trial.options.baselines.classes_per_step) + count
    return pass_count * measure_pass_seconds(trial.shared_extractor, "text")


def format_schedule_note(trial: Trial, steps: object = None) -> str:
    """State how the schedule differs from the published one."""
    settings = trial.options.baselines
    count = min(settings.classes_per_step, len(trial.classes))
    return f"{steps or settings.steps} Adam updates of {count} classes, not epochs of SGD"


def compute_mcm_scores(cosines: Tensor) -> Tensor:
    """Return minus the largest softmax of `cosines`, along the last axis."""
    return -cosines.double().softmax(-1).amax(-1)
