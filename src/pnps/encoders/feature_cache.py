"""The layout of image features in the cache."""

import json
from collections.abc import Iterable, Mapping
from functools import cached_property

from safetensors.torch import load, save
from torch import Tensor

from pnps.encoders.cache import Cache, compute_digest
from pnps.encoders.engines import ENGINE_VERSION
from pnps.features import ComponentState, Encoder


def is_patch_feature(name: str) -> bool:
    """Return whether the feature `name` is large, and therefore lazy and stored in float16."""
    return name.endswith("patches")


def compute_state_digest(state: ComponentState) -> bytes:
    """Return a hash of `state` that does not depend on where its checkpoint is stored."""
    config = dict(state.config)
    if "checkpoint" in config:
        config["checkpoint"] = config["checkpoint"]["revision"]
    header = json.dumps([state.type, state.version, config, sorted(state.children)], sort_keys=True)
    tensors = save({name: tensor.contiguous().clone() for name, tensor in state.tensors.items()})
    children = (compute_state_digest(state.children[name]) for name in sorted(state.children))
    return compute_digest(header, tensors, *children)


class FeatureCache:
    """Stores one encoder's features of single images, under bare feature names.

    An image has one entry for all its small features, and one for each patch feature.
    """

    def __init__(self, cache: Cache, encoder: Encoder, decoding_settings: str) -> None:
        self._cache, self._encoder, self._decoding_settings = cache, encoder, decoding_settings

    @cached_property
    def key(self) -> bytes:
        """The hash of everything but the image and the engine that the features depend on."""
        state_digest = compute_state_digest(self._encoder.get_state())
        return compute_digest(ENGINE_VERSION, self._decoding_settings, state_digest)

    def get_features(
        self, content_hash: str, engine: str, names: Iterable[str]
    ) -> dict[str, Tensor] | None:
        """Return at least the features in `names`, or None if one of them is missing."""
        tensors: dict[str, Tensor] = {}
        for name in names:
            if name not in tensors:
                if not (data := self._cache.get(*self._locate_entry(content_hash, engine, name))):
                    return None
                # The copy is aligned like a computed tensor, so that later products round alike.
                tensors |= {key: tensor.clone() for key, tensor in load(data).items()}
        return tensors

    def put_features(self, content_hash: str, engine: str, tensors: Mapping[str, Tensor]) -> None:
        """Store `tensors`, which holds either all of the encoder's small features or none."""
        entries: dict[tuple[str, bytes], dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            entry = entries.setdefault(self._locate_entry(content_hash, engine, name), {})
            entry[name] = tensor.contiguous().clone()
        for (kind, key), entry in entries.items():
            self._cache.put(kind, key, save(entry))

    def _locate_entry(self, content_hash: str, engine: str, name: str) -> tuple[str, bytes]:
        kind, suffix = ("patches", name) if is_patch_feature(name) else ("vectors", "")
        return kind, compute_digest(self.key, content_hash, engine, suffix)
