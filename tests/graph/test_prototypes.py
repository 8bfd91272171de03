import numpy as np
import torch
from sklearn.covariance import ledoit_wolf

from pnps.graph.prototypes import WhitenedPrototypes


def test_cosines_are_those_of_the_ledoit_wolf_metric():
    rng = np.random.default_rng(0)
    labels = np.arange(30) % 3
    pooled = rng.normal(size=(30, 8)) * np.arange(1, 9) + 3 * rng.normal(size=(3, 8))[labels]
    means = np.stack([pooled[labels == c].mean(0) for c in range(3)])
    metric = np.linalg.inv(ledoit_wolf(pooled - means[labels], assume_centered=True)[0])
    expected = [
        [
            x @ metric @ m / np.sqrt((x @ metric @ x) * (m @ metric @ m))
            for m in means - pooled.mean(0)
        ]
        for x in pooled - pooled.mean(0)
    ]
    vectors = torch.tensor(pooled).float()
    cosines = WhitenedPrototypes(4, 8).fit(vectors, torch.tensor(labels))(vectors)
    np.testing.assert_allclose(cosines[:, :3], expected, atol=1e-4)
    assert torch.equal(cosines[:, 3], cosines[:, :3].amax(1))  # a class with no image


def test_identical_images_give_finite_cosines():
    pooled = torch.ones(4, 8)
    assert (
        WhitenedPrototypes(2, 8)
        .fit(pooled, torch.tensor([0, 0, 1, 1]))(pooled + 1)
        .isfinite()
        .all()
    )
