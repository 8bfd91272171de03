"""The user's own classifier as an encoder, saved without pickle and without the user's code."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from pnps.encoders.checkpoint import Checkpoint, summarize_error
from pnps.encoders.engines import Engine
from pnps.encoders.library_models import (
    deserialize_model,
    is_timm_model,
    load_library_model,
    serialize_model,
)
from pnps.encoders.module_encoder import ModuleEncoder, TensorRecorder
from pnps.encoders.onnx_classifier import OnnxClassifier
from pnps.encoders.transforms import ColorTransform, convert_transform, load_default_transform
from pnps.errors import PnpsError
from pnps.features import ComponentState
from pnps.images.pixels import apply_preprocessing

_FEATURE_NAMES = ["embedding", "logits"]
# Relative to the largest output. Float32 runtimes differ by about a hundredth of this.
_MAX_RELATIVE_ERROR = 1e-3
_recorder = TensorRecorder()


class ClassifierModule(nn.Module):
    """Maps (b, H, W, 3) pixels to `logits`, and to `embedding`: the last linear layer's input."""

    def __init__(self, model: nn.Module, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, self.color_transform = model, ColorTransform(config)
        for layer in model.modules():
            # Some networks, such as SqueezeNet, classify with a convolution.
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.register_forward_pre_hook(_record_input)

    def forward(self, pixels: Tensor, feature_names: Collection[str] = ()) -> dict[str, Tensor]:
        with _recorder.record_tensors() as inputs:
            output = self.model(self.color_transform(pixels))
        logits = output["logits"] if isinstance(output, Mapping) else output
        logits = logits[0] if isinstance(logits, tuple | list) else logits
        if logits.ndim != 2 or logits.shape[1] < 2 or not inputs:
            raise ValueError(
                f"it returns the shape {tuple(logits.shape)}, and (batch, classes) logits of a "
                "linear layer are required, for at least 2 classes"
            )
        embedding = inputs[-1].mean((2, 3)) if inputs[-1].ndim == 4 else inputs[-1].flatten(1)
        return {"embedding": embedding, "logits": logits}


class LibraryClassifier(ModuleEncoder):
    """A timm or `transformers` classifier, whose state holds its config and float32 weights."""

    def build_module(self, engine: Engine = "float32") -> ClassifierModule:
        """Return a new float32 module on the CPU."""
        model = deserialize_model(self.config["model"], self._state.tensors, is_classifier=True)
        return ClassifierModule(model, self.config).requires_grad_(False).eval()


def load_classifier(
    classifier: str | os.PathLike[str] | nn.Module,
    *,
    transform: Any = None,
    class_names: Sequence[str] | None = None,
    sample_images: Sequence[Image.Image],
) -> ModuleEncoder:
    """Return a float32 encoder with the features `embedding` and `logits`, and `class_names`.

    Args:
        classifier: A module, which is left unchanged, or the name or directory of a timm or
            `transformers` classifier.
        transform: The evaluation transform, from a PIL image. It defaults to the checkpoint's.
        class_names: The names in the order of the logits. They default to the checkpoint's.
        sample_images: A few images on which the saved form is checked against the original.

    Raises:
        PnpsError: The classifier or its transform cannot be saved, or `class_names` does not fit.
    """
    if not isinstance(classifier, str | os.PathLike | nn.Module):
        raise PnpsError(
            f"classifier has the type {type(classifier).__name__}. Pass a torch.nn.Module, or the "
            "name or directory of a timm or transformers model."
        )
    if not (images := [image.convert("RGB") for image in sample_images]):
        raise PnpsError("sample_images is empty. Pass a readable image to check the classifier on.")
    if isinstance(classifier, nn.Module):
        checkpoint, model = None, _copy_module(classifier)
    else:
        checkpoint = Checkpoint.find(os.fspath(classifier))
        model = load_library_model(checkpoint, is_classifier=True)
    transform = load_default_transform(model, checkpoint) if transform is None else transform
    config = convert_transform(transform, images)
    config["feature_names"] = _FEATURE_NAMES
    arrays = [apply_preprocessing(image, config["preprocessing"]) for image in images]
    pixels = torch.from_numpy(np.stack([*arrays, arrays[0]]))  # Tracing needs at least two rows.
    try:
        with torch.no_grad():
            expected = (module := ClassifierModule(model, config).eval())(pixels)
        class_count = expected["logits"].shape[1]
        config["class_names"] = _get_class_names(model, class_names, class_count)
        if is_timm_model(model):
            vars(model)["num_classes"] = class_count  # Assigning a new head leaves the old count.
        if is_timm_model(model) or hasattr(model, "save_pretrained"):
            # The library's class cannot rebuild a model whose layers the user has replaced.
            with suppress(PnpsError, ValueError, RuntimeError, AssertionError):
                model_config, weights = serialize_model(model)
                state = ComponentState(
                    "library_classifier", 1, config | {"model": model_config}, weights
                )
                return _verify_outputs(LibraryClassifier(state), pixels, expected)
        return _verify_outputs(OnnxClassifier.from_module(module, config, pixels), pixels, expected)
    except PnpsError:
        raise
    except Exception as error:  # The user's model and the exporter can raise anything.
        raise PnpsError(
            f"The classifier {type(model).__name__} cannot be saved ({summarize_error(error)}). "
            "Pass a deterministic module that torch.onnx.export supports, with its transform."
        ) from error


def _record_input(_layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    _recorder.append_tensor(inputs[0])


def _copy_module(module: Any) -> nn.Module:
    """Return a float32 CPU copy, without the wrappers for compilation and parallelism."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _copy_module(module.module)
    if hasattr(module, "_orig_mod"):
        return _copy_module(module._orig_mod)
    try:
        return deepcopy(module).cpu().float().eval()
    except Exception as error:
        raise PnpsError(
            f"The classifier {type(module).__name__} cannot be copied ({summarize_error(error)}). "
            "Load its state_dict into a new instance, and pass that."
        ) from error


def _get_class_names(model: Any, names: Sequence[str] | None, count: int) -> list[str] | None:
    if names is not None:
        names = [str(name) for name in names]
        if not len(names) == len(set(names)) == count:
            raise PnpsError(
                f"class_names has {len(names)} names, {len(set(names))} of them distinct, and the "
                f"classifier has {count} logits. Pass one distinct name for each, in their order."
            )
        return names
    saved = getattr(model, "pretrained_cfg", {}).get("label_names")
    saved = saved or getattr(getattr(model, "config", None), "id2label", None) or []
    if isinstance(saved, Mapping):
        saved = [saved[key] for key in sorted(saved, key=int)]
    # `transformers` generates these placeholders for a model that was saved without names.
    is_known = len(saved) == count and saved != [f"LABEL_{index}" for index in range(count)]
    return [str(name) for name in saved] if is_known else None


def _verify_outputs(
    encoder: ModuleEncoder, pixels: Tensor, expected: dict[str, Tensor]
) -> ModuleEncoder:
    """Return `encoder` if it gives `expected` for each image alone, or raise `ValueError`."""
    rows = [encoder.encode_images(image, _FEATURE_NAMES) for image in pixels.split(1)]
    for name, tensor in expected.items():
        actual, tolerance = torch.cat([row[name] for row in rows]), tensor.abs().max().item()
        tolerance *= _MAX_RELATIVE_ERROR
        if actual.shape != tensor.shape or not torch.allclose(actual, tensor, 0, tolerance):
            raise ValueError(f"its saved form gives another {name!r} output for a sample image")
    return encoder
