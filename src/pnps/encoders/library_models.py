"""Load and serialise timm and `transformers` models with the libraries' own classes."""

import json
import tempfile
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor, nn

from pnps.encoders.checkpoint import Checkpoint, translate_load_errors
from pnps.encoders.int8 import Weights
from pnps.errors import require_extra


def is_timm_model(model: nn.Module) -> bool:
    """Return whether timm created `model`."""
    return hasattr(model, "pretrained_cfg")


def load_library_model(
    checkpoint: Checkpoint, *, is_classifier: bool = False, image_size: int | None = None
) -> Any:
    """Return the float32 model of `checkpoint`. A fixed-size timm model adopts `image_size`."""
    config, directory = checkpoint.read_config(), checkpoint.get_directory()
    with translate_load_errors(checkpoint.name, uses_transformers="architecture" not in config):
        if "architecture" not in config:
            return _load_transformers_model(directory, config, is_classifier)
        is_resized = image_size and config.get("pretrained_cfg", config).get("fixed_input_size")
        options = {"img_size": image_size} if is_resized else {}
        return _create_timm_model(f"local-dir:{directory}", pretrained=True, **options)


def serialize_model(model: Any) -> tuple[dict[str, Any], Weights]:
    """Return the config and weights in the library's file format, which its later versions read."""
    with tempfile.TemporaryDirectory() as directory:
        with translate_load_errors(type(model).__name__, uses_transformers=False):
            if is_timm_model(model):
                from timm.models._hub import save_for_hf

                save_for_hf(model, directory, safe_serialization=True)
            else:
                model.save_pretrained(directory)
        files = (load(path.read_bytes()) for path in Path(directory).glob("*.safetensors"))
        weights = {name: tensor for file in files for name, tensor in file.items()}
        return json.loads(Path(directory, "config.json").read_bytes()), weights


def deserialize_model(
    config: Mapping[str, Any], weights: Mapping[str, Tensor], *, is_classifier: bool = False
) -> Any:
    """Return a new float32 model from the results of `serialize_model`."""
    config, is_timm = deepcopy(dict(config)), "architecture" in config
    with translate_load_errors("saved in the detector", uses_transformers=not is_timm):
        if not is_timm:
            state_dict = {name: tensor.clone() for name, tensor in weights.items()}
            return _load_transformers_model(None, config, is_classifier, state_dict=state_dict)
        options = {"num_classes": config["num_classes"], **config.get("model_args", {})}
        model = _create_timm_model(
            config["architecture"], pretrained_cfg=config["pretrained_cfg"], **options
        )
        model.load_state_dict(weights)
        return model


def _create_timm_model(name: str, **options: Any) -> Any:
    require_extra("timm", "A timm model", "timm")
    import timm

    with torch.random.fork_rng(devices=[]):  # Initialisation must not advance the user's generator.
        return timm.create_model(name, **options).eval()


def _load_transformers_model(
    directory: Path | None, config: dict[str, Any], is_classifier: bool, **options: Any
) -> Any:
    from transformers import CONFIG_MAPPING
    from transformers.models.auto import modeling_auto

    if (model_type := config.get("model_type", "")) == "siglip2":
        raise ValueError("it is a NaFlex model, and a fixed-resolution SigLIP 2 is required")
    if model_type not in CONFIG_MAPPING:
        raise ValueError(f"transformers has no model_type={model_type!r}")
    model_config = CONFIG_MAPPING[model_type].from_dict(config)
    mapping = "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING" if is_classifier else "MODEL_MAPPING"
    classes = getattr(modeling_auto, mapping)[type(model_config)]
    classes = classes if isinstance(classes, tuple) else (classes,)
    saved_classes = (
        item for item in classes if item.__name__ in (model_config.architectures or ())
    )
    model_class = next(saved_classes, classes[0])
    model, loading_info = model_class.from_pretrained(
        directory, config=model_config, dtype=torch.float32, output_loading_info=True, **options
    )
    missing_keys = set(loading_info["missing_keys"])
    # A classification checkpoint has no pooler, and `transformers` initialises one randomly.
    if pooler_keys := {key for key in missing_keys if key.startswith("pooler.")}:
        model.pooler = None
    if missing_keys - pooler_keys:
        raise ValueError(f"the weight {min(missing_keys - pooler_keys)} is missing")
    return model.eval()
