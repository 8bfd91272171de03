"""`pnps describe`."""

import itertools
from pathlib import Path
from typing import Annotated

from typer import Option

from pnps.cli import options
from pnps.cli.advice import exit_if_skipped
from pnps.cli.terminal import format_count, print_status, print_warning


def describe(
    train: options.Train = None,
    *,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.yaml", help="The output file.")],
    classes: options.Classes = None,
    descriptions: options.Descriptions = None,
    llm: options.Llm = None,
    context: options.Context = None,
    backbone: options.Backbone = None,
    precision: options.Precision = None,
    fast: options.Fast = None,
    device: options.Device = None,
    config: options.Config = None,
) -> None:
    """Write the visual features of each class to an editable file."""
    from pnps.detector.fitting import FitInputs, prepare_state
    from pnps.prompts import write_descriptions
    from pnps.prompts.file import format_descriptions
    from pnps.storage import check_output, is_stream, write_atomically

    options.check_context(context, llm)
    settings = options.load_settings(
        config, backbone=backbone, precision=precision, fast=fast, device=device
    )
    check_output(output, (".yaml", ".yml"), [train, classes, descriptions, config])
    inputs = FitInputs(train, classes=classes, descriptions=descriptions, llm=llm, context=context)
    state, _ = prepare_state(inputs, settings)
    result = state.descriptions
    previous = output.read_bytes() if output.is_file() and not is_stream(output) else b""
    if previous not in (b"", format_descriptions(result)):
        backups = (output.with_stem(f"{output.stem}.backup-{n}") for n in itertools.count(1))
        backup = next(path for path in backups if not path.exists(follow_symlinks=False))
        with write_atomically(backup, like=output) as temporary_path:
            temporary_path.write_bytes(previous)
        print_warning(f"{output} had other content, which is now in {backup}.")
    write_descriptions(result, output)
    summary = f"Described {format_count(len(result.classes), 'class')} in {output}."
    print_status(f"{summary} Edit it, then give it to `pnps fit` as --descriptions.", "bold")
    exit_if_skipped(state.summary.skipped)
