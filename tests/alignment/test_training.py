from dataclasses import replace

import pytest
import torch
from pydantic import ValidationError

from pnps.alignment import (
    Alignment,
    AlignmentSettings,
    compute_positive_logits,
    cross_fit_alignment,
    losses,
)
from pnps.alignment.training import AlignmentTrainer
from tests.alignment.synthetic_task import EMBEDDING, SyntheticTask

FAST_SETTINGS = {"learning_rate": 3e-3, "temperature": 0.05}


def create_trainer(prompts, images, **settings):
    settings = AlignmentSettings(**FAST_SETTINGS | settings)
    return AlignmentTrainer(prompts, images.features[EMBEDDING], images.labels, settings, seed=0)


def train_alignment(prompts, images, step_count, **settings):
    trainer = create_trainer(prompts, images, **settings)
    for _ in range(step_count):
        trainer.run_step()
    return trainer.copy_model()


def cross_fit(prompts, images, **settings):
    settings, folds = AlignmentSettings(**FAST_SETTINGS | settings), images.groups % 5
    embeddings = images.features[EMBEDDING]
    return cross_fit_alignment(prompts, embeddings, images.labels, folds, settings, seed=0)


def compute_accuracy(model, prompts, images):
    embeddings = model.project_images(images.features[EMBEDDING])
    logits = compute_positive_logits(embeddings, model.project_texts(prompts.positive), 0.05)
    return (logits.argmax(1) == images.labels).float().mean()


def permute_prompts(task):
    return replace(task.prompts, positive=task.prompts.positive.roll(1, 0))


def test_training_learns_classes_with_permuted_prompts():
    task = SyntheticTask()
    prompts = permute_prompts(task)
    images, test_images = task.sample_images([20] * 6), task.sample_images([20] * 6)
    assert compute_accuracy(train_alignment(prompts, images, 0), prompts, test_images) < 0.3
    assert compute_accuracy(train_alignment(prompts, images, 60), prompts, test_images) > 0.9


@pytest.mark.parametrize("nir", ["mean_of_logs", "as_written"])
@pytest.mark.parametrize("has_positive", [True, False])
@pytest.mark.parametrize("has_negative", [True, False])
def test_total_loss_is_the_weighted_sum_of_the_enabled_losses(nir, has_positive, has_negative):
    task = SyntheticTask()
    prompts, images = task.prompts, task.sample_images([2] * 6)
    embeddings, labels, pairs = images.features[EMBEDDING], images.labels, prompts.pairs
    positive = prompts.positive if has_positive else prompts.plain[:, None]
    opposite = prompts.negative[[pairs.tolist().index([b, a]) for a, b in pairs.tolist()]]
    log_scores = losses.compute_log_matching_scores(
        embeddings, prompts.negative, opposite, 1 if nir == "as_written" else 0.05
    )
    expected = losses.compute_pir_loss(embeddings, labels, positive, 0.05)
    expected += 0.02 * losses.compute_ppd_loss(positive)
    if has_negative:
        expected += losses.compute_nir_loss(
            log_scores, labels, pairs, as_written=nir == "as_written"
        )
        expected += 0.03 * losses.compute_nnd_loss(prompts.negative)
        expected += has_positive * 0.05 * losses.compute_npd_loss(positive, prompts.negative, pairs)
    weights = {"lambda_positive": 0.02, "lambda_negative": 0.03, "lambda_npd": 0.05}
    switches = {"positive_prompts": has_positive, "negative_prompts": has_negative}
    trainer = create_trainer(prompts, images, nir=nir, **weights, **switches)
    trainer.model = Alignment(24)
    torch.testing.assert_close(trainer.compute_loss(embeddings, labels), expected)


def test_a_step_projects_only_a_sample_of_the_negative_prompts(monkeypatch):
    task = SyntheticTask([list(range(start, start + 10)) for start in range(0, 100, 10)])
    counts = []
    monkeypatch.setattr(losses, "compute_nnd_loss", lambda n: counts.append(len(n)) or n.sum())
    train_alignment(task.prompts, task.sample_images([1] * 100), 2, pairs_per_step=20)
    assert counts == [27, 27]  # three classes with nine siblings each, of 900 pairs


def test_the_initial_centring_depends_on_the_image_count():
    task = SyntheticTask()
    model = create_trainer(task.prompts, task.sample_images([9] * 6)).model
    expected = Alignment(24).initialise_image_matrix(task.prompts.positive, 54)
    assert torch.equal(model.image_matrix, expected.image_matrix)


def test_batches_are_balanced_by_class(monkeypatch):
    task, batches = SyntheticTask([[0], [1]]), []

    def record_labels(images, labels, *_):
        batches.append(labels)
        return images.sum()

    monkeypatch.setattr(losses, "compute_pir_loss", record_labels)
    train_alignment(task.prompts, task.sample_images([95, 5]), 2)
    assert torch.cat(batches).float().mean() == pytest.approx(0.5, abs=0.1)


def test_a_fold_alignment_is_trained_without_its_fold_and_the_final_one_on_all_images():
    task = SyntheticTask()
    prompts, images = permute_prompts(task), task.sample_images([10] * 6)
    result = cross_fit(prompts, images, steps=10)
    expected = train_alignment(prompts, images.select_rows(images.groups % 5 != 2), 10)
    assert result.step_count == 10
    assert torch.equal(result.fold_alignments[2].image_matrix, expected.image_matrix)
    expected = train_alignment(prompts, images, 10)
    assert torch.equal(result.alignment.text_matrix, expected.text_matrix)


def test_training_stops_early_on_random_labels():
    task = SyntheticTask()
    images = task.sample_images([10] * 6)
    images = replace(images, labels=images.labels[torch.randperm(60, generator=task.generator)])
    assert cross_fit(task.prompts, images, learning_rate=2e-2, steps=500).step_count <= 50


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"steps": -1}, {"lamda_npd": 1}])
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(ValidationError):
        AlignmentSettings(**settings)
