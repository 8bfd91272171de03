import json
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load, load_file, save
from sklearn.metrics import roc_auc_score
from torch.nn.functional import normalize

from pnps.alignment import Alignment, AlignmentSettings, CrossFitResult, compute_positive_logits
from pnps.features import OUTLIER_LABEL, Features
from pnps.graph import GraphSettings, cross_fitting
from pnps.scorers import paper
from pnps.scorers.paper import PaperScorer
from pnps.scorers.paper_format_1 import convert_format_1
from tests.alignment.synthetic_task import EMBEDDING, PATCHES, UNEVEN_SUPERCLASSES, SyntheticTask

ALIGNMENT = AlignmentSettings(steps=10, learning_rate=1e-3, temperature=0.05)
GRAPH = GraphSettings(width=8, layers=2, epochs=1, max_grid_size=2)


def fit_scorer(task, images, alignment=ALIGNMENT, graph=GRAPH):
    return PaperScorer(task.prompts, alignment, graph).fit(images)


def serialise_state(state):
    config = json.loads(json.dumps(state.config))
    return replace(state, config=config, tensors=load(save(dict(state.tensors))))


def serialise_tensors(scorer):
    return save(dict(scorer.get_state().tensors))


@pytest.fixture(scope="module")
def scorer():
    task = SyntheticTask()
    scorer = fit_scorer(task, task.sample_images([30] * 6))
    # The fit may restore the zero readout, which would hide the ViG from these tests.
    scorer.graph_model.head.shared_readout += torch.linspace(-0.1, 0.1, 8)
    return scorer


@pytest.fixture
def synthetic_task():
    task = SyntheticTask()
    task.generator.manual_seed(1)
    return task


def test_training_improves_accuracy_and_auroc(scorer, synthetic_task):
    images = synthetic_task.sample_images([20] * 9)
    logits, scores = scorer(images.features)
    is_known = images.labels < 6
    assert (logits.argmax(1) == images.labels)[is_known].float().mean() > 0.95
    aligned_scores = scorer.compute_scores(
        scorer.compute_aligned_logits(images.features[EMBEDDING])
    )
    assert roc_auc_score(~is_known, scores) > max(0.9, roc_auc_score(~is_known, aligned_scores))


def test_phase_2_logits_apply_both_matrices(scorer, synthetic_task):
    tensors, embedding = scorer.get_state().tensors, normalize(torch.arange(24.0), dim=0)
    image = normalize(tensors["image_matrix"] @ embedding, dim=0)
    expected = [
        sum((image @ normalize(tensors["text_matrix"] @ p, dim=0) / 0.05).exp() for p in prompts)
        for prompts in synthetic_task.prompts.positive
    ]
    logits = scorer.compute_aligned_logits(embedding[None])[0]
    torch.testing.assert_close(logits, torch.stack(expected).log())
    for key in ("image_matrix", "text_matrix"):
        assert (tensors[key] - torch.eye(24)).abs().max() > 1e-3


@pytest.mark.parametrize("score", ["energy", "mcm"])
def test_scores_without_a_graph_match_their_definitions(synthetic_task, score):
    alignment = ALIGNMENT.model_copy(update={"positive_prompts": False})
    scorer = PaperScorer(synthetic_task.prompts, alignment, GraphSettings(score=score))
    features = synthetic_task.sample_images([1] * 9).features
    cosines = features[EMBEDDING] @ synthetic_task.prompts.plain.T
    expected = {
        "energy": -(3 * (cosines / 0.05).exp().sum(1)).log(),
        "mcm": -(cosines.exp().amax(1) / cosines.exp().sum(1)),
    }
    torch.testing.assert_close(scorer(features).scores, expected[score])


@pytest.mark.parametrize("image_count", [0, 1])
def test_without_held_out_images_nothing_is_trained(synthetic_task, image_count):
    prompts, images = synthetic_task.prompts, synthetic_task.sample_images([image_count] * 6)
    scorer = PaperScorer.from_state(fit_scorer(synthetic_task, images).get_state())
    expected = normalize(prompts.positive + prompts.plain[:, None], dim=-1)
    torch.testing.assert_close(scorer.get_tuned_prompts()[0], expected)
    initial = Alignment(24).initialise_image_matrix(expected)
    torch.testing.assert_close(scorer.alignment.image_matrix, initial.image_matrix)


