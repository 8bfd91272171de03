"""The inputs and parameters of pytorch-ood's detectors."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pnps.benchmark.methods.post_hoc import fit_head
from pnps.benchmark.registry import find_methods

ood = pytest.importorskip("pytorch_ood.detector")


def compute_scores(name, trial):
    return find_methods([name])[0].function(trial)[1].float()


def test_the_head_is_scikit_learns_logistic_regression(trial):
    from sklearn.linear_model import LogisticRegression

    vectors, labels = trial.train.vectors, trial.labels
    weight, bias = fit_head(trial).parameters()
    reference = LogisticRegression(C=100, tol=1e-8, max_iter=5000).fit(vectors.double(), labels)
    expected = reference.predict_proba(trial.images.vectors.double())
    actual = (trial.images.vectors @ weight.T + bias).softmax(1)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_the_post_hoc_scores_follow_their_definitions(trial):
    head, z, train = fit_head(trial), trial.images.vectors, trial.train.vectors
    p = head(z).softmax(1)
    expected = {
        "msp": -p.amax(1),
        "maxlogit": -head(z).amax(1),
        "energy": -head(z).logsumexp(1),
        "gradnorm": -z.abs().sum(1) * (3 * p - 1).abs().sum(1) / 3,
        "react": -head(z.clamp(max=train.quantile(0.9))).logsumexp(1),
        "knn": (z[:, None] - train).norm(dim=2).amin(1),
        "mcm": -(z @ trial.texts.T).softmax(1).amax(1),
        "fdbd": ood.fDBD(None, head).fit_features(train).predict_features(z),
    }
    for name, values in expected.items():
        assert_close(compute_scores(name, trial), values, atol=1e-4, rtol=1e-4, msg=name)


def test_odin_steps_by_a_fraction_of_the_pixel_range(trial):
    tower, head = trial.backbone.build_module(), fit_head(trial)
    pixels = np.stack(
        [trial.shared_extractor.load_pixels(file, "backbone") for file in trial.image_files]
    )
    x = torch.from_numpy(pixels).float().requires_grad_()

    def compute_confidence(pixels):
        return (head(tower(pixels)["embedding"]) / 1000).softmax(1).amax(1)

    compute_confidence(x).log().sum().backward()
    expected = -compute_confidence(x + 255 * 0.0014 * x.grad.sign())
    assert (expected + compute_confidence(x)).abs().mean() > 1e-6
    assert_close(compute_scores("odin", trial), expected.detach(), atol=2e-7, rtol=0)


def test_vos_samples_from_the_tail_of_each_class():
    from pnps.benchmark.methods.vos import sample_virtual_outliers

    torch.manual_seed(0)
    labels = torch.arange(2).repeat(500)
    means = torch.eye(2)
    vectors = means[labels] + 0.05 * torch.randn(1000, 2)
    outliers = sample_virtual_outliers(vectors, labels, 2).unflatten(0, (2, -1))
    # 1% of a plane's normal distribution lies beyond 3.03 standard deviations.
    radii = (outliers - means[:, None]).norm(dim=2) / 0.05
    assert radii.min() > 2.5 and radii.max() < 5
