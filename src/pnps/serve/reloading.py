"""Reloading a detector directory or an ONNX file when it changes."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fastapi import FastAPI

from pnps.results import Predictor
from pnps.serve.deployment import Deployment

POLL_SECONDS = 0.5

_logger = logging.getLogger(__name__)

type _Version = list[tuple[int, ...]]


class Reloader:
    """Polls `path`, since file events do not cross network file systems or container mounts.

    Create it before the first load, so that it notices a change during that load.
    """

    def __init__(
        self, path: Path, load_predictor: Callable[[], Predictor], false_alarm_rate: float | None
    ) -> None:
        self._path, self._load_predictor, self._rate = path, load_predictor, false_alarm_rate
        self._loaded_version = self._read_version("detector.json")
        self._failed_version: _Version | None = None

    def reload_if_changed(self, app: FastAPI) -> bool:
        """Switch `app` to a changed predictor unless it fails to load. Return whether it did."""
        # A plain copy may write detector.json before the tensors, so after a failure a change to
        # any file causes another attempt.
        version, full_version = self._read_version("detector.json"), self._read_version("**/*")
        if version == self._loaded_version or full_version == self._failed_version:
            return False
        try:
            app.state.deployment = Deployment(self._load_predictor(), self._rate)
        except Exception as error:
            self._failed_version, outcome = full_version, "failure"
            detector_id = app.state.deployment.predictor.detector_id
            _logger.warning("Keeping detector %s, since the reload failed: %s", detector_id, error)
        else:
            self._loaded_version, self._failed_version, outcome = version, None, "success"
        app.state.metrics.reloads.labels(outcome).inc()
        return outcome == "success"

    @contextmanager
    def watch_path(self, app: FastAPI, on_reload: Callable[[str], object]) -> Iterator[None]:
        """Poll in a thread until the block ends. `on_reload` gets each new detector id."""
        stop_event = threading.Event()

        def poll_path() -> None:
            while not stop_event.wait(POLL_SECONDS):
                if self.reload_if_changed(app):
                    on_reload(app.state.deployment.predictor.detector_id)

        thread = threading.Thread(target=poll_path, name="pnps-reload")
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def _read_version(self, pattern: str) -> _Version:
        with suppress(OSError):
            paths = sorted(self._path.glob(pattern)) if self._path.is_dir() else [self._path]
            stats = (path.stat() for path in paths if path.is_file())
            return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]
        return []
