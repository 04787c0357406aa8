"""Static int8 quantization of the convolutions in an exported graph."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from spwood_train.deployment.stem_packing import pack_stem
from spwood_train.deployment.weight_rounding import compensate_rounding
from spwood_train.inference.onnx_network import create_session


class _TileReader(quantization.CalibrationDataReader):
    def __init__(self, tiles: Sequence[np.ndarray]) -> None:
        self.inputs = ({"pixels": tile[None]} for tile in tiles)

    def get_next(self) -> Any:  # the next input, or None at the end
        return next(self.inputs, None)


def quantize_graph(content: bytes, tiles: Sequence[np.ndarray]) -> onnx.ModelProto:
    """Return the model in which all but the last convolutions are int8, in QDQ format.

    Args:
        content: A serialized float32 graph from `trace_detector`.
        tiles: (H, W, C) bytes of a size that the graph takes, to set each activation's range.
    """
    with tempfile.TemporaryDirectory() as directory, _suppress_root_warnings():
        folded_path, path = Path(directory, "folded.onnx"), Path(directory, "int8.onnx")
        # Only constant weights are quantized by channel, so batch norms are folded into them first.
        create_session(
            content,
            graph_optimization_level=onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
            optimized_model_filepath=str(folded_path),
        )
        folded = onnx.load(folded_path)
        quantization.quantize_static(
            folded_path,
            path,
            _TileReader(tiles),
            op_types_to_quantize=["Conv", "Relu", "MaxPool"],
            nodes_to_exclude=_find_last_convolutions(folded.graph),
            per_channel=True,
            reduce_range=True,  # 7-bit weights, as 8 bits saturate on x86 without VNNI
            activation_type=quantization.QuantType.QUInt8,
        )
        quantized = onnx.load(path)
    compensate_rounding(quantized, folded, tiles)
    pack_stem(quantized.graph)
    del quantized.metadata_props[:]  # the quantizer's own
    del quantized.opset_import[:]  # ONNX Runtime lists its own domains, which no node uses
    quantized.opset_import.extend(onnx.load_from_string(content).opset_import)
    return quantized


def _find_last_convolutions(graph: onnx.GraphProto) -> list[str]:
    """Return the names of those that feed no other. Their outputs need more than 256 levels."""
    convolved, names = set[str](), []
    for node in reversed(graph.node):
        feeds_convolution = not convolved.isdisjoint(node.output)
        if node.op_type == "Conv" and not feeds_convolution:
            names.append(node.name)
        if node.op_type == "Conv" or feeds_convolution:
            convolved.update(node.input)
        elif node.op_type == "GridSample":  # the refiner's features, but not its boxes
            convolved.add(node.input[0])
    return names


@contextlib.contextmanager
def _suppress_root_warnings() -> Iterator[None]:
    """Drop the quantizer's advice, and keep it from installing a handler on the root logger."""
    root, handler = logging.getLogger(), logging.NullHandler()

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    root.addHandler(handler)
    root.addFilter(is_error)
    try:
        yield
    finally:
        root.removeFilter(is_error)
        root.removeHandler(handler)
