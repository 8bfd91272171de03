import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.functional import cosine_similarity, normalize

from pnps.encoders import (
    DEFAULT_BACKBONE,
    ENCODERS,
    build_vision_language_state,
    int8,
    load_encoder,
    vision_language,
)
from pnps.errors import PnpsError
from pnps.features import TextEncoder
from tests.encoders.helpers import PIXELS, encode_files, open_images, preprocess_files

TEXTS = ["a photo of a cat", "a photo of a tiger, which has no spots", "x " * 200]


def run_transformers(name, paths):
    """Return the float32 `transformers` model, its outputs and its pixel values."""
    model = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    is_siglip = model.config.model_type == "siglip"
    processor = getattr(transformers, f"{'Siglip' if is_siglip else 'CLIP'}ImageProcessorPil")
    pixels = processor.from_pretrained(name)(open_images(paths), return_tensors="pt").pixel_values
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        TEXTS,
        padding="max_length",
        truncation=True,
        max_length=model.config.text_config.max_position_embeddings,
        return_tensors="pt",
    )
    return model, model(input_ids=tokens.input_ids, pixel_values=pixels), pixels


def copy_with_processor(source, directory, **settings):
    path = Path(shutil.copytree(source, directory / "model")) / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return str(path.parent)


@pytest.mark.parametrize("model", ["tiny_siglip", "tiny_clip", DEFAULT_BACKBONE])
def test_both_engines_match_transformers(model, photographs, request):
    name = model if "/" in model else request.getfixturevalue(model)
    _, expected, _ = run_transformers(name, photographs)
    for precision, min_cosine in (("float32", 0.99999), ("auto", 0.99)):
        encoder = load_encoder(name, precision=precision)
        assert isinstance(encoder, TextEncoder)
        assert encoder.has_shipped_texts == (name == DEFAULT_BACKBONE)
        encoder.has_shipped_texts = False
        embeddings = encode_files(encoder, photographs)["embedding"]
        assert cosine_similarity(embeddings, expected.image_embeds).min() > min_cosine
        assert (
            cosine_similarity(encoder.encode_texts(TEXTS), expected.text_embeds).min() > min_cosine
        )


def test_siglip_patch_is_the_pooling_attention_output_for_one_token(tiny_siglip, photographs):
    model, outputs, _ = run_transformers(tiny_siglip, photographs)
    head = model.vision_model.head
    tokens = outputs.vision_model_output.last_hidden_state.flatten(0, 1)[:, None]
    expected = head.attention(head.probe.expand(len(tokens), -1, -1), tokens, tokens)[0]
    patches = encode_files(load_encoder(tiny_siglip, precision="float32"), photographs)["patches"]
    assert torch.allclose(patches, normalize(expected, dim=-1).view(3, 16, -1), atol=1e-4)


def test_clip_patch_follows_the_last_value_path(tiny_clip, photographs):
    model, _, pixels = run_transformers(tiny_clip, photographs)
    vision, last = model.vision_model, model.vision_model.encoder.layers[-1]
    x = vision(pixels, output_hidden_states=True).hidden_states[-2][:, 1:]
    x = last.self_attn.out_proj(last.self_attn.v_proj(last.layer_norm1(x)))
    expected = normalize(model.visual_projection(vision.post_layernorm(x)), dim=-1)
    patches = encode_files(load_encoder(tiny_clip, precision="float32"), photographs)["patches"]
    assert torch.allclose(patches, expected, atol=1e-4)


@pytest.mark.parametrize("option", [{"fast": True}, {"image_size": 24}])
@pytest.mark.parametrize("model", ["tiny_siglip", "tiny_clip"])
def test_smaller_input_uses_a_subset_of_positions(model, option, photographs, request):
    name = request.getfixturevalue(model)
    encoder = load_encoder(name, precision="float32", **option)
    config = transformers.AutoConfig.from_pretrained(name)
    config.vision_config.image_size = 24
    small_model = transformers.AutoModel.from_config(config).eval()
    weights = transformers.AutoModel.from_pretrained(name).state_dict()
    key, rows = (
        "vision_model.embeddings.position_embedding.weight",
        [0, 2, 3, 8, 10, 11, 12, 14, 15],
    )
    weights[key] = weights[key][rows if "siglip" in model else [0, *(row + 1 for row in rows)]]
    small_model.load_state_dict(weights)
    settings = encoder.checkpoint.read_processor_config()
    pixels = preprocess_files(encoder, photographs) / 255 - torch.tensor(settings["image_mean"])
    pixels = (pixels / torch.tensor(settings["image_std"])).permute(0, 3, 1, 2)
    expected = small_model(input_ids=torch.ones(1, 8).long(), pixel_values=pixels).image_embeds
    assert torch.allclose(encode_files(encoder, photographs)["embedding"], expected, atol=1e-5)


