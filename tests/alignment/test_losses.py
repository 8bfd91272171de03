"""Each loss against a plain loop written from its equation."""

from itertools import combinations
from math import exp, log

import pytest
import torch

from pnps.alignment import losses
from pnps.alignment.training import find_opposite_pairs
from tests.alignment.synthetic_task import EMBEDDING, UNEVEN_SUPERCLASSES, SyntheticTask

TAU = 0.2
N = 3


@pytest.fixture(
    params=[UNEVEN_SUPERCLASSES, [[0, 1, 2]], [[0], [1]]],
    ids=["uneven", "one_superclass", "no_siblings"],
)
def loss_inputs(request):
    synthetic_task = SyntheticTask(request.param)
    siblings = {c: [d for d in group if d != c] for group in request.param for c in group}
    return synthetic_task.prompts, synthetic_task.sample_images([2] * len(siblings)), siblings


def compute_dot(a, b):
    return float(a @ b)


def get_negative_prompt(prompts, a, b, n):
    """Return the embedding of "a, which has no {feature n of b}"."""
    return prompts.negative[prompts.pairs.tolist().index([a, b]), n]


def test_pir_loss_matches_loop(loss_inputs):
    prompts, images, _ = loss_inputs
    terms = []
    for x, y in zip(images.features[EMBEDDING], images.labels, strict=True):
        mass = [
            sum(exp(compute_dot(x, t) / TAU) for t in class_prompts)
            for class_prompts in prompts.positive
        ]
        terms.append(-log(mass[y] / sum(mass)))
    loss = losses.compute_pir_loss(images.features[EMBEDDING], images.labels, prompts.positive, TAU)
    assert loss == pytest.approx(sum(terms) / len(terms), rel=1e-4)


def test_ppd_loss_matches_loop(loss_inputs):
    positive = loss_inputs[0].positive.clone()
    positive[:, 0] *= -1  # so that the absolute value matters
    expected = sum(
        abs(compute_dot(a, b))
        for class_prompts in positive
        for a, b in combinations(class_prompts, 2)
    )
    assert losses.compute_ppd_loss(positive) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("as_written", [True, False])
def test_nir_loss_matches_loop(loss_inputs, as_written):
    prompts, images, siblings = loss_inputs
    tau = 1.0 if as_written else TAU
    terms = []
    for x, i in zip(images.features[EMBEDDING], images.labels.tolist(), strict=True):
        scores = []
        for c in siblings[i]:
            for n in range(N):
                match = exp(compute_dot(x, get_negative_prompt(prompts, i, c, n)) / tau)
                scores.append(
                    match
                    / (match + exp(compute_dot(x, get_negative_prompt(prompts, c, i, n)) / tau))
                )
        if scores:
            total = log(sum(scores)) if as_written else sum(map(log, scores))
            terms.append(-total / (len(siblings[i]) * N))
    vectors = images.features[EMBEDDING].clone().requires_grad_()
    opposite = prompts.negative[find_opposite_pairs(prompts.pairs)]
    scores = losses.compute_log_matching_scores(vectors, prompts.negative, opposite, tau)
    loss = losses.compute_nir_loss(scores, images.labels, prompts.pairs, as_written=as_written)
    assert loss.item() == pytest.approx(sum(terms) / max(len(terms), 1), rel=1e-4)
    assert torch.autograd.grad(loss, vectors)[0].isfinite().all()


def test_nnd_loss_matches_loop(loss_inputs):
    prompts, _, siblings = loss_inputs
    expected = sum(
        abs(
            compute_dot(
                get_negative_prompt(prompts, c, d, i), get_negative_prompt(prompts, c, d, j)
            )
        )
        for c in siblings
        for d in siblings[c]
        for i, j in combinations(range(N), 2)
    )
    assert losses.compute_nnd_loss(prompts.negative) == pytest.approx(expected, rel=1e-4)


def test_npd_loss_matches_loop(loss_inputs):
    prompts, _, siblings = loss_inputs
    expected = sum(
        abs(compute_dot(prompts.positive[c, n], get_negative_prompt(prompts, d, c, n)))
        for c in siblings
        for d in siblings[c]
        for n in range(N)
    )
    loss = losses.compute_npd_loss(prompts.positive, -prompts.negative, prompts.pairs)
    assert loss == pytest.approx(expected, rel=1e-4)
