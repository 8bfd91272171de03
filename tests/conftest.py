"""Tiny random backbones and a small task of drawn shapes, shared by all tests."""

import io
import json
import os
import shutil
import string
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # Each worker has one core.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

KNOWN = {"red_disc": (220, 30, 30), "green_square": (30, 200, 40), "blue_bar": (30, 40, 220)}
TINY = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
}
VISION = TINY | {"image_size": 32, "patch_size": 8}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Escape the surrogates of undecodable file names, which xdist cannot serialise."""
    report = yield
    report.sections = [
        (k, x.encode(errors="backslashreplace").decode()) for k, x in report.sections
    ]
    return report


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test reads or writes the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PNPS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def data():
    directory = Path(os.environ.get("PNPS_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("the benchmark data is absent: set PNPS_DATA")
    return directory


def _save_model(model, directory, processor):
    import torch

    # The default initialisation leaves biases at zero and norms at one, which would hide mistakes.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return str(directory)


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    """The directory of a random SigLIP for 32 px images."""
    import sentencepiece
    import torch
    from transformers import SiglipConfig, SiglipModel, SiglipTokenizer

    directory, pieces = tmp_path_factory.mktemp("siglip"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(string.ascii_lowercase + string.digits)]),
        model_writer=pieces,
        model_type="char",
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        minloglevel=2,
    )
    (directory / "spiece.model").write_bytes(pieces.getvalue())
    SiglipTokenizer(str(directory / "spiece.model")).save_pretrained(directory)
    torch.manual_seed(0)
    text = TINY | {"vocab_size": 64, "num_hidden_layers": 1, "bos_token_id": 0, "eos_token_id": 1}
    model = SiglipModel(SiglipConfig(text_config=text, vision_config=VISION))
    processor = {
        "image_processor_type": "SiglipImageProcessor",
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "size": {"height": 32, "width": 32},
    }
    return _save_model(model, directory, processor)


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    """The directory of a random CLIP for 32 px images."""
    import torch
    from transformers import CLIPConfig, CLIPModel, CLIPTokenizer

    directory, letters = tmp_path_factory.mktemp("clip"), string.ascii_lowercase + ","
    tokens = [*letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    CLIPTokenizer({t: i for i, t in enumerate(tokens)}, []).save_pretrained(directory)
    torch.manual_seed(0)
    n = len(tokens)
    text = TINY | {"vocab_size": n, "bos_token_id": n - 2, "eos_token_id": n - 1}
    model = CLIPModel(CLIPConfig(text_config=text, vision_config=VISION, projection_dim=24))
    processor = {
        "image_processor_type": "CLIPImageProcessor",
        "image_mean": [0.481, 0.458, 0.408],
        "image_std": [0.269, 0.261, 0.276],
        "size": {"shortest_edge": 32},
        "crop_size": {"height": 32, "width": 32},
    }
    return _save_model(model, directory, processor)


def save_dinov2(directory, size, patch_size):
    import torch
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
    config = Dinov2Config(**sizes, image_size=size, patch_size=patch_size)
    Dinov2Model(config).save_pretrained(directory)
    processor = {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": size + patch_size},
        "crop_size": {"height": size, "width": size},
    }
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return str(directory)


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    """The directory of a random DINOv2 for 32 px images."""
    return save_dinov2(tmp_path_factory.mktemp("dinov2"), 32, 4)


@pytest.fixture(scope="session")
def tiny_defect_backbone(tmp_path_factory):
    """A random DINOv2 with few patches at the 224 px that defect detection resizes to."""
    return save_dinov2(tmp_path_factory.mktemp("dinov2"), 224, 28)


def draw_images(directory, colour, count, seed):
    """Write `count` different noisy images of a disc of `colour`, and return their paths."""
    directory.mkdir(parents=True, exist_ok=True)
    random, paths = np.random.default_rng(seed), []
    for index in range(count):
        image = Image.fromarray(random.integers(100, 140, (40, 40, 3), dtype=np.uint8))
        x, y = random.integers(0, 8, 2).tolist()
        shade = tuple((np.array(colour) + random.integers(-25, 25, 3)).tolist())
        ImageDraw.Draw(image).ellipse((x, y, x + 32, y + 32), fill=shade)
        paths.append(directory / f"{index:03}.png")
        image.save(paths[-1])
    return paths


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    """A directory with train/ (3 classes of 20), test/ (3 of 10), and ood/yellow and white (10)."""
    root = tmp_path_factory.mktemp("task")
    for seed, (name, colour) in enumerate(KNOWN.items()):
        draw_images(root / "train" / name, colour, 20, seed)
        # With these seeds, no test image is a near-duplicate of a training image.
        draw_images(root / "test" / name, colour, 10, 120 + seed)
    draw_images(root / "ood" / "yellow", (225, 225, 30), 10, 20)
    draw_images(root / "ood" / "white", (228, 228, 228), 10, 21)
    return root


@pytest.fixture(scope="session")
def saved(task, tiny_siglip, tmp_path_factory):
    """The directory of a default detector for `task`. Copy it before modifying it."""
    from pnps import Detector

    directory = tmp_path_factory.mktemp("saved") / "detector"
    Detector.fit(task / "train", backbone=tiny_siglip).save(directory)
    return directory


@pytest.fixture
def detector_copy(saved, tmp_path):
    """A copy of `saved` that a test may modify."""
    return shutil.copytree(saved, tmp_path / "detector")


@pytest.fixture
def encoded_images(monkeypatch):
    """A list that grows by one for each image that a SigLIP or CLIP backbone encodes."""
    from pnps.encoders import VisionLanguageEncoder

    images, encode_images = [], VisionLanguageEncoder.encode_images

    def encode_and_record(encoder, pixels, feature_names):
        # The extractor measures the size of the patches on a black image.
        images.extend(image for image in pixels if image.any())
        return encode_images(encoder, pixels, feature_names)

    monkeypatch.setattr(VisionLanguageEncoder, "encode_images", encode_and_record)
    return images


@pytest.fixture
def detector(saved):
    from pnps import Detector

    return Detector.load(saved)
