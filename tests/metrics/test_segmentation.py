import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from pnps import PnpsError
from pnps.metrics.segmentation import compute_pixel_metrics


def test_pixel_auroc_matches_scikit_learn():
    generator = np.random.default_rng(0)
    masks = generator.random((5, 20, 30)) < 0.1
    maps = generator.random(masks.shape) + 0.3 * masks
    expected = 100 * roc_auc_score(masks.ravel(), maps.ravel())
    actual = compute_pixel_metrics(zip(maps, masks, strict=True)).pixel_auroc
    assert actual == pytest.approx(expected, abs=0.01)


def test_aupro_weights_regions_equally_up_to_30_percent():
    """Of ten good pixels, none outranks the large region, and two outrank the small one."""
    anomaly_map = np.array([[3, 3, 3, 2, 2, 1, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5]])
    metrics = compute_pixel_metrics([(anomaly_map, np.isin(anomaly_map, [3, 1]))])
    assert metrics.aupro == pytest.approx(100 * (0.2 * 0.5 + 0.1 * 1) / 0.3)
    assert metrics.pixel_auroc == pytest.approx(100 * (3 * 1 + 0.8) / 4)


def test_empty_masks_raise():
    with pytest.raises(PnpsError, match="no pixel"):
        compute_pixel_metrics([(np.ones((2, 2)), np.zeros((2, 2), bool))])
