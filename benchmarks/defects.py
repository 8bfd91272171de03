"""Compare defect detection with anomalib's PatchCore and AnomalyDINO, by processor time.

python benchmarks/defects.py TASK [--peers] [--stride N]

TASK has train/, test/ (good parts), ood/ (defective parts) and masks/. --peers needs anomalib.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from pnps import Detector
from pnps.detector.masks import match_masks
from pnps.images import find_images
from pnps.metrics import compute_detection_metrics
from pnps.metrics.segmentation import compute_pixel_metrics

GRID_SIZE = (56, 56)


def fit_pnps(paths):
    """Return a function from paths to (score, map, flag) triples."""
    detector = Detector.fit(paths, detect_defects=True)
    return lambda images: [
        (result.ood_score, result.anomaly_map, result.unknown)
        for result in detector.stream(images, return_anomaly_maps=True)
    ]


@torch.no_grad()
def fit_anomalib(module, paths):
    """Fit an anomalib model as its training loop does, without the loop's overhead."""
    from torchvision.transforms.functional import to_tensor

    def run_model(path):
        pixels = to_tensor(Image.open(path).convert("RGB"))[None]
        return module.model(module.pre_processor.transform(pixels))

    module.model.train()
    for path in paths:
        run_model(path)
    module.fit()
    module.model.eval()
    return lambda images: [
        (output.pred_score.item(), output.anomaly_map[0, 0].numpy(), np.nan)
        for output in map(torch.no_grad(run_model), images)
    ]


def resize_to_grid(image):
    return np.asarray(image.resize(GRID_SIZE, Image.Resampling.BOX))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("task", type=Path)
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--stride", type=int, default=1, help="use every Nth image")
    parser.add_argument("--training-images", type=int, help="use this many, evenly spaced")
    arguments = parser.parse_args()
    train, good, defective = (
        list(find_images([arguments.task / name]))[:: arguments.stride]
        for name in ("train", "test", "ood")
    )
    count = arguments.training_images or len(train)
    train = train[:: len(train) // count][:count]
    masks = [np.zeros(GRID_SIZE, bool)] * len(good) + [
        resize_to_grid(Image.open(path).convert("L")) > 127
        for path in match_masks(defective, arguments.task / "masks")
    ]
    methods = {"pnps": fit_pnps}
    if arguments.peers:
        from anomalib.models import AnomalyDINO, Patchcore

        methods["AnomalyDINO"] = partial(fit_anomalib, AnomalyDINO())
        methods["PatchCore"] = partial(fit_anomalib, Patchcore("resnet50"))
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as os.environ["PNPS_CACHE"]:
        # The first use of the encoder imports and quantises it, which no later fit repeats.
        fit_pnps([Image.open(path).rotate(90, expand=True) for path in train[:2]])
        for name, fit_method in methods.items():
            start = time.process_time()
            score_images = fit_method(train)
            fitted = time.process_time()
            scores, maps, flags = zip(*score_images(good + defective), strict=True)
            milliseconds = 1000 * (time.process_time() - fitted) / len(scores)
            image = compute_detection_metrics(scores[: len(good)], scores[len(good) :])
            grids = np.stack([resize_to_grid(Image.fromarray(values)) for values in maps])
            pixel = compute_pixel_metrics(zip(grids / grids.max(), masks, strict=True))
            print(
                f"{name}: AUROC {image.auroc:.1f}, FPR95 {image.fpr95:.1f}, "
                f"caught {np.mean(flags[len(good) :]):.1%}, "
                f"false alarms {np.mean(flags[: len(good)]):.1%}, "
                f"pixel AUROC {pixel.pixel_auroc:.1f}, AUPRO {pixel.aupro:.1f}, "
                f"fit {fitted - start:.1f} s, score {milliseconds:.0f} ms an image",
                flush=True,
            )


if __name__ == "__main__":
    main()
