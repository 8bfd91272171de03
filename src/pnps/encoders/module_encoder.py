"""The base class of encoders that run a torch module."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

from pnps.encoders.engines import Engine, select_engine
from pnps.encoders.workers import ForkSafeLock
from pnps.features import ComponentState, Features
from pnps.images.pixels import apply_preprocessing


class TensorRecorder(threading.local):
    """Collects tensors from hooks, separately for each of the threads that share a model."""

    _tensors: list[Tensor] | None = None

    @contextmanager
    def record_tensors(self) -> Iterator[list[Tensor]]:
        """Yield the list to which `append_tensor` appends inside the block."""
        self._tensors = []
        try:
            yield self._tensors
        finally:
            self._tensors = None

    def append_tensor(self, tensor: Tensor) -> None:
        """Record `tensor`, if this thread is recording."""
        if self._tensors is not None:
            self._tensors.append(tensor)


class ModuleEncoder(ABC):
    """Implements `Encoder` from a state and `build_module`, which is called on first use.

    The state's config holds `preprocessing`, `feature_names` and optionally `precision`.
    """

    version = 1

    def __init__(self, state: ComponentState) -> None:
        self._state, self.config = state, state.config
        self.precision: str = state.config.get("precision", "float32")
        self._modules: dict[tuple[Engine, torch.device], nn.Module] = {}
        self._lock = ForkSafeLock()

    def __reduce__(self) -> tuple[type[Self], tuple[ComponentState]]:
        return type(self), (self._state,)  # Locks and oneDNN weights cannot be pickled.

    @abstractmethod
    def build_module(self, engine: Engine = "float32") -> nn.Module:
        """Return a new CPU module from (`pixels`, `feature_names`) to a dict of features."""

    def get_state(self) -> ComponentState:
        """Return the state from which `from_state` rebuilds this encoder."""
        return self._state

    @classmethod
    def from_state(cls, state: ComponentState) -> Self:
        """Rebuild the encoder without loading its weights."""
        return cls(state)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The features that `encode_images` can return."""
        return tuple(self.config["feature_names"])

    @property
    def class_names(self) -> list[str] | None:
        """The names of a classifier's `logits`, or None if they are unknown."""
        return self.config.get("class_names")

    @property
    def input_size(self) -> int:
        """The side, in pixels, of the arrays that `preprocess_image` returns."""
        return self.get_preprocessing()["size"]

    def get_preprocessing(self) -> dict[str, Any]:
        """Return the JSON from which `pnps.images.pixels` reproduces `preprocess_image`."""
        return dict(self.config["preprocessing"])

    def preprocess_image(self, image: Image) -> np.ndarray:
        """Resize an upright RGB image to a (size, size, 3) uint8 array."""
        return apply_preprocessing(image, self.get_preprocessing())

    def get_engine(self, device: str = "cpu") -> Engine:
        """Return the engine that `encode_images` uses on `device`."""
        return select_engine(self.precision, device)

    @torch.no_grad()
    def encode_images(self, pixels: Tensor, feature_names: Collection[str]) -> Features:
        """Return `feature_names` for (b, size, size, 3) uint8 `pixels`, on their device."""
        engine = self.get_engine(pixels.device.type)
        outputs = self._get_module(engine, pixels.device)(pixels, feature_names)
        # An infinity or NaN anywhere in the residual stream propagates to the embedding.
        if engine == "float16" and (overflowed := ~outputs["embedding"].isfinite().all(1)).any():
            exact = self._get_module("float32", pixels.device)(pixels[overflowed], feature_names)
            for name in feature_names:
                outputs[name][overflowed] = exact[name]
        return Features({name: outputs[name] for name in feature_names}, len(pixels))

    def build_export_module(self, precision: Literal["auto", "float32"] = "auto") -> nn.Module:
        """Return a module for `torch.onnx.export`. "auto" keeps int8, on Arm too."""
        is_int8 = precision == "auto" and self.precision == "int8"
        return self.build_module("onnx_int8" if is_int8 else "float32").eval()

    def _get_module(self, engine: Engine, device: torch.device) -> nn.Module:
        with self._lock:
            if (engine, device) not in self._modules:
                self._modules[engine, device] = self.build_module(engine).eval().to(device)
            return self._modules[engine, device]
