"""Tracing the detector into an ONNX graph, which is verified against PyTorch."""

import contextlib
import logging
import warnings
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from spwood_data.errors import SpwoodError
from spwood_data.geometry.boxes import compute_corners
from spwood_data.geometry.iou import compute_iou
from spwood_train.inference.onnx_network import create_session
from spwood_train.inference.torch_network import detect_candidates
from spwood_train.modeling.detector import Detector

_OUTPUT_NAMES = ["boxes", "scores"]
_DENSE_OUTPUT_NAMES = ["dense_boxes", "dense_scores"]  # removed once they are verified
# Batch, height and width. They differ, so a size that tracing took for a constant is noticed.
_TRACED_SHAPE, _VERIFIED_SHAPE = (2, 600, 700), (1, 310, 270)
_SCORE_TOLERANCE, _IOU_TOLERANCE = 1e-3, 1e-2
_COMPARED_BOX_COUNT = 100


class TracedGraph(NamedTuple):
    """A float32 ONNX model, and its agreement with PyTorch on a random image."""

    model: onnx.ModelProto
    score_error: float  # the maximum difference between ONNX Runtime's scores and PyTorch's
    min_iou: float  # between their boxes, at the highest-scoring locations


class _TracedNetwork(nn.Module):
    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        boxes, scores, predictions = detect_candidates(self.model, pixels)
        return boxes, scores, predictions.boxes, predictions.scores


def trace_detector(model: Detector, size: int | None = None) -> TracedGraph:
    """Export `detect_candidates` of a model on the CPU, and turn its mixed precision off.

    Args:
        model: The detector, in eval mode.
        size: The side of a square input in pixels. By default the graph takes any size.

    Raises:
        SpwoodError: The model cannot be exported, or ONNX Runtime disagrees with PyTorch.
    """
    model.mixed_precision = False
    network, rng = _TracedNetwork(model).eval(), np.random.default_rng(0)

    def create_pixels(batch_size: int, height: int, width: int) -> Tensor:
        height, width = size or height, size or width
        shape = batch_size, height // 8 + 1, width // 8 + 1, model.in_channels
        blocks = rng.integers(256, size=shape, dtype=np.uint8)
        return torch.tensor(blocks.repeat(8, 1).repeat(8, 2)[:, :height, :width])

    try:
        graph = _export_network(network, create_pixels(*_TRACED_SHAPE), is_size_fixed=bool(size))
    except torch.onnx.OnnxExporterError as error:
        advice = "" if size else " It may need a fixed input: pass `size`."
        raise SpwoodError(
            f"torch cannot export model.backbone={model.config.backbone} to ONNX.{advice}"
        ) from error
    agreement = _verify_outputs(graph, network, create_pixels(*_VERIFIED_SHAPE))
    del graph.graph.output[len(_OUTPUT_NAMES) :]
    return TracedGraph(graph, *agreement)


def _export_network(network: nn.Module, pixels: Tensor, is_size_fixed: bool) -> onnx.ModelProto:
    axes = {0: "batch"} if is_size_fixed else {0: "batch", 1: "height", 2: "width"}
    # The exporter's warnings and log messages are about torch's internals.
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        logger = logging.getLogger("torch.onnx")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        program = torch.onnx.export(
            network,
            (pixels,),
            input_names=["pixels"],
            output_names=_OUTPUT_NAMES + _DENSE_OUTPUT_NAMES,
            dynamic_shapes=(axes,),
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    graph = program.model_proto
    if not is_size_fixed:
        del graph.graph.value_info[
            :
        ]  # the shapes in it are formulas of up to a thousand characters
        for output in graph.graph.output[: len(_OUTPUT_NAMES)]:
            output.type.tensor_type.shape.dim[1].dim_param = "locations"
    return graph


def _verify_outputs(
    graph: onnx.ModelProto, network: nn.Module, pixels: Tensor
) -> tuple[float, float]:
    """Return ONNX Runtime's score error and minimum box IoU, or raise if out of tolerance."""
    with torch.no_grad():
        expected_boxes, expected_scores = (output[0].numpy() for output in network(pixels)[-2:])
    try:
        session = create_session(graph.SerializeToString())
        outputs: Any = session.run(_DENSE_OUTPUT_NAMES, {"pixels": pixels.numpy()})
    except Exception as error:  # ONNX Runtime's exception types have no other common base
        raise SpwoodError(
            "ONNX Runtime cannot run the exported graph. The backbone may need a fixed input: "
            "pass `size`."
        ) from error
    (boxes,), (scores,) = outputs
    top_indices = np.argsort(-expected_scores.max(1))[:_COMPARED_BOX_COUNT]
    corners = [compute_corners(rows[top_indices].astype(float)) for rows in (expected_boxes, boxes)]
    min_iou = float(compute_iou(corners[0], corners[1]).min())
    score_error = float(np.abs(scores - expected_scores).max())
    if not (score_error <= _SCORE_TOLERANCE and min_iou >= 1 - _IOU_TOLERANCE):
        raise SpwoodError(
            f"ONNX Runtime disagrees with PyTorch (score error {score_error:.2g}, minimum box IoU "
            f"{min_iou:.3f}), so nothing was written. Upgrade onnxscript and onnxruntime."
        )
    return score_error, min_iou
