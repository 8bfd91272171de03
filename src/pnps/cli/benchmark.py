"""`pnps benchmark`."""

import json
import traceback
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from pnps.cli import options
from pnps.cli.advice import exit_if_skipped
from pnps.cli.terminal import create_table, create_text, format_count, print_result, print_status
from pnps.errors import PnpsError
from pnps.storage import check_writable

if TYPE_CHECKING:
    from pnps.benchmark.rows import Row
    from pnps.benchmark.runs import Outcome, Run

ProtocolName = Literal["cifar100", "imagenet", "openood-cifar100", "openood-imagenet"]
_LEGEND = (
    "In percent. AUPR takes known images as positive; --json also has the reverse.",
    "FPR95: OOD images accepted when 95% of known ones are, as in the paper.",
    "FPR95 OpenOOD: known images flagged when 95% of OOD ones are.",
    "CPU s: processor seconds for one seed, without the embedding pass.",
)


def benchmark(
    tasks: Annotated[
        list[str],
        Argument(metavar="TASK...", help="Directories of train/, test/ and ood/, or task files."),
    ],
    methods: Annotated[
        str | None,
        Option(
            metavar="NAME,...",
            help="Methods, `all`, `default` (those that need no gradients through the backbone), "
            "or FILE.py:FUNCTION. Append :KEY=VALUE for a parameter.",
        ),
    ] = None,
    study: Annotated[
        str | None,
        Option(
            metavar="NAME,...",
            help="Studies: ablation, features, shots, descriptions, prompts.",
        ),
    ] = None,
    seeds: Annotated[int, Option(metavar="N", min=1, max=100, help="Run N seeds.")] = 1,
    shots: Annotated[
        int | None, Option(metavar="N", min=1, help="Learn from at most N images a class.")
    ] = None,
    descriptions: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="A descriptions file, or a directory of TASK.yaml. Repeat it for their study.",
        ),
    ] = None,
    words: Annotated[
        Path | None, Option(metavar="FILE", help="NegLabel's and EOE's words, one a line.")
    ] = None,
    baseline: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="Change a setting of the baselines, such as steps=500."),
    ] = None,
    protocol: Annotated[
        ProtocolName | None,
        Option(help="A published protocol, with its presets. TASK is then the data directory."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="Write tables, settings, scores and figures."),
    ] = None,
    as_json: options.Json = False,
    estimate: Annotated[
        bool, Option("--estimate", help="Estimate the duration of the slow methods, and exit.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Do not reuse saved results.")] = False,
    backbone: options.Backbone = None,
    precision: options.Precision = None,
    fast: options.Fast = None,
    device: options.Device = None,
    seed: Annotated[int | None, Option(metavar="N", help="The first seed.")] = None,
    config: options.Config = None,
) -> None:
    """Compare pnps with the paper's baselines, and with your own methods."""
    from pnps.benchmark import Options, protocols, studies
    from pnps.benchmark.output import write_results
    from pnps.benchmark.registry import find_methods
    from pnps.benchmark.rows import summarize_outcomes
    from pnps.benchmark.runs import Entry, plan_runs
    from pnps.benchmark.task import read_task
    from pnps.images import read_text

    study_names = {} if study is None else {x.strip().lower(): 0 for x in study.split(",")}
    for name in study_names.keys() - studies.STUDIES:
        raise PnpsError(f"There is no study {name!r}. Choose from {', '.join(studies.STUDIES)}.")
    selected = [] if study and methods is None else find_methods((methods or "default").split(","))
    if output:
        check_writable(output, output)
    elif "prompts" in study_names:
        raise PnpsError("--study prompts only draws figures. Add -o DIR.")
    has_figures = output and study_names.keys() - {"descriptions"}

    base = protocols.get_protocol_options(protocol) if protocol else Options()
    flags = {"backbone": backbone, "precision": precision, "fast": fast, "device": device}
    base = base.replace_fields(
        fit=options.load_settings(config) if config else base.fit,
        baselines=base.baselines.apply_changes(dict(x.partition("=")[::2] for x in baseline or ())),
        shots=shots or base.shots,
        words=tuple(filter(None, map(str.strip, read_text(words).split("\n")))) if words else (),
    ).replace_settings(
        **{name: value for name, value in (flags | {"seed": seed}).items() if value is not None}
    )
    task_entries = {}
    for path in tasks:
        task = protocols.read_protocol(protocol, path) if protocol else read_task(path)
        if task.name in task_entries:
            raise PnpsError(f"Two tasks are named {task.name}. Rename one, or run them separately.")
        files = studies.read_description_files(descriptions or [], task)
        task_options = base.replace_fields(descriptions=next(iter(files.values()), None))
        entries = [Entry(method, task_options) for method in selected]
        for name in study_names:
            entries += studies.build_study_entries(name, task_options, task, files)
        task_entries[task.name] = task, entries
    runs = [run for pair in task_entries.values() for run in plan_runs(*pair, seeds, force)]
    _print_estimates(runs, estimate)
    if estimate:
        return

    outcomes, failed_names = _compute_outcomes(runs)
    rows = summarize_outcomes(outcomes)
    if rows and as_json:
        print(json.dumps(rows, indent=1))
    elif rows:
        _print_tables(rows)
    if rows and output:
        write_results(output, rows, outcomes)
        if has_figures:
            from pnps.benchmark.figures import draw_figures

            draw_figures(output, rows, [outcome.run for outcome in outcomes])
    if failed_names:
        raise PnpsError(f"These methods failed, and have no results: {'; '.join(failed_names)}.")
    exit_if_skipped(
        {k: v for run in runs for k, v in (run.training.skipped | run.testing.skipped).items()}
    )


