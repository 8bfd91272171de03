"""`Detector.stream` on a cluster, resumable.

The driver caches each part's rows with their files' versions. A rerun sends those rows to the
actors, which score only the files that have changed.
"""

import json
import zlib
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.metadata import version
from itertools import batched, chain
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from pnps.detector import Detector
from pnps.distributed.cluster import Cluster
from pnps.distributed.mapping import map_on_actors
from pnps.distributed.workers import DriverFallback, load_modules, make_absolute, upload_models
from pnps.encoders import ENGINE_VERSION, Device, compute_digest
from pnps.images import UnreadableImageError
from pnps.images.files import get_file_version
from pnps.images.remote import MAX_CONCURRENT_REQUESTS
from pnps.results import COLUMNS, Result

PART_ROW_COUNT = 1024
_MAX_BATCH_SIZE = 512  # A lost worker wastes one batch: half a minute of one core.
_get_cells = attrgetter(*COLUMNS[1:])


class _Row(NamedTuple):
    path: str
    absolute_path: str
    file_version: str = ""  # Of the file that `cells` is from. Empty if it cannot be opened.
    cells: tuple[Any, ...] = ()  # A result without its path.


def stream(
    cluster: Cluster,
    detector: Detector,
    paths: Iterable[str],
    false_alarm_rate: float | None = None,
) -> Generator[Result]:
    """Yield the results of `detector.stream(paths, false_alarm_rate)` for image files, in order.

    Raises:
        PnpsError: The workers fail, or cannot open many files that this machine can.
    """
    rate, cache = detector.get_false_alarm_rate(false_alarm_rate), detector.extractor.cache
    gpus = cluster.get_actor_plan().gpus
    job_key = f"{version('pnps')} {ENGINE_VERSION} {gpus} {rate!r} {detector.detector_id}"

    def load_part(part: Sequence[str]) -> Iterable[_Row]:
        absolute_paths = list(map(make_absolute, part))
        data = cache.get("parts", compute_digest(job_key, *absolute_paths))
        columns = json.loads(zlib.decompress(data)) if data else ()
        return map(_Row, part, absolute_paths, *columns, strict=True)

    def save_part(part: list[_Row]) -> None:
        _, absolute_paths, *columns = zip(*part, strict=True)
        data = zlib.compress(json.dumps(columns).encode(), 1)
        cache.put("parts", compute_digest(job_key, *absolute_paths), data)
        part.clear()

    with TemporaryDirectory() as directory:
        detector.save(directory)
        files = {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*")}
    start = upload_models(cluster, detector.extractor, _start_actor, files, rate)
    rows = chain.from_iterable(map(load_part, batched(paths, PART_ROW_COUNT, strict=False)))
    fallback, part = DriverFallback(), list[_Row]()
    with closing(map_on_actors(cluster, start, rows, _MAX_BATCH_SIZE)) as scored_rows:
        for index, row in enumerate(scored_rows):
            part.append(row)
            if len(part) == PART_ROW_COUNT:
                save_part(part)
            if not row.file_version and _update_file_version(row._replace(cells=())).file_version:
                fallback.record_failure(index, row.path, row.cells[-1])
                yield from detector.stream(row.path, rate)
            else:
                yield Result(row.path, *row.cells)
    if part:
        save_part(part)


def _start_actor(checkpoints: dict[str, str], device: Device, files: Any, rate: float) -> Any:
    with TemporaryDirectory() as directory:
        for name, content in files.items():
            Path(directory, name).write_bytes(content)
        backbone = ",".join(checkpoints.values()) or None
        detector = Detector.load(directory, device=device, backbone=backbone)
    load_modules(detector.extractor)
    executor = ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS)

    def score_rows(rows: list[_Row]) -> list[_Row]:
        # The version is read first, so that a concurrent edit makes the row stale and not wrong.
        rows = list(executor.map(_update_file_version, rows))
        results = detector.stream((row.absolute_path for row in rows if not row.cells), rate)
        return [row if row.cells else row._replace(cells=_get_cells(next(results))) for row in rows]

    return score_rows


def _update_file_version(row: _Row) -> _Row:
    """Return `row` with its file's current version, and without cells if it needs scoring."""
    try:
        file_version = compute_digest(get_file_version(row.absolute_path))[:8].hex()
    except UnreadableImageError as error:
        return row._replace(file_version="", cells=_get_cells(Result(error=str(error))))
    is_reusable = file_version == row.file_version and row.cells[-1] is None  # Errors are retried.
    return row if is_reusable else row._replace(file_version=file_version, cells=())
