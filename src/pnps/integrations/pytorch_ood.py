"""A fitted detector with the interface of pytorch-ood's benchmarks and metrics."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from PIL import Image
from torch import Tensor

from pnps.detector import Detector
from pnps.encoders import FeatureExtractor
from pnps.errors import PnpsError, require_extra
from pnps.images import ImageSource

require_extra("bench", "The pytorch-ood adapter", "pytorch_ood")
from pytorch_ood import api  # noqa: E402

_MAX_OVERSHOOT = 0.25  # Bicubic resizing of floats exceeds the range by less than this.

type ChannelValues = float | Sequence[float] | None


class PnpsDetector(api.Detector):
    """Scores uint8 batches, or float batches that were normalised with `mean` and `std`."""

    def __init__(
        self, detector: Detector, *, mean: ChannelValues = None, std: ChannelValues = None
    ) -> None:
        if (mean is None) != (std is None):
            raise PnpsError(f"mean={mean} and std={std} are incomplete. Pass both, or neither.")
        self.detector, self.mean, self.std = detector, mean, std

    @property
    def transform(self) -> Callable[[ImageSource], Tensor]:
        """A dataset's transform, to the input of the detector's first encoder."""
        return partial(_load_tensor, self.detector.extractor)

    def predict(self, x: Tensor) -> Tensor:
        """Return the (b,) OOD scores of the (b, 3, height, width) batch `x`, on its device."""
        if x.ndim != 4 or x.shape[1] not in (1, 3):
            raise PnpsError(f"x has the shape {tuple(x.shape)}. Pass (batch, 3, height, width).")
        pixels = self._convert_to_uint8(x.detach().cpu()).expand(-1, 3, -1, -1).permute(0, 2, 3, 1)
        results = self.detector.predict(map(Image.fromarray, pixels.numpy()))
        if errors := [result.error for result in results if result.error]:
            raise PnpsError(f"An image in x cannot be scored: {errors[0]}.")
        return torch.tensor([result.ood_score for result in results], device=x.device)

    def _convert_to_uint8(self, x: Tensor) -> Tensor:
        if x.dtype == torch.uint8:
            return x
        if self.mean is None or self.std is None or not x.is_floating_point():
            raise PnpsError(
                f"The range of a {x.dtype} batch is ambiguous. Use this adapter's transform, or "
                "pass floats with the mean and std that normalised them (0 and 1 after ToTensor)."
            )
        mean, std = (torch.as_tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        pixels = x.float() * std + mean
        if not ((pixels - 0.5).abs() <= 0.5 + _MAX_OVERSHOOT).all():
            raise PnpsError(
                f"With mean={self.mean} and std={self.std}, pixels span {pixels.min():.2f} to "
                f"{pixels.max():.2f}, expected 0 to 1. Pass those of the dataset's transform."
            )
        return (255 * pixels.clamp(0, 1)).round().to(torch.uint8)


def _load_tensor(extractor: FeatureExtractor, source: ImageSource) -> Tensor:
    pixels = extractor.load_pixels(source, next(iter(extractor.encoders)))
    return torch.from_numpy(pixels).permute(2, 0, 1)
