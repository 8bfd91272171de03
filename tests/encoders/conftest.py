import pytest
import torch
from PIL import Image

from pnps.images import get_sample_photographs
from tests.conftest import VISION


@pytest.fixture(scope="session")
def photographs(tmp_path_factory):
    """Three files too small for the decoder to downscale, and not square, so that crops matter."""
    directory = tmp_path_factory.mktemp("photographs")
    paths = [directory / f"{index}.png" for index in range(3)]
    for path, source in zip(paths, get_sample_photographs().values(), strict=False):
        Image.open(source).convert("RGB").resize((60, 45)).save(path)
    return paths


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("PNPS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def save_transformers_model(model, processor, directory):
    with torch.no_grad():  # Biases of zero and norms of one would hide mistakes.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(directory)
    processor.save_pretrained(directory)


def save_timm_model(architecture, directory, **options):
    import timm
    from timm.models._hub import save_for_hf

    model = timm.create_model(architecture, num_classes=3, **options)
    settings = {"input_size": (3, 32, 32), "crop_pct": 0.85}
    labels = {"label_names": ["x", "y", "z"]}
    save_for_hf(model, directory, labels, safe_serialization=True, data_config=settings)


@pytest.fixture(scope="session")
def library_models(tmp_path_factory):
    """The directories of random models for 32 px images, by name. All but DINOv2 classify."""
    import transformers as hf

    root = tmp_path_factory.mktemp("library")
    torch.manual_seed(0)
    labels = {"id2label": dict(enumerate("xyz"))}
    dinov2 = hf.Dinov2Config(**VISION | {"image_size": 48})
    resnet = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], **labels)
    for name, model, processor in [
        (
            "dinov2",
            hf.Dinov2Model(dinov2),
            hf.BitImageProcessorPil(size={"shortest_edge": 37}, crop_size=32),
        ),
        (
            "vit",
            hf.ViTForImageClassification(hf.ViTConfig(**VISION, **labels)),
            hf.ViTImageProcessorPil(size=32),
        ),
        (
            "resnet",
            hf.ResNetForImageClassification(resnet),
            hf.ConvNextImageProcessorPil(size={"shortest_edge": 32}),
        ),
    ]:
        save_transformers_model(model, processor, root / name)
    save_timm_model("test_resnet", root / "timm_resnet")
    vit_options = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 4, "reg_tokens": 2}
    save_timm_model("test_vit", root / "timm_vit", **vit_options)
    return {path.name: str(path) for path in root.iterdir()}
