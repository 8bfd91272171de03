"""In-memory collections, built with the real pandas, datasets and torch."""

import io
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageFilter, ImageSequence
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from pnps.errors import PnpsError
from pnps.images import (
    UnreadableImageError,
    collect_images,
    decode_image,
    iterate_images,
    load_labelled_images,
)

VALUES = [10, 20, 30, 40]
NAMES = ["cat", "cat", "dog", "dog"]
INTEGERS = [0, 0, 1, 1]
BATCH = np.stack([np.full((8, 9, 3), value, np.uint8) for value in VALUES])
TENSOR = torch.from_numpy(BATCH).permute(0, 3, 1, 2)


def get_values(sources):
    return [decode_image(source).getpixel((0, 0))[0] for source in sources]


def get_names(images):
    return [images.classes[label] for label in images.labels]


@pytest.fixture
def paths(tmp_path):
    paths = [tmp_path / name / f"{value}.png" for name, value in zip(NAMES, VALUES, strict=True)]
    for path, array in zip(paths, BATCH, strict=True):
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(array).save(path)
    return list(map(str, paths))


def make_hugging_face_dataset(images):
    datasets = pytest.importorskip("datasets")
    features = {"img": datasets.Image(), "label": datasets.ClassLabel(names=["ant", "cat", "dog"])}
    return datasets.Dataset.from_dict(
        {"img": images, "label": [1, 1, 2, 2]}, features=datasets.Features(features)
    )


def make_image_folder(paths):
    return pytest.importorskip("torchvision.datasets").ImageFolder(paths[0].rpartition("cat")[0])


class ReusedBufferDataset(IterableDataset):
    def __iter__(self):
        buffer = torch.empty_like(TENSOR[0])
        for image, name in zip(TENSOR, NAMES, strict=True):
            yield buffer.copy_(image), name


COLLECTIONS = {
    "path_pairs": lambda paths: list(zip(paths, NAMES, strict=True)),
    "pair_iterator": lambda paths: zip(map(Image.open, paths), NAMES, strict=True),
    "path_frame": lambda paths: pd.DataFrame({"Class": NAMES, "path": paths}, index=[9, 3, 3, 0]),
    "array_frame": lambda paths: pd.DataFrame({"pixels": list(BATCH), "label": NAMES}),
    "object_array": lambda paths: pd.DataFrame({"path": paths, "label": NAMES}).to_numpy(),
    "hugging_face_paths": make_hugging_face_dataset,
    "hugging_face_bytes": lambda paths: make_hugging_face_dataset(
        list(map(Image.fromarray, BATCH))
    ),
    "hugging_face_transform": lambda paths: make_hugging_face_dataset(paths).with_transform(len),
    "hugging_face_stream": lambda paths: make_hugging_face_dataset(paths).to_iterable_dataset(),
    "hugging_face_frame": lambda paths: (
        make_hugging_face_dataset(paths).to_pandas().assign(label=NAMES)
    ),
    "hugging_face_subset": lambda paths: Subset(make_hugging_face_dataset(paths), range(4)),
    "image_folder": make_image_folder,
    "subset": lambda paths: Subset(Subset(make_image_folder(paths), [3, 2, 1, 0]), [3, 2, 1, 0]),
    "iterable_dataset": lambda paths: ReusedBufferDataset(),
    "data_loader": lambda paths: DataLoader(list(zip(TENSOR, NAMES, strict=True)), batch_size=3),
    "dictionary_loader": lambda paths: DataLoader(
        [{"image": x, "label": y} for x, y in zip(TENSOR, NAMES, strict=True)], batch_size=2
    ),
}


