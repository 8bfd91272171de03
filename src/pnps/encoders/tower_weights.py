"""Convert a CLIP or SigLIP checkpoint to the towers' layout, and cache the result on disk."""

import json
import zlib
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file
from torch import Tensor

from pnps.encoders.cache import compute_digest
from pnps.encoders.checkpoint import Checkpoint, translate_load_errors
from pnps.encoders.engines import ENGINE_VERSION
from pnps.encoders.int8 import Weights, quantize_linear
from pnps.encoders.library_models import load_library_model
from pnps.encoders.tower_layers import GELU_APPROXIMATIONS, TransformerConfig
from pnps.storage import get_cache_directory, write_atomically

PRECEDING_NORMS = {"qkv": "norm1", "out": None, "fc1": "norm2", "fc2": None}
"""The linear layers of a block, each with the layer norm that produces its input."""


def load_tower_weights(
    checkpoint: Checkpoint, normalization: dict[str, list[float]] | None, statistics: Weights
) -> tuple[TransformerConfig, Weights]:
    """Return the vision tower for the pixel `normalization`, or the text tower if that is None.

    The layers in `statistics` are int8. Only a cache miss imports `transformers`.
    """
    modality = "vision" if normalization else "text"
    settings = json.dumps(normalization, sort_keys=True)
    key = compute_digest(ENGINE_VERSION, checkpoint.revision, settings, save(statistics))
    path = get_cache_directory() / "engines" / f"{modality}-{key.hex()}.safetensors"
    with suppress(OSError, SafetensorError, KeyError, TypeError), safe_open(path, "pt") as file:
        metadata, names = file.metadata(), file.keys()
        # A matrix product rounds differently on the file's unaligned memory, hence the copy.
        weights = {name: file.get_tensor(name).clone() for name in names}
        if metadata["crc"] == _compute_crc(metadata["config"], weights):
            return TransformerConfig(**json.loads(metadata["config"])), weights
    config, weights = convert_checkpoint(checkpoint, normalization)
    weights = _quantize_weights(weights, statistics)
    text = json.dumps(asdict(config))
    with suppress(OSError, SafetensorError), write_atomically(path) as temporary_path:
        save_file(weights, temporary_path, {"config": text, "crc": _compute_crc(text, weights)})
    return config, weights


@torch.no_grad()
def convert_checkpoint(
    checkpoint: Checkpoint, normalization: dict[str, list[float]] | None
) -> tuple[TransformerConfig, Weights]:
    """Return what `load_tower_weights` does, in float32 and without the cache."""
    modality, model = "vision" if normalization else "text", load_library_model(checkpoint)
    with translate_load_errors(checkpoint.name):
        family, config = model.config.model_type, getattr(model.config, f"{modality}_config")
        if config.hidden_act not in GELU_APPROXIMATIONS:
            raise ValueError(
                f"hidden_act={config.hidden_act!r} is not in {list(GELU_APPROXIMATIONS)}"
            )
        tower = getattr(model, f"{modality}_model")
        weights = _convert_blocks(tower.encoder.layers, config.num_attention_heads)
        weights["positions"] = tower.embeddings.position_embedding.weight
        if normalization:
            weights |= _convert_stem(tower.embeddings.patch_embedding, **normalization)
            weights |= (
                _convert_clip_head(model) if family == "clip" else _convert_siglip_head(tower)
            )
            sizes = [config.image_size, config.patch_size]
        else:
            projection = model.text_projection if family == "clip" else tower.head
            weights |= _collect_weights(norm=tower.final_layer_norm, projection=projection)
            weights["tokens"] = tower.embeddings.token_embedding.weight
            sizes = [config.max_position_embeddings]
    counts = config.num_hidden_layers, config.num_attention_heads
    weights = {name: tensor.detach().contiguous().clone() for name, tensor in weights.items()}
    return TransformerConfig(
        family, *counts, config.hidden_act, config.layer_norm_eps, *sizes
    ), weights


