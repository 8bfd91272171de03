"""Metrics of anomaly maps against defect masks."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pnps.errors import PnpsError

_MAX_FALSE_POSITIVE_RATE = 0.3  # The limit of AUPRO in Bergmann et al. (2021).
_BIN_COUNT = 2**16


@dataclass(frozen=True)
class PixelMetrics:
    """Metrics over the pixels of good and defective images, in percent."""

    pixel_auroc: float
    aupro: float
    """The mean overlap with each connected defect, averaged over false-positive rates to 30%."""


def compute_pixel_metrics(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> PixelMetrics:
    """Return the metrics of (map, boolean mask) `pairs`. Histograms keep the memory constant."""
    from scipy.ndimage import label

    histograms = np.zeros((3, _BIN_COUNT))  # Good pixels, defect pixels, and regions.
    for anomaly_map, mask in pairs:
        bins = ((_BIN_COUNT - 1) / (1 + anomaly_map.clip(0))).astype(int)  # Highest values first.
        regions = label(mask, np.ones((3, 3)))[0][mask]
        histograms[0] += np.bincount(bins[~mask], minlength=_BIN_COUNT)
        histograms[1] += np.bincount(bins[mask], minlength=_BIN_COUNT)
        histograms[2] += np.bincount(bins[mask], 1 / np.bincount(regions)[regions], _BIN_COUNT)
    if not histograms.any(1).all():
        raise PnpsError("The masks mark no pixel, or all. Pass masks that are white at defects.")
    curves = np.pad(histograms.cumsum(1), ((0, 0), (1, 0))) / histograms.sum(1, keepdims=True)
    rates, recalls, overlaps = curves
    limit = _MAX_FALSE_POSITIVE_RATE
    overlaps = np.where(rates <= limit, overlaps, np.interp(limit, rates, overlaps))
    areas = np.trapezoid(recalls, rates), np.trapezoid(overlaps, rates.clip(max=limit)) / limit
    return PixelMetrics(*(100 * float(area) for area in areas))
