"""NegLabel (Jiang et al., 2024), EOE (Cao et al., 2024) and CLIPN (Wang et al., 2023)."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

from pnps.benchmark.trial import Method, Scores, Trial
from pnps.prompts import build_plain_prompt
from pnps.scorers.words import build_vocabulary_prompts

NEGLABEL_FRACTION, NEGLABEL_QUANTILE, NEGLABEL_GROUP_SIZE = 0.15, 0.95, 100
EOE_BETA, EOE_OUTLIER_COUNT, EOE_SYNONYM_FRACTION = 0.25, 500, 0.05
CLIPN_TEMPLATES = ("a photo of no {}", "a photo without a {}")


def list_words(trial: Trial) -> list[str]:
    """Return the words of `--words`, or else the shipped sample of WordNet."""
    prefix = build_plain_prompt("")
    return [*trial.options.words] or [x.removeprefix(prefix) for x in build_vocabulary_prompts()]


def mine_negative_labels(words: Tensor, classes: Tensor) -> Tensor:
    """Return the `words` (W, d) of lowest 95th-percentile similarity to `classes` (C, d)."""
    quantiles = torch.cat(
        [(x @ classes.T).quantile(NEGLABEL_QUANTILE, 1) for x in words.split(1024)]
    )
    return words[quantiles.argsort(stable=True)[: max(1, round(NEGLABEL_FRACTION * len(words)))]]


def compute_neglabel_scores(known: Tensor, negative: Tensor, group_count: int) -> Tensor:
    """Return log(1 − S) for logits (n, C) and (n, M). S is the classes' mean softmax mass."""
    masses = torch.stack([part.logsumexp(1) for part in negative.tensor_split(group_count, 1)], 1)
    # This uses logarithms because S rounds to 1 for most known images.
    return logsigmoid(masses - known.logsumexp(1, True)).logsumexp(1) - math.log(group_count)


def run_neglabel(trial: Trial) -> Scores:
    """Compare the class names with groups of distant words."""
    names, template = (
        [x.words for x in trial.descriptions.classes],
        trial.options.baselines.neglabel_template,
    )
    texts = trial.backbone.encode_texts(list(map(template.format, names + list_words(trial))))
    negative = mine_negative_labels(texts[len(names) :], texts[: len(names)])
    vectors, negative = trial.scale * trial.images.vectors, negative[torch.randperm(len(negative))]
    logits, group_count = (
        vectors @ texts[: len(names)].T,
        max(1, len(negative) // NEGLABEL_GROUP_SIZE),
    )
    return logits, compute_neglabel_scores(logits, vectors @ negative.T, group_count)


def compute_eoe_scores(cosines: Tensor, class_count: int) -> Tensor:
    """Return β times the top outlier probability minus the top known one, for (n, C + L)."""
    known, outliers = cosines.double().softmax(1).tensor_split([class_count], 1)
    return EOE_BETA * outliers.amax(1) - known.amax(1)


def select_similar_words(words: Tensor, classes: Tensor) -> Tensor:
    """Return the `words` nearest to `classes`, without synonyms, in place of an LLM's outliers."""
    order = (words @ classes.T).amax(1).argsort(descending=True, stable=True)
    return words[order[int(EOE_SYNONYM_FRACTION * len(words)) :][:EOE_OUTLIER_COUNT]]


def run_eoe(trial: Trial) -> Scores:
    """Penalise a match to the names of likely outliers."""
    texts, lookalikes = trial.texts, trial.descriptions.lookalikes
    words = trial.backbone.encode_texts([*map(build_plain_prompt, lookalikes or list_words(trial))])
    outliers = words if lookalikes else select_similar_words(words, texts)
    cosines = trial.images.vectors @ torch.cat([texts, outliers]).T
    return cosines[:, : len(texts)], compute_eoe_scores(cosines, len(texts))


def compute_clipn_scores(logits: Tensor, no_logits: Tensor) -> Tensor:
    """Return the agreeing-to-differ score 1 − Σ (1 − p_no) p, for two (n, C) tensors."""
    return ((no_logits - logits).sigmoid() * logits.softmax(1)).sum(1)


def run_clipn(trial: Trial) -> Scores:
    """Score with the frozen text tower, since the trained "no" encoder fits only one CLIP."""
    prompts = [y.format(x.words) for x in trial.descriptions.classes for y in CLIPN_TEMPLATES]
    no_texts = trial.backbone.encode_texts(prompts).unflatten(0, (len(trial.classes), -1))
    logits = (vectors := trial.scale * trial.images.vectors) @ trial.texts.T
    return logits, compute_clipn_scores(logits, vectors @ normalize(no_texts.mean(1)).T)


def _format_neglabel_note(trial: Trial) -> str:
    template = trial.options.baselines.neglabel_template
    return f"{len(list_words(trial)):,} words, not all of WordNet, in the template {template!r}"


def _format_eoe_note(trial: Trial) -> str:
    if lookalikes := trial.descriptions.lookalikes:
        return f"the descriptions' {len(lookalikes)} look-alikes, not {EOE_OUTLIER_COUNT} names"
    return "no LLM: its outlier names are words near the class names"


_CLIPN_NOTE = 'the frozen text tower replaces the trained "no" encoder'
METHODS = (
    Method(
        "neglabel",
        run_neglabel,
        ("baselines", "descriptions", "words"),
        True,
        _format_neglabel_note,
    ),
    Method("eoe", run_eoe, ("descriptions", "words"), False, _format_eoe_note),
    Method("clipn", run_clipn, ("baselines", "descriptions"), False, lambda _: _CLIPN_NOTE),
)
