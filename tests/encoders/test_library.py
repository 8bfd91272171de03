import shutil

import pytest
import timm
import torch
import transformers
from torch.nn.functional import cosine_similarity, normalize

from pnps.encoders import ENCODERS, load_encoder
from pnps.encoders.int8 import Int8Linear, has_int8
from pnps.errors import PnpsError
from pnps.features import TextEncoder
from tests.encoders.helpers import PIXELS, encode_files, open_images

VIT_NAMES = ["dinov2", "vit", "timm_vit"]


@torch.no_grad()
def run_library(directory, paths):
    """Return the library's own pooled output, final hidden state, block outputs and norm."""
    if "timm" in directory.rpartition("/")[2]:
        model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        x = torch.stack([transform(image) for image in open_images(paths)])
        tokens, hidden = model.forward_features(x), []
        if hasattr(model, "blocks"):
            hidden = [
                model.blocks[:n](model._pos_embed(model.patch_embed(x))) for n in (1, 2, 3, 4)
            ]
        return (
            model.forward_head(tokens, pre_logits=True),
            tokens,
            hidden,
            getattr(model, "norm", None),
        )
    processor = transformers.AutoImageProcessor.from_pretrained(directory, backend="pil")
    model = transformers.AutoModel.from_pretrained(directory)
    outputs = model(**processor(open_images(paths), return_tensors="pt"), output_hidden_states=True)
    tokens = outputs.last_hidden_state
    return (
        tokens[:, 0] if tokens.ndim == 3 else tokens.mean((2, 3)),
        tokens,
        outputs.hidden_states[1:],
        getattr(model, "layernorm", None),
    )


@pytest.mark.parametrize("name", [*VIT_NAMES, "resnet", "timm_resnet"])
def test_features_match_the_library(name, library_models, photographs):
    pooled, tokens, hidden, norm = run_library(library_models[name], photographs)
    expected = {"embedding": normalize(pooled)}
    if name in VIT_NAMES:
        deviation = (hidden[2].var(1, correction=0) + 1e-6).sqrt().log()
        layers = [hidden[1].mean(1), hidden[2].mean(1), deviation, normalize(tokens.mean(1))]
        expected["layers"] = torch.stack(layers, 1)
        expected["layer_patches"] = normalize(norm(torch.stack(hidden, 1)[:, :, -16:]), dim=-1)
    encoder = load_encoder(library_models[name], precision="float32")
    assert not isinstance(encoder, TextEncoder)
    torch.testing.assert_close(
        dict(encode_files(encoder, photographs)), expected, atol=1e-4, rtol=0
    )


@pytest.mark.skipif(not has_int8(), reason="this processor has no int8 engine")
@pytest.mark.parametrize("engine", ["int8", "float16"])
@pytest.mark.parametrize("name", VIT_NAMES)
def test_reduced_precision_is_close_to_float32(name, engine, library_models, photographs):
    encoder = load_encoder(library_models[name])
    layer_types = {
        type(layer) for block in encoder.build_module("int8").blocks for layer in block.modules()
    }
    assert Int8Linear in layer_types and torch.nn.Linear not in layer_types
    encoder.get_engine = lambda _: engine
    actual = encode_files(encoder, photographs)["embedding"]
    assert (
        cosine_similarity(actual, run_library(library_models[name], photographs)[0]).min() > 0.999
    )


@pytest.mark.parametrize(("option", "size"), [({"image_size": 48}, 48), ({"fast": True}, 24)])
@pytest.mark.parametrize("name", VIT_NAMES)
def test_image_size_sets_the_patch_count(name, option, size, library_models, photographs):
    encoder = load_encoder(library_models[name], precision="float32", **option)
    assert encoder.input_size == size
    assert encode_files(encoder, photographs)["layer_patches"].shape == (3, 4, (size // 8) ** 2, 32)


def test_invalid_requests_are_rejected(library_models, tmp_path):
    with pytest.raises(PnpsError, match=r"image_size=30 .* multiple of 8"):
        load_encoder(library_models["dinov2"], image_size=30)
    config = transformers.BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=9)
    transformers.BertModel(config).save_pretrained(tmp_path)
    with pytest.raises(PnpsError, match="vision checkpoint"):
        load_encoder(str(tmp_path))


@pytest.mark.parametrize("name", VIT_NAMES)
def test_trained_weights_load_without_the_checkpoint(name, library_models, tmp_path):
    directory = shutil.copytree(library_models[name], tmp_path / "model")
    encoder, pixels = load_encoder(str(directory), image_size=24), PIXELS[:, :24, :24]
    before = encoder.encode_images(pixels, ["embedding"])["embedding"]
    module = encoder.build_trainable_module()
    assert len(module.blocks) == 4
    module(pixels.float())["embedding"][:, 0].mean().backward()
    assert all(
        any(parameter.grad.any() for parameter in block.parameters()) for block in module.blocks
    )
    torch.optim.SGD(module.parameters(), lr=0.3).step()
    state = encoder.with_weights(module, pixels).get_state()
    assert {tensor.dtype for tensor in state.tensors.values()} == {torch.float16}
    assert torch.equal(encoder.encode_images(pixels, ["embedding"])["embedding"], before)
    shutil.rmtree(directory)
    after = ENCODERS.load_component(state).encode_images(pixels, ["embedding"])["embedding"]
    assert cosine_similarity(after, module(pixels)["embedding"]).min() > 0.999
    assert cosine_similarity(after, before).mean() < 0.99
