import unicodedata
from pathlib import Path

import pytest

from pnps.errors import PnpsError
from pnps.images import (
    collect_images,
    find_class_index,
    find_images,
    get_label_key,
    load_labelled_images,
    read_class_names,
    read_text,
)

PNG = b"\x89PNG\r\n\x1a\n"  # Finding an image reads only its signature.


def write_files(root, *names, data=PNG):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)


def get_pairs(labelled, root):
    paths = [Path(path).relative_to(root).as_posix() for path in labelled.paths]
    return [(path, labelled.classes[n]) for path, n in zip(paths, labelled.labels, strict=True)]


def test_hidden_and_non_image_files_are_ignored(tmp_path):
    images = ["007/a b.JPG", "007/deep/er/no suffix", "train/x.heic", "猫/é.png"]
    write_files(
        tmp_path, *images, "__MACOSX/007/a.jpg", ".ipynb_checkpoints/a.png", "007/._a b.JPG"
    )
    other_files = [".DS_Store", "007/Thumbs.db", "007/notes.txt", "007/LICENSE"]
    write_files(tmp_path, *other_files, data=b"BMW parts, photographed in May")
    assert get_pairs(load_labelled_images(tmp_path), tmp_path) == [
        (p, p.split("/")[0]) for p in images
    ]
    assert not load_labelled_images(tmp_path).skipped
    assert list(find_images([tmp_path])) == [str(tmp_path / name) for name in images]


def test_links_are_followed_and_cycles_are_not(tmp_path):
    write_files(tmp_path, "set/a/1.png", "set/b/2.png", "outside/3.png")
    root = tmp_path / "set"
    links = {"c": "../outside", "a/self": ".", "a/up": "..", "a/top": "../..", "again": "."}
    links |= {"b/4.png": "../a/1.png", "b/cycle": "cycle", "b/missing.png": "nowhere"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    images = ["a/1.png", "b/2.png", "b/4.png", "b/cycle", "b/missing.png", "c/3.png"]
    assert get_pairs(load_labelled_images(root), root) == [(path, path[0]) for path in images]
    assert list(find_images([root])) == [str(root / name) for name in images]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["Train/a/1.png", "test/a/2.png"], "splits"),
        (["train/1.png", "val/2.png"], "splits"),
        (["train/a/1.png", "train/b/1.png", "notes/.x"], "only one directory"),
        (["unzipped/a/1.png", "unzipped/b/1.png"], "only one directory"),
        (["seg_train/1.png", "seg_test/2.png"], "splits.*pnps fit .*seg_train"),
        (["x/a/1.png", "x/a/2.png", "x/b/1.png", "y/a/1.png", "y/b/1.png"], r"fit \S*x -o"),
        (["nut/train/good/1.png", "nut/test/bent/1.png"], "nut.train.good .*--detect-defects"),
        (["images/train/1.png", "labels/train/1.txt"], "YOLO"),
        (["train/images/1.png", "train/labels/1.txt", "valid/images/2.png"], "YOLO"),
        (["JPEGImages/1.png", "Annotations/1.xml"], "Pascal VOC"),
        (["images/1.png", "masks/1.png"], "container"),
        (["Cat/1.png", "cat./2.png"], "'Cat' and 'cat.'"),
        (["1.png"], "no class directories.*--detect-defects"),
        (["a/.1.png"], "no images"),
    ],
)
def test_directories_that_are_not_classes_are_rejected(tmp_path, names, message):
    write_files(tmp_path, *names)
    with pytest.raises(PnpsError, match=message):
        load_labelled_images(tmp_path)


def test_omitted_paths_are_listed(tmp_path):
    write_files(tmp_path, "a/1.png", "b/1.png", "loose.png", ".22/1.png", ".git/1.png", "no/.x")
    (tmp_path / "link").symlink_to("missing")
    (tmp_path / "a" / "no_extension").symlink_to("missing")
    labelled = load_labelled_images(tmp_path)
    assert {Path(path).name for path in labelled.skipped} == {"loose.png", ".22", "no", "link"}
    assert get_pairs(labelled, tmp_path)[1] == ("a/no_extension", "a")