@pytest.mark.parametrize("name", COLLECTIONS)
def test_every_function_accepts_every_collection(name, paths):
    labelled = load_labelled_images(COLLECTIONS[name](paths))
    assert (get_values(labelled.sources), get_names(labelled)) == (VALUES, NAMES)
    assert labelled.classes == ("cat", "dog") and labelled.groups is None
    assert get_values(labelled.sources[::-1]) == VALUES[::-1]
    collected = collect_images(COLLECTIONS[name](paths))
    assert (get_values(collected.sources), collected.labels) == (VALUES, ())
    assert get_values(list(iterate_images(COLLECTIONS[name](paths)))) == VALUES
    if name in ("path_pairs", "path_frame", "hugging_face_paths", "image_folder", "subset"):
        assert labelled.paths == collected.paths == tuple(paths)


@pytest.mark.parametrize("images", [BATCH, TENSOR, list(BATCH), BATCH[..., 0]])
@pytest.mark.parametrize(
    "labels", [INTEGERS, np.array(INTEGERS, float), torch.tensor(INTEGERS)[:, None], list("0011")]
)
def test_integer_labels_index_class_names(images, labels):
    labelled = load_labelled_images(images, labels, [7, 7.0, "b", None], class_names=["z", "a"])
    assert (labelled.classes, labelled.labels) == (("z", "a"), (0, 0, 1, 1))
    assert (labelled.groups, labelled.paths) == (("7", "7", "b", None), (None,) * 4)
    assert get_values(labelled.sources) == VALUES


def test_class_names_match_by_name_before_index(paths):
    for data in (make_image_folder(paths), make_hugging_face_dataset(paths)):
        assert load_labelled_images(data, class_names=["Dog", "cat"]).labels == (1, 1, 0, 0)
        with pytest.raises(PnpsError, match="label 'cat'"):
            load_labelled_images(data, class_names=["dog", "bird", "fish"])


def test_integer_labels_sort_numerically():
    labelled = load_labelled_images(TensorDataset(TENSOR, torch.tensor([10, 2, 2, 1])))
    assert (labelled.classes, labelled.labels) == (("1", "2", "10"), (2, 1, 1, 0))


def test_data_frame_columns(paths):
    frame = pd.DataFrame({"path": paths, "breed": NAMES, "group_id": [1, 1, None, 2]})
    labelled = load_labelled_images(frame.assign(split=["train"] * 3 + ["test"]), "breed")
    assert (get_names(labelled), labelled.groups) == (NAMES[:3], ("1", "1", None))
    assert collect_images(frame).groups == ("1", "1", None, "2")
    assert load_labelled_images(frame, default_class="good").classes == ("good",)
    assert get_values(iterate_images(frame["path"][::-1])) == VALUES[::-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((BATCH,), "has no labels"),
        ((BATCH, [0, 1]), "2 values for 4 images"),
        ((BATCH, 3), "expected a list"),
        ((BATCH, [0, 1, None, np.nan]), "items 2, 3.*no label"),
        ((BATCH, pd.array(["a", "b", "c", pd.NA])), "item 3.*no label"),
        ((BATCH, np.eye(4)), "more than one label"),
        ((BATCH, ["Cat", "cat", "a", "b"]), "'Cat' and 'cat'"),
        ((pd.DataFrame({"path": ["a.png"]}), "breed"), "no column 'breed'"),
        ((pd.DataFrame({"x": ["a.png"], "label": ["a"]}),), "no image column"),
        (([],), "no images"),
    ],
)
def test_invalid_labels_are_rejected(arguments, message):
    with pytest.raises(PnpsError, match=message):
        load_labelled_images(*arguments)


@pytest.mark.parametrize("label", [2, -1, "bird"])
def test_label_outside_class_names_is_rejected(label):
    with pytest.raises(PnpsError, match="from 0 to 1"):
        load_labelled_images(BATCH[:1], [label], class_names=["cat", "dog"])


@pytest.mark.parametrize("function", [iterate_images, collect_images, load_labelled_images])
@pytest.mark.parametrize("value", [None, 7, {"train": []}, object()])
def test_unsupported_type_lists_accepted_types(function, value):
    with pytest.raises(PnpsError, match=r"PIL image.*DataFrame"):
        function(value)


