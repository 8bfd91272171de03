"""The `pnps` command, and the list of its subcommands."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from pnps.cli import edit
from pnps.cli.benchmark import benchmark
from pnps.cli.cache import cache
from pnps.cli.demo import demo
from pnps.cli.describe import describe
from pnps.cli.discover import discover
from pnps.cli.evaluate import EvaluateCommand, evaluate
from pnps.cli.explain import explain
from pnps.cli.export import export
from pnps.cli.failures import report_error
from pnps.cli.fit import fit
from pnps.cli.info import info
from pnps.cli.progress import show_progress
from pnps.cli.score import score
from pnps.cli.serve import serve
from pnps.cli.terminal import print_result, show_warnings
from pnps.distribution import get_version


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Catch failures here, below Typer, which ends some with a status that means "done"."""
        try:
            with show_warnings(), show_progress():
                super().invoke(ctx)
            sys.stdout.flush()
        except typer.Exit:
            raise
        except (Exception, KeyboardInterrupt) as error:
            if ctx.params["traceback"]:
                raise
            raise typer.Exit(report_error(error)) from None


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)
app.command()(demo)
app.command()(fit)
app.command()(score)
app.command(cls=EvaluateCommand)(evaluate)
app.command()(describe)
for command in (edit.calibrate, edit.adapt, edit.add, edit.remove, edit.rename, edit.migrate):
    app.command()(command)
app.command()(info)
app.command()(discover)
app.command()(serve)
app.command()(explain)
app.command()(export)
app.command()(benchmark)
app.command()(cache)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_result(f"pnps {get_version()}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
    traceback: Annotated[
        bool, typer.Option("--traceback", help="Print an error's traceback, for a bug report.")
    ] = False,
) -> None:
    """Detect out-of-distribution (OOD) images. Start with `pnps demo`."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command line, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    tokens = list(sys.argv[1:] if arguments is None else arguments)
    try:
        return app(tokens or ["--help"], prog_name="pnps", standalone_mode=False) or 0
    except typer.TyperException as error:
        return report_error(error)
