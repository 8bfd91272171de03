"""Measure a detector's anomaly maps against a directory of defect masks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pnps.errors import PnpsError
from pnps.images import UnreadableImageError, decode_image, find_images
from pnps.results import Predictor


def match_masks(paths: Sequence[str | None], mask_directory: Any) -> list[str]:
    """Return each image's mask, NAME or NAME_mask. The parent directory's name breaks ties."""
    masks_by_stem, masks = defaultdict(list), []
    for mask in find_images([mask_directory]):
        masks_by_stem[Path(mask).stem.removesuffix("_mask")].append(mask)
    for path in (Path(x or "an in-memory image") for x in paths):
        matches = masks_by_stem[path.stem]
        matches = [x for x in matches if Path(x).parent.name == path.parent.name] or matches
        if len(matches) != 1:
            raise PnpsError(
                f"mask_directory={mask_directory} has {len(matches)} masks for {path}, expected 1. "
                f"Name it {path.stem}.png or {path.stem}_mask.png."
            )
        masks += matches
    return masks


def pair_maps_with_masks(
    predictor: Predictor, images: Sequence[Any], masks: Sequence[str | None]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each readable image's map and boolean mask. A mask of None marks a good image."""
    for result, path in zip(predictor.stream(images, return_anomaly_maps=True), masks, strict=True):
        if (anomaly_map := result.anomaly_map) is None:
            continue
        try:
            mask = decode_image(path) if path else Image.new("RGB", (1, 1))
        except UnreadableImageError as error:
            raise PnpsError(f"The mask {path} is unreadable ({error}). Replace it.") from None
        values = np.asarray(mask.resize(anomaly_map.shape[::-1], Image.Resampling.NEAREST)).max(2)
        # A mask is either black and white, possibly with grey edges, or holds small class indices.
        yield anomaly_map, values > (127 if values.max() > 127 else 0)
