"""Make docs/figures/report.png: the report of a default detector on the `clothing` task.

    python scripts/readme_picture.py path/to/clothing

The photographs are from Alexey Grigorev's clothing data set (CC0). Needs the test extra, and
chromium on PATH.
"""

import argparse
import io
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin

from pnps import Detector
from pnps.report import ScoreReport
from pnps.storage import write_atomically

WIDTH, CLUSTER_COUNT, MAX_BYTES = 1100, 2, 400_000


def capture_screenshot(report: Path, chromium: str) -> Image.Image:
    """Return the page, down to the end of its first `CLUSTER_COUNT` clusters."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": WIDTH, "height": 1600})
        page.goto(report.as_uri())
        page.locator(".tile").first.wait_for()
        bounds = page.locator(".cluster").all()[:CLUSTER_COUNT][-1].bounding_box()
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": bounds["y"] + bounds["height"] + 13}
        return Image.open(io.BytesIO(page.screenshot(clip=clip))).convert("RGB")


def quantize_image(image: Image.Image) -> Image.Image:
    """Reduce `image` to 256 colours. Pillow's palettes would tint the page's flat colours."""
    pixels = np.asarray(image).reshape(-1, 3)
    colours, inverse, counts = np.unique(pixels, axis=0, return_inverse=True, return_counts=True)
    flat_colours = colours[np.argsort(-counts)[:16]]
    means = KMeans(240, random_state=0).fit(colours, sample_weight=counts.clip(max=50))
    palette = np.vstack([flat_colours, means.cluster_centers_.round()])
    indices = pairwise_distances_argmin(colours.astype(float), palette)[inverse]
    quantized = Image.frombytes("P", image.size, indices.astype(np.uint8).tobytes())
    quantized.putpalette(palette.astype(np.uint8).tobytes())
    return quantized


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", type=Path, help="the clothing task's directory")
    parser.add_argument("-o", type=Path, default=Path(__file__).parents[1] / "docs" / "report.png")
    options = parser.parse_args()
    chromium = shutil.which("chromium") or sys.exit("chromium is not on PATH.")
    detector = Detector.fit(options.task / "train", fine_tune=False)
    report = ScoreReport(detector)
    for result in detector.stream([options.task / "test", options.task / "ood"]):
        report.add(result)
    with tempfile.TemporaryDirectory() as directory:
        report.write(page := Path(directory) / "report.html")
        image = capture_screenshot(page, chromium)
    with write_atomically(options.o) as path:
        quantize_image(image).save(path, "PNG", optimize=True)
        if (size := path.stat().st_size) > MAX_BYTES:
            sys.exit(f"The image takes {size:,} bytes: lower CLUSTER_COUNT.")
    print(f"{options.o}: {size:,} bytes")


if __name__ == "__main__":
    main()
