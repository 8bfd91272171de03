"""Progress on standard error: bars in a terminal, and periodic lines in a log."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from rich import progress

from pnps.cli.terminal import PlainConsole, live_console, print_status
from pnps.escaping import escape_control_characters
from pnps.progress import listen

_LOG_INTERVAL_SECONDS = 30


@contextmanager
def show_progress() -> Iterator[None]:
    """Display the progress of all jobs inside the block."""
    console, last_log_time = PlainConsole(stderr=True), time.monotonic()

    def log_progress(stage: str, completed: int, total: int | None) -> None:
        nonlocal last_log_time
        if time.monotonic() - last_log_time >= _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            print_status(f"{stage}: {completed:,}" + (f" of {total:,}" if total else ""))

    with (
        live_console.set(console if console.is_interactive else None),
        closing(_ProgressBars(console)) as bars,
        listen(bars.update_stage if console.is_interactive else log_progress),
    ):
        yield


class _ProgressBars:
    """Bars that are visible only while a stage runs, so that results never overlap one."""

    def __init__(self, console: PlainConsole) -> None:
        self._console = console
        self._display: progress.Progress | None = None
        self._tasks: dict[str, progress.TaskID] = {}

    def update_stage(self, stage: str, completed: int, total: int | None) -> None:
        if completed != total:
            display = self._display or self._start_display()
            if stage not in self._tasks:
                self._tasks[stage] = display.add_task(escape_control_characters(stage), total=total)
            display.update(self._tasks[stage], completed=completed, total=total)
        elif self._display and stage in self._tasks:
            self._display.remove_task(self._tasks.pop(stage))
            if not self._tasks:
                self.close()

    def _start_display(self) -> progress.Progress:
        label = progress.TextColumn("{task.description}", markup=False)
        bar = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
        self._display = progress.Progress(
            label, *bar, console=self._console, transient=True, redirect_stdout=False
        )
        self._display.start()
        return self._display

    def close(self) -> None:
        if self._display:
            self._display.stop()
        self._display = None
