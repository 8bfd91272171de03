"""The protocol of everything that maps images to features."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
from PIL.Image import Image
from torch import Tensor, nn

from pnps.features.component import Component
from pnps.features.features import Features


class Encoder(Component, Protocol):
    """Maps a batch of images to a batch of features. No row depends on another row."""

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The features that `encode_images` can return."""

    @property
    def input_size(self) -> int:
        """The side, in pixels, of the arrays that `preprocess_image` returns."""

    def preprocess_image(self, image: Image) -> np.ndarray:
        """Resize an upright RGB image to a (height, width, 3) uint8 array."""

    def encode_images(self, pixels: Tensor, feature_names: Collection[str]) -> Features:
        """Return `feature_names` for (b, height, width, 3) uint8 `pixels`, on their device."""

    def get_preprocessing(self) -> dict[str, Any]:
        """Return the JSON from which `pnps.images.pixels` reproduces `preprocess_image`."""

    def build_export_module(self, precision: Literal["auto", "float32"]) -> nn.Module:
        """Return a traceable module from (`pixels`, `feature_names`) to a dict of features."""


@runtime_checkable
class TextEncoder(Protocol):
    """The optional part of an `Encoder` whose `embedding` shares a space with texts."""

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Return (len(texts), d) unit vectors on the CPU."""
