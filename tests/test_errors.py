import re
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest

from pnps.errors import PnpsError, require_extra


def test_installed_modules_are_accepted_and_a_missing_one_is_named(monkeypatch):
    require_extra("serve", "The server", "json", "csv")
    monkeypatch.setitem(sys.modules, "fastapi", None)
    with pytest.raises(PnpsError, match=r'^The server needs fastapi.*install "\.\[serve\]"'):
        require_extra("serve", "The server", "json", "fastapi")


@pytest.mark.parametrize(("minor_version", "expects_advice"), [(14, False), (15, True)])
def test_modules_excluded_by_a_marker_advise_python_314(monkeypatch, minor_version, expects_advice):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    requirements = [r for extra in project["optional-dependencies"].values() for r in extra]
    module_names = {re.match(r"\w+", r)[0] for r in requirements if "< '3.15'" in r}
    assert module_names == {"onnxruntime", "ray"}
    for name in module_names:
        with monkeypatch.context() as patch, pytest.raises(PnpsError) as error:
            patch.setitem(sys.modules, name, None)
            patch.setattr(sys, "version_info", (3, minor_version, 0))
            require_extra("extra", "This", "absent_module", name)
        assert ("Use Python 3.14" in str(error.value)) == expects_advice


def test_command_prints_no_nanobind_leak_report():
    if not find_spec("triton"):
        pytest.skip("torch installs Triton only on Linux")
    code = "import triton; from pnps.__main__ import run; run()"
    process = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