def test_merged_subdirectories_are_named_in_a_warning(tmp_path, caplog):
    write_files(tmp_path, "bullet train/1.png", "test tube/x/1.png")
    assert len(load_labelled_images(tmp_path).classes) == 2 and not caplog.text
    write_files(tmp_path, "garments/dress/1.png", "garments/pants/1.png")
    assert len(load_labelled_images(tmp_path).classes) == 3
    assert "garments (dress, pants)" in caplog.text


@pytest.mark.parametrize("prefix", ["", "train/good/"])
def test_default_class_takes_only_defect_free_images(tmp_path, prefix):
    others = ["test/good/2.png", "test/bent/3.png", "ground_truth/bent/3.png"] if prefix else []
    write_files(tmp_path, f"{prefix}1.png", *others)
    labelled = load_labelled_images(tmp_path, default_class="normal")
    assert get_pairs(labelled, tmp_path) == [(f"{prefix}1.png", "normal")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,label\ntrain_images/1.png,1\ntrain_images/2.png,b"),
        (
            "metadata.jsonl",
            '{"file_name": "1.png", "label": 1}\n\n{"file_name": "2", "label": "b"}',
        ),
        ("train.csv", "id,breed\n1,1\n2,b"),
    ],
)
def test_dataset_root_uses_its_label_file(tmp_path, name, text):
    write_files(tmp_path, "train_images/1.png", "train_images/2.png", "test_images/1.png")
    write_files(tmp_path, name, data=text.encode())
    write_files(tmp_path, "sample_submission.csv", data=b"id,label\ntest_images/1.png,0")
    write_files(tmp_path, "README.txt", data=b"Caf\xe9 images")
    expected = [("train_images/1.png", "1"), ("train_images/2.png", "b")]
    assert get_pairs(load_labelled_images(tmp_path), tmp_path) == expected


@pytest.mark.parametrize(
    "text",
    ["path,label\na/1.png,b", "path,text\na/1.png,x\nb/1.png,y", "path,label,ood_score\na/1.png,x"],
)
def test_other_tables_do_not_override_class_directories(tmp_path, text):
    write_files(tmp_path, "a/1.png", "b/1.png")
    write_files(tmp_path, "notes.csv", data=text.encode())
    assert load_labelled_images(tmp_path).classes == ("a", "b")


def test_split_and_group_columns(tmp_path, caplog):
    write_files(tmp_path, "d/1.png", "d/2.png", "d/3.png")
    text = b"path,label,split,group_id\nd/1.png,a,train.,v1\nd/2.png,b,Train,\nd/3.png,c,test,v2"
    write_files(tmp_path, "labels.csv", data=text)
    labelled = load_labelled_images(tmp_path / "labels.csv")
    assert (labelled.classes, labelled.groups, labelled.skipped) == (("a", "b"), ("v1", None), {})
    assert "only the 2 rows" in caplog.text and "1 'test' rows" in caplog.text
    assert load_labelled_images(tmp_path, held_out=True).classes == ("c",)
    for path in (tmp_path, tmp_path / "labels.csv"):
        assert collect_images([path], held_out=True).groups == ("v2",)


def test_result_file_reads_back_to_original_names(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, "=x.jpg", "y.jpg", "z.jpg", "out/=x.jpg", "out/y.jpg", "out/z.jpg")
    text = b"path,label,cluster_id,ood_score\n./=x.jpg,'+ve,0,1\ny.jpg,,-1,2\nz.jpg,'tis,1,2"
    write_files(tmp_path, "out/clusters.csv", data=text)
    labelled = load_labelled_images("out/clusters.csv", skip_empty_labels=True)
    assert get_pairs(labelled, "") == [("=x.jpg", "+ve"), ("z.jpg", "'tis")]
    assert "1 rows with an empty label" in caplog.text and not labelled.skipped


