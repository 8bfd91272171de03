"""The energy score and the losses on it."""

from torch import Tensor
from torch.nn.functional import relu, softplus


def compute_energy(logits: Tensor) -> Tensor:  # (b, C)
    """Return the (b,) energies E(G) at T = 1 (Eq. 17). Higher means more likely OOD."""
    return -logits.logsumexp(-1)


def compute_energy_loss(energies: Tensor, margin: float) -> Tensor:  # (b,)
    """Return L_energy (Eq. 17), the mean squared excess of known `energies` over `margin`."""
    return relu(energies - margin).square().mean()


def compute_ranking_loss(known_energies: Tensor, ood_energies: Tensor) -> Tensor:
    """Return the pairwise logistic loss for ranking each OOD energy above each known one."""
    return softplus(known_energies[:, None] - ood_energies).mean()
