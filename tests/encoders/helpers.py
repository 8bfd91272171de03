import numpy as np
import torch
from PIL import Image

from pnps.encoders import FeatureExtractor, load_encoder

PIXELS = torch.tensor(np.random.default_rng(0).integers(0, 256, (21, 32, 32, 3), dtype=np.uint8))


def open_images(paths):
    return [Image.open(path).convert("RGB") for path in paths]


def preprocess_files(encoder, paths):
    return torch.tensor(np.stack([encoder.preprocess_image(item) for item in open_images(paths)]))


def encode_files(encoder, paths):
    return encoder.encode_images(preprocess_files(encoder, paths), encoder.feature_names)


def record_batch_sizes(encoder, max_batch_size=None):
    """Return the list of batch sizes that `encoder` is called with, simulating a memory limit."""
    batch_sizes, encode_images = [], encoder.encode_images

    def encode_and_record(pixels, feature_names):
        if max_batch_size is not None and len(pixels) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if pixels.any():  # The extractor measures the size of the patches on a black image.
            batch_sizes.append(len(pixels))
        return encode_images(pixels, feature_names)

    encoder.encode_images = encode_and_record
    return batch_sizes


def build_extractor(name, precision="float32", batch_size=None, **options):
    """Return an extractor with the encoder "a", and that encoder's list of batch sizes."""
    encoder = load_encoder(name, precision=precision)
    extractor = FeatureExtractor({"a": encoder}, device="cpu", **options)
    extractor.batch_size = batch_size
    return extractor, record_batch_sizes(encoder)


def stream_embeddings(extractor, sources, cache_key=None):
    outputs = extractor.stream_outputs(
        sources, ["a.embedding"], lambda x: x["a.embedding"], cache_key
    )
    return [row for _, row in outputs]


class SmallNetwork(torch.nn.Module):
    """A classifier of no library's class."""

    def __init__(self, channel_count=3):
        super().__init__()
        torch.manual_seed(0)
        self.head = torch.nn.Linear(6, 3)  # It is defined first, and runs last.
        self.convolution = torch.nn.Conv2d(channel_count, 4, 3)
        self.norm, self.hidden = torch.nn.BatchNorm2d(4), torch.nn.Linear(16, 6)

    def embed(self, x):
        x = torch.nn.functional.adaptive_avg_pool2d(self.norm(self.convolution(x)).relu(), 2)
        return self.hidden(x.view(x.size(0), -1)).tanh()

    def forward(self, x):
        return self.head(self.embed(x))
