"""A task: training images, known test images, and sets of OOD images."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import yaml
from pydantic import BaseModel, ValidationError

from pnps.errors import PnpsError
from pnps.images import LabelledImages, find_images, load_labelled_images, read_text
from pnps.images.names import read_class_names
from pnps.prompts import normalize_name

KNOWN, NEAR, FAR, MEAN = "known", "near-OOD", "far-OOD", "mean"


@dataclass(frozen=True)
class Task:
    """`train` and `test` have the same classes. `subsets` lists the sets of `NEAR` and `FAR`."""

    name: str
    train: LabelledImages
    test: LabelledImages
    ood_sets: Mapping[str, Sequence[str]]
    subsets: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.train.classes) < 2 or not self.ood_sets:
            raise PnpsError(f"{self.name} needs at least 2 classes and 1 OOD set. Add them.")
        for name in {KNOWN, NEAR, FAR, MEAN} & set(self.ood_sets):
            raise PnpsError(f"{self.name} has an OOD set with the reserved name {name}. Rename it.")


class _TaskFile(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    train: str
    test: str
    root: str = "."
    classes: str | None = None
    near: dict[str, str] = {}
    far: dict[str, str] = {}
    ood: dict[str, str] = {}


def read_task(path: str | os.PathLike[str]) -> Task:
    """Read a directory of `train/CLASS/*`, `test/CLASS/*` and `ood/SET/*`, or a YAML task file."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 (a symbolic link keeps its own name)
    if path.is_file():
        name, directory = path.stem, path.parent
        try:
            layout = _TaskFile.model_validate(yaml.safe_load(read_text(path)))
        except (yaml.YAMLError, ValidationError) as error:
            cause = " ".join(str(error).partition(" [type=")[0].split())
            raise PnpsError(f"{path} is not a task file ({cause}). See the manual.") from None
    else:
        for part in (x for x in ("train", "test", "ood") if not (path / x).is_dir()):
            raise PnpsError(f"{path} has no {part}/. Pass train/CLASS, test/CLASS and ood/SET.")
        ood = {x.name: str(x) for x in sorted(path.glob("ood/[!.]*/"))}
        name, directory, layout = path.name, path, _TaskFile(train="train", test="test", ood=ood)
    root, sets = directory / layout.root, layout.near | layout.far | layout.ood
    if len(sets) < len(layout.near) + len(layout.far) + len(layout.ood):
        raise PnpsError(f"{path} has two OOD sets of the same name. Rename one.")
    names = dict(enumerate(read_class_names(directory / layout.classes))) if layout.classes else {}
    train, test = (_read_split(directory / x, root, names) for x in (layout.train, layout.test))
    ood_sets = {
        key: _read_list(source, root)[0] if source.is_file() else list(find_images([source]))
        for key, source in ((key, directory / value) for key, value in sets.items())
    }
    subsets = {key: list(value) for key, value in ((NEAR, layout.near), (FAR, layout.far)) if value}
    return Task(name, train, align_classes(test, train.classes), ood_sets, subsets)


def _read_list(path: Path, root: Path) -> tuple[list[str], list[int]]:
    """Return the columns of an OpenOOD list, whose lines are `path label`."""
    paths, labels = [], []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if match := re.fullmatch(r"\s*(\S.*?)\s+(-?\d+)\s*", line):
            paths.append(str(root / match[1]))
            labels.append(int(match[2]))
        elif line.strip():
            raise PnpsError(f"{path}, line {number}, is {line[:80]!r}. Expected `path label`.")
    return paths, labels


def _read_split(path: Path, root: Path, names: dict[int, str]) -> LabelledImages:
    """Read class directories or a list. If `names` is empty, a list's class names fill it."""
    if not path.is_file():
        return load_labelled_images(path)
    paths, labels = _read_list(path, root)
    if not names:
        pairs = {(label, Path(x).parent.name) for x, label in zip(paths, labels, strict=True)}
        is_one_to_one = len(pairs) == len(set(labels)) == len({name for _, name in pairs})
        names |= {label: name if is_one_to_one else str(label) for label, name in sorted(pairs)}
        names.pop(-1, None)  # OpenOOD's label for an OOD image.
    for label in set(labels) - set(names):
        raise PnpsError(f"{path} has the label {label}, which is not a class. Correct the list.")
    indices = {label: index for index, label in enumerate(names)}
    return LabelledImages(paths, tuple(indices[x] for x in labels), tuple(names.values()))


def align_classes(images: LabelledImages, classes: tuple[str, ...]) -> LabelledImages:
    """Return the test `images` with labels that index `classes`."""
    if images.classes == classes:  # ImageNet has two classes named "crane".
        return images
    indices = {normalize_name(name): index for index, name in enumerate(classes)}
    for name in (name for name in images.classes if normalize_name(name) not in indices):
        raise PnpsError(f"The test class {name!r} is not in train. Rename it, or move it to ood.")
    mapping = [indices[normalize_name(name)] for name in images.classes]
    return replace(images, labels=tuple(mapping[label] for label in images.labels), classes=classes)


def select_images(images: LabelledImages, rows: Sequence[int]) -> LabelledImages:
    """Return the `images` at `rows`."""
    groups = images.groups and tuple(images.groups[row] for row in rows)
    labels, paths = tuple(images.labels[row] for row in rows), [images.sources[row] for row in rows]
    return LabelledImages(paths, labels, images.classes, groups, images.skipped)


def sample_shots(images: LabelledImages, shots: int, seed: int) -> LabelledImages:
    """Return at most `shots` images a class. Under one seed, the samples are nested."""
    counts, rows = Counter[int](), []
    for row in np.random.default_rng(seed).permutation(len(images.labels)).tolist():
        counts[images.labels[row]] += 1
        rows += [row] * (counts[images.labels[row]] <= shots)
    return select_images(images, sorted(rows))
