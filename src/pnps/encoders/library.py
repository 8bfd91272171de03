"""The encoder for any timm or `transformers` vision model, such as DINOv2, ViT or ResNet."""

import inspect
import math
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pnps.encoders.checkpoint import Checkpoint, translate_load_errors
from pnps.encoders.engines import INT8_LAYERS, Engine, get_cached_tensors
from pnps.encoders.int8 import Weights, measure_inputs
from pnps.encoders.library_models import (
    deserialize_model,
    is_timm_model,
    load_library_model,
    serialize_model,
)
from pnps.encoders.module_encoder import ModuleEncoder, TensorRecorder
from pnps.encoders.preprocessing import FAST_SIZE_FRACTION, scale_preprocessing
from pnps.encoders.quantization import list_linear_layers, quantize_blocks
from pnps.encoders.towers import compute_layer_statistics, get_tapped_blocks
from pnps.encoders.transforms import ColorTransform, convert_transform, load_default_transform
from pnps.errors import PnpsError
from pnps.features import ComponentState
from pnps.images import decode_image, get_sample_photographs
from pnps.images.pixels import apply_preprocessing

VIT_FEATURE_NAMES = ("embedding", "layers", "layer_patches")
_recorder = TensorRecorder()


class LibraryModule(nn.Module):
    """Maps (b, H, W, 3) pixels from 0 to 255 to features.

    `embedding` is the pooled output, at unit length. A vision transformer also has `layers` (see
    `compute_layer_statistics`) and `layer_patches`: the (b, 4, M, width) unit patch tokens after
    each quarter of `blocks` and the model's final normalisation.
    """

    def __init__(self, model: Any, config: Mapping[str, Any], is_float16: bool = False) -> None:
        super().__init__()
        self.model, self.color_transform = model, ColorTransform(config)
        self.is_float16, self.options = is_float16, {}
        if "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
            self.options["interpolate_pos_encoding"] = "image_size" in config
        self.blocks = _find_blocks(model) if "layers" in config["feature_names"] else []
        for block in self.blocks:
            block.register_forward_hook(_record_block_output)

    def forward(
        self, pixels: Tensor, feature_names: Collection[str] = VIT_FEATURE_NAMES
    ) -> dict[str, Tensor]:
        embedding, tokens, block_outputs = self.run_model(pixels)
        features = {"embedding": functional.normalize(embedding.flatten(1).float(), dim=-1)}
        if depth := len(block_outputs):
            tapped = [block_outputs[index].float() for index in get_tapped_blocks(depth)]
            features["layers"] = compute_layer_statistics(tapped, tokens.float())
        if depth and "layer_patches" in feature_names:
            # The class token and any registers precede a square grid of patches.
            patch_count = math.isqrt(tokens.shape[1]) ** 2
            quarters = [block_outputs[math.ceil(depth * index / 4) - 1] for index in (1, 2, 3, 4)]
            patches = torch.stack([x[:, -patch_count:].float() for x in quarters], 1)
            # As in DINOv2's `get_intermediate_layers`. It gains 1 AUROC on `tiles`.
            norm = getattr(self.model, "layernorm", None) or getattr(self.model, "norm", None)
            patches = norm(patches) if norm else patches
            features["layer_patches"] = functional.normalize(patches, dim=-1)
        return features

    def run_model(self, pixels: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the pooled output, the final hidden state and the output of each of `blocks`."""
        x = self.color_transform(pixels)
        autocast = (
            torch.autocast(x.device.type, torch.float16) if self.is_float16 else nullcontext()
        )
        with autocast, _recorder.record_tensors() as block_outputs:
            if is_timm_model(self.model):
                tokens = self.model.forward_features(x)
                return self.model.forward_head(tokens, pre_logits=True), tokens, block_outputs
            outputs = self.model(pixel_values=x, **self.options)
        tokens, pooled = outputs.last_hidden_state, outputs.get("pooler_output")
        if pooled is None:
            pooled = tokens[:, 0] if tokens.ndim == 3 else tokens.mean((2, 3))
        return pooled, tokens, block_outputs


class LibraryEncoder(ModuleEncoder):
    """Runs a `LibraryModule`, from a checkpoint or from the weights in its own state."""

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, quantize: bool, fast: bool, image_size: int | None
    ) -> LibraryEncoder:
        """Return the encoder for `checkpoint`, with the options of `load_encoder`."""
        model = load_library_model(checkpoint)
        images = [decode_image(path) for path in get_sample_photographs().values()]
        config = convert_transform(load_default_transform(model, checkpoint), images[:2])
        size, patch_size = config["preprocessing"]["size"], _get_patch_size(model)
        if image_size is None and fast:
            image_size = max(2, round(size * FAST_SIZE_FRACTION / patch_size)) * patch_size
        if image_size not in (None, size):
            if not isinstance(image_size, int) or image_size <= 0 or image_size % patch_size:
                raise PnpsError(
                    f"image_size={image_size} is invalid for {checkpoint.name}. "
                    f"Pass a positive multiple of {patch_size}."
                )
            config["image_size"] = image_size
            config["preprocessing"] = scale_preprocessing(config["preprocessing"], image_size)
            model = load_library_model(checkpoint, image_size=image_size)
        arrays = [apply_preprocessing(image, config["preprocessing"]) for image in images]
        pixels = torch.stack([torch.from_numpy(array) for array in arrays])
        module = LibraryModule(model, config | {"feature_names": VIT_FEATURE_NAMES})
        with translate_load_errors(checkpoint.name, uses_transformers=False), torch.no_grad():
            pooled, tokens, block_outputs = module.run_model(pixels[[0, 0]])
            if not torch.allclose(pooled[0], pooled[1], rtol=1e-3, atol=1e-3):
                raise ValueError("its output is random, as with masked pretraining")
        is_vit = tokens.ndim == 3 and {x.shape for x in block_outputs} == {tokens.shape}
        config["feature_names"] = list(VIT_FEATURE_NAMES) if is_vit else ["embedding"]
        config["precision"] = "int8" if is_vit and quantize else "float32"
        config["checkpoint"], statistics = asdict(checkpoint), {}
        if is_vit and quantize:
            key_parts = [checkpoint.revision, "int8", str(config["preprocessing"])]
            statistics = get_cached_tensors(key_parts, lambda: _measure_statistics(module, pixels))
        return cls(ComponentState("library", config=config, tensors=statistics))

    def build_module(self, engine: Engine = "float32") -> LibraryModule:
        """Return a new module on the CPU, whose blocks' linear layers run on `engine`."""
        tensors = self._state.tensors
        if "checkpoint" in self.config:
            checkpoint = Checkpoint(**self.config["checkpoint"])
            model = load_library_model(checkpoint, image_size=self.config.get("image_size"))
        else:
            weights = {key[6:]: tensors[key] for key in tensors if key.startswith("model.")}
            model = deserialize_model(self.config["model"], weights)
        module = LibraryModule(model, self.config, engine == "float16").requires_grad_(False)
        if engine in INT8_LAYERS:
            if hasattr(getattr(model, "embeddings", None), "interpolate_pos_encoding"):
                _memoize_positions(model.embeddings)
            run_model = partial(
                module, torch.full((1, self.input_size, self.input_size, 3), 99), ()
            )
            quantize_blocks(module.blocks, tensors, run_model, INT8_LAYERS[engine])
        return module.eval()

    def build_trainable_module(self) -> LibraryModule:
        """Return a new float32 module in evaluation mode, whose parameters require gradients."""
        return self.build_module().requires_grad_()

    def with_weights(self, module: LibraryModule, sample_pixels: Tensor) -> LibraryEncoder:
        """Return an encoder whose state holds the weights of `module`, and needs no checkpoint.

        The int8 statistics are measured on the (n, size, size, 3) `sample_pixels`.
        """
        model_config, weights = serialize_model(module.model)
        config = {key: value for key, value in self.config.items() if key != "checkpoint"}
        config["model"] = model_config
        tensors = {
            f"model.{name}": tensor.half() if tensor.is_floating_point() else tensor
            for name, tensor in weights.items()
        }
        if self.precision == "int8":
            state = ComponentState("library", config=config, tensors=tensors)
            pixels = torch.as_tensor(sample_pixels).cpu()
            tensors |= _measure_statistics(LibraryEncoder(state).build_module(), pixels)
        return LibraryEncoder(ComponentState("library", config=config, tensors=tensors))


def _record_block_output(_block: nn.Module, _inputs: Any, output: Any) -> None:
    _recorder.append_tensor(output if isinstance(output, Tensor) else output[0])


def _find_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the children of the largest container whose children all have one class."""
    containers = [
        module
        for module in model.modules()
        if isinstance(module, nn.ModuleList | nn.Sequential)
        and len(module) > 1
        and len(set(map(type, module))) == 1
    ]
    sizes = [sum(parameter.numel() for parameter in item.parameters()) for item in containers]
    return list(containers[sizes.index(max(sizes))]) if containers else []


def _get_patch_size(model: nn.Module) -> int:
    """Return the stride of a first convolution that cuts patches, and otherwise 1."""
    stem = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    return stem.stride[0] if stem and stem.stride == stem.kernel_size else 1


def _measure_statistics(module: LibraryModule, pixels: Tensor) -> Weights:
    layers = list_linear_layers(module.blocks)
    return measure_inputs(layers, lambda: [module(image, ()) for image in pixels.split(1)])


def _memoize_positions(embeddings: Any) -> None:
    """Interpolate the position embeddings once, which saves 2 ms an image with DINOv2-small."""
    interpolate, results = embeddings.interpolate_pos_encoding, {}

    def get_positions(x: Tensor, height: int, width: int) -> Tensor:
        if (height, width) not in results:
            results[height, width] = interpolate(x, height, width)
        return results[height, width]

    embeddings.interpolate_pos_encoding = get_positions