def test_spellings_of_one_label_are_one_class(tmp_path):
    decomposed = unicodedata.normalize("NFD", "dréss")
    write_files(tmp_path, *(f"{decomposed}/{index}.png" for index in range(6)))
    labels = ["dréss", decomposed, "1", "1.0", "A", "a"]
    text = "".join(f"dréss/{index}.png,{label}\n" for index, label in enumerate(labels))
    write_files(tmp_path, "labels.csv", data=text.encode())
    labelled = load_labelled_images(tmp_path / "labels.csv")
    assert (labelled.classes, labelled.labels) == (("1", "A", "a", "dréss"), (3, 3, 0, 0, 1, 2))
    assert all(Path(path).exists() for path in labelled.paths)
    classes = ["Red", "red", decomposed, "1", "A", "7"]
    names = ["red", "RED", "Dréss", "1.0", "a", "007"]
    assert [find_class_index(classes, name) for name in names] == [1, 0, 2, 3, None, None]
    assert get_label_key("1.10") != get_label_key("1.1")


def test_class_names_from_a_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, "train/dog/1.png", "train/cat/1.png")
    assert read_class_names("train") == ("cat", "dog")
    assert read_class_names("train,") == ("train",)


def test_named_files_are_kept_and_invalid_paths_are_rejected_eagerly(tmp_path):
    write_files(tmp_path, ".hidden", "empty/notes.txt", data=b"text")
    named = [str(tmp_path / ".hidden"), str(tmp_path / "empty/notes.txt")] * 2
    assert list(find_images(iter(named))) == named
    for name, message in [("missing", "does not exist"), ("empty", "no images")]:
        with pytest.raises(PnpsError, match=message):
            find_images([*named, tmp_path / name])


TABLE = "path,label\nd/1.png,no\nd/2.png,NA\nd/3.png,007\n"


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        TABLE.replace(",", "\t"),
        "sep=;\n" + TABLE.replace(",", ";"),
        "My set, in May;\n;\n" + TABLE.replace(",", ";"),
        TABLE.replace("\n", ",,\n\n,,\n"),
        TABLE.replace(",", " , "),
        TABLE.replace("path,label", "File Name,CLASS"),
        TABLE.replace("path,label", "Bild,Klasse"),
        TABLE.replace("path,label\n", ""),
        TABLE.replace("/", "\\"),
        TABLE.replace(",", " "),
        TABLE.replace("path,label\n", "").replace(",", "  "),
        "id,choice,image\n1,no,/data/local-files/?d=d%2F1.png\n2,NA,d/2.png\n3,007,d/3.png",
        "filename, no, NA, 007, note\nd/1.png, 1, 0, 0, x\nd/2.png, 0, 1, 0\nd/3.png, 0, 0, 1",
        TABLE.replace("path,label", "id,breed").replace("1.png", "1").replace("2.png", "2"),
        TABLE + "# again\n" + TABLE,
        ',Label,note,Path\n0,"no","a,\nb",d/1.png\n1,NA,,d/2.png\n2,007,,./d/3.png',
    ],
)
def test_table_variants_give_the_same_labels(tmp_path, text):
    write_files(tmp_path, "d/1.png", "d/2.png")  # `fit` reports the missing third.
    write_files(tmp_path, "labels.csv", data=text.encode())
    expected = [("d/1.png", "no"), ("d/2.png", "NA"), ("d/3.png", "007")]
    assert get_pairs(load_labelled_images(tmp_path / "labels.csv"), tmp_path) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE + "d/4.png,\n", "line 5: .*4.png' has no label"),
        (TABLE + "d/4.png,tench, Tinca\n", "line 5 has 3 cells"),
        (TABLE.replace("no", '"no'), "line 2.*quotation"),
        ("path,class,category\nd/1.png,a,b", "could each be"),
        ("d/1.png,a,b\n", "no columns"),
        ("d/0.png\nd/1.png,a\n", "line 2 has 2 cells"),
        (TABLE + "d/4.png,rust|scab\nd/5.png,no;NA\n", "lines 5, 6: .*more than one label"),
        (TABLE + "d/1.png,NA\n", "lines 2, 5: .*more than one label"),
        ("path,a,b\nd/1.png,1,1\n", "line 2: .*more than one label"),
        ("path,group_id\nd/1.png,a\n", "has no labels"),
        ("path,label,split\nd/1.png,a,0\nd/2.png,a,1", "expected 'train'"),
        ("path,label\n", "no images"),
        (TABLE + "d/4.png,No.\n", "'no' and 'No.'"),
        (TABLE.replace("d/", "e/"), "do not exist"),
    ],
)
def test_ambiguous_tables_are_rejected(tmp_path, text, message):
    write_files(tmp_path, "d/1.png")
    write_files(tmp_path, "labels.csv", data=text.encode())
    with pytest.raises(PnpsError, match=message):
        load_labelled_images(tmp_path / "labels.csv")