@pytest.mark.parametrize("image_count", [1, 10])
@pytest.mark.parametrize("whitened_cosine", [True, False])
def test_only_the_whitened_cosine_classifies_by_patches_alone(image_count, whitened_cosine):
    task = SyntheticTask()
    images, test_images = task.sample_images([image_count] * 6), task.sample_images([20] * 6)
    graph = GRAPH.model_copy(update={"whitened_cosine": whitened_cosine, "epochs": 0})
    scorer = fit_scorer(task, images, graph=graph)
    logits = scorer(test_images.features | {EMBEDDING: torch.zeros(120, 24)}).logits
    assert ((logits.argmax(1) == test_images.labels).float().mean() > 0.8) == whitened_cosine


def test_training_graphs_use_out_of_fold_logits(synthetic_task, monkeypatch):
    """On random labels, logits from a model that has seen the images would predict the labels."""
    recorded = []
    monkeypatch.setattr(cross_fitting, "train_head", lambda _, part, *a: recorded.append(part))
    task = SyntheticTask(dimension=128)
    images = task.sample_images([10] * 6, deviation=10)
    images = replace(images, labels=torch.arange(60) % 6)
    fit_scorer(task, images, ALIGNMENT.model_copy(update={"steps": 30}))
    [examples] = recorded
    accuracies = (examples.base_logits.argmax(1) == examples.labels[:, None]).float().mean(0)
    assert (accuracies < 0.4).all()
    assert len(examples.labels) == 60


def test_phase_3_receives_each_folds_own_logits_and_prompts(synthetic_task, monkeypatch):
    alignments = {fold: Alignment(24).requires_grad_(False) for fold in range(3)}
    for alignment in alignments.values():
        alignment.text_matrix += synthetic_task.sample_noise(24, 24)
    result = CrossFitResult(Alignment(24).requires_grad_(False), alignments, 0)
    monkeypatch.setattr(paper, "cross_fit_alignment", Mock(return_value=result))
    monkeypatch.setattr(paper, "fit_graph_model", mock := Mock(return_value=torch.empty(0, 6)))
    images = synthetic_task.sample_images([6] * 6)
    fit_scorer(synthetic_task, images)
    folds, logits, project_prompts = mock.call_args.args[3:]
    for fold, alignment in alignments.items():
        positive = alignment.project_texts(synthetic_task.prompts.positive)
        expected = compute_positive_logits(images.features[EMBEDDING], positive, 0.05)
        torch.testing.assert_close(logits[folds == fold], expected[folds == fold])
        torch.testing.assert_close(project_prompts(fold)[:18], positive.flatten(0, 1))


def test_most_known_energies_lie_below_the_margin(scorer, synthetic_task):
    scores = scorer(synthetic_task.sample_images([50] * 6).features).scores
    assert 0.6 < (scores < -10).float().mean() < 0.97


def test_an_upsampled_patch_grid_gives_equal_scores_after_saving(scorer, synthetic_task):
    features = synthetic_task.sample_images([1] * 6, patch_count=4).features
    patches = features[PATCHES].view(6, 2, 1, 2, 1, 24).expand(6, 2, 2, 2, 2, 24).flatten(1, 4)
    loaded = PaperScorer.from_state(serialise_state(scorer.get_state()))
    torch.testing.assert_close(loaded(features | {PATCHES: patches}), scorer(features))


def test_contributions_sum_to_the_excess_over_the_median_known_score(scorer, synthetic_task):
    features = synthetic_task.sample_images([50] * 6).features
    contributions, scores = scorer.compute_contributions(features), scorer(features).scores
    assert list(contributions) == ["prompts", "graph"]
    assert (sum(contributions.values()) - scores).std() < 1e-4
    for values in (contributions["prompts"], sum(contributions.values())):
        assert 0.25 < (values > 0).float().mean() < 0.75


