"""CoOp (Zhou et al., 2022) and LoCoOp (Miyai et al., 2023): 16 context tokens for all classes."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from pnps.benchmark.methods import context
from pnps.benchmark.methods.context import OPTION_NAMES, compute_mcm_scores
from pnps.benchmark.trial import Method, Scores, Trial

CONTEXT_LENGTH, ENTROPY_WEIGHT = 16, 0.25
TOP_FRACTION = 0.2  # LoCoOp's published 200 of 1,000 classes.


def compute_locoop_loss(logits: Tensor, patch_logits: Tensor, labels: Tensor) -> Tensor:
    """Return cross-entropy minus λ times the entropy of patches whose top classes omit the label.

    `logits` is (b, C), and `patch_logits` is (b, M, C).
    """
    top = patch_logits.topk(max(1, round(TOP_FRACTION * logits.shape[1]))).indices
    background = patch_logits[(top != labels[:, None, None]).all(-1)].log_softmax(-1)
    entropy = -(background.exp() * background).sum() / max(1, len(background))
    return cross_entropy(logits, labels) - ENTROPY_WEIGHT * entropy


def compute_gl_mcm_scores(cosines: Tensor, patch_cosines: Tensor) -> Tensor:
    """Return the MCM score of `cosines` (n, C) plus the best of `patch_cosines` (n, M, C)."""
    return compute_mcm_scores(cosines) + compute_mcm_scores(patch_cosines).amin(1)


def learn_context(trial: Trial, is_locoop: bool = False) -> list[Tensor]:
    """Return the (16, width) context and the (C, d) class vectors."""

    def train_context() -> tuple[Tensor, Tensor]:
        encoder = context.ContextEncoder(trial)
        tokens = encoder.create_context(CONTEXT_LENGTH).requires_grad_()

        def compute_loss() -> Tensor:
            classes, rows, targets = context.sample_batch(trial)
            logits = trial.train.vectors[rows] @ (texts := scale * encoder(tokens, classes).T)
            if is_locoop:
                return compute_locoop_loss(logits, trial.train.patches(rows) @ texts, targets)
            return cross_entropy(logits, targets)

        encoder.train_parameters([tokens], compute_loss, trial.options.baselines.steps)
        return tokens, encoder.encode_classes(tokens)

    scale = trial.scale
    return trial.run_stage("locoop" if is_locoop else "coop", train_context, *OPTION_NAMES)


def run_coop(trial: Trial) -> Scores:
    """Score CoOp's class vectors by MCM."""
    cosines = trial.images.vectors @ learn_context(trial)[1].T
    return cosines, compute_mcm_scores(cosines)


def run_locoop(trial: Trial) -> Scores:
    """Score LoCoOp's class vectors by GL-MCM."""
    texts = learn_context(trial, is_locoop=True)[1].T
    cosines, batches = trial.images.vectors @ texts, torch.arange(len(trial.images)).split(32)
    scores = [compute_gl_mcm_scores(cosines[x], trial.images.patches(x) @ texts) for x in batches]
    return cosines, torch.cat(scores)


def estimate_seconds(trial: Trial) -> float:
    """Return the duration of `learn_context`."""
    return context.estimate_context_seconds(trial, trial.options.baselines.steps)


COOP = Method("coop", run_coop, OPTION_NAMES, True, context.format_schedule_note, estimate_seconds)
LOCOOP = replace(COOP, name="locoop", function=run_locoop)
