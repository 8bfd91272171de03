"""The encoder for CLIP, SigLIP and fixed-resolution SigLIP 2."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from pnps.encoders.cache import Cache, compute_digest
from pnps.encoders.checkpoint import DEFAULT_REVISION, Checkpoint, translate_load_errors
from pnps.encoders.engines import ENGINE_VERSION, INT8_LAYERS, Engine, get_cached_tensors
from pnps.encoders.int8 import Weights, measure_inputs
from pnps.encoders.library_models import load_library_model
from pnps.encoders.module_encoder import ModuleEncoder
from pnps.encoders.preprocessing import (
    FAST_SIZE_FRACTION,
    parse_normalization,
    parse_resize,
    scale_preprocessing,
)
from pnps.encoders.tower_weights import (
    PRECEDING_NORMS,
    convert_checkpoint,
    load_tower_weights,
)
from pnps.encoders.towers import TextTower, VisionTower
from pnps.encoders.workers import DEVICE_LOCK, map_in_order
from pnps.errors import PnpsError
from pnps.features import ComponentState
from pnps.images import decode_image, get_sample_photographs
from pnps.images.pixels import build_preprocessing
from pnps.progress import track_progress

SHIPPED_DIRECTORY = Path(__file__).parent / "shipped"
PROMPT_SUFFIXES = ("", ", which has a rough striped surface", ", which has no long thin legs")
"""Appended to the sample prompts on which the text tower's int8 statistics are measured."""

_CPU_TEXT_BATCH_SIZE = 3  # The activations of 192 tokens fit a core's L2 cache.
_GPU_TEXT_BATCH_SIZE = 256


def build_vision_language_state(
    name: str, revision: str, precision: str, grid: Sequence[int], statistics: Mapping[str, Tensor]
) -> ComponentState:
    """Return the state of a format 1 backbone, without reading its checkpoint.

    `precision` is "int8" or "float32". `grid` lists the rows, and likewise the columns, of patch
    positions that a smaller input uses, and is empty for the full size.
    """
    config = {
        "checkpoint": asdict(Checkpoint(name, revision)),
        "precision": precision,
        "grid": list(grid),
        "feature_names": ["embedding", "layers", "patches"],
    }
    return ComponentState("vision_language", config=config, tensors=dict(statistics))


def compute_text_id(text: str) -> int:
    """Return the id under which the shipped embedding of `text` is stored."""
    return int.from_bytes(compute_digest(text)[:7])