@pytest.mark.parametrize("patch_count", [1, 2, 16])
def test_a_score_is_independent_of_the_batch(scorer, synthetic_task, patch_count):
    features = synthetic_task.sample_images([1] * 6, patch_count).features
    scores = [scorer(batch).scores for batch in features.iterate_batches(1)]
    torch.testing.assert_close(torch.cat(scores), scorer(features).scores)


def test_gradients_reach_the_embedding_and_each_patch(scorer, synthetic_task):
    features = synthetic_task.sample_images([1] * 6).features
    inputs = [tensor.requires_grad_() for tensor in features.values()]
    for gradient in torch.autograd.grad(scorer(features).scores.sum(), inputs):
        assert (gradient.norm(dim=-1) > 0).all()


def test_negative_prompts_reach_the_score_through_the_graph(scorer, synthetic_task):
    state, features = scorer.get_state(), synthetic_task.sample_images([2] * 6).features
    state = replace(state, tensors=state.tensors | {"negative": -state.tensors["negative"]})
    difference = PaperScorer.from_state(state)(features).scores - scorer(features).scores
    assert difference.abs().max() > 1e-4


def test_fit_depends_on_the_seed_alone_and_modifies_nothing(synthetic_task):
    images = synthetic_task.sample_images([5] * 6)
    unfitted = PaperScorer(synthetic_task.prompts, ALIGNMENT, GRAPH)
    random_state, initial_tensors = torch.get_rng_state(), serialise_tensors(unfitted)
    with torch.no_grad():  # as the estimator calls it
        fitted = unfitted.fit(images)
    assert torch.equal(random_state, torch.get_rng_state())
    assert serialise_tensors(unfitted) == initial_tensors
    torch.rand(1)
    loaded = PaperScorer.from_state(fitted.get_state())
    assert serialise_tensors(loaded.fit(images)) == serialise_tensors(fitted)
    assert serialise_tensors(unfitted.fit(replace(images, seed=1))) != serialise_tensors(fitted)


def test_fit_reads_lazy_patches_in_batches_and_ignores_outliers(synthetic_task):
    images, batch_sizes = synthetic_task.sample_images([25] * 7), []
    images = replace(images, labels=images.labels.masked_fill(images.labels == 6, OUTLIER_LABEL))

    def load_patches(rows):
        batch_sizes.append(len(rows))
        return images.features[PATCHES][rows]

    lazy_images = replace(images, features=images.features | {PATCHES: load_patches})
    expected = fit_scorer(synthetic_task, images.select_rows(images.labels >= 0))
    assert serialise_tensors(fit_scorer(synthetic_task, lazy_images)) == serialise_tensors(expected)
    assert max(batch_sizes) <= 128


@pytest.mark.parametrize(
    ("superclasses", "counts", "has_graph"),
    [
        (UNEVEN_SUPERCLASSES, [0] * 6, False),
        (UNEVEN_SUPERCLASSES, [1] * 6, True),
        (UNEVEN_SUPERCLASSES, [60, 1, 2, 1, 5, 20], True),
        (UNEVEN_SUPERCLASSES, [0, 20, 20, 20, 20, 0], True),
        ([[0]], [10], True),
        ([[0]], [2], True),
        ([[0, 1]], [6, 6], True),
        ([[0], [1]], [2, 1], True),
    ],
)
def test_any_number_of_classes_and_images(superclasses, counts, has_graph):
    task = SyntheticTask(superclasses)
    scorer = fit_scorer(task, task.sample_images(counts))
    assert scorer.required_features == (EMBEDDING, PATCHES)[: 1 + has_graph]
    images = task.sample_images([10] * (len(counts) + 3), deviation=0.3)
    logits, scores = scorer(images.features.select_names(scorer.required_features))
    is_known = images.labels < len(counts)
    assert (logits.argmax(1) == images.labels)[is_known].float().mean() > 0.8
    assert roc_auc_score(~is_known, scores) > 0.8


def test_a_class_with_one_group_is_never_held_out(monkeypatch):
    task, recorded = SyntheticTask([[0, 1]]), []
    monkeypatch.setattr(cross_fitting, "train_head", lambda _, part, *a: recorded.append(part))
    images = task.sample_images([10, 10])
    fit_scorer(task, replace(images, groups=images.groups * images.labels))
    assert recorded[0].labels.tolist() == [1] * 10


