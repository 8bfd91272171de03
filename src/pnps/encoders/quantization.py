"""Replace the linear layers of any vision transformer's blocks with `Int8Linear`.

One traced forward pass shows which layer norms, GELUs and scales can be fused with a linear layer,
and which inputs can be overwritten. No knowledge of the model's family is needed.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pnps.encoders.int8 import Int8Linear, quantize_linear


class _DataflowTrace(TorchFunctionMode):
    """Records the functions that read each tensor, and each module's input and output."""

    def __init__(self) -> None:
        super().__init__()
        self.consumers: dict[Tensor, list[Any]] = defaultdict(list)
        self.calls: dict[nn.Module, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        versions = {x: x._version for x in _list_tensors([args, kwargs])}
        output = func(*args, **(kwargs or {}))
        for x, version in versions.items() if _list_tensors(output) else ():
            if output is not x or x._version != version:  # Dropout, for one, returns its input.
                self.consumers[x].append(func)
        return output

    def record_call(self, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if inputs and isinstance(inputs[0], Tensor):
            self.calls[module].append((inputs[0], output))


class _JointLinearPart(nn.Module):
    """One of several layers with the same input, such as q, k and v, computed as one product."""

    def __init__(self, joint_layer: nn.Module, columns: slice) -> None:
        super().__init__()
        self.joint_layer, self.columns = joint_layer, columns

    def forward(self, x: Tensor) -> Tensor:
        # The product is stored on the input, because threads share the module.
        if "joint_output" not in vars(x):
            vars(x)["joint_output"] = self.joint_layer(x)
        return vars(x)["joint_output"][..., self.columns]


def list_linear_layers(blocks: Sequence[nn.Module]) -> dict[str, nn.Linear]:
    """Return the linear layers by "int8.INDEX", because libraries rename them between versions."""
    layers = (layer for block in blocks for layer in block.modules() if type(layer) is nn.Linear)
    return {f"int8.{index}": layer for index, layer in enumerate(layers)}


@torch.no_grad()
def quantize_blocks(
    blocks: Sequence[nn.Module],
    statistics: Mapping[str, Tensor],
    run_model: Callable[[], object],
    layer_class: type[Int8Linear],
) -> None:
    """Quantise, in place, the layers of `list_linear_layers` that `statistics` describes."""
    container, trace = nn.ModuleList(blocks), _DataflowTrace()
    leaves = {module: name for name, module in container.named_modules() if not module._modules}
    with ExitStack() as hooks, trace:
        for module in leaves:
            hooks.enter_context(module.register_forward_hook(trace.record_call))
        run_model()
    calls = {module: records[0] for module, records in trace.calls.items() if len(records) == 1}
    norms = {y: module for module, (_, y) in calls.items() if isinstance(module, nn.LayerNorm)}
    readers: dict[Tensor, list[nn.Linear]] = defaultdict(list)
    input_statistics: dict[Tensor, Tensor] = {}
    for key, layer in list_linear_layers(blocks).items():
        if key in statistics and layer in calls:
            readers[calls[layer][0]].append(layer)
            input_statistics[calls[layer][0]] = statistics[key]
    followers = {x: module for module, (x, _) in calls.items() if len(trace.consumers[x]) == 1}
    for x, layers in readers.items():
        norm, is_exclusive = norms.get(x), len(trace.consumers[x]) == len(layers)
        weight = torch.cat([layer.weight for layer in layers])
        biases = (
            torch.zeros(len(item.weight)) if item.bias is None else item.bias for item in layers
        )
        bias, gelu = torch.cat(list(biases)), None
        if len(layers) == 1 and (follower := followers.get(calls[layers[0]][1])):
            gelu = _identify_gelu(*calls[follower]) if norm else None
            if (scale := _identify_scale(follower, *calls[follower])) is not None:
                weight, bias = weight * scale[:, None], bias * scale
            if gelu or scale is not None:
                container.set_submodule(leaves[follower], nn.Identity())
        tensors = quantize_linear(weight, bias, input_statistics[x], is_static=norm is not None)
        if norm and is_exclusive and norm.bias is not None:
            norm.weight.div_(tensors["unit"])
            norm.bias.sub_(tensors.pop("mean")).div_(tensors.pop("unit"))
        joint_layer, start = layer_class(tensors, is_exclusive, gelu), 0
        for layer in layers:
            part = _JointLinearPart(joint_layer, slice(start, start := start + layer.out_features))
            container.set_submodule(leaves[layer], part if len(layers) > 1 else joint_layer)


def _identify_gelu(x: Tensor, y: Tensor) -> str | None:
    """Return the approximation with which GELU maps `x` to `y`, if there is one."""
    modes = ("none", "tanh")
    return next((m for m in modes if torch.equal(y, functional.gelu(x, approximate=m))), None)


def _identify_scale(module: nn.Module, x: Tensor, y: Tensor) -> Tensor | None:
    """Return the parameter by which `module` multiplies the channels of `x`, as LayerScale does."""
    vectors = (item for item in module.parameters() if item.shape == x.shape[-1:])
    return next((vector for vector in vectors if torch.equal(y, x * vector)), None)


def _list_tensors(value: Any) -> list[Tensor]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in _list_tensors(item)]
    return [value] if isinstance(value, Tensor) else []
