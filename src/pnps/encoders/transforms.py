"""Derive a resize and a colour transform from a torchvision, timm or `transformers` transform."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from pnps.encoders.checkpoint import Checkpoint, summarize_error, translate_load_errors
from pnps.encoders.library_models import is_timm_model
from pnps.encoders.preprocessing import get_square_side, parse_resize
from pnps.errors import PnpsError
from pnps.images.pixels import apply_preprocessing, build_preprocessing

# The mean absolute difference in grey levels. Rounding in a resize or a conversion stays below it.
_MAX_PIXEL_ERROR = 1.0
_RANDOM_STEP_MARKERS = ("Rand", "Jitter", "Aug")


class ColorTransform(nn.Module):
    """Maps (b, H, W, 3) pixels from 0 to 255 to a model's (b, channels, H, W) input.

    An affine map covers normalisation, reordered channels and conversion to greyscale.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.matrix = nn.Buffer(torch.tensor(config["color_matrix"]))
        self.offset = nn.Buffer(torch.tensor(config["color_offset"]))

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels.float() @ self.matrix + self.offset).permute(0, 3, 1, 2).contiguous()


def load_default_transform(model: Any, checkpoint: Checkpoint | None = None) -> Any:
    """Return the evaluation transform of a timm or `transformers` model."""
    if is_timm_model(model):
        from timm.data import create_transform, resolve_model_data_config

        return create_transform(**resolve_model_data_config(model))
    name = getattr(model, "name_or_path", "")
    if not (checkpoint or name):
        raise PnpsError(
            f"transform=None, and the {type(model).__name__} has no preprocessing of its own. "
            "Pass the transform that it is evaluated with."
        )
    checkpoint = checkpoint or Checkpoint.find(name)
    with translate_load_errors(checkpoint.name):
        from transformers import AutoImageProcessor

        directory = checkpoint.get_directory()
        return AutoImageProcessor.from_pretrained(directory, backend="pil", trust_remote_code=False)


def convert_transform(transform: Any, images: Sequence[Image.Image]) -> dict[str, Any]:
    """Return the `preprocessing` and `ColorTransform` config that reproduce `transform`.

    Raises:
        PnpsError: They do not reproduce it on the RGB `images`.
    """
    try:
        transform = getattr(transform, "image_processor", transform)
        apply_transform = partial(_apply_transform, transform)
        size = get_square_side(apply_transform(images[0]).shape[1:])
        preprocessing = _infer_resize(transform, size)
        colors = [(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)]
        solids = [apply_transform(Image.new("RGB", (size, size), color)) for color in colors]
        offset, *primaries = (solid[:, size // 2, size // 2] for solid in solids)
        matrix = (torch.stack(primaries) - offset) / 255
        config = {"color_matrix": matrix.tolist(), "color_offset": offset.tolist()}
        for image in images:
            pixels = torch.from_numpy(apply_preprocessing(image, preprocessing))
            actual, expected = ColorTransform(config)(pixels[None])[0], apply_transform(image)
            if actual.shape != expected.shape:
                raise ValueError("its output size depends on the image")
            error = ((actual - expected).abs().mean((1, 2)) / matrix.abs().sum(0)).max()
            if not error <= _MAX_PIXEL_ERROR:
                raise ValueError(f"its saved form differs by {error:.1f} grey levels")
    except Exception as error:  # The user's transform can raise anything.
        raise PnpsError(
            f"The transform cannot be saved ({summarize_error(error)}). Pass a deterministic "
            "torchvision, timm or transformers transform from a PIL image to a square tensor: "
            "Resize, CenterCrop, Grayscale, ToTensor and Normalize."
        ) from error
    return config | {"preprocessing": preprocessing}


def _apply_transform(transform: Any, image: Image.Image) -> Tensor:
    output = transform(image.copy())
    output = output["pixel_values"][0] if isinstance(output, Mapping) else output
    if not isinstance(output, Tensor | np.ndarray) or output.ndim != 3:
        raise ValueError(f"it returns a {type(output).__name__}, not a (channels, H, W) tensor")
    return torch.as_tensor(output).as_subclass(Tensor).float().cpu()


def _infer_resize(transform: Any, size: int) -> dict[str, Any]:
    """Return the resize that the steps of `transform` declare, by default a bilinear squash."""
    if hasattr(transform, "do_resize"):
        return parse_resize(transform.to_dict())
    preprocessing = build_preprocessing(size, False, Image.Resampling.BILINEAR)
    for step in _iterate_steps(transform):
        name = type(step).__name__
        if any(marker in name for marker in _RANDOM_STEP_MARKERS):
            raise ValueError(f"{name} is random")
        # `ImageClassification` is the preset that torchvision's pretrained weights return.
        if name in ("Resize", "ImageClassification"):
            step_size = step.size if name == "Resize" else step.resize_size
            side, keeps_aspect = get_square_side(step_size), np.size(step_size) == 1
            mode = getattr(step.interpolation, "name", step.interpolation)
            resample = Image.Resampling[mode.upper()] if isinstance(mode, str) else mode
            has_margin = keeps_aspect or side != size
            preprocessing = build_preprocessing(size, keeps_aspect, resample, side, has_margin)
    return preprocessing


def _iterate_steps(transform: Any) -> Iterator[Any]:
    yield transform
    is_sequential = isinstance(transform, nn.Sequential)
    for step in transform if is_sequential else getattr(transform, "transforms", ()):
        yield from _iterate_steps(step)
