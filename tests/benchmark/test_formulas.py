"""The baselines written here, each against its paper's formula in plain Python."""

from math import exp, log
from statistics import fmean

import numpy as np
import pytest
import torch
from pytest import approx
from torch.nn.functional import normalize

from pnps.benchmark.methods import coop, negprompt, zero_shot
from pnps.benchmark.methods.context import compute_mcm_scores
from pnps.prompts import Prompts


def compute_softmax(values):
    total = sum(exp(value) for value in values)
    return [exp(value) / total for value in values]


@pytest.fixture
def sample_unit_vectors():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: normalize(torch.randn(*shape, generator=generator), dim=-1)


def test_neglabel_averages_the_known_mass_over_groups():
    known, negative = torch.tensor([[1.0, 3.0]]).log(), torch.tensor([[2.0, 2.0, 5.0, 7.0]]).log()
    mass = (4 / (4 + 4) + 4 / (4 + 12)) / 2
    assert zero_shot.compute_neglabel_scores(known, negative, 2).item() == approx(log(1 - mass))


def test_neglabel_still_ranks_images_whose_mass_rounds_to_one():
    scores = zero_shot.compute_neglabel_scores(torch.tensor([[40.0], [50.0]]), torch.zeros(2, 4), 2)
    assert scores[0] > scores[1]


def test_negative_mining_keeps_the_farthest_words(sample_unit_vectors):
    words, classes = sample_unit_vectors(40, 6), sample_unit_vectors(9, 6)
    distances = [-np.percentile([float(word @ c) for c in classes], 95) for word in words]
    farthest = sorted(range(40), key=lambda row: -distances[row])[:6]
    assert torch.equal(zero_shot.mine_negative_labels(words, classes), words[farthest])


def test_eoe_takes_a_quarter_of_the_top_outlier():
    cosines = torch.tensor([[4.0, 1.0, 2.0, 3.0]]).log()
    assert zero_shot.compute_eoe_scores(cosines, 2).item() == approx(-(0.4 - 0.25 * 0.3))


def test_eoe_without_an_llm_skips_synonyms():
    angles = torch.linspace(0, 3, 1000).flip(0)
    words = torch.stack([angles.cos(), angles.sin()], 1)
    selected = zero_shot.select_similar_words(words, torch.tensor([[1.0, 0.0]]))
    assert torch.equal(selected, words.flip(0)[50:550])


def test_clipn_score_is_the_remaining_probability():
    yes, no = torch.tensor([[3.0, 1.0]]).log(), torch.tensor([[1.0, 4.0]]).log()
    kept = (1 - 1 / 4) * 3 / 4 + (1 - 4 / 5) * 1 / 4
    assert zero_shot.compute_clipn_scores(yes, no).item() == approx(1 - kept)


def test_mcm_is_the_largest_softmax_at_temperature_one():
    assert compute_mcm_scores(torch.tensor([[0.3, 0.1]])).item() == approx(-1 / (1 + exp(-0.2)))


def test_locoop_rewards_entropy_on_background_patches(sample_unit_vectors):
    logits, patch_logits, labels = (
        3 * sample_unit_vectors(3, 10),
        3 * sample_unit_vectors(3, 7, 10),
        torch.tensor([0, 4, 9]),
    )
    entropies = [
        -sum(p * log(p) for p in compute_softmax(patch))
        for patches, label in zip(patch_logits.tolist(), labels, strict=True)
        for patch in patches
        if sum(value > patch[label] for value in patch) >= 2
    ]
    fit = fmean(
        -log(compute_softmax(row)[y]) for row, y in zip(logits.tolist(), labels, strict=True)
    )
    assert 0 < len(entropies) < 21
    assert coop.compute_locoop_loss(logits, patch_logits, labels).item() == approx(
        fit - fmean(entropies) / 4
    )


def test_locoop_without_background_is_coop():
    logits = torch.tensor([[3.0, 1.0]]).log()
    loss = coop.compute_locoop_loss(logits, logits[:, None], torch.tensor([0]))
    assert loss.item() == approx(-log(0.75))


def test_gl_mcm_adds_the_most_confident_patch():
    cosines, patch_logits = torch.tensor([[3.0, 1.0]]), torch.tensor([[[1.0, 1.0], [1.0, 9.0]]])
    assert coop.compute_gl_mcm_scores(cosines.log(), patch_logits.log()).item() == approx(
        -(0.75 + 0.9)
    )


def test_negprompt_loss_and_score(sample_unit_vectors):
    images, positive, negative = (
        sample_unit_vectors(4, 5),
        sample_unit_vectors(3, 5),
        sample_unit_vectors(2, 3, 5),
    )
    prompts = [*positive, *negative[0], *negative[1]]
    nis = fmean(
        -log(p) for x in images for p in compute_softmax([10 * float(x @ t) for t in prompts])
    )
    npd = -fmean(float(negative[k, c] @ positive[c]) for k in range(2) for c in range(3))
    nnd = fmean(float(negative[0, c] @ negative[1, c]) for c in range(3))
    loss = negprompt.compute_negprompt_loss(10 * images, positive, negative)
    assert loss.item() == approx(nis + 0.1 * npd + 0.05 * nnd, rel=1e-5)
    expected = [-max(compute_softmax([float(x @ t) for t in prompts])[:3]) for x in images]
    assert negprompt.compute_negprompt_scores(images, positive, negative).tolist() == approx(
        expected, 1e-5
    )


def test_mean_cosines_omit_a_class_without_siblings(sample_unit_vectors):
    pytest.importorskip("matplotlib")
    from pnps.benchmark.figures import compute_mean_cosines

    pairs = torch.tensor([[0, 1], [0, 2], [1, 0], [2, 0]])
    prompts = Prompts(
        sample_unit_vectors(4, 5), sample_unit_vectors(4, 2, 5), pairs, sample_unit_vectors(4, 2, 5)
    )
    x = sample_unit_vectors(2, 5)
    expected = (
        (x[0] @ prompts.plain[0] + x[1] @ prompts.plain[3]) / 2,
        ((prompts.positive[0] @ x[0]).mean() + (prompts.positive[3] @ x[1]).mean()) / 2,
        (prompts.negative[:2] @ x[0]).mean(),
    )
    actual = compute_mean_cosines(x, torch.tensor([0, 3]), prompts)
    assert actual == approx([float(value) for value in expected], abs=1e-6)