def test_invalid_elements_are_yielded_once(paths):
    elements = [None, 7, "missing.png", [[1, 2], [3, 4]], np.zeros(5), {"a": 1}, [], b""]
    sources = list(iterate_images([*elements, paths[0]]))
    assert all(x is y for x, y in zip(sources[:-1], elements, strict=True))
    assert list(iterate_images([[paths[0].rpartition("/")[0]] * 2])) == paths[:2] * 2
    assert list(iterate_images((paths[0], "no_extension"))) == [paths[0], "no_extension"]


def test_dataset_item_that_fails_to_load_is_reported(paths):
    class FileDataset(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return Image.open(["missing.png", paths[0]][index]), "cat"

    labelled = load_labelled_images(FileDataset())
    assert get_values(labelled.sources) == [10] and "missing.png" in labelled.skipped["item 0"]
    assert len(list(iterate_images(FileDataset()))) == 2


def test_file_objects_and_buffers_are_single_images(paths):
    Image.fromarray(BATCH[0]).save(stream := io.BytesIO(), "PNG")
    for source in (stream, bytearray(stream.getvalue()), memoryview(stream.getvalue())):
        assert get_values(iterate_images(source)) == [10]

    def open_files(open_file):
        for path in paths:
            with open_file(path) as file:
                yield file

    for open_file in (Image.open, io.FileIO):
        assert get_values(list(iterate_images(open_files(open_file)))) == VALUES


def test_reused_frames_are_copied():
    first, *others = map(Image.fromarray, BATCH)
    first.save(stream := io.BytesIO(), "TIFF", save_all=True, append_images=others)
    assert get_values(list(iterate_images(ImageSequence.Iterator(Image.open(stream))))) == VALUES


def test_truncated_image_from_iterator_fails_when_decoded():
    Image.effect_noise((64, 64), 50).save(stream := io.BytesIO(), "JPEG")
    [source] = iterate_images(iter([Image.open(io.BytesIO(stream.getvalue()[:900]))]))
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_image(source)


def test_greyscale_batch_is_not_read_as_colour_channels():
    def draw_shapes(seed):
        noise = np.random.default_rng(seed).integers(0, 256, (64, 64), np.uint8)
        return np.uint8(200) * (
            np.asarray(Image.fromarray(noise).filter(ImageFilter.BoxBlur(4))) > 127
        )

    batch = np.stack([draw_shapes(seed) for seed in range(3)])
    for array in (batch, torch.from_numpy(batch)):
        with pytest.raises(PnpsError, match=r"ambiguous.*list\(array\)"):
            iterate_images(array)
    assert len(load_labelled_images(batch, ["a", "b", "c"]).sources) == 3
    colour = np.stack([batch[0], batch[0] // 2, 255 - batch[0]])
    noise = torch.rand(3, 64, 64, generator=torch.Generator().manual_seed(0))
    for single in (colour, torch.from_numpy(colour), noise, TENSOR[0], [batch]):
        assert len(list(iterate_images(single))) == 1


class LargeDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return np.full((500, 500), index, np.uint8), index % 2


@pytest.mark.parametrize("data", [LargeDataset(), map(LargeDataset().__getitem__, range(100))])
def test_large_dataset_is_never_in_memory(data):
    tracemalloc.start()
    labelled = load_labelled_images(data)
    values = [int(source[0, 0]) for source in labelled.sources]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert values == list(range(100)) and peak_bytes < 20 * 500 * 500


def test_local_inputs_need_no_heavy_library(paths, tmp_path):
    (tmp_path / "labels.csv").write_text(f"{paths[0]},cat")
    code = """
import sys
sys.modules.update(dict.fromkeys(["torch", "pandas", "datasets", "pyarrow", "scipy"]))
from pnps.images import *
print(load_labelled_images(sys.argv[1] + "/labels.csv").classes)
print(len([read_bytes(path) for path in iterate_images(sys.argv[1])]))
find_images(["file:///"])
"""
    result = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert result.stdout == "('cat',)\n4\n"
    assert "PnpsError: Reading a URI needs pyarrow" in result.stderr
