"""The commands with `--ray`, as a user runs them."""

import ipaddress
import os
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from pnps import Detector
from pnps.distributed import connect
from pnps.errors import PnpsError
from tests.distributed.conftest import create_cache

psutil = pytest.importorskip("psutil")
pytest.importorskip("ray.data")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only root sees sockets here")


def run_and_monitor(*arguments, directory):
    """Run pnps, and return its status, output, socket addresses and processes."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PNPS_CACHE": str(create_cache(directory))}
    command = [sys.executable, "-m", "pnps", *map(str, arguments)]
    hosts, processes = set(), {}
    with (directory / "out").open("wb") as out:
        run = psutil.Popen(command, stdout=out, env=environment)
        while run.poll() is None:
            with suppress(psutil.Error):
                for process in [run, *run.children(recursive=True)]:
                    processes[process] = processes.get(process, set()) | set(process.cmdline())
            process_ids = {process.pid for process in processes if process.is_running()}
            for connection in psutil.net_connections("inet"):
                if connection.pid in process_ids:
                    hosts |= {end.ip for end in (connection.laddr, connection.raddr) if end}
            time.sleep(0.5)
    processes = {process: " ".join(parts) for process, parts in processes.items()}
    return run.returncode, (directory / "out").read_bytes(), hosts, processes


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_local_ray_prints_equal_rows_and_uses_only_loopback(saved, images, tmp_path):
    status, rows, hosts, processes = run_and_monitor(
        "score", saved, images, "--ray", directory=tmp_path
    )
    plain = subprocess.run([sys.executable, "-m", "pnps", "score", saved, images], stdout=-1)
    assert (status, rows) == (plain.returncode, plain.stdout) and status == 1
    assert any("raylet" in command for command in processes.values())
    assert hosts and all(map(is_loopback, hosts))
    # That process queries cloud metadata servers.
    assert not any("dashboard.py" in command for command in processes.values())
    _, alive = psutil.wait_procs(list(processes), timeout=10)
    assert [processes[p] for p in alive if p.status() != psutil.STATUS_ZOMBIE] == []


def test_fit_on_ray_gives_an_equal_detector(detector, task, tiny_siglip, tmp_path):
    arguments = ["fit", task / "train", "-o", tmp_path / "ray", "--backbone", tiny_siglip, "--ray"]
    status, _, _, processes = run_and_monitor(*arguments, directory=tmp_path)
    assert status == 0 and any("ray::MapWorker" in command for command in processes.values())
    actual, plain = (d.predict(task / "test") for d in (Detector.load(tmp_path / "ray"), detector))
    assert [r.label for r in actual] == [r.label for r in plain]
    assert [r.ood_score for r in actual] == pytest.approx([r.ood_score for r in plain], abs=1e-3)


def test_ray_client_address_is_rejected():
    with pytest.raises(PnpsError, match="node of the cluster"), connect("ray://127.0.0.1:1"):
        pass


@pytest.mark.parametrize(
    ("name", "replacement"),
    [
        ("_private.node.Node.start_api_server", None),
        ("_private.node.Node.start_head_processes", is_loopback),
        ("_private.ray_constants.ENABLE_RAY_CLUSTER", None),
        ("_private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", None),
        ("_private.services.get_node_ip_address", is_loopback),
        ("_private.services.get_node_ip_address", None),
        ("_private.worker.print_to_stdstream", None),
        ("_raylet.AuthenticationTokenLoader", None),
    ],
)
def test_ray_does_not_start_if_a_patched_name_is_gone_or_unused(name, replacement, monkeypatch):
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))
    if replacement:
        monkeypatch.setattr(f"ray.{name}", replacement)
    else:
        monkeypatch.delattr(f"ray.{name}")
    with pytest.raises(PnpsError, match="Ray release has moved"), connect():
        pass
