"""Each score against an independent computation, and the protocol on every registered scorer."""

import json

import numpy as np
import pytest
import torch
from sklearn.covariance import shrunk_covariance
from sklearn.kernel_ridge import KernelRidge
from torch.nn.functional import normalize

from pnps.features import Features, TextEmbeddings, TrainingSet
from pnps.scorers import SCORERS
from pnps.scorers.adapted import AdaptedScorer, OodRegressor
from pnps.scorers.attention import AttentionPooling
from pnps.scorers.average import AverageScorer
from pnps.scorers.ensemble import EnsembleWeights, ScorerEnsemble
from pnps.scorers.hybrid import HybridScorer
from pnps.scorers.kernel_ridge import KernelRidgeScorer
from pnps.scorers.mahalanobis import MahalanobisScorer
from pnps.scorers.max_logit import MaxLogitScorer
from pnps.scorers.negative_label import NegativeLabelScorer
from pnps.scorers.pipeline import ScorerPipeline
from pnps.scorers.whitening import Whitening
from pnps.scorers.word_profile import WordProfileScorer
from pnps.scorers.words import WordMatcher

GENERATOR = torch.Generator().manual_seed(0)
CLASSES, WORDS = (normalize(torch.randn(count, 24, generator=GENERATOR)) for count in (3, 40))
TEXTS = TextEmbeddings(CLASSES, CLASSES, torch.cat([WORDS, CLASSES[:1]]))
MATCHER = WordMatcher(features=["x"]).fit_texts(TEXTS)


def draw_set(count):
    labels = torch.arange(3).repeat(count)
    x = normalize(CLASSES[labels] + 0.1 * torch.randn(3 * count, 24, generator=GENERATOR))
    features = Features({"x": x, "logits": x @ CLASSES.T})
    return TrainingSet(features | MATCHER(features), labels, labels, torch.arange(3), texts=TEXTS)


TRAINING, QUERIES = draw_set(10), draw_set(2)
X, Y, Q = TRAINING.features["x"].numpy(), TRAINING.labels.numpy(), QUERIES.features["x"].numpy()


@pytest.mark.parametrize("count", [3, 10])  # The low-rank form, and the dense one.
def test_whitened_distance_is_the_mahalanobis_distance(count):
    training = TRAINING.select_rows(torch.arange(3 * count))
    x, y = X[: 3 * count], Y[: 3 * count]
    means = np.stack([x[y == label].mean(0) for label in range(3)])
    precision = np.linalg.inv(24 * shrunk_covariance(np.cov((x - means[y]).T, bias=True), 0.3))
    distances = [[(q - mean) @ precision @ (q - mean) for mean in means] for q in Q]
    whitening = Whitening(features=["x"], output="z", shrinkage=0.3)
    ensemble = ScorerEnsemble({"m": MahalanobisScorer(features=["z"])}, [whitening]).fit(training)
    expected = -0.5 * np.log(np.array(distances) + 1e-3)
    assert ensemble(QUERIES.features).logits.numpy() == pytest.approx(expected, abs=1e-3)


def test_cosine_kernel_ridge_matches_scikit_learn():
    expected = KernelRidge(alpha=0.1, kernel="rbf", gamma=1.5).fit(X, np.eye(3)[Y]).predict(Q)
    logits = KernelRidgeScorer(features=["x"]).fit(TRAINING)(QUERIES.features).logits
    assert logits.numpy() == pytest.approx(expected, abs=1e-4)


def test_rational_quadratic_kernel_ridge_matches_scikit_learn_with_outliers():
    labels = torch.where(torch.arange(30) < 27, TRAINING.labels, -1)
    variance = np.mean([X[:27][Y[:27] == label].var(0).sum() for label in range(3)])
    model = KernelRidge(
        alpha=0.1, kernel=lambda a, b: 1 / (1 + np.square(a - b).sum() / (3 * variance))
    )
    expected = model.fit(X, np.vstack([np.eye(3)[Y[:27]], np.full((3, 3), -0.5)])).predict(Q)
    scorer = KernelRidgeScorer(features=["x"], kernel="rational_quadratic")
    fitted = scorer.fit(TrainingSet(TRAINING.features, labels, labels, torch.arange(3)))
    assert fitted(QUERIES.features).logits.numpy() == pytest.approx(expected, abs=1e-4)


def test_negative_label_score_excludes_synonyms_of_a_class():
    scorer = NegativeLabelScorer().fit(TRAINING.select_rows(TRAINING.labels[:0]))
    expected = (
        Q @ CLASSES.numpy().T
        - np.log(np.exp(100.0 * Q.astype(float) @ WORDS.numpy().T).sum(1))[:, None] / 100
    )
    assert scorer(QUERIES.features).logits.numpy() == pytest.approx(expected, abs=1e-3)


