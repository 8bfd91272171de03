from math import exp, log

import pytest
import torch

from pnps.graph import GraphSettings
from pnps.graph.energy import compute_energy, compute_energy_loss, compute_ranking_loss


def test_energy_loss_is_the_squared_excess_over_the_margin():
    energies = compute_energy(torch.tensor([[7.0, 7.0], [12.0, 0.0]]))
    assert energies.tolist() == pytest.approx([-7 - log(2), -log(exp(12) + 1)])
    assert compute_energy_loss(energies, -10) == pytest.approx((3 - log(2)) ** 2 / 2)


def test_the_hinge_has_a_gradient_at_the_default_margin_and_none_at_the_papers():
    logits = torch.tensor([[8.0, 2.0, 1.0]], requires_grad=True)

    def compute_gradient(margin):
        return torch.autograd.grad(compute_energy_loss(compute_energy(logits), margin), logits)[0]

    assert (compute_gradient(GraphSettings().resolve_sizes(3).margin) < 0).all()
    assert (compute_gradient(10) == 0).all()


def test_ranking_loss_averages_over_every_pair():
    known, unknown = [-12.0, -9.0], [-10.0, -5.0, -1.0]
    expected = sum(log(1 + exp(k - u)) for k in known for u in unknown) / 6
    assert compute_ranking_loss(torch.tensor(known), torch.tensor(unknown)) == pytest.approx(
        expected
    )
