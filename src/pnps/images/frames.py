"""Warn about files of which only the first frame is decoded."""

import io
import logging
import time
from contextlib import suppress

from pnps.images.formats import identify_format, open_image
from pnps.images.tiff import count_tiff_frames

_MAX_WARNINGS, _RESET_SECONDS = 5, 60
_indices: dict[str, int] = {}  # The multi-frame files of the current run, numbered from 1.
_last_time = 0.0


def count_frames(data: bytes) -> int:
    """Count frames from the headers. A JPEG's further images are gain maps or previews."""
    name = identify_format(stream := io.BytesIO(data))
    with suppress(Exception):  # Decoding reports a corrupt file.
        if name == "TIFF":
            return count_tiff_frames(stream)
        is_apng = name == "PNG" and data.find(b"acTL", 0, data.find(b"IDAT")) > 0
        is_animated_webp = name == "WebP" and data[12:16] == b"VP8X" and data[20] & 2
        if is_apng or is_animated_webp or name in ("GIF", "AVIF", "HEIC"):
            return getattr(open_image(data), "n_frames", 1)
    return 1


def warn_if_multiframe(path: str, data: bytes) -> bytes:
    """Return `data`, and log the first five multi-frame files, then the 10th, 100th and so on."""
    global _last_time
    if (frame_count := count_frames(data)) > 1:
        if time.monotonic() - _last_time > _RESET_SECONDS:
            _indices.clear()
        _last_time, index = time.monotonic(), _indices.setdefault(path, len(_indices) + 1)
        if index <= _MAX_WARNINGS or str(index).rstrip("0") == "1":
            total = f" ({index:,} such files so far, not all listed)" * (index >= _MAX_WARNINGS)
            message = "%s has %d frames, and only the first is used%s. Save each frame as a file."
            logging.getLogger(__name__).warning(message, path, frame_count, total)
    return data
