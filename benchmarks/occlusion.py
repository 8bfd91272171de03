"""Measure how much masking a heatmap's highest patches raises the OOD score.

python benchmarks/occlusion.py DETECTOR TASK/test

One control masks random patches. The other masks the same shape at a random offset, because a
connected region may matter more than scattered patches.
"""

import argparse

import numpy as np

from pnps import Detector
from pnps.explain import Explainer
from pnps.images import find_images


def mask_patches(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Paint the patches of a (grid, grid) mask in the image's mean colour."""
    patch_size = len(pixels) // len(mask)
    masked = pixels.copy()
    masked[np.nonzero(mask.repeat(patch_size, 0).repeat(patch_size, 1))] = pixels.mean((0, 1))
    return masked


def select_top_patches(
    heatmap: np.ndarray, fraction: float, generator: np.random.Generator
) -> np.ndarray:
    order = np.lexsort((generator.random(heatmap.size), -heatmap.ravel()))
    return np.isin(np.arange(heatmap.size), order[: round(fraction * heatmap.size)]).reshape(
        heatmap.shape
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("detector")
    parser.add_argument("image_directory", help="known images that the detector did not learn from")
    parser.add_argument("--images", type=int, default=40)
    parser.add_argument("--fraction", type=float, default=0.2, help="of the patches to mask")
    parser.add_argument("--draws", type=int, default=2, help="of each control, for each image")
    arguments = parser.parse_args()
    detector, generator = Detector.load(arguments.detector), np.random.default_rng(0)
    explainer, paths = Explainer(detector), list(find_images([arguments.image_directory]))

    rises: list[dict[str, np.ndarray]] = []
    for path in generator.permutation(paths)[: arguments.images].tolist():
        explanation, pixels = explainer(path), detector.extractor.load_pixels(path, "backbone")
        maps = {"all": explanation.maps["positive"]} | explanation.maps
        masks = {
            name: [select_top_patches(heatmap, arguments.fraction, generator)]
            for name, heatmap in maps.items()
        }
        shape, draws = masks["all"][0], range(arguments.draws)
        masks["random"] = [generator.permutation(shape.ravel()).reshape(shape.shape) for _ in draws]
        masks["shifted"] = [
            np.roll(shape, generator.integers(len(shape), size=2), (0, 1)) for _ in draws
        ]
        rise = {}
        for name, samples in masks.items():
            results = detector.predict([mask_patches(pixels, mask) for mask in samples])
            rise[name] = np.array([r.ood_score for r in results]) - explanation.result.ood_score
        rises.append(rise)

    print("masked    images  mean rise  mean |change|  above random   above shifted")
    for name in ("all", "positive", "negative", "random", "shifted"):
        if not (rows := [rise for rise in rises if name in rise]):
            continue
        own = np.array([row[name] for row in rows])
        line = f"{name:9} {len(rows):6} {own.mean():+10.2f} {abs(own).mean():14.2f}"
        for control in ("random", "shifted"):
            gains = own.mean(1) - [row[control].mean() for row in rows]
            line += f"  {gains.mean():+6.2f} ± {gains.std(ddof=1) / len(gains) ** 0.5:.2f}"
        print(line)


if __name__ == "__main__":
    main()
