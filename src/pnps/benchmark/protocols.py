"""The full published protocols, as tasks, from data sets that are already on disk."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pnps.benchmark.options import BaselineSettings, Options
from pnps.benchmark.task import FAR, NEAR, Task, align_classes
from pnps.detector import Settings
from pnps.encoders import compute_digest
from pnps.errors import PnpsError, require_extra
from pnps.images import LabelledImages, find_images, load_labelled_images
from pnps.progress import track_progress
from pnps.storage import get_cache_directory, write_atomically


def get_protocol_options(name: str) -> Options:
    """Return the paper's backbone, whole super-classes, and the baselines' full schedules."""
    classes, group_size, shots = (100, 5, None) if "cifar100" in name else (1000, 20, 16)
    fit = Settings(backbone="openai/clip-vit-base-patch16", precision="float32").changed(
        prompts={"siblings": None, "group_size": group_size}, graph={"max_images": 50_000}
    )
    epoch_size = 16 * classes  # The prompt learners were published at 16 shots, in batches of 32.
    steps = {"steps": 50 * epoch_size // 32, "negative_steps": 10 * epoch_size // 32}
    sizes = {"batch_size": 32, "classes_per_step": classes, "shortlist": classes}
    baselines = BaselineSettings().apply_changes(steps | sizes | {"cocoop_steps": 10 * epoch_size})
    return Options(fit=fit, baselines=baselines, shots=shots)


def read_protocol(name: str, root: str | Path) -> Task:
    """Return the task of the protocol `name`, whose data sets are under `root`."""
    require_extra("bench", f"The protocol {name}", "pytorch_ood")
    read_task = {"cifar100": _read_cifar100, "imagenet": _read_imagenet}.get(name, _read_openood)
    try:
        return read_task(name, Path(root).absolute())
    except (RuntimeError, FileNotFoundError) as error:  # The libraries' errors for missing data.
        cause = str(error).partition(". ")[0].partition(" and download=")[0]
        raise PnpsError(
            f"{root} lacks data for the protocol {name} ({cause}). pnps downloads no data set: "
            "arrange the files as docs/guides/benchmarks.md says."
        ) from None


def _read_cifar100(name: str, root: Path) -> Task:
    from pytorch_ood.dataset.img import Places365
    from torchvision.datasets import CIFAR10, CIFAR100, SVHN

    splits = [CIFAR100(root, train=is_train, download=False) for is_train in (True, False)]
    cifar10, svhn = CIFAR10(root, train=False, download=False), SVHN(root, "test", download=False)
    sets = {
        "texture": _list_textures(root),
        "places365": Places365(str(root), download=False).files,
    }
    sets = {"cifar10": _unpack_images(cifar10), "svhn": _unpack_images(svhn)} | sets
    train, test = (
        LabelledImages(_unpack_images(x), tuple(x.targets), tuple(x.classes)) for x in splits
    )
    return Task(name, train, test, sets)


def _read_imagenet(name: str, root: Path) -> Task:
    from pytorch_ood.dataset.img import iNaturalist

    sets = {"inaturalist": iNaturalist(str(root), download=False).files}
    # pytorch-ood has no class for the SUN and Places subsets, which are plain directories.
    sets |= {key.lower(): list(find_images([root / key])) for key in ("SUN", "Places")}
    sets["texture"] = _list_textures(root)
    train = load_labelled_images(directory := root / "imagenet" / "train")
    if len(train.classes) != 1000:  # A missing directory would shift every later name.
        raise PnpsError(f"{directory} has {len(train.classes):,} classes. Provide all 1,000.")
    test = align_classes(load_labelled_images(root / "imagenet" / "val"), train.classes)
    train, test = (
        LabelledImages(x.sources, x.labels, _get_imagenet_names()) for x in (train, test)
    )
    return Task(name, train, test, sets)


def _read_openood(name: str, root: Path) -> Task:
    from pytorch_ood.benchmark import CIFAR100_OpenOOD, ImageNet_OpenOOD

    reader = CIFAR100_OpenOOD if "cifar100" in name else ImageNet_OpenOOD
    lists = reader(str(root), transform=None, download=False)
    splits = lists.train_in, lists.test_in
    files = dict(zip(lists.train_in.labels, lists.train_in.files, strict=True))
    names = tuple(Path(files[label]).parent.name for label in sorted(files))
    names = names if "cifar100" in name else _get_imagenet_names()
    train, test = (LabelledImages(x.files, tuple(x.labels), names) for x in splits)
    sets = {key.lower(): x.files for key, x in zip(lists.ood_names, lists.test_oods, strict=True)}
    return Task(name, train, test, sets, {NEAR: list(sets)[:2], FAR: list(sets)[2:]})


def _list_textures(root: Path) -> list[str]:
    from pytorch_ood.dataset.img import Textures

    textures = Textures(str(root), download=False)
    return [str(Path(textures.basedir, file)) for file in textures.files]


def _get_imagenet_names() -> tuple[str, ...]:
    """Return the class names in the order of their WordNet ids."""
    from torchvision.models import ResNet18_Weights

    return tuple(ResNet18_Weights.IMAGENET1K_V1.meta["categories"])


def _unpack_images(dataset: Any) -> Sequence[str]:
    """Write each image of an in-memory data set to the cache once, and return the paths."""
    directory = get_cache_directory() / "unpacked" / compute_digest(dataset.data.tobytes()).hex()
    paths = [directory / f"{row:05}.png" for row in range(len(dataset))]
    missing_rows = [row for row, path in enumerate(paths) if not path.exists()]
    for row in track_progress(missing_rows, "Unpacking images", len(missing_rows)):
        with write_atomically(paths[row]) as path:
            dataset[row][0].save(path, "PNG")
    return list(map(str, paths))
