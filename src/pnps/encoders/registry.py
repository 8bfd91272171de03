"""Choose the encoder class for a saved state or a pretrained model."""

from typing import Literal

from pnps.encoders.checkpoint import VISION_LANGUAGE_TYPES, Checkpoint
from pnps.encoders.library import LibraryEncoder
from pnps.encoders.vision_language import VisionLanguageEncoder
from pnps.errors import PnpsError
from pnps.features import Encoder, Registry

ENCODERS: Registry[Encoder] = Registry(
    "encoder",
    {
        "vision_language": "pnps.encoders.vision_language:VisionLanguageEncoder",
        "library": "pnps.encoders.library:LibraryEncoder",
        "library_classifier": "pnps.encoders.classifier:LibraryClassifier",
        "onnx_classifier": "pnps.encoders.onnx_classifier:OnnxClassifier",
    },
)


def load_encoder(
    name: str,
    *,
    precision: Literal["auto", "float32"] = "auto",
    fast: bool = False,
    image_size: int | None = None,
) -> Encoder:
    """Return the encoder for a pretrained model.

    Args:
        name: A Hugging Face name or a directory, of a timm or `transformers` vision model.
        precision: "auto" runs a vision transformer in int8 on a CPU and in float16 on a GPU.
        fast: Whether to reduce the input to 10/14 of its side.
        image_size: The input's side in pixels. It overrides `fast` and the checkpoint's size.

    Raises:
        PnpsError: The model cannot be found or loaded, or does not take `image_size`.
    """
    if precision not in ("auto", "float32"):
        raise PnpsError(f"precision={precision!r} is invalid. Pass 'auto' or 'float32'.")
    checkpoint = Checkpoint.find(name)
    has_text_tower = checkpoint.read_config().get("model_type") in VISION_LANGUAGE_TYPES
    encoder_class = VisionLanguageEncoder if has_text_tower else LibraryEncoder
    return encoder_class.from_checkpoint(checkpoint, precision == "auto", fast, image_size)
