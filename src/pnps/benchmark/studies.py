"""The paper's studies, each as a list of entries."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pnps.benchmark.methods.detectors import AUTO, NAMES, PAPER
from pnps.benchmark.options import Options
from pnps.benchmark.runs import Entry
from pnps.benchmark.task import Task
from pnps.prompts import Descriptions, read_descriptions

STUDIES = ("ablation", "features", "shots", "descriptions", "prompts")
ABLATIONS: dict[str, dict[str, Any]] = {
    "full": {},
    "no positive prompts": {"alignment": {"positive_prompts": False}},
    "no negative prompts": {"alignment": {"negative_prompts": False}},
    "no message passing": {"graph": {"layers": 0}},
    "no graph (MCM)": {"graph": {"score": "mcm"}},
    "no graph (energy)": {"graph": {"score": "energy"}},
    "graph as written": {"graph": {"prompt_nodes": "as_written"}},
}
FEATURE_COUNTS, SHOT_COUNTS = (1, 2, 3, 5), (1, 2, 4, 8, 16)


def read_description_files(paths: Sequence[Path], task: Task) -> dict[str, Descriptions]:
    """Return each path's descriptions of `task`, by file name, or by path where names repeat."""
    files = [path / f"{task.name}.yaml" if path.is_dir() else path for path in paths]
    counts = Counter(file.name for file in files)
    return {x.name if counts[x.name] == 1 else str(x): read_descriptions(x) for x in files}


def build_study_entries(
    study: str, options: Options, task: Task, files: Mapping[str, Descriptions]
) -> list[Entry]:
    """Return the entries of one of `STUDIES`."""
    methods, change = [PAPER], options.replace_settings
    if study == "ablation":
        variants = {name: change(**changes) for name, changes in ABLATIONS.items()}
    elif study == "features":
        variants = {str(count): change(prompts={"features": count}) for count in FEATURE_COUNTS}
    elif study == "shots":
        limit, methods = max(Counter(task.train.labels).values()), [PAPER, AUTO]
        variants = {str(min(x, limit)): options.replace_fields(shots=x) for x in SHOT_COUNTS}
    elif study == "descriptions":
        built_in, methods = options.replace_fields(descriptions=None), [PAPER, AUTO, NAMES]
        no_prompts = {"positive_prompts": False, "negative_prompts": False}
        variants = {"none": built_in.replace_settings(alignment=no_prompts), "built-in": built_in}
        variants |= {name: options.replace_fields(descriptions=x) for name, x in files.items()}
    else:  # Its figures show phase 2, so the graph is not trained.
        variants = {"no graph (energy)": change(graph={"score": "energy"})}
    return [Entry(method, variants[name], study, name) for method in methods for name in variants]
