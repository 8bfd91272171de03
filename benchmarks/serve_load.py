"""Load-test `pnps serve`, check every response, and compare its throughput with `score`'s.

    python benchmarks/serve_load.py DETECTOR IMAGES [--clients 32] [--seconds 60] [--reloads 0]

The server runs on 127.0.0.1 with an empty cache. Each upload is an image of IMAGES with a unique
suffix of bytes, so that it misses the cache. `pnps score` then scores the same uploads with another
empty cache. Both throughputs exclude startup. The clients share the machine with the server.

With --reloads, a temporary copy of the detector is replaced that many times during the test.

The exit status is 1 if a request is dropped, a row is wrong, a health check or reload fails, the
server does not exit cleanly, or (without reloads) it has under 85% of `score`'s throughput.
"""

import argparse
import csv
import http.client
import itertools
import json
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from pnps.images import find_images

BOUNDARY = "5c1f0e7a9b3d4e68"
MIN_THROUGHPUT_RATIO = 0.85
MAX_IMAGE_COUNT = 2000
TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Response:
    status: int | str  # The exception's name, if there was no status.
    body: bytes
    seconds: float


@dataclass
class LoadResult:
    uploads: dict[int, Response] = field(default_factory=dict)
    health_checks: list[Response] = field(default_factory=list)
    reload_count: int = 0
    seconds: float = 0


def create_upload(images: list[bytes], index: int) -> bytes:
    return images[index % len(images)] + index.to_bytes(8)


def send_request(
    connection: http.client.HTTPConnection, path: str, image: bytes | None = None
) -> Response:
    head = f'--{BOUNDARY}\r\nContent-Disposition: form-data; name="files"; filename="a"\r\n\r\n'
    body = image and head.encode() + image + f"\r\n--{BOUNDARY}--\r\n".encode()
    headers = {"Content-Type": f"multipart/form-data; boundary={BOUNDARY}"}
    start_time = time.perf_counter()
    try:
        connection.request("POST" if body else "GET", path, body, headers)
        response = connection.getresponse()
        return Response(response.status, response.read(), time.perf_counter() - start_time)
    except (OSError, http.client.HTTPException) as error:
        connection.close()
        return Response(type(error).__name__, b"", time.perf_counter() - start_time)


def trigger_reload(port: int, detector: Path, expected_count: int) -> bool:
    """Replace the detector's file with a copy, and return whether the server reloads it."""
    path = detector / "detector.json" if detector.is_dir() else detector
    path.copy(detector.parent / "replacement").replace(path)
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)
    expected_line = f'pnps_reloads_total{{outcome="success"}} {expected_count}.0'.encode()
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while expected_line not in send_request(connection, "/metrics").body:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.25)
    return True


def generate_load(
    port: int, images: list[bytes], detector: Path, options: argparse.Namespace
) -> LoadResult:
    result, indices, stop_event = LoadResult(), itertools.count(), threading.Event()

    def upload_images() -> None:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)
        while not stop_event.is_set():
            index = next(indices)
            response = send_request(connection, "/predict", create_upload(images, index))
            result.uploads[index] = response
            if response.status != 200:
                time.sleep(1)  # The value of Retry-After.

    def check_health() -> None:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
        while not stop_event.wait(0.25):
            result.health_checks.append(send_request(connection, "/health"))

    start_time = time.perf_counter()
    with ThreadPoolExecutor(options.clients + 1) as pool:
        futures = [pool.submit(job) for job in [check_health, *[upload_images] * options.clients]]
        try:
            while result.reload_count < options.reloads and trigger_reload(
                port, detector, result.reload_count + 1
            ):
                result.reload_count += 1
            time.sleep(max(0, start_time + options.seconds - time.perf_counter()))
        finally:
            stop_event.set()
        for future in futures:
            future.result()
    result.seconds = time.perf_counter() - start_time
    return result


def start_command(
    directory: Path, command: str, *arguments: str | Path, **pipes: int
) -> subprocess.Popen[str]:
    """Start a pnps command with a cache of its own."""
    environment = os.environ | {"PNPS_CACHE": str(directory / f"{command}-cache"), "PNPS_TOKEN": ""}
    command_line = [sys.executable, "-m", "pnps", command, *arguments]
    return subprocess.Popen(command_line, env=environment, text=True, **pipes)


