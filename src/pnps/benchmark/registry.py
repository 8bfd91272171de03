"""Find methods by name: the built-in ones, and plugins."""

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from pnps.benchmark.methods import cocoop, coop, detectors, negprompt, post_hoc, vos, zero_shot
from pnps.benchmark.plugins import load_plugin
from pnps.benchmark.trial import Method
from pnps.errors import PnpsError, require_extra

_LIBRARY_METHODS = (*post_hoc.METHODS, vos.METHOD)
_PROMPT_METHODS = (*zero_shot.METHODS, coop.COOP, cocoop.METHOD, coop.LOCOOP, negprompt.METHOD)
_ALL_METHODS = (*_LIBRARY_METHODS, *_PROMPT_METHODS, detectors.PAPER, detectors.AUTO)
_METHODS_BY_NAME = {method.name: (method,) for method in (*_ALL_METHODS, detectors.NAMES)} | {
    "all": _ALL_METHODS,
    "default": tuple(method for method in _ALL_METHODS if method.estimate_seconds is None),
}


def find_methods(references: Iterable[str]) -> list[Method]:
    """Resolve names, `default`, `all` and `FILE.py:FUNCTION`, each with any `:KEY=VALUE`."""
    methods: dict[str, Method] = {}
    for reference in filter(None, map(str.strip, references)):
        for method in _resolve_reference(reference):
            if methods.setdefault(method.name, method).revision != method.revision:
                raise PnpsError(f"Two methods are named {method.name}. Rename one.")
    if not methods:
        raise PnpsError("--methods is empty. Pass at least one method, or default.")
    return list(methods.values())


def _resolve_reference(reference: str) -> Iterator[Method]:
    file, _, specification = reference.rpartition(".py:")
    name, *assignments = specification.split(":")
    key, parameters = name.lower(), dict(map(_parse_assignment, assignments))
    label = ":".join([key, *assignments])
    if file and key in _METHODS_BY_NAME:
        raise PnpsError(f"A built-in method is named {key}. Rename your function.")
    if file:
        yield load_plugin(label, f"{file}.py", name, parameters)
    elif key not in _METHODS_BY_NAME:
        names = ", ".join(_METHODS_BY_NAME)
        raise PnpsError(f"There is no method {name!r}. Choose from {names}, or FILE.py:FUNCTION.")
    for method in _METHODS_BY_NAME.get(key, ()):
        if parameters and not method.settings:
            raise PnpsError(f"The method {key} takes no parameters. Use --baseline NAME=VALUE.")
        if method in _LIBRARY_METHODS:
            require_extra("bench", f"The method {method.name}", "pytorch_ood")
            method = replace(method, revision=f"pytorch-ood {version('pytorch-ood')}")
        yield detectors.configure_method(method, label, parameters) if parameters else method


def _parse_assignment(text: str) -> tuple[str, Any]:
    key, separator, value = text.partition("=")
    if not separator:
        raise PnpsError(f"The method parameter {text!r} has no value. Write KEY=VALUE.")
    with suppress(ValueError, SyntaxError):
        return key, ast.literal_eval(value)
    return key, value