@pytest.mark.parametrize(
    ("alignment", "graph"),
    [
        ({}, {}),
        ({"positive_prompts": False}, {}),
        ({"negative_prompts": False}, {}),
        ({}, {"score": "mcm"}),
        ({}, {"score": "energy"}),
        ({}, {"prompt_nodes": "none"}),
        ({}, {"prompt_nodes": "as_written"}),
        ({}, {"layers": 0}),
        ({}, {"whitened_cosine": False}),
        ({}, {"max_grid_size": None}),
    ],
)
def test_each_variant_gives_equal_outputs_after_saving(synthetic_task, alignment, graph):
    settings = ALIGNMENT.model_copy(update=alignment), GRAPH.model_copy(update=graph)
    scorer = fit_scorer(synthetic_task, synthetic_task.sample_images([5] * 6), *settings)
    loaded = PaperScorer.from_state(serialise_state(scorer.get_state()))
    features = synthetic_task.sample_images([2] * 9).features
    assert (PATCHES in loaded.required_features) == ("score" not in graph)
    torch.testing.assert_close(loaded(features), scorer(features), rtol=0, atol=0)


def test_the_encoder_name_prefixes_the_required_features(synthetic_task):
    scorer = PaperScorer(synthetic_task.prompts, ALIGNMENT, GRAPH, encoder_name="clip")
    loaded = PaperScorer.from_state(serialise_state(scorer.get_state()))
    assert loaded.required_features == ("clip.embedding", "clip.patches")


def test_forward_creates_no_tensor_on_another_device(scorer, synthetic_task):
    batch = next(synthetic_task.sample_images([1] * 6).features.iterate_batches(6, "meta"))
    assert PaperScorer.from_state(scorer.get_state()).to("meta")(batch).scores.is_meta


def test_a_format_1_scorer_gives_its_released_outputs():
    directory = Path(__file__).parents[1] / "formats" / "1" / "paper"
    manifest = json.loads((directory / "detector.json").read_text())
    tensors, settings = load_file(directory / manifest["tensors"]), manifest["settings"]
    state = convert_format_1(
        tensors, AlignmentSettings(**settings["alignment"]), GraphSettings(**settings["graph"])
    )
    embeddings = tensors["training.vectors"]
    noise = torch.arange(3 * 16 * 32.0).square().remainder(97) / 485 - 0.1
    patches = normalize((embeddings[:48].flatten() + noise).view(3, 16, 32), dim=-1)
    features = Features({EMBEDDING: embeddings[::20], PATCHES: patches})
    logits, scores = PaperScorer.from_state(serialise_state(state))(features)
    # Computed by the released code, at commit 73e53a7.
    expected_logits = [
        [5.673874, -3.283381, -3.652676],
        [10.265170, 13.731456, 9.914444],
        [1.809577, 7.286461, 8.363321],
    ]
    torch.testing.assert_close(logits, torch.tensor(expected_logits), rtol=0, atol=1e-4)
    assert scores.tolist() == pytest.approx([-5.674092, -13.783314, -8.657548], abs=1e-4)


class TensorInputs(torch.nn.Module):
    def __init__(self, scorer):
        super().__init__()
        self.scorer = scorer

    def forward(self, embedding, patches):
        return tuple(self.scorer(Features({EMBEDDING: embedding, PATCHES: patches}, 0)))


def test_onnx_export_agrees_for_another_batch_size(scorer, synthetic_task):
    pytest.importorskip("onnxruntime")
    inputs = tuple(synthetic_task.sample_images([1] * 3, 16).features.values())
    shapes = [{0: torch.export.Dim.DYNAMIC}] * 2
    program = torch.onnx.export(
        TensorInputs(scorer).eval(), inputs, dynamic_shapes=shapes, opset_version=20, verbose=False
    )
    features = synthetic_task.sample_images([1] * 7, 16).features
    outputs = tuple(program(*features.values()))
    torch.testing.assert_close(outputs, tuple(scorer(features)), rtol=0, atol=1e-3)
