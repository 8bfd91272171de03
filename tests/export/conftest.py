import pytest

from pnps.cli import main


@pytest.fixture(scope="session")
def exported(saved, tmp_path_factory):
    """The export of the default detector, written by the command."""
    pytest.importorskip("onnxruntime")
    path = tmp_path_factory.mktemp("export") / "detector.onnx"
    assert main(["export", str(saved), "-o", str(path)]) == 0
    return path
