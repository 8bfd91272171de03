"""Outcomes, averaged over their seeds."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean, stdev
from typing import Any

from pnps.benchmark.runs import Outcome

type Row = dict[str, Any]
"""One method on one set, with the keys of `--json`."""

METRIC_NAMES = ("auroc", "aupr", "fpr95", "accuracy", "aupr_unknown", "fpr95_openood")
DIFFERENCE = "auroc_difference"


def summarize_outcomes(outcomes: Iterable[Outcome]) -> list[Row]:
    """Return the rows. Each later variant of a method is paired by seed with its first."""
    groups: dict[tuple[str, ...], list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        groups[tuple(outcome.run.identity.values())].append(outcome)
    rows, references = [], dict[tuple[str, ...], list[Outcome]]()
    for (task, method, study, variant), group in groups.items():
        reference = references.setdefault((task, method.partition(":")[0], study), group)
        seeds = [outcome.run.seed for outcome in group]
        is_paired = reference is not group and seeds == [x.run.seed for x in reference]
        note = group[0].run.entry.method.format_note(group[0].run.create_trial())
        for name in group[0].metrics:
            columns = {key: [x.metrics[name][key] for x in group] for key in METRIC_NAMES}
            if is_paired:
                pairs = zip(columns["auroc"], reference, strict=True)
                columns[DIFFERENCE] = [auroc - x.metrics[name]["auroc"] for auroc, x in pairs]
            rows.append(
                {"task": task, "method": method, "set": name}
                | {key: fmean(values) for key, values in columns.items()}
                | {
                    "spread": {key: stdev(x) for key, x in columns.items() if len(x) > 1},
                    "seeds": len(group),
                    "seconds": fmean(outcome.seconds for outcome in group),
                    "processor_seconds": fmean(outcome.processor_seconds for outcome in group),
                    "study": study,
                    "variant": variant,
                    "note": note,
                    "per_seed": {"seed": seeds} | columns,
                }
            )
    return rows