def test_paths_are_relative_to_the_table_or_else_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, "1.png")
    write_files(tmp_path, "lists/labels.csv", data=b"1.png,a")
    assert load_labelled_images("lists/labels.csv").paths == ("1.png",)
    write_files(tmp_path, "lists/1.png")
    assert load_labelled_images("lists/labels.csv").paths == (str(Path("lists/1.png")),)


NAMES = ("no", "007", "tench, Tinca tinca", "crane", "crane")
LINES = "\n".join(NAMES)
QUOTED = "\n".join(f'"{name}"' for name in NAMES)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", LINES),
        ("a", "\ufeff" + LINES.replace("\n", " \r\n\r\n")),
        ("a.txt", "# made in May\nClasses:\n" + LINES),
        ("a.txt", QUOTED.replace("\n", ",\n")),
        ("a.txt", QUOTED.replace("\n", ",")),
        ("a.csv", QUOTED),
        ("a.csv", "Class\n" + LINES),
        ("a.csv", "Class\n" + QUOTED),
        ("a.csv", "My classes,\n,\nname,\n" + QUOTED),
        ("a.csv", "id;Class name\n" + "".join(f"{i};{name}\n" for i, name in enumerate(NAMES))),
    ],
)
def test_class_file_variants_give_the_same_names(tmp_path, name, text):
    write_files(tmp_path, name, data=text.encode())
    assert read_class_names(str(tmp_path / name)) == NAMES


def test_class_names_in_a_string_or_a_list():
    assert read_class_names('no, 007,"tench, Tinca tinca",crane ,crane,') == NAMES
    assert read_class_names(list(NAMES)) == NAMES
    assert read_class_names("T-shirt/top,coat") == ("T-shirt/top", "coat")


@pytest.mark.parametrize("value", ["", " , ", "missing.txt", "lists/missing", [], ["a", 7], [""]])
def test_invalid_class_lists_are_rejected(value):
    with pytest.raises(PnpsError):
        read_class_names(value)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "label\ncat\ndog"),
        ("a.txt", "My pets\n\ncat\ndog"),
        ("a.txt", "0\tcat\n1\tdog"),
        ("a.csv", "0,cat\n1,dog"),
        ("a.csv", "id\n0\n1"),
    ],
)
def test_ambiguous_class_lists_are_rejected(tmp_path, name, text):
    write_files(tmp_path, name, data=text.encode())
    with pytest.raises(PnpsError, match="line 1"):
        read_class_names(tmp_path / name)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_are_rejected(tmp_path, encoding):
    write_files(tmp_path, "a.txt", data="café".encode(encoding))
    with pytest.raises(PnpsError, match="Save it as UTF-8"):
        read_text(tmp_path / "a.txt")
