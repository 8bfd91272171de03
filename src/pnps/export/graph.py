"""Turn the traced graph of one image into an ONNX model that takes any batch."""

from collections.abc import Mapping

import onnx
from onnx import helper

from pnps.images.pixels import Preprocessing

# Pillow's bicubic filter has the coefficient -0.5, and ignores pixels outside the image.
_OPTIONAL_INPUT_GRAPH = """
select_input () => () {{
    {name}_is_given = OptionalHasElement({name})
    {name}_pixels = If({name}_is_given) <
        then_branch = given () => (uint8[batch, {size}, {size}, 3] pixels) {{
            pixels = OptionalGetElement({name})
        }},
        else_branch = derived () => (uint8[batch, {size}, {size}, 3] pixels)
        <int64[2] axes = {{2, 3}}, int64[2] starts = {{{start}, {start}}}, float one = {{1}},
         int64[2] ends = {{{end}, {end}}}, int64[2] sides = {{{size}, {size}}}> {{
            channels_first = Transpose<perm = [0, 3, 1, 2]>(image)
            cropped = Slice(channels_first, starts, ends, axes)
            floats = Cast<to = 1>(cropped)
            leading_sizes = Shape<end = 2>(floats)
            sizes = Concat<axis = 0>(leading_sizes, sides)
            resized = Resize<mode = "{mode}", antialias = 1, cubic_coeff_a = -0.5,
                             exclude_outside = 1>(floats, , , sizes)
            integers = QuantizeLinear(resized, one)
            pixels = Transpose<perm = [0, 2, 3, 1]>(integers)
        }}
    >
}}
"""


def wrap_in_scan(
    model: onnx.ModelProto, inputs: Mapping[str, Preprocessing], output_names: list[str]
) -> onnx.ModelProto:
    """Return a model that applies the graph of `model` to each image of a batch.

    Kernels choose their summation order by shape, and int8 rounding would amplify the last bit.
    In a Scan, an image has the same shapes in any batch, and memory does not grow with the batch.
    An input that is smaller than `image` is optional.
    """
    body, nodes, sources = model.graph, [], list(inputs)
    graph_inputs = list(map(_add_batch_axis, body.input, inputs, strict=True))
    for index, (name, preprocessing) in enumerate(inputs.items()):
        if preprocessing["size"] < inputs["image"]["size"]:
            optional_type = helper.make_optional_type_proto(graph_inputs[index].type)
            graph_inputs[index] = helper.make_value_info(name, optional_type)
            nodes += _build_input_selector(name, preprocessing, inputs["image"]).node
            sources[index] = f"{name}_pixels"
    scan = helper.make_node("Scan", sources, output_names, body=body, num_scan_inputs=len(inputs))
    graph_outputs = list(map(_add_batch_axis, body.output, output_names, strict=True))
    return helper.make_model(
        helper.make_graph([*nodes, scan], "pnps", graph_inputs, graph_outputs),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
        producer_name="pnps",
    )


def _add_batch_axis(value: onnx.ValueInfoProto, name: str) -> onnx.ValueInfoProto:
    tensor_type = value.type.tensor_type
    shape = ["batch", *(axis.dim_value for axis in tensor_type.shape.dim)]
    return helper.make_tensor_value_info(name, tensor_type.elem_type, shape)


def _build_input_selector(
    name: str, target: Preprocessing, source: Preprocessing
) -> onnx.GraphProto:
    """Return a graph that yields the input `name` if it is given, or else resizes `image`."""
    # The side of the target's crop, in pixels of the source.
    source_side, target_side = (x.get("resize_size", x["size"]) for x in (source, target))
    side = source_side * target["size"] / target_side
    margin = max(0, round((source["size"] - side) / 2))
    mode = "linear" if target["resample"] == "bilinear" else "cubic"
    values = {"size": target["size"], "start": margin, "end": source["size"] - margin}
    return onnx.parser.parse_graph(_OPTIONAL_INPUT_GRAPH.format(name=name, mode=mode, **values))
