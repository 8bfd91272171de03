"""Run each method under each seed, and measure its scores."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pnps.benchmark.options import Options
from pnps.benchmark.store import JobStore
from pnps.benchmark.task import KNOWN, MEAN, Task, sample_shots
from pnps.benchmark.trial import Method, Scores, Split, Trial
from pnps.detector.state import split_backbone_names
from pnps.encoders import FeatureExtractor, load_encoder
from pnps.errors import PnpsError
from pnps.images import LabelledImages, infer_pixel_ranges
from pnps.metrics import average_metrics, compute_detection_metrics


class Entry(NamedTuple):
    """One method under one set of options. In a study, `variant` names what differs."""

    method: Method
    options: Options
    study: str = ""
    variant: str = ""


@dataclass(frozen=True, eq=False)
class Run:
    """One entry on one task, under the one seed in `entry.options`."""

    task: Task
    entry: Entry
    extractor: FeatureExtractor
    training: Split
    testing: Split
    store: JobStore

    @cached_property
    def key(self) -> bytes:
        """The cache key of the result."""
        method = self.entry.method
        name = f"{method.name} {method.revision}"
        return self.create_trial().compute_key(name, method.option_names, method.is_seeded)

    @property
    def identity(self) -> dict[str, str]:
        """The columns that the seeds of one entry share."""
        method, _, study, variant = self.entry
        return {"task": self.task.name, "method": method.name, "study": study, "variant": variant}

    @property
    def seed(self) -> int:
        """The run's seed."""
        return self.entry.options.fit.seed

    @property
    def true_labels(self) -> list[int]:
        """The classes of the known test images, which come first in `testing`."""
        labels = self.task.test.labels
        return [labels[row] for row in self.testing.rows if row < len(labels)]

    def create_trial(self) -> Trial:
        """Return a trial that shares no tensor with another."""
        return Trial(self.entry.options, self.extractor, self.training, self.testing, self.store)

    def compute_outcome(self) -> Outcome:
        """Return the cached outcome, or else run the method and cache that."""
        labels, scores, seconds = self.store.run_job(self.key, self.seed, self._call_method)
        return Outcome(self, labels, scores, *seconds.tolist())

    def _call_method(self) -> Scores:
        output = self.entry.method.function(trial := self.create_trial())
        tensors = list(map(torch.as_tensor, output)) if isinstance(output, tuple | list) else []
        count, shapes = len(trial.image_files), [tuple(tensor.shape) for tensor in tensors]
        if shapes != (expected := [(count, len(trial.classes)), (count,)]):
            raise PnpsError(f"Its shapes are {shapes}. Return logits and scores {expected}.")
        if tensors[0].isnan().any() or not tensors[1].isfinite().all():
            raise PnpsError("It returned NaN or an infinite score. Return finite scores.")
        return tensors[0].argmax(1), tensors[1].cpu().double()


@dataclass(frozen=True, eq=False)
class Outcome:
    """A run's (n,) predicted labels and OOD scores, and its times."""

    run: Run
    labels: Tensor
    scores: Tensor
    seconds: float
    processor_seconds: float

    @cached_property
    def metrics(self) -> dict[str, dict[str, float]]:
        """The metrics in percent, for each OOD set, the near and far subsets, and the mean."""
        task, truth = self.run.task, torch.tensor(self.run.true_labels)
        known, *others = self.scores.split(
            torch.tensor(self.run.testing.images.labels).bincount().tolist()
        )
        pairs = zip(task.ood_sets, others, strict=True)
        sets = {name: compute_detection_metrics(known, scores) for name, scores in pairs}
        for name, members in {**task.subsets, MEAN: list(sets)}.items():
            sets[name] = average_metrics(sets[member] for member in members)
        accuracy = 100 * (self.labels[: len(truth)] == truth).double().mean().item()
        return {name: vars(metrics) | {"accuracy": accuracy} for name, metrics in sets.items()}


def plan_runs(
    task: Task, entries: Iterable[Entry], seed_count: int = 1, force: bool = False
) -> Iterator[Run]:
    """Embed `task`, and yield its runs. An entry whose result is deterministic runs once."""
    sets = {KNOWN: task.test.sources, **task.ood_sets}
    paths = [path for files in sets.values() for path in files]
    indices = tuple(index for index, files in enumerate(sets.values()) for _ in files)
    test_images = LabelledImages(paths, indices, tuple(sets), skipped=task.test.skipped)
    store, pixel_ranges = JobStore(force), infer_pixel_ranges(task.train.sources)

    @cache
    def load_engine(backbone: Any, precision: Any, fast: bool, device: str) -> tuple[Any, Split]:
        if len(split_backbone_names(backbone)) != 1:
            raise PnpsError(f"backbone={backbone!r} is invalid for a benchmark. Pass one model.")
        encoder = load_encoder(backbone, precision=precision, fast=fast)
        extractor = FeatureExtractor({"backbone": encoder}, pixel_ranges, device)
        return extractor, Split(extractor, test_images)

    @cache
    def embed_training(extractor: FeatureExtractor, shots: int | None, seed: int) -> Split:
        return Split(extractor, sample_shots(task.train, shots, seed) if shots else task.train)

    for entry in entries:
        options, runs = entry.options.replace_settings(**entry.method.settings), dict[bytes, Run]()
        fit, shots = options.fit, options.shots
        extractor, testing = load_engine(fit.backbone, fit.precision, fit.fast, fit.device)
        for seed in range(fit.seed, fit.seed + seed_count):
            training = embed_training(extractor, shots, seed if shots else 0)
            seeded = entry._replace(options=options.replace_settings(seed=seed))
            run = Run(task, seeded, extractor, training, testing, store)
            runs.setdefault(run.key, run)
        yield from runs.values()