class VisionLanguageEncoder(ModuleEncoder):
    """Encodes images, as `VisionTower` describes, and texts. Scoring imports no `transformers`."""

    text_device = "cpu"
    """Where `encode_texts` runs. A `FeatureExtractor` sets it to its own device."""

    def __init__(self, state: ComponentState) -> None:
        super().__init__(state)
        self.checkpoint = Checkpoint(**state.config["checkpoint"])
        self.has_shipped_texts = self.checkpoint.revision == DEFAULT_REVISION
        self._text_towers: dict[str, TextTower] = {}

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, quantize: bool, fast: bool, image_size: int | None
    ) -> VisionLanguageEncoder:
        """Return the encoder for `checkpoint`, with the options of `load_encoder`."""
        processor_config, size, patch_size = _read_input_config(checkpoint)
        with translate_load_errors(checkpoint.name, uses_transformers=False):
            preprocessing = parse_resize(processor_config)
            normalization = parse_normalization(processor_config)
            if preprocessing["size"] != size:
                raise ValueError(
                    f"its processor's size is {preprocessing['size']}, expected {size}"
                )
        state = build_vision_language_state(checkpoint.name, checkpoint.revision, "float32", (), {})
        config = {**state.config, "preprocessing": preprocessing, "normalization": normalization}
        statistics = (
            cls(replace(state, config=config))._get_statistics("vision") if quantize else {}
        )
        side = size // patch_size
        if image_size not in (None, size, *range(patch_size, size, patch_size)):
            raise PnpsError(
                f"image_size={image_size} is invalid for {checkpoint.name}. "
                f"Pass a multiple of {patch_size}, up to {size}."
            )
        if (image_size or fast) and image_size != size:
            count = (
                image_size // patch_size if image_size else max(2, round(side * FAST_SIZE_FRACTION))
            )
            # A subset of the trained position embeddings detects better than their interpolation.
            config["grid"] = [int((row + 0.5) * side / count) for row in range(count)]
            config["preprocessing"] = scale_preprocessing(preprocessing, count * patch_size)
        config["precision"] = "int8" if quantize else "float32"
        return cls(replace(state, config=config, tensors=statistics))

    def get_preprocessing(self) -> dict[str, Any]:
        """Return the JSON from which `pnps.images.pixels` reproduces `preprocess_image`."""
        return dict(self._input_config["preprocessing"])

    def build_module(self, engine: Engine = "float32") -> VisionTower:
        """Return a new vision tower on the CPU. The float32 tower is differentiable."""
        statistics = dict(self._state.tensors) if engine in INT8_LAYERS else {}
        normalization = self._input_config["normalization"]
        config, weights = load_tower_weights(self.checkpoint, normalization, statistics)
        if grid := self.config["grid"]:
            side, rows = config.size // config.patch_size, torch.tensor(grid)
            class_position, positions = weights["positions"].tensor_split([-side * side])
            indices = (rows[:, None] * side + rows).flatten()
            weights["positions"] = torch.cat([class_position, positions[indices]])
            config = replace(config, size=len(grid) * config.patch_size)
        return VisionTower(config, weights, engine).eval()

    def build_text_tower(self, engine: Engine = "float32") -> TextTower:
        """Return a new text tower on the CPU. The float32 tower is differentiable."""
        statistics = self._get_statistics("text") if engine == "int8" else {}
        return TextTower(*load_tower_weights(self.checkpoint, None, statistics), engine).eval()

    @cached_property
    def tokenizer(self) -> Any:
        """The checkpoint's `transformers` tokenizer."""
        with translate_load_errors(self.checkpoint.name):
            from transformers import AutoTokenizer

            directory = self.checkpoint.get_directory()
            tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
            if tokenizer("a").input_ids == tokenizer("b").input_ids:
                raise ValueError("its tokenizer has no vocabulary")
            return tokenizer

    @cached_property
    def logit_scale(self) -> float:
        """The inverse temperature that the checkpoint was trained with."""
        return load_library_model(self.checkpoint).logit_scale.exp().item()

    def tokenize_texts(self, texts: Sequence[str], length: int) -> tuple[Tensor, Tensor]:
        """Return (n, length) token ids and (n,) end indices. SigLIP expects unmasked padding."""
        lowercase = [text.lower() for text in texts]
        rows = self.tokenizer(lowercase, truncation=True, max_length=length).input_ids
        padded = [row + [self.tokenizer.pad_token_id] * (length - len(row)) for row in rows]
        return torch.tensor(padded), torch.tensor([len(row) - 1 for row in rows])

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Return (len(texts), d) unit vectors on the CPU, from the shipped or cached ones first."""
        if not texts:
            return torch.empty(0, 0)
        engine: Engine = "int8" if self.get_engine(self.text_device) == "int8" else "float32"
        cache, embeddings, missing_keys = Cache(), {}, {}
        for text in dict.fromkeys(texts):
            key = compute_digest(ENGINE_VERSION, self.checkpoint.revision, engine, text)
            if (shipped := self._shipped_embeddings.get(compute_text_id(text))) is not None:
                embeddings[text] = shipped
            elif data := cache.get("texts", key):
                embeddings[text] = torch.frombuffer(bytearray(data), dtype=torch.float16)
            else:
                missing_keys[text] = key
        if missing_keys:
            with DEVICE_LOCK:
                rows = self._run_text_tower(list(missing_keys), engine)
                rows = track_progress(rows, "Encoding prompts", len(missing_keys))
                for row, (text, key) in zip(rows, missing_keys.items(), strict=True):
                    cache.put("texts", key, row.numpy().tobytes())
                    embeddings[text] = row
        stacked = torch.stack([embeddings[text].float() for text in texts])
        return functional.normalize(stacked, dim=-1)

    def measure_image_statistics(self, paths: Iterable[Path]) -> Weights:
        """Return the int8 statistics of the full-size vision tower on the images at `paths`."""
        config, weights = convert_checkpoint(self.checkpoint, self._input_config["normalization"])
        tower = VisionTower(config, weights, "float32")
        pixels = (torch.tensor(self.preprocess_image(decode_image(path))) for path in paths)
        return _measure_tower(tower, ((image[None], ()) for image in pixels))

    def measure_text_statistics(self, texts: Sequence[str]) -> Weights:
        """Return the int8 statistics of the text tower on `texts`."""
        tower = TextTower(*convert_checkpoint(self.checkpoint, None), "float32")
        columns = self.tokenize_texts(texts, tower.config.size)
        batches = zip(*(column.split(_CPU_TEXT_BATCH_SIZE) for column in columns), strict=True)
        return _measure_tower(tower, batches)

    def _get_statistics(self, modality: str) -> Weights:
        if self.checkpoint.revision == DEFAULT_REVISION:
            return load_file(SHIPPED_DIRECTORY / f"{modality}-statistics.safetensors")
        paths, key_parts = get_sample_photographs(), [self.checkpoint.revision, modality]
        if modality == "vision":
            return get_cached_tensors(
                key_parts, lambda: self.measure_image_statistics(paths.values())
            )
        names = [name.replace("_", " ") for name in paths]
        texts = [f"a photo of a {name}{suffix}" for name in names for suffix in PROMPT_SUFFIXES]
        return get_cached_tensors(key_parts, lambda: self.measure_text_statistics(texts))

    def _run_text_tower(self, texts: list[str], engine: Engine) -> Iterator[Tensor]:
        if (device := self.text_device) not in self._text_towers:
            self._text_towers[device] = self.build_text_tower(engine).to(device)
        tower = self._text_towers[device]
        token_ids, end_indices = self.tokenize_texts(texts, tower.config.size)

        @torch.no_grad()
        def encode_rows(rows: Tensor) -> Tensor:
            return tower(token_ids[rows].to(device), end_indices[rows].to(device)).half().cpu()

        rows = torch.arange(len(texts))
        if device == "cpu":
            return chain.from_iterable(map_in_order(encode_rows, rows.split(_CPU_TEXT_BATCH_SIZE)))
        # MPS is not thread-safe, so a GPU is driven from the calling thread.
        return chain.from_iterable(map(encode_rows, rows.split(_GPU_TEXT_BATCH_SIZE)))

    @cached_property
    def _shipped_embeddings(self) -> dict[int, Tensor]:
        if not self.has_shipped_texts:
            return {}
        shipped = load_file(SHIPPED_DIRECTORY / "texts.safetensors")
        embeddings = shipped["offsets"] * shipped["steps"][:, None] + shipped["centre"]
        return dict(zip(shipped["ids"].tolist(), embeddings, strict=True))

    @cached_property
    def _input_config(self) -> Mapping[str, Any]:
        if "preprocessing" in self.config:
            return self.config
        # Format 1 read only these settings of the processor, and its stored features reflect that.
        processor_config, size, patch_size = _read_input_config(self.checkpoint)
        size = len(self.config["grid"]) * patch_size or size
        crop, resample = bool(processor_config["do_center_crop"]), processor_config["resample"]
        return {
            "preprocessing": build_preprocessing(size, crop, resample),
            "normalization": {key: processor_config[f"image_{key}"] for key in ("mean", "std")},
        }


def _read_input_config(checkpoint: Checkpoint) -> tuple[dict[str, Any], int, int]:
    """Return the processor's settings, the image size and the patch size, with their defaults."""
    config = checkpoint.read_config()
    is_clip, vision_config = config["model_type"] == "clip", config.get("vision_config", {})
    size = vision_config.get("image_size", 224)
    defaults = {"size": size, "crop_size": size, "do_center_crop": is_clip, "resample": 3}
    patch_size = vision_config.get("patch_size", 32 if is_clip else 16)
    return defaults | checkpoint.read_processor_config(), size, patch_size


def _measure_tower(tower: nn.Module, batches: Iterable[tuple[Any, ...]]) -> Weights:
    modules = tower.named_modules()
    layers = {name: layer for name, layer in modules if name.rpartition(".")[2] in PRECEDING_NORMS}
    return measure_inputs(layers, lambda: [tower(*batch) for batch in batches])
