"""How an encoder or a scorer is saved: `{type, version, config}`, with its own tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Protocol, Self

from torch import Tensor

from pnps.errors import PnpsError


@dataclass(frozen=True)
class ComponentState:
    """Everything that rebuilds one component. Keys are part of the saved format."""

    type: str
    version: int = 1
    """Increment it when the same state would give other outputs, or a key changes."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """JSON values, among them every constant that the component's outputs depend on."""
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    """Bytes, such as an ONNX model, are a uint8 tensor."""
    children: Mapping[str, ComponentState] = field(default_factory=dict)


class Component(Protocol):
    """An object that is saved without pickle."""

    def get_state(self) -> ComponentState:
        """Return the state from which `from_state` rebuilds an equivalent object."""

    @classmethod
    def from_state(cls, state: ComponentState) -> Self:
        """Rebuild the object, on the CPU."""


class Registry[T: Component]:
    """Maps the `type` of a saved component to its class, which is imported on first use."""

    def __init__(self, kind: str, entries: Mapping[str, str]) -> None:
        """`entries` maps each type name to "module:ClassName"."""
        self.kind = kind
        self.entries: dict[str, str | type[T]] = dict(entries)

    def register_class(self, type_name: str, component_class: type[T]) -> None:
        """Make `component_class` available under `type_name` in this process."""
        self.entries[type_name] = component_class

    def get_class(self, type_name: str) -> type[T]:
        """Return the class registered under `type_name`, or raise `PnpsError`."""
        if (entry := self.entries.get(type_name)) is None:
            raise PnpsError(
                f"The {self.kind} type {type_name!r} is not registered. Choose one of "
                f"{', '.join(self.entries)}, register its class, or upgrade pnps."
            )
        if not isinstance(entry, str):
            return entry
        module_name, _, class_name = entry.partition(":")
        return getattr(import_module(module_name), class_name)

    def load_component(self, state: ComponentState) -> T:
        """Rebuild the component that `state` describes."""
        component_class = self.get_class(state.type)
        if state.version > (supported := getattr(component_class, "version", 1)):
            raise PnpsError(
                f"The {self.kind} {state.type!r} has version {state.version}, and this pnps reads "
                f"up to version {supported}. Upgrade pnps."
            )
        return component_class.from_state(state)
