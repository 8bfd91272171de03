"""The exception for errors that users can fix, and the check for optional dependencies."""

import sys
from importlib.util import find_spec

# The environment markers in pyproject.toml leave these out on Python 3.15.
_MODULES_WITHOUT_PYTHON_315_WHEEL = ("onnxruntime", "ray")


class PnpsError(Exception):
    """Invalid input or a missing resource. The message is one line: the cause, then the fix."""


class InvalidValueError(PnpsError, ValueError):
    """A `PnpsError` that is also the `ValueError` which scikit-learn expects."""


def require_extra(extra: str, purpose: str, *module_names: str) -> None:
    """Raise `PnpsError` if one of `module_names`, which `extra` installs, is not importable.

    `purpose` is the subject of the message, such as "Exporting". No module is imported.
    """
    missing = [name for name in module_names if find_spec(name) is None]
    fix = f'run pip install ".[{extra}]" in the clone of pnps'
    for name in missing:
        if sys.version_info >= (3, 15) and name in _MODULES_WITHOUT_PYTHON_315_WHEEL:
            version = "{}.{}".format(*sys.version_info)
            raise PnpsError(
                f"{purpose} needs {name}, which has no build for Python {version}. "
                f"Use Python 3.14, and {fix}."
            )
    if missing:
        raise PnpsError(f"{purpose} needs {missing[0]}, from the {extra} extra: {fix}.")
