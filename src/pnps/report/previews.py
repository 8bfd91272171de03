"""The thumbnails, reasons and nearest training images that a report embeds."""

import base64
import hashlib
import io
from collections.abc import Mapping
from typing import Any

from torch.nn.functional import normalize

from pnps.detector import Detector
from pnps.discovery.discovery import extract_features
from pnps.encoders import map_in_order
from pnps.escaping import escape_surrogates
from pnps.images import UnreadableImageError, decode_image, read_bytes
from pnps.progress import track_progress
from pnps.results import render_overlay

_THUMBNAIL_SIDE, _NEIGHBOUR_SIDE, _NEIGHBOUR_COUNT = 256, 112, 3


def build_previews(
    detector: Detector, paths: Mapping[int, str], rate: float, max_bytes: int
) -> dict[str, Any]:
    """Return previews of the readable `paths` by their keys, in order, within `max_bytes`."""
    # This caches the features, so that the reasons need no second pass through the encoders.
    keys, features = extract_features(detector, paths, list(paths))
    training, name = detector.get_images(), next(iter(features))
    neighbours: list[list[int]] = [[] for _ in keys]
    if keys and len(training):
        similarities = features[name] @ normalize(training.features[name]).T
        neighbours = similarities.topk(min(_NEIGHBOUR_COUNT, len(training))).indices.tolist()

    def encode_thumbnail(path: Any, side: int, anomaly_map: Any, content_hash: str = "") -> str:
        try:
            content = read_bytes(path)
            if content_hash not in ("", hashlib.sha256(content).hexdigest()):
                return ""  # Another image has replaced the training image.
            image = decode_image(content, size=side, ranges=detector.pixel_ranges)
        except UnreadableImageError:
            return ""
        image.thumbnail((side, side))
        image = image if anomaly_map is None else render_overlay(image, anomaly_map)
        image.save(file := io.BytesIO(), "WebP", quality=70, method=2)
        return "data:image/webp;base64," + base64.b64encode(file.getvalue()).decode()

    results = detector.stream(
        [paths[key] for key in keys], rate, return_anomaly_maps=True, return_reasons=True
    )
    thumbnails = map_in_order(
        lambda x: (encode_thumbnail(x.path, _THUMBNAIL_SIDE, x.anomaly_map), x.reason or ""),
        results,
    )
    previews, training_previews, hashes = {}, dict[int, Any](), training.content_hashes
    items = track_progress(thumbnails, "Making thumbnails", len(keys))
    for (url, reason), key, rows in zip(items, keys, neighbours, strict=True):
        added = {
            row: {
                "url": encode_thumbnail(training.paths[row], _NEIGHBOUR_SIDE, None, hashes[row]),
                "path": escape_surrogates(training.get_name(row)),
                "label": escape_surrogates(detector.classes[training.labels[row]]),
            }
            for row in rows
            if row not in training_previews
        }
        preview = {"url": url, "reason": escape_surrogates(reason), "neighbours": rows}
        if url and (size := len(ascii([preview, added]))) <= max_bytes:
            previews[key], max_bytes = preview, max_bytes - size
            training_previews |= added
    return {"previews": previews, "training_previews": training_previews}