def _compute_outcomes(runs: Sequence[Run]) -> tuple[list[Outcome], list[str]]:
    """Return the outcomes of the entries that succeed under every seed, and the others' names."""
    outcomes, failed_names = [], []
    for run in runs:
        if (name := _format_name(run)) in failed_names:
            continue
        is_saved = run.store.get_data(run.key)
        try:
            outcomes.append(outcome := run.compute_outcome())
        except (Exception, SystemExit) as error:  # A plugin can raise anything.
            failed_names.append(name)
            text = str(error) if isinstance(error, PnpsError) else traceback.format_exc()
            for line in f"{name}, seed {run.seed}, failed: {text}".splitlines():
                print_status(line, "red")
            continue
        state = "saved earlier" if is_saved else _format_duration(outcome.seconds)
        auroc = outcome.metrics["mean"]["auroc"]
        print_status(f"{name}, seed {run.seed}: AUROC {auroc:.1f} ({state})", "dim")
    return [x for x in outcomes if _format_name(x.run) not in failed_names], failed_names


def _format_name(run: Run) -> str:
    return ", ".join(filter(None, run.identity.values()))


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _print_estimates(runs: Sequence[Run], is_result: bool) -> None:
    pending = {run.key: run for run in runs if not run.store.get_data(run.key)}
    durations, print_line = (
        defaultdict[str, float](float),
        print_result if is_result else print_status,
    )
    for run in pending.values():
        if estimate_seconds := run.entry.method.estimate_seconds:
            durations[_format_name(run)] += estimate_seconds(run.create_trial())
    if durations:
        print_line(f"Gradient methods will take about {_format_duration(sum(durations.values()))}:")
    for name, seconds in durations.items():
        print_line(f"  {name}: {_format_duration(seconds)}")
    print_line(f"{format_count(len(pending), 'run')} to do. Each is saved when it ends.")


def _print_tables(rows: Sequence[Row]) -> None:
    from pnps.benchmark.tables import build_tables

    for title, (header, *lines), notes in build_tables(rows):
        table = create_table(*header)
        for line in lines:
            table.add_row(*map(create_text, line))
        print_result(title, "bold")
        print_result(table)
        for note in (*notes, ""):
            print_result(note, "dim")
    for sentence in _LEGEND:
        print_result(sentence, "dim")