def test_layers_are_statistics_of_the_hidden_states(tiny_siglip, photographs):
    model, _, pixels = run_transformers(tiny_siglip, photographs)
    outputs = model.vision_model(pixels, output_hidden_states=True)
    hidden, last = outputs.hidden_states, normalize(outputs.last_hidden_state.mean(1))
    expected = [hidden[2].mean(1), hidden[3].mean(1), hidden[3].std(1, correction=0).log(), last]
    layers = encode_files(load_encoder(tiny_siglip, precision="float32"), photographs)["layers"]
    assert torch.allclose(layers, torch.stack(expected, 1), atol=1e-3)


@pytest.mark.parametrize(
    "settings",
    [{"do_normalize": False}, {"size": {"shortest_edge": 41}}, {"rescale_factor": 1 / 127.5}],
)
def test_processor_settings_apply_except_in_format_1(settings, tiny_clip, photographs, tmp_path):
    name = copy_with_processor(tiny_clip, tmp_path, **settings)
    encoder = load_encoder(name, precision="float32")
    state = build_vision_language_state(name, encoder.checkpoint.revision, "float32", (), {})
    for candidate, reference in ((encoder, name), (ENCODERS.load_component(state), tiny_clip)):
        expected = run_transformers(reference, photographs)[1].image_embeds
        assert torch.allclose(
            encode_files(candidate, photographs)["embedding"], expected, atol=1e-4
        )


def test_invalid_sizes_are_rejected(tiny_siglip, tmp_path):
    with pytest.raises(PnpsError, match="size is 40, expected 32"):
        load_encoder(copy_with_processor(tiny_siglip, tmp_path, size={"height": 40, "width": 40}))
    with pytest.raises(PnpsError, match=r"image_size=20 .* multiple of 8"):
        load_encoder(tiny_siglip, image_size=20)


def test_texts_are_encoded_once(tiny_clip, cache_directory, monkeypatch):
    expected = load_encoder(tiny_clip).encode_texts(["a", "b", "a"])
    assert torch.equal(expected[0], expected[2]) and not torch.equal(expected[0], expected[1])
    monkeypatch.setattr(vision_language, "TextTower", None)
    assert torch.equal(load_encoder(tiny_clip).encode_texts(["b", "a"]), expected[1:])


def test_float32_towers_are_differentiable(tiny_siglip):
    encoder, pixels = load_encoder(tiny_siglip), PIXELS[:2].float().requires_grad_()
    encoder.build_module()(pixels)["embedding"][:, 0].sum().backward()
    tokens = torch.randn(2, 8, 32, generator=torch.Generator().manual_seed(0)).requires_grad_()
    encoder.build_text_tower().encode_embeddings(tokens, torch.tensor([7, 7]))[
        :, 0
    ].sum().backward()
    assert pixels.grad.any() and tokens.grad.any()
    model = transformers.AutoModel.from_pretrained(tiny_siglip)
    assert encoder.logit_scale == model.logit_scale.exp().item()


def test_missing_onednn_operators_fall_back_to_float32(tiny_siglip, monkeypatch):
    expected = load_encoder(tiny_siglip, precision="float32").encode_images(PIXELS, ["embedding"])
    monkeypatch.setattr(torch.ops, "onednn", object(), raising=False)
    int8.has_int8.cache_clear()
    try:
        actual = load_encoder(tiny_siglip).encode_images(PIXELS, ["embedding"])
    finally:
        int8.has_int8.cache_clear()
    assert torch.equal(actual["embedding"], expected["embedding"])
