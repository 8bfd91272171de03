import numpy as np
import pytest
from PIL import Image
from transformers import CLIPImageProcessorPil, SiglipImageProcessorPil

from pnps.images import resize_to_array


@pytest.mark.parametrize("shape", [(32, 32), (9, 14), (301, 200), (77, 500), (10, 900)])
@pytest.mark.parametrize("resample", [2, 3])
@pytest.mark.parametrize("crop", [False, True])
def test_matches_transformers(shape, resample, crop):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    if crop:
        processor = CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    else:
        processor = SiglipImageProcessorPil(size={"height": 32, "width": 32})
    output = processor(image, resample=resample, do_rescale=False, do_normalize=False)
    expected = np.asarray(output["pixel_values"][0], int).transpose(1, 2, 0)
    pixels = resize_to_array(image, 32, crop, resample)
    assert pixels.dtype == np.uint8
    assert np.abs(pixels - expected).max() <= (1 if shape == (10, 900) else 0)
