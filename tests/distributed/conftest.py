"""A two-node Ray cluster and an S3 server, both on the loopback interface alone."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.conftest import draw_images

BUCKET = "photos"


def create_cache(directory):
    """Return a cache that has only the engines, which take seconds to build."""
    engines = Path(os.environ["PNPS_CACHE"], "engines")
    shutil.copytree(engines, directory / "cache" / "engines", ignore=shutil.ignore_patterns(".*"))
    return directory / "cache"


@pytest.fixture(scope="package")
def images(task, tmp_path_factory):
    """Valid and corrupt files, with names and nesting that test the ordering."""
    root = tmp_path_factory.mktemp("images")
    shutil.copytree(task / "test", root / "known")
    shutil.copytree(task / "ood", root / "known-not")
    first, second, third = draw_images(root / "odd", (90, 200, 200), 3, 99)
    first.rename(root / "odd" / "a b%20?#é.png")
    second.rename(root / "known.png")
    third.rename(root / "odd" / "no_suffix")
    (root / "odd" / "broken.jpg").write_bytes(b"\xff\xd8\xff but no more")
    (root / "odd" / "notes.txt").write_text("not an image")
    shutil.copy(root / "known.png", root / ".hidden.png")
    return root


@dataclass
class ObjectStore:
    system: object

    def upload(self, directory, prefix):
        for path in filter(lambda path: path.is_file(), directory.rglob("*")):
            self.write(f"{prefix}/{path.relative_to(directory).as_posix()}", path.read_bytes())
        return f"s3://{BUCKET}/{prefix}"

    def write(self, key, content):
        with self.system.open_output_stream(f"{BUCKET}/{key}") as stream:
            stream.write(content)


@pytest.fixture(scope="package")
def aws_environment(tmp_path_factory):
    """Dummy credentials, with no access to the user's own or to a metadata server."""
    absent = str(tmp_path_factory.mktemp("aws") / "absent")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    overrides = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": absent,
        "AWS_SHARED_CREDENTIALS_FILE": absent,
        "AWS_ENDPOINT_URL": "http://127.0.0.1:1",  # Until `s3` has a port.
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    with patch.dict(os.environ, inherited | overrides, clear=True):
        yield


@pytest.fixture(scope="package")
def s3(aws_environment):
    from pyarrow.fs import S3FileSystem

    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    system = S3FileSystem(
        endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True
    )
    system.create_dir(BUCKET)
    os.environ["AWS_ENDPOINT_URL"] = endpoint  # `aws_environment` restores it.
    yield ObjectStore(system)
    server.stop()


@pytest.fixture(scope="module")
def nodes(s3, saved, tmp_path_factory):
    """Two nodes of one core. Each has its own cache and working directory, and no S3 endpoint."""
    pytest.importorskip("ray.data")
    from ray.cluster_utils import Cluster

    from pnps.distributed.local import isolate_local_ray

    with isolate_local_ray() as options, patch.dict(os.environ, RAY_TMPDIR=options["_temp_dir"]):
        directory = options["_temp_dir"]
        Path(directory, "ray").mkdir()  # Ray records the cluster's address here.
        nodes = Cluster(shutdown_at_exit=False)
        try:
            for head in (
                {"temp_dir": directory, "include_dashboard": False, "no_monitor": True},
                {},
            ):
                home = tmp_path_factory.mktemp("node")
                with pytest.MonkeyPatch.context() as monkeypatch:
                    monkeypatch.setenv("PNPS_CACHE", str(create_cache(home)))
                    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
                    monkeypatch.chdir(home)
                    nodes.add_node(node_ip_address="127.0.0.1", resources={"TPU": 0}, **head)
            yield nodes
        finally:
            nodes.shutdown()


@pytest.fixture(scope="module")
def cluster(nodes):
    from pnps.distributed import connect

    with connect(nodes.address) as cluster:
        yield cluster
