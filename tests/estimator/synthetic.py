"""Gaussian classes in place of encoded images."""

import torch

from pnps.estimator import Estimator
from pnps.features import Features, TrainingSet
from pnps.scorers.pipeline import score_features

WIDTH = 32
CENTRES = torch.randn(12, WIDTH, generator=torch.Generator().manual_seed(0))


def draw_features(labels, seed, separation=1.0):
    noise = torch.randn(len(labels), WIDTH, generator=torch.Generator().manual_seed(1000 + seed))
    return Features({"backbone.embedding": separation * CENTRES[labels] + noise})


def draw_labels(classes, count):
    return torch.tensor(list(classes)).repeat_interleave(count)


def fit_estimator(features, labels, groups=None, estimator=None, **options):
    groups = torch.arange(len(labels)) if groups is None else groups
    training_set = TrainingSet(features, labels, groups, torch.arange(int(labels.max()) + 1))
    return (estimator or Estimator()).fit(training_set, groups.numpy(), **options)


def compute_flag_rate(scorer, calibrator, features, rate=0.05):
    scores = score_features(scorer, features).scores
    return (scores > calibrator.get_threshold(rate)).float().mean().item()
