"""Rewriting ResNet's first int8 convolution so that it reads four pixels at a time.

ONNX Runtime's cost is mostly per kernel position, of which that layer has 49 with three channels
each. In a channels-last row, four pixels are one position with twelve channels, and two outputs
are one with twice the channels. Both reshapes are free, and the outputs do not change.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_KERNEL_SIZE, _STRIDE, _PADDING = 7, 2, 3
_PACKED_PIXELS, _PACKED_KERNEL_WIDTH = 4, 3
_PACKED_OUTPUTS = _PACKED_PIXELS // _STRIDE
_STEM_ATTRIBUTES = {"strides": [_STRIDE] * 2, "pads": [_PADDING] * 4, "dilations": [1, 1]}


def pack_stem(graph: onnx.GraphProto) -> None:
    """Rewrite the first convolution of a QDQ graph in place, if it is a 7 x 7 one of stride 2.

    The width of its input must be a multiple of four.
    """
    stored = {tensor.name: tensor for tensor in graph.initializer}
    producers = {name: node for node in graph.node for name in node.output}
    stem = next(node for node in graph.node if node.op_type == "Conv")
    attributes = {attribute.name: list(attribute.ints) for attribute in stem.attribute}
    if any(attributes.get(name) != value for name, value in _STEM_ATTRIBUTES.items()):
        return
    source, *constants = (producers[name] for name in stem.input)
    weights = stored[constants[0].input[0]]
    out_channels, in_channels, *kernel_shape = weights.dims
    if kernel_shape != [_KERNEL_SIZE] * 2:
        return

    for name in (name for node in constants for name in node.input):  # levels, scales and zeros
        values = numpy_helper.to_array(stored[name])
        values = pack_kernel(values) if values.ndim > 1 else np.tile(values, _PACKED_OUTPUTS)
        stored[name].CopyFrom(numpy_helper.from_array(values, name))
    del stem.attribute[:]
    stem.attribute.append(helper.make_attribute("strides", [_STRIDE, 1]))
    stem.attribute.append(helper.make_attribute("pads", [_PADDING, 1] * 2))
    del graph.value_info[:]

    # The reshapes lie outside the DequantizeLinear and the QuantizeLinear that fuse with the stem.
    sink = next(node for node in graph.node if stem.output[0] in node.input)
    pixels, source.input[0] = source.input[0], "stem_packed_input"
    features, sink.output[0] = sink.output[0], "stem_packed_output"
    index = list(graph.node).index(source)
    _insert_reshape(graph, index, pixels, source.input[0], _PACKED_PIXELS * in_channels)
    _insert_reshape(graph, list(graph.node).index(sink) + 1, sink.output[0], features, out_channels)


def pack_kernel(kernel: np.ndarray) -> np.ndarray:
    """Convert (M, C, 7, 7) weights to the (2 M, 4 C, 7, 3) weights for packed pixels."""
    width = _PACKED_KERNEL_WIDTH * _PACKED_PIXELS
    rows = np.zeros((_PACKED_OUTPUTS, *kernel.shape[:3], width), kernel.dtype)
    for index, row in enumerate(rows):
        start = _PACKED_PIXELS + _STRIDE * index - _PADDING
        row[..., start : start + _KERNEL_SIZE] = kernel
    groups = rows.reshape(-1, *kernel.shape[1:3], _PACKED_KERNEL_WIDTH, _PACKED_PIXELS)
    return np.moveaxis(groups, -1, 1).reshape(len(groups), -1, *groups.shape[2:4])


def _insert_reshape(
    graph: onnx.GraphProto, index: int, source: str, result: str, channel_count: int
) -> None:
    """Insert nodes that regroup the channels-last rows of (B, C, H, W) `source`."""
    shape, rows, regrouped = (f"{result}_{name}" for name in ("shape", "rows", "regrouped"))
    values = np.array([0, 0, -1, channel_count], np.int64)  # 0 keeps an axis
    graph.initializer.append(numpy_helper.from_array(values, shape))
    nodes = [
        helper.make_node("Transpose", [source], [rows], perm=[0, 2, 3, 1]),
        helper.make_node("Reshape", [rows, shape], [regrouped]),
        helper.make_node("Transpose", [regrouped], [result], perm=[0, 3, 1, 2]),
    ]
    for node in reversed(nodes):
        graph.node.insert(index, node)
