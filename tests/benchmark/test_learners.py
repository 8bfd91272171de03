"""Prompt learning through real, tiny towers."""

import pytest
import torch
from torch.nn.functional import cross_entropy, normalize
from torch.testing import assert_close

from pnps.benchmark.methods import cocoop, coop
from pnps.benchmark.methods.context import ContextEncoder, sample_batch


@pytest.mark.parametrize("family", ["tiny_siglip", "tiny_clip"])
def test_a_context_of_real_words_encodes_as_transformers_does(family, request, create_trial):
    from transformers import AutoModel

    directory = request.getfixturevalue(family)
    trial = create_trial(directory)
    encoder, tokenizer = ContextEncoder(trial), trial.backbone.tokenizer
    model = AutoModel.from_pretrained(directory)
    texts = [f"a photo of a {name.replace('_', ' ')}" for name in trial.classes]
    size = model.config.text_config.max_position_embeddings
    ids = tokenizer(texts, padding="max_length", max_length=size, return_tensors="pt").input_ids
    expected = normalize(model.get_text_features(input_ids=ids).pooler_output, dim=1)
    actual = encoder.encode_classes(encoder.create_context(len(encoder.prefix_ids)))
    assert_close(actual, expected.detach(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["tiny_siglip", "tiny_clip"])
def test_a_name_that_is_truncated_keeps_its_end_token(family, request, create_trial):
    trial = create_trial(request.getfixturevalue(family))
    encoder, tokenizer = ContextEncoder(trial), trial.backbone.tokenizer
    context = encoder.create_context(encoder.tower.config.size - 4)
    token_ids = tokenizer("blue bar").input_ids
    tokens = encoder.tower.tokens[[*token_ids[:3], token_ids[-1]]]
    embeddings = torch.cat([tokens[: encoder.offset], context, tokens[encoder.offset :]])
    expected = encoder.tower.encode_embeddings(
        embeddings[None], torch.tensor([len(embeddings) - 1])
    )
    assert_close(encoder(context, torch.tensor([0])), expected)


def test_the_scale_is_the_checkpoints_own(create_trial, tiny_clip):
    assert create_trial(tiny_clip, scale=None).scale == pytest.approx(1 / 0.07, rel=1e-3)


def test_batch_targets_index_the_sampled_classes(create_trial, tiny_siglip):
    trial = create_trial(tiny_siglip, classes_per_step=2, batch_size=30)
    for _ in range(10):
        classes, rows, targets = sample_batch(trial)
        assert (len(classes), len(rows)) == (2, 30)
        assert torch.equal(classes[targets], trial.labels[rows])


def test_coop_lowers_its_cross_entropy(trial):
    encoder = ContextEncoder(trial)
    before, after = (
        cross_entropy(100 * trial.train.vectors @ texts.T, trial.labels)
        for texts in (
            encoder.encode_classes(encoder.create_context(16)),
            coop.learn_context(trial)[1],
        )
    )
    assert after < before - 0.03


@pytest.mark.parametrize("shortlist", [3, 2])
def test_cocoop_shifts_every_token_by_the_images_own_vector(create_trial, tiny_siglip, shortlist):
    trial = create_trial(tiny_siglip, shortlist=shortlist)
    encoder, images, training = (
        ContextEncoder(trial),
        trial.images.vectors[::9],
        trial.train.vectors,
    )
    torch.manual_seed(0)
    context = cocoop.ConditionalContext(encoder.create_context(4), 32).requires_grad_(False)
    context.up.weight.normal_()
    context.down.bias.fill_(0.2)

    def compute_shift(x):
        return context.up.weight @ (context.down.weight @ x + context.down.bias).clamp(min=0)

    mean_prompts = encoder.encode_classes(
        context.tokens + sum(map(compute_shift, training)) / len(training)
    )
    actual = cocoop.compute_cosines(trial, context, encoder)[::9]
    for x, row in zip(images, actual, strict=True):
        expected = encoder.encode_classes(context.tokens + compute_shift(x)) @ x
        assert not torch.allclose(expected, mean_prompts @ x, atol=1e-4)
        if shortlist == 2:
            expected[(mean_prompts @ x).argmin()] = (mean_prompts @ x).min()
        assert_close(row, expected, atol=1e-5, rtol=0)
