from dataclasses import replace
from math import exp, log

import pytest
import torch
from sklearn.metrics import roc_auc_score

from pnps.graph import GraphSettings, compute_energy
from pnps.graph.examples import GraphExamples
from pnps.graph.head import GraphHead
from pnps.graph.training import compute_head_loss, fit_base_weights, train_head

BASE_LOGIT = 9.0


def fit_head(examples, layer_count=1, **settings):
    torch.manual_seed(0)
    head = GraphHead(examples.base_logits.shape[1], 8, layer_count, 2, vig_only=False)
    settings = GraphSettings(**{"epochs": 10, "learning_rate": 1e-2} | settings)
    train_head(head, examples, settings, seed=0, device="cpu")
    return head


def compute_view_logits(head, examples):
    rows = torch.arange(len(examples.labels))
    views = [examples.get_graphs(rows, torch.full_like(rows, view)) for view in (0, 1)]
    return [head(graphs, examples.base_logits) for graphs in views]


def create_examples(labels, class_count):
    """Return graphs of 3 patches and 2 prompts, whose views differ only in the prompts."""
    count = len(labels)
    prompts = torch.zeros(count, 3, 2, 8)
    prompts[:, 1:, :, 0] = 3
    neighbours = torch.tensor([3, 4]).expand(count, 3, 5, 2)
    patches = torch.randn(3, 8, generator=torch.Generator().manual_seed(0)).expand(count, 3, 8)
    base_logits = torch.tensor([BASE_LOGIT, 0]).expand(count, class_count, 2)
    masks = torch.eye(class_count).bool()[labels, None] & torch.tensor([[False], [True], [True]])
    return GraphExamples(patches, prompts, neighbours, masks, base_logits, labels)


def create_matching_examples(count, seed):
    """Return graphs whose prompts have the patches' sign in view 0, and the other sign in view 1.

    The sign is random, so neither the patches nor the prompts alone identify the view.
    """
    generator = torch.Generator().manual_seed(seed)
    signs = 2 * torch.randint(2, (count, 1, 1), generator=generator) - 1
    nodes = signs * torch.eye(8)[0] * 2 + 0.2 * torch.randn(count, 5, 8, generator=generator)
    prompts = torch.stack([nodes[:, 3:], -nodes[:, 3:], -nodes[:, 3:]], 1)
    examples = create_examples(torch.arange(count) % 4, 4)
    return replace(examples, patches=nodes[:, :3], prompts=prompts)


@pytest.mark.parametrize(
    ("layer_count", "has_cross_edges", "expected_auroc"),
    [(1, True, 1.0), (0, True, 0.5), (1, False, 0.5)],
)
def test_only_message_passing_learns_whether_prompts_match_patches(
    layer_count, has_cross_edges, expected_auroc
):
    examples = [create_matching_examples(256, seed) for seed in (0, 1)]
    if not has_cross_edges:
        examples = [replace(part, neighbours=part.neighbours - 3) for part in examples]
    logits = compute_view_logits(fit_head(examples[0], layer_count), examples[1])
    auroc = roc_auc_score([0] * 256 + [1] * 256, compute_energy(torch.cat(logits)))
    assert auroc == pytest.approx(expected_auroc, abs=0.02)


def test_the_vig_penalises_graphs_with_wrong_prompts_and_raises_no_logit():
    examples = create_examples(torch.arange(64) % 4, 4)
    known, ood = compute_view_logits(fit_head(examples), examples)
    assert (compute_energy(ood) > compute_energy(known) + 2).all()
    assert (known <= BASE_LOGIT).all()


def test_the_energy_loss_lowers_the_penalty_without_saturating_it():
    examples = create_examples(torch.arange(64) % 4, 4)
    head = fit_head(examples, lambda_unknown=0, margin=-20, epochs=25)
    penalties = BASE_LOGIT - compute_view_logits(head, examples)[0]
    assert ((penalties > 0.01) & (penalties < 0.12)).all()  # softplus(-2) = 0.127 at the start


def test_training_that_raises_the_held_out_loss_is_reverted():
    examples = create_examples(torch.arange(64) % 4, 4)
    known, _ = compute_view_logits(fit_head(examples, learning_rate=1, epochs=1), examples)
    torch.testing.assert_close(known, torch.full((64, 4), BASE_LOGIT - log(1 + exp(-2))))


def test_the_untrained_loss_matches_a_hand_calculation():
    examples = create_examples(torch.arange(8) % 4, 4)
    examples.class_masks[7, 2, 1:] = True  # Row 7 is the far-OOD view, and keeps one class.
    head, logit = GraphHead(4, 8, 1, 2, vig_only=False), BASE_LOGIT - log(1 + exp(-2))
    settings = GraphSettings(margin=-12, lambda_energy=0.5, lambda_unknown=2)
    ranking_loss = (3 * log(1 + 3 / 4) + log(1 + 1 / 4)) / 4
    expected = log(4) + 0.5 * (12 - logit - log(4)) ** 2 + 2 * ranking_loss
    loss = compute_head_loss(head, examples, torch.arange(8), settings)
    assert loss.item() == pytest.approx(expected, rel=1e-4)


def test_a_rare_class_is_not_penalised():
    examples = create_examples(torch.tensor([0] * 60 + [1] * 4), 3)
    head = fit_head(examples, lambda_unknown=0, lambda_energy=0, batch_size=64)
    logits = compute_view_logits(head, examples)[0]
    assert (logits.amax(1) - logits.amin(1) < 0.5).all()


def test_base_weights_recover_those_that_generated_the_labels():
    generator = torch.Generator().manual_seed(0)
    base_logits = torch.randn(5000, 4, 2, generator=generator) * torch.tensor([3, 0.2])
    probabilities = (base_logits @ torch.tensor([0.8, 5.0])).softmax(1)
    labels = probabilities.multinomial(1, generator=generator)[:, 0]
    weights, offset = fit_base_weights(base_logits, labels, margin=-10)
    assert weights.tolist() == pytest.approx([0.8, 5.0], rel=0.1)
    is_above_margin = compute_energy(base_logits @ weights + offset) > -10
    assert is_above_margin.float().mean() == pytest.approx(0.2, abs=0.01)
