"""A researcher's own method, from a Python file."""

import inspect
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from pnps.benchmark.store import isolate_global_state
from pnps.benchmark.trial import Method, Scores, Trial
from pnps.encoders import compute_digest
from pnps.errors import PnpsError


def load_plugin(name: str, file: str, function_name: str, parameters: dict[str, Any]) -> Method:
    """Return the method `function(trial, **parameters)`. Each run imports the file again."""
    if not (path := Path(file).resolve()).is_file():
        raise PnpsError(f"{file} does not exist. Pass the Python file that defines your method.")

    def run_plugin(trial: Trial) -> Scores:
        with _allow_local_imports(path.parent):
            return runpy.run_path(str(path))[function_name](trial, **parameters)

    try:
        with isolate_global_state(0), _allow_local_imports(path.parent):
            inspect.signature(runpy.run_path(str(path))[function_name]).bind(None, **parameters)
            files = {*_find_local_modules(path.parent).values(), *path.parent.glob("*.py")}
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise PnpsError(
            f"{file}:{function_name} cannot be loaded ({cause}). Check its name and parameters, "
            "or run `pnps --traceback ...`."
        ) from error
    contents = (x.read_bytes() for x in sorted(files) if x.is_file())
    return Method(name, run_plugin, revision=compute_digest(path.name, *contents).hex())


@contextmanager
def _allow_local_imports(directory: Path) -> Iterator[None]:
    """Unload local modules afterwards, since another plugin may have some of the same names."""
    loaded_names = set(sys.modules)
    # Cached bytecode would hide an edit that keeps the file's size within one second.
    with patch.multiple(sys, path=[str(directory), *sys.path], dont_write_bytecode=True):
        try:
            yield
        finally:
            for name in _find_local_modules(directory).keys() - loaded_names:
                del sys.modules[name]


def _find_local_modules(directory: Path) -> dict[str, Path]:
    files, stems = {}, {path.stem for path in directory.iterdir()}
    for name in [name for name in list(sys.modules) if name.split(".")[0] in stems]:
        spec, root = getattr(sys.modules[name], "__spec__", None), directory / name.split(".")[0]
        location = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
        if location and (location == f"{root}.py" or Path(location).is_relative_to(root)):
            files[name] = Path(location)
    return files