def run_server(
    options: argparse.Namespace, images: list[bytes], directory: Path
) -> tuple[LoadResult, int]:
    detector = Path(options.detector).copy_into(directory)
    with (
        start_command(directory, "serve", detector, "--port=0", stderr=subprocess.PIPE) as server,
        ThreadPoolExecutor(1) as log_pool,
    ):
        try:
            for line in server.stderr:
                if match := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                    break
                sys.stderr.write(line)
            else:
                sys.exit("The server did not start.")
            log_pool.submit(shutil.copyfileobj, server.stderr, sys.stderr)
            result = generate_load(int(match[1]), images, detector, options)
        finally:
            server.terminate()
    return result, server.returncode


def run_score(detector: str, directory: Path) -> tuple[dict[int, dict[str, str]], float]:
    """Return each upload's row, and the rows a second from the first row to the last."""
    rows, times, uploads = {}, [], directory / "uploads"
    with start_command(directory, "score", detector, uploads, stdout=subprocess.PIPE) as process:
        for row in csv.DictReader(process.stdout):
            rows[int(Path(row["path"]).stem)] = row
            times.append(time.perf_counter())
    if len(times) < 2:
        sys.exit(f"{len(times)} uploads succeeded, and the comparison requires 2.")
    return rows, (len(times) - 1) / (times[-1] - times[0])


def matches_row(response: Response, row: dict[str, str]) -> bool:
    [served] = json.loads(response.body)
    return (
        served["label"].lstrip("'") == row["label"].lstrip("'")  # CSV escapes formulas.
        and served["unknown"] == (row["unknown"] == "true")
        and all(
            math.isclose(served[name] or 0, float(row[name] or 0), abs_tol=1e-4)
            for name in ("confidence", "ood_score", "p_value")
        )
    )


def summarize_responses(responses: list[Response]) -> str:
    statuses = dict(Counter(response.status for response in responses))
    latencies = [1000 * response.seconds for response in responses]
    return f"{statuses}; median {statistics.median(latencies):.0f} ms, max {max(latencies):.0f} ms"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("detector")
    parser.add_argument("images", help="a directory of readable images")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=60, help="the minimum duration")
    parser.add_argument("--reloads", type=int, default=0)
    options = parser.parse_args()
    paths = itertools.islice(find_images([options.images]), MAX_IMAGE_COUNT)
    images = [Path(path).read_bytes() for path in paths]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        result, exit_status = run_server(options, images, directory)
        successes = {
            i: response for i, response in result.uploads.items() if response.status == 200
        }
        (directory / "uploads").mkdir()
        for index in successes:
            (directory / "uploads" / f"{index:08}.jpg").write_bytes(create_upload(images, index))
        rows, score_throughput = run_score(options.detector, directory)
    correct_count = sum(matches_row(response, rows[i]) for i, response in successes.items())
    throughput = len(successes) / result.seconds
    print(f"{options.clients} clients for {result.seconds:.1f} s, on {os.cpu_count()} cores")
    print(f"predict     {summarize_responses(list(result.uploads.values()))}")
    print(f"health      {summarize_responses(result.health_checks)}")
    print(f"correct     {correct_count} of {len(successes)}")
    print(f"reloads     {result.reload_count} of {options.reloads}")
    print(f"serve       {throughput:.1f} images a second")
    print(f"score       {score_throughput:.1f} images a second")
    print(f"ratio       {throughput / score_throughput:.1%}")
    print(f"SIGTERM     exit status {exit_status}")
    allowed_statuses = {200} if options.reloads else {200, 503}
    checks = [
        all(response.status in allowed_statuses for response in result.uploads.values()),
        all(response.status == 200 for response in result.health_checks),
        correct_count == len(successes),
        result.reload_count == options.reloads,
        exit_status == 0,
        options.reloads or throughput >= MIN_THROUGHPUT_RATIO * score_throughput,
    ]
    return int(not all(checks))


if __name__ == "__main__":
    sys.exit(main())
