"""NegPrompt (Li et al., 2024): CoOp, and then two negative contexts that all classes share."""

import torch
from torch import Tensor

from pnps.benchmark.methods import context, coop
from pnps.benchmark.trial import Method, Scores, Trial

CONTEXT_COUNT, NPD_WEIGHT, NND_WEIGHT = 2, 0.1, 0.05
_RELATIVE_NOISE = 0.1  # Equal contexts would get equal gradients.


def compute_negprompt_loss(images: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """Return NIS + 0.1 NPD + 0.05 NND, for scaled `images` (b, d), (C, d) and (K, C, d) prompts."""
    # As in the authors' code, NIS's uniform target covers the positive prompts too.
    nis = -(images @ torch.cat([positive, *negative]).T).log_softmax(1).mean()
    npd = -(negative * positive).sum(-1).mean()
    first, second = torch.triu_indices(len(negative), len(negative), 1)
    return nis + NPD_WEIGHT * npd + NND_WEIGHT * (negative[first] * negative[second]).sum(-1).mean()


def compute_negprompt_scores(images: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """Return the MCM score, with the negative prompts only in the softmax's denominator."""
    cosines = images @ torch.cat([positive, *negative]).T
    return -cosines.double().softmax(1)[:, : len(positive)].amax(1)


def run_negprompt(trial: Trial) -> Scores:
    """Learn the negative contexts, and score."""
    tokens, positive = coop.learn_context(trial)
    encoder, vectors = context.ContextEncoder(trial), trial.scale * trial.train.vectors
    noise = _RELATIVE_NOISE * tokens.std() * torch.randn(CONTEXT_COUNT, *tokens.shape)
    contexts, images = (tokens + noise).requires_grad_(), trial.images.vectors

    def compute_loss() -> Tensor:
        classes, rows, _ = context.sample_batch(trial)
        negative = torch.stack([encoder(item, classes) for item in contexts])
        return compute_negprompt_loss(vectors[rows], positive[classes], negative)

    encoder.train_parameters([contexts], compute_loss, trial.options.baselines.negative_steps)
    negative = torch.stack([encoder.encode_classes(item) for item in contexts])
    return images @ positive.T, compute_negprompt_scores(images, positive, negative)


def _estimate_seconds(trial: Trial) -> float:
    seconds = context.estimate_context_seconds(trial, trial.options.baselines.negative_steps)
    return coop.estimate_seconds(trial) + CONTEXT_COUNT * seconds


def _format_note(trial: Trial) -> str:
    settings = trial.options.baselines
    return context.format_schedule_note(trial, f"{settings.steps} + {settings.negative_steps}")


METHOD = Method(
    "negprompt", run_negprompt, context.OPTION_NAMES, True, _format_note, _estimate_seconds
)
