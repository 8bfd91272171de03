"""The inference engines. They differ in the linear layers of the transformer blocks."""

from collections.abc import Callable
from typing import Literal

from safetensors.torch import load, save

from pnps.encoders.cache import Cache, compute_digest
from pnps.encoders.int8 import Int8Linear, OnnxInt8Linear, Weights, has_int8

type Engine = Literal["float32", "float16", "int8", "onnx_int8"]

# Part of every cache key. Increment it when a change here or in `images` alters any feature.
ENGINE_VERSION = "2"
INT8_LAYERS: dict[str, type[Int8Linear]] = {"int8": Int8Linear, "onnx_int8": OnnxInt8Linear}


def select_engine(precision: str, device: str) -> Engine:
    """Return the engine for an encoder of `precision` ("int8" or "float32") on `device`."""
    if precision == "float32":
        return "float32"
    if device != "cpu":
        return "float16"
    return "int8" if has_int8() else "float32"


def get_cached_tensors(key_parts: list[str], compute: Callable[[], Weights]) -> Weights:
    """Return the small tensors that `compute` gives, computing them once for each `key_parts`."""
    cache, key = Cache(), compute_digest(ENGINE_VERSION, *key_parts)
    if (data := cache.get("statistics", key)) is None:
        cache.put("statistics", key, data := save(compute()))
    return load(data)