def test_word_profile_is_the_bhattacharyya_coefficient():
    p, q = ((60 * MATCHER.compute_matches(torch.tensor(x))[1]).softmax(1).numpy() for x in (X, Q))
    expected = np.sqrt(q) @ np.sqrt([p[label == Y].mean(0) for label in range(3)]).T
    logits = WordProfileScorer().fit(TRAINING)(QUERIES.features).logits
    assert logits.numpy() == pytest.approx(expected, abs=2e-3)


def test_ensemble_terms_on_a_case_worked_by_hand():
    weights = EnsembleWeights(
        *map(torch.tensor, ([100.0, 0], [2.0, 3], [1.0, 1], [0.0, 0.5], [1.0, 2]))
    )
    member_logits = torch.tensor([[[0.0, 9], [0.5, -1]]])  # The first member chooses class 1.
    terms = weights.compute_terms(member_logits, torch.tensor([[0, 1]]), 4)
    assert terms[0].tolist() == pytest.approx([2 * 0.5 / 2, 3 * 2 / 2, -0.5 / 2])


def test_attention_learns_the_informative_patch():
    def pool_patches(labels, informative_labels):
        patches = 0.3 * torch.randn(90, 16, 24, generator=GENERATOR)
        patches[:, 0] = CLASSES[informative_labels] + WORDS[0]
        features = Features(
            {"x": normalize(patches.mean(1)), "patches": normalize(patches, dim=-1)}
        )
        attention = AttentionPooling(features=["x", "patches"], output="pooled")
        training_set = TrainingSet(features, labels, torch.arange(90), torch.arange(3))
        pooled = attention.cross_fit(training_set, torch.arange(90) // 18)[1]["pooled"]
        return [(x * CLASSES[labels]).sum(1).mean() for x in (pool_uniformly(features), pooled)]

    def pool_uniformly(features):
        return normalize(normalize(features["patches"].mean(1)) + 0.7 * features["x"])

    labels = torch.arange(3).repeat(30)
    uniform, learnt = pool_patches(labels, labels)
    assert learnt > uniform + 0.1


def build_scorers():
    members = {
        "mahalanobis": MahalanobisScorer(features=["x"]),
        "kernel_ridge": KernelRidgeScorer(features=["x"]),
        "max_logit": MaxLogitScorer(features=["logits"]),
        "negative_label": NegativeLabelScorer(),
        "word_profile": WordProfileScorer(),
    }
    ensemble, is_first = ScorerEnsemble(members), torch.tensor([True, False, False])
    sides = [ensemble.fit(TRAINING.select_classes(mask)) for mask in (is_first, ~is_first)]
    tensors = {
        "mean_0": torch.zeros(24),
        "centres": CLASSES,
        "weights": torch.ones(3),
        "corrections": torch.ones(3),
    }
    fitted = ensemble.fit(TRAINING)
    return {name: member.fit(TRAINING) for name, member in members.items()} | {
        "ensemble": fitted,
        "average": AverageScorer([fitted, fitted], [0.3, 0.7]),
        "hybrid": HybridScorer(sides, torch.arange(3), torch.zeros(2)),
        "adapted": AdaptedScorer(fitted, OodRegressor(tensors, features=["x"])),
        "pipeline": ScorerPipeline({"words": MATCHER}, fitted),
    }


# The scorers that read patches have these checks in their own files.
@pytest.mark.parametrize(
    "type_name", [x for x in SCORERS.entries if not x.startswith(("paper", "patch"))]
)
def test_registered_scorer_follows_the_protocol(type_name):
    scorer = build_scorers()[type_name]
    features = QUERIES.features.select_names(scorer.required_features)
    logits, scores = scorer(features)
    assert logits.argmax(1).tolist() == QUERIES.labels.tolist()
    state = scorer.get_state()
    assert state.type == type_name and json.loads(json.dumps(state.config)) == state.config
    assert torch.equal(SCORERS.load_component(state)(features).scores, scores)
    alone = torch.cat([scorer(batch).scores for batch in features.iterate_batches(1)])
    assert torch.allclose(alone, scores, atol=1e-4)
    if hasattr(scorer, "compute_contributions"):
        assert torch.allclose(
            sum(scorer.compute_contributions(features).values()), scores, atol=1e-4
        )

    class ExportedScorer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scorer = scorer

        def forward(self, *tensors):
            return self.scorer(Features(dict(zip(features, tensors, strict=True)))).scores

    program = torch.export.export(ExportedScorer(), tuple(features.values()))
    assert torch.allclose(program.module()(*features.values()), scores, atol=1e-5)
