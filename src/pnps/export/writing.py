"""Trace a detector, and write it with the metadata that its reader needs."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import torch

from pnps.detector import Detector
from pnps.encoders.onnx_classifier import OnnxClassifier, link_onnx_classifiers, trace_module
from pnps.errors import PnpsError, require_extra
from pnps.export.module import DetectorModule
from pnps.images.pixels import compute_decode_size
from pnps.onnx_predictor import EXPORT_VERSION
from pnps.storage import write_atomically

# A protobuf message holds 2 GiB, of which the nodes and the metadata need a little.
MAX_WEIGHT_BYTES = 2_100_000_000


def export(
    detector: Detector,
    path: str | os.PathLike[str],
    *,
    false_alarm_rate: float | None = None,
    precision: Literal["auto", "float32"] = "auto",
) -> None:
    """Write `detector` atomically as one ONNX file, from resized pixels to results.

    Args:
        detector: The detector to export.
        path: The file to write.
        false_alarm_rate: A rate in place of the detector's own.
        precision: "auto" is int8 for a vision transformer that was not fitted in float32.

    Raises:
        PnpsError: An argument is invalid, `path` is not writable, or the weights exceed 2 GB.
    """
    require_extra("export", "Exporting", "onnx", "onnxscript")
    if precision not in ("auto", "float32"):
        raise PnpsError(f"precision={precision!r} is invalid. Pass 'auto' or 'float32'.")
    if Path(path).is_dir():
        raise PnpsError(f"{path} is a directory. Give a file name, such as detector.onnx.")
    rate = detector.get_false_alarm_rate(false_alarm_rate)
    try:
        with write_atomically(Path(path)) as temporary_path:
            temporary_path.write_bytes(_build_model(detector, precision, rate).SerializeToString())
    except OSError as error:
        raise PnpsError(f"{path} cannot be written ({error.strerror}). Choose another.") from None


@torch.no_grad()
def _build_model(detector: Detector, precision: Literal["auto", "float32"], rate: float) -> Any:
    from onnx.helper import set_model_props

    from pnps.export.graph import wrap_in_scan

    module = DetectorModule(detector, precision, rate).eval()
    encoders = list(detector.extractor.encoders.values())
    byte_count = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
    byte_count += sum(len(x.get_model_bytes()) for x in encoders if isinstance(x, OnnxClassifier))
    if byte_count > MAX_WEIGHT_BYTES:
        raise PnpsError(
            f"The detector has {byte_count:,} bytes of weights, and an ONNX file holds at most "
            "2 GB. Fit it with a smaller backbone."
        )
    sizes = [preprocessing["size"] for preprocessing in module.inputs.values()]
    images = tuple(torch.zeros(size, size, 3, dtype=torch.uint8) for size in sizes)
    output_names = list(module(*images))
    term_names = list(detector.scorer.compute_contributions(module.encode_images(*images)))
    input_names = [f"one_{name}" for name in module.inputs]
    body = trace_module(module, images, input_names, [f"one_{name}" for name in output_names])
    link_onnx_classifiers(body, encoders)
    is_int8 = any(node.op_type == "MatMulInteger" for node in body.graph.node)
    layout = {"colour": "RGB", "layout": "NHWC", "dtype": "uint8"}
    metadata = {
        "export_version": EXPORT_VERSION,
        "detector_id": detector.detector_id,
        "classes": detector.classes,
        "preprocessing": {**module.inputs["image"], **layout},
        "inputs": module.inputs,
        "decode_size": compute_decode_size(encoder.get_preprocessing() for encoder in encoders),
        "pixel_ranges": asdict(detector.pixel_ranges),
        "false_alarm_rate": rate,
        "threshold": detector.threshold(rate),
        "guaranteed": detector.guarantees(rate),
        "calibrator": detector.calibrator.to_json(),
        "contributions": term_names,
        "method": detector.settings.method,
        "precision": "int8" if is_int8 else "float32",
        # The backbone's name is left out, because it may be a local path.
        "backbone_revision": encoders[0].get_state().config.get("checkpoint", {}).get("revision"),
    }
    model = wrap_in_scan(body, module.inputs, output_names)
    set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model
