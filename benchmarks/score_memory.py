"""Sample the resident memory of `pnps score` over many small files, on Linux.

python benchmarks/score_memory.py DETECTOR [IMAGE_COUNT] [csv|jsonl|parquet]
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image


def main(detector, image_count="100000", suffix="parquet"):
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        (root / "images").mkdir()
        for index in range(int(image_count)):  # Each differs, so that none is a cache hit.
            Image.new("RGB", (8, 8), index).save(root / "images" / f"{index}.bmp")
        command = ["-m", "pnps", "score", detector, root / "images", "-o", root / f"out.{suffix}"]
        process = subprocess.Popen(
            [sys.executable, *command], env=os.environ | {"PNPS_CACHE": str(root / "cache")}
        )
        samples_mib = []
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            if match := re.search(r"VmRSS:\s*(\d+)", status):
                samples_mib.append(int(match[1]) / 1024)
            time.sleep(0.2)
    for index, samples in enumerate(np.array_split(samples_mib, 10), start=1):
        print(f"tenth {index} of the run: at most {max(samples, default=0):.0f} MiB")
    sys.exit(process.returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