def _quantize_weights(weights: Weights, statistics: Weights) -> Weights:
    for name, layer_statistics in statistics.items():
        block, _, layer = name.rpartition(".")
        norm = PRECEDING_NORMS[layer]
        weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        tensors = quantize_linear(weight, bias, layer_statistics, is_static=bool(norm))
        if norm:  # The layer norm then outputs quantised units, which saves a pass.
            mean, unit = tensors.pop("mean"), tensors.pop("unit")
            weights[f"{block}.{norm}.weight"] = weights[f"{block}.{norm}.weight"] / unit
            weights[f"{block}.{norm}.bias"] = (weights[f"{block}.{norm}.bias"] - mean) / unit
        weights |= {f"{name}.{key}": tensor for key, tensor in tensors.items()}
    return weights


def _compute_crc(config_text: str, weights: Weights) -> str:
    crc = zlib.crc32(config_text.encode())
    for name, tensor in sorted(weights.items()):
        crc = zlib.crc32(tensor.numpy().data, zlib.crc32(f"{name}{tensor.shape}".encode(), crc))
    return str(crc)


def _name_weights(name: str, weight: Tensor, bias: Tensor | None) -> Weights:
    bias = torch.zeros(len(weight)) if bias is None else bias
    return {f"{name}.weight": weight, f"{name}.bias": bias}


def _collect_weights(**modules: Any) -> Weights:
    layers = (_name_weights(name, module.weight, module.bias) for name, module in modules.items())
    return {key: tensor for layer in layers for key, tensor in layer.items()}


def _convert_blocks(layers: Any, head_count: int) -> Weights:
    weights: Weights = {}
    for index, layer in enumerate(layers):
        attention = layer.self_attn
        q, k, v = attention.q_proj, attention.k_proj, attention.v_proj
        scale = (len(q.weight) // head_count) ** -0.5
        # The keys' bias adds a constant to each row of logits, which softmax ignores.
        block = _name_weights(
            "qkv",
            torch.cat([q.weight * scale, k.weight, v.weight]),
            torch.cat([q.bias * scale, k.bias * 0, v.bias]),
        )
        block |= _collect_weights(norm1=layer.layer_norm1, norm2=layer.layer_norm2)
        block |= _collect_weights(out=attention.out_proj, fc1=layer.mlp.fc1, fc2=layer.mlp.fc2)
        weights |= {f"blocks.{index}.{name}": tensor for name, tensor in block.items()}
    return weights


def _convert_stem(convolution: Any, mean: list[float], std: list[float]) -> Weights:
    """Fold the normalisation into a layer that takes (pixel - 127.5) / 127.5, channels last."""
    kernel = convolution.weight.permute(0, 2, 3, 1) / torch.tensor(std)
    bias = (kernel * (0.5 - torch.tensor(mean))).sum((1, 2, 3))
    if convolution.bias is not None:
        bias = bias + convolution.bias
    return _name_weights("stem", kernel.flatten(1) / 2, bias)


def _convert_clip_head(model: Any) -> Weights:
    tower = model.vision_model
    last_block = tower.encoder.layers[-1]
    out, value = last_block.self_attn.out_proj, last_block.self_attn.v_proj
    return {
        "class_token": tower.embeddings.class_embedding,
        **_name_weights("values", out.weight @ value.weight, out(value.bias)),
        **_collect_weights(norm=tower.post_layernorm, projection=model.visual_projection),
        **_collect_weights(stem_norm=tower.pre_layrnorm, values_norm=last_block.layer_norm1),
    }


def _convert_siglip_head(tower: Any) -> Weights:
    head, attention = tower.head, tower.head.attention
    head_count, out = attention.num_heads, attention.out_proj
    q, k, v = attention.in_proj_weight.chunk(3)
    q_bias, _, v_bias = attention.in_proj_bias.chunk(3)
    # The pooling query is constant, so the keys reduce to one direction for each head.
    query = (q @ head.probe.flatten() + q_bias).view(head_count, -1)
    probes = torch.einsum("he,hew->hw", query, k.view(head_count, -1, len(k)))
    return {
        "probes": probes / query.shape[1] ** 0.5,
        "pool_values": v.view(head_count, -1, len(v)),
        **_name_weights("pool_out", out.weight, out(v_bias)),
        **_name_weights("values", out.weight @ v, out(v_bias)),
        **_collect_weights(norm=tower.post_layernorm, pool_norm=head.layernorm),
        **_collect_weights(pool_fc1=head.mlp.fc1, pool_fc2=head.mlp.fc2),
    }
