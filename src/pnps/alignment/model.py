"""The learnable matrices of phase 2, and the class logits that they give."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

# The fraction of the mean cosine that the initial W^I subtracts, at up to one image a class. On
# held-out imagenet classes, 0.8 to 1 added 6 AUROC. At 50 images a class, it added none.
MAX_CENTRING = 0.9
RIDGE_PENALTY = 1e-3


class Alignment(nn.Module):
    """W^T and W^I. Both are the identity until `initialise_image_matrix` or training."""

    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.text_matrix = nn.Parameter(torch.eye(dimension))
        self.image_matrix = nn.Parameter(torch.eye(dimension))

    @torch.no_grad()
    def initialise_image_matrix(self, positive: Tensor, image_count: int = 0) -> Self:
        """Make W^I centre an image's cosines over `positive` (C, N, d), less so with more images.

        An image's cosines share an offset that says nothing about its class. MCM's softmax
        cancels it, and the energy does not.
        """
        prompts, identity = positive.flatten(0, 1), torch.eye(positive.shape[-1])
        mean, moments = prompts.mean(0), prompts.T @ prompts / len(prompts)
        # This vector's dot product with every prompt is about 1, so it shifts all cosines equally.
        shift = torch.linalg.solve(moments + RIDGE_PENALTY * identity, mean)
        fraction = (
            MAX_CENTRING * (1 - 1 / len(positive)) / max(image_count / len(positive), 1) ** 0.5
        )
        self.image_matrix.copy_(identity - fraction * shift.outer(mean))
        return self

    def project_texts(self, embeddings: Tensor) -> Tensor:
        """Multiply prompt `embeddings` (..., d) by W^T (Eq. 3), and normalise them."""
        return normalize(linear(embeddings, self.text_matrix), dim=-1)

    def project_images(self, embeddings: Tensor) -> Tensor:
        """Multiply image `embeddings` (..., d) by W^I, and normalise them."""
        return normalize(linear(embeddings, self.image_matrix), dim=-1)


def compute_positive_logits(
    images: Tensor,  # (b, d)
    positive: Tensor,  # (C, N, d)
    temperature: float,
) -> Tensor:
    """Return the (b, C) logits whose softmax is p+ (Eq. 4)."""
    cosines = (images @ positive.flatten(0, 1).T).unflatten(1, positive.shape[:2])
    return (cosines / temperature).logsumexp(-1)
