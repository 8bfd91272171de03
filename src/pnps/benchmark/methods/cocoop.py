"""CoCoOp (Zhou et al., 2022): four context tokens, which a small network shifts for each image."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pnps.benchmark.methods.context import OPTION_NAMES, ContextEncoder, compute_mcm_scores
from pnps.benchmark.methods.towers import measure_pass_seconds
from pnps.benchmark.trial import Method, Scores, Trial
from pnps.progress import track_progress

CONTEXT_LENGTH, BOTTLENECK_RATIO = 4, 16


class ConditionalContext(nn.Module):
    """Maps (b, d) images to a (length, width) context, with their mean shift on each token."""

    def __init__(self, tokens: Tensor, size: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(tokens)
        self.down = nn.Linear(size, max(1, size // BOTTLENECK_RATIO))
        self.up = nn.Linear(self.down.out_features, tokens.shape[1])
        for parameter in self.up.parameters():  # A short schedule cannot unlearn a random shift.
            nn.init.zeros_(parameter)

    def forward(self, vectors: Tensor) -> Tensor:
        return self.tokens + self.up(self.down(vectors).relu().mean(0))


@torch.no_grad()
def compute_cosines(trial: Trial, context: ConditionalContext, encoder: ContextEncoder) -> Tensor:
    """Return (n, C) cosines. Beyond an image's shortlist, prompts have the mean training shift."""
    images = trial.images.vectors
    cosines = images @ encoder.encode_classes(context(trial.train.vectors)).T
    for row in track_progress(range(len(images)), "Encoding each image's prompts", len(images)):
        classes = cosines[row].topk(_get_shortlist_size(trial)).indices
        cosines[row, classes] = encoder(context(images[row, None]), classes) @ images[row]
    return cosines


def run_cocoop(trial: Trial) -> Scores:
    """Learn the conditional context, and score by MCM."""
    encoder, vectors, texts = ContextEncoder(trial), trial.train.vectors, trial.texts
    context = ConditionalContext(encoder.create_context(CONTEXT_LENGTH), vectors.shape[1])

    def compute_loss() -> Tensor:
        row = torch.randint(len(vectors), (1,))
        # The true class is first, followed by the likeliest others under the plain prompts.
        ranking = (texts @ vectors[row][0]).index_fill(0, trial.labels[row], torch.inf)
        prompts = encoder(context(vectors[row]), ranking.topk(_get_shortlist_size(trial)).indices)
        return cross_entropy(trial.scale * vectors[row] @ prompts.T, torch.zeros_like(row))

    # One image's gradient is noisy, and all the network's weights move the same tokens.
    rate, (tokens, *network) = encoder.learning_rate, context.parameters()
    groups = [{"params": [tokens], "lr": rate / 2}, {"params": network, "lr": rate / 10}]
    encoder.train_parameters(groups, compute_loss, trial.options.baselines.cocoop_steps)
    cosines = compute_cosines(trial, context, encoder)
    return cosines, compute_mcm_scores(cosines)


def _get_shortlist_size(trial: Trial) -> int:
    return min(len(trial.classes), trial.options.baselines.shortlist)


def _estimate_seconds(trial: Trial) -> float:
    image_count = 2 * trial.options.baselines.cocoop_steps + len(trial.image_files)
    pass_count = image_count * _get_shortlist_size(trial) + len(trial.classes)
    return pass_count * measure_pass_seconds(trial.shared_extractor, "text")


def _format_note(trial: Trial) -> str:
    steps, size = trial.options.baselines.cocoop_steps, _get_shortlist_size(trial)
    return f"{steps} Adam updates of one image, not epochs of SGD; an image shifts {size} prompts"


METHOD = Method("cocoop", run_cocoop, OPTION_NAMES, True, _format_note, _estimate_seconds)
