import hashlib
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from pnps.encoders import ENCODERS, Checkpoint, load_encoder, relocate_checkpoint
from pnps.errors import PnpsError
from tests.encoders.helpers import PIXELS


@pytest.fixture
def directory(tiny_clip, tmp_path):
    return Path(shutil.copytree(tiny_clip, tmp_path / "model"))


def remove_tokenizer(directory):
    for pattern in ("tokenizer*", "vocab.json", "merges.txt"):
        for path in directory.glob(pattern):
            path.unlink()


def test_directory_without_tokenizer_is_rejected(directory):
    encoder = load_encoder(str(directory), precision="float32")
    remove_tokenizer(directory)
    with pytest.raises(PnpsError, match=r"has no tokenizer\.json"):
        load_encoder(str(directory))
    with pytest.raises(PnpsError, match="tokenizer"):
        encoder.encode_texts(["a text that is not cached"])


def test_open_clip_weights_are_not_a_checkpoint(directory):
    weights = load_file(directory / "model.safetensors")
    save_file({"visual.proj": torch.ones(1)}, directory / "open_clip_model.safetensors")
    (directory / "model.safetensors").rename(directory.parent / "removed")
    with pytest.raises(PnpsError, match="has no model weights"):
        Checkpoint.find(str(directory))
    torch.save(weights, directory / "pytorch_model.bin")
    names = [path.name for path in Checkpoint.find(str(directory)).list_files()]
    assert "pytorch_model.bin" in names and "open_clip_model.safetensors" not in names


def test_format_1_revision_with_foreign_weights_is_accepted(directory):
    save_file({"visual.proj": torch.ones(1)}, directory / "open_clip_model.safetensors")
    paths = sorted(directory.iterdir(), key=lambda path: (path.suffix != ".safetensors", path))
    digests = b"".join(hashlib.sha256(path.read_bytes()).digest() for path in paths)
    revision = hashlib.sha256(digests).hexdigest()[:40]
    assert Checkpoint.find(str(directory), revision).revision == revision


@pytest.mark.parametrize(
    "missing", ["config.json", "preprocessor_config.json", "tokenizer", "shard"]
)
def test_partial_download_is_completed(missing, directory, tiny_clip, monkeypatch):
    if missing == "tokenizer":
        remove_tokenizer(directory)
    elif missing == "shard":
        (directory / "model.safetensors").rename(directory / "model-00001-of-00002.safetensors")
    else:
        (directory / missing).unlink()

    def download_snapshot(name, local_files_only, **_):
        return directory if local_files_only else tiny_clip

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    assert Checkpoint("owner/model", "0" * 40).get_directory() == Path(tiny_clip)


@pytest.mark.parametrize("is_online", [True, False])
def test_missing_processor_is_requested_but_optional(
    is_online, library_models, tmp_path, monkeypatch
):
    complete = Path(library_models["vit"])
    partial = Path(shutil.copytree(complete, tmp_path / "model"))
    (partial / "preprocessor_config.json").unlink()

    def download_snapshot(name, local_files_only, **_):
        if not (local_files_only or is_online):
            raise ConnectionError
        return partial if local_files_only else complete

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    assert Checkpoint("owner/model", "0" * 40).get_directory() == (
        complete if is_online else partial
    )


def test_moved_directory_is_relocated(directory, tiny_siglip, cache_directory):
    encoder = load_encoder(str(directory), precision="float32")
    state, expected = encoder.get_state(), encoder.encode_images(PIXELS, ["embedding"])
    moved = str(directory.rename(directory.with_name("moved")))
    shutil.rmtree(cache_directory)
    for argument, message in [
        (None, "no longer in .* --backbone"),
        ("owner/model", "is not a directory"),
        (tiny_siglip, "holds other weights"),
    ]:
        with pytest.raises(PnpsError, match=message):
            relocate_checkpoint(state, argument)
    relocated = ENCODERS.load_component(relocate_checkpoint(state, moved))
    assert torch.equal(
        relocated.encode_images(PIXELS, ["embedding"])["embedding"], expected["embedding"]
    )
