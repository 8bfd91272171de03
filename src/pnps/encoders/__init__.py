"""Encoders, their inference engines, and the cached pipeline from image sources to features."""

from pnps.encoders.cache import Cache, compute_digest
from pnps.encoders.checkpoint import DEFAULT_BACKBONE, Checkpoint, relocate_checkpoint
from pnps.encoders.classifier import load_classifier
from pnps.encoders.devices import Device, resolve_device
from pnps.encoders.engines import ENGINE_VERSION
from pnps.encoders.extractor import Embedder, EncodedImage, ExtractionResult, FeatureExtractor
from pnps.encoders.library import LibraryEncoder
from pnps.encoders.module_encoder import ModuleEncoder
from pnps.encoders.onnx_classifier import link_onnx_classifiers
from pnps.encoders.registry import ENCODERS, load_encoder
from pnps.encoders.vision_language import VisionLanguageEncoder, build_vision_language_state
from pnps.encoders.workers import map_in_order

__all__ = [
    "DEFAULT_BACKBONE",
    "ENCODERS",
    "ENGINE_VERSION",
    "Cache",
    "Checkpoint",
    "Device",
    "Embedder",
    "EncodedImage",
    "ExtractionResult",
    "FeatureExtractor",
    "LibraryEncoder",
    "ModuleEncoder",
    "VisionLanguageEncoder",
    "build_vision_language_state",
    "compute_digest",
    "link_onnx_classifiers",
    "load_classifier",
    "load_encoder",
    "map_in_order",
    "relocate_checkpoint",
    "resolve_device",
]
