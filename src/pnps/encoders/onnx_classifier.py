"""A classifier of the user's own class, saved as an ONNX model."""

import logging
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pnps.encoders.cache import compute_digest
from pnps.encoders.engines import Engine
from pnps.encoders.module_encoder import ModuleEncoder
from pnps.errors import require_extra
from pnps.features import ComponentState, Encoder
from pnps.onnx_predictor import create_session

ONNX_OPSET = 20
_PURPOSE = "A classifier that is not a timm or transformers model"
_PLACEHOLDER_DOMAIN = "pnps"


class _SessionModule(nn.Module):
    """Runs an ONNX model on the CPU, on the calling thread."""

    def __init__(self, model_bytes: bytes) -> None:
        super().__init__()
        self.session = create_session(model_bytes, _PURPOSE)

    def forward(self, pixels: Tensor, feature_names: Collection[str]) -> dict[str, Tensor]:
        arrays = self.session.run(list(feature_names), {"pixels": pixels.cpu().numpy()})
        tensors = (torch.from_numpy(array).to(pixels.device) for array in arrays)
        return dict(zip(feature_names, tensors, strict=True))


class _PlaceholderModule(nn.Module):
    """Traces to one node, which `link_onnx_classifiers` replaces."""

    def __init__(self, operator_name: str, widths: Mapping[str, int]) -> None:
        super().__init__()
        self.operator_name, self.widths = operator_name, widths

    def forward(self, pixels: Tensor, feature_names: Collection[str] = ()) -> dict[str, Tensor]:
        outputs = torch.onnx.ops.symbolic_multi_out(
            f"{_PLACEHOLDER_DOMAIN}::{self.operator_name}",
            (pixels,),
            dtypes=[torch.float32] * len(self.widths),
            shapes=[(pixels.shape[0], width) for width in self.widths.values()],
            version=1,
        )
        return dict(zip(self.widths, outputs, strict=True))


class OnnxClassifier(ModuleEncoder):
    """Its state holds an ONNX model from uint8 `pixels` to `embedding` and `logits`."""

    @classmethod
    @torch.no_grad()
    def from_module(
        cls, module: nn.Module, config: Mapping[str, Any], pixels: Tensor
    ) -> OnnxClassifier:
        """Trace `module` on at least two rows of `pixels`."""
        require_extra("export", _PURPOSE, "onnxruntime", "onnx", "onnxscript")
        widths = [output.shape[1] for output in module(pixels[:2]).values()]
        shapes = [{0: torch.export.Dim.DYNAMIC}]
        model = trace_module(module, (pixels[:2],), ["pixels"], config["feature_names"], shapes)
        data = torch.frombuffer(bytearray(model.SerializeToString()), dtype=torch.uint8)
        return cls(
            ComponentState("onnx_classifier", 1, {**config, "widths": widths}, {"onnx": data})
        )

    @cached_property
    def operator_name(self) -> str:
        """The name of this classifier's placeholder node."""
        return f"Classifier_{compute_digest(self.get_model_bytes()).hex()}"

    def get_model_bytes(self) -> bytes:
        """Return the serialised ONNX model."""
        return self._state.tensors["onnx"].numpy().tobytes()

    def build_module(self, engine: Engine = "float32") -> nn.Module:
        """Return a module that runs the model in ONNX Runtime."""
        return _SessionModule(self.get_model_bytes())

    def build_export_module(self, precision: Literal["auto", "float32"] = "auto") -> nn.Module:
        """Return a module whose traced graph must be passed to `link_onnx_classifiers`."""
        widths = dict(zip(self.feature_names, self.config["widths"], strict=True))
        return _PlaceholderModule(self.operator_name, widths).eval()


def trace_module(
    module: nn.Module,
    inputs: tuple[Tensor, ...],
    input_names: Sequence[str],
    output_names: Sequence[str],
    dynamic_shapes: Any = None,
) -> Any:
    """Return `module` as an `onnx.ModelProto` of `ONNX_OPSET` that holds no local path."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)  # The exporter logs its own internals.
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                inputs,
                input_names=input_names,
                output_names=output_names,
                dynamic_shapes=dynamic_shapes,
                opset_version=ONNX_OPSET,
                verbose=False,
            )
    finally:
        logging.disable(previous_level)
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # Stack traces hold the user's paths.
    return program.model_proto


def link_onnx_classifiers(model: Any, encoders: Iterable[Encoder]) -> None:
    """Replace each placeholder node in the main graph of `model` with its classifier's graph.

    `model` is an `onnx.ModelProto` of `ONNX_OPSET`. Encoders of other classes are ignored.
    """
    import onnx

    classifiers = {
        item.operator_name: item for item in encoders if isinstance(item, OnnxClassifier)
    }
    nodes = []
    for index, node in enumerate(model.graph.node):
        if node.domain != _PLACEHOLDER_DOMAIN:
            nodes.append(node)
            continue
        graph = onnx.load_from_string(classifiers[node.op_type].get_model_bytes()).graph
        graph = onnx.compose.add_prefix_graph(graph, f"classifier_{index}/", inplace=True)
        nodes += [onnx.helper.make_node("Identity", node.input, [graph.input[0].name]), *graph.node]
        for source, target in zip(graph.output, node.output, strict=False):
            nodes += [onnx.helper.make_node("Identity", [source.name], [target])] if target else []
        model.graph.initializer.extend(graph.initializer)
    opsets = [opset for opset in model.opset_import if opset.domain != _PLACEHOLDER_DOMAIN]
    for repeated_field, values in ((model.graph.node, nodes), (model.opset_import, opsets)):
        del repeated_field[:]
        repeated_field.extend(values)
