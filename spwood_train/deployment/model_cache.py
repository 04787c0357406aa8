"""Exporting a run's teacher once, and choosing between that model and PyTorch for a job.

In float32 both give the same boxes, so that choice affects only the time. int8 changes the boxes,
so it is a default only where training stored it. The modules that export import torch and onnx,
so they are imported late.
"""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.geometry.spatial_index import find_best_overlaps
from spwood_data.storage.atomic_write import write_file_atomically
from spwood_data.storage.checksums import (
    IN_PROGRESS_ENTRY,
    compute_file_digest,
    finalize_checksums,
    update_checksums,
)
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Instances
from spwood_train.checkpoint.run_dataset import read_run_dataset
from spwood_train.checkpoint.run_directory import WEIGHTS_FILE, Run
from spwood_train.checkpoint.tensor_io import read_tensor_metadata
from spwood_train.deployment.calibration_tiles import sample_calibration_tiles
from spwood_train.inference import model_loading
from spwood_train.inference.onnx_network import (
    OnnxNetwork,
    has_onnx_packages,
    require_onnx_packages,
)
from spwood_train.inference.predictor import Predictor
from spwood_train.inference.sliding_window import Window
from spwood_train.inference.tta import TTA_TRANSFORMS, TtaTransform

if TYPE_CHECKING:
    from spwood_train.modeling.detector import Detector

_MIN_EXPORT_PIXELS = 40e6  # network pixels, on which ONNX Runtime saves the time of an export
_COMPARED_BOX_COUNT, _MATCHING_IOU = 100, 0.5
_MIN_INT8_AGREEMENT = 0.9
# The backbones and head norms for which int8 was measured to lose at most 0.5 AP50.
_INT8_ARCHITECTURES = {("resnet18", "batch")}


def prepare_predictor(
    run: Run,
    images: Dataset,
    device: str | None = None,
    transforms: Sequence[TtaTransform] = TTA_TRANSFORMS[:1],
    *,
    int8: bool | None = None,
) -> Predictor:
    """Load a finished run for detection in `images`, exporting it first if that saves time.

    Args:
        run: The run.
        images: Only their sizes are read.
        device: By default the best available, or with `int8` the CPU.
        transforms: The test-time augmentations.
        int8: Whether to use the quantized model. By default, on a CPU if the run stores one.
    """
    model_loading.require_finished_run(run)
    if int8:
        if device not in (None, "cpu"):
            raise SpwoodError(f"`int8=True` runs on the CPU, not on '{device}'. Omit `device`.")
        model: Detector | OnnxNetwork = load_or_export_network(run, int8=True)
    else:
        model = model_loading.load_model(run, device, allows_int8=int8 is None)
    predictor = replace(_build_predictor(run, model), transforms=transforms)
    is_torch_on_cpu = not isinstance(model, OnnxNetwork) and model.device.type == "cpu"
    if is_torch_on_cpu and _is_large_job(predictor, images):
        return replace(predictor, model=_cache_float_network(run) or model)
    return predictor


def store_cpu_model(run: Run) -> None:
    """Export a run that has just finished, so that prediction on a CPU never imports torch.

    It stores an int8 model if that is known to suit its architecture, and agrees with float32.
    """
    model, path = run.config.model, run.file_directory / model_loading.INT8_MODEL_FILE
    if not _cache_float_network(run) or (model.backbone, model.norm) not in _INT8_ARCHITECTURES:
        return
    with contextlib.suppress(SpwoodError, OSError):  # the run then predicts in float32
        network = None if path.exists() else _export_int8(run, None)
        if network and network.metadata["int8_agreement"] >= _MIN_INT8_AGREEMENT:
            update_checksums(path.parent, {path.name: IN_PROGRESS_ENTRY})
            _write_network(network, path)
            finalize_checksums(path.parent)


def _cache_float_network(run: Run) -> OnnxNetwork | None:
    """Return `load_or_export_network(run)`, or None if the model cannot be exported here."""
    try:
        return load_or_export_network(run) if has_onnx_packages() else None
    except SpwoodError:
        logging.getLogger("spwood").warning(
            f"{run.folder} cannot be exported for every image size, so a CPU predicts with "
            "PyTorch, which is slower."
        )
        return None


def load_or_export_network(run: Run, *, int8: bool = False, size: int | None = None) -> OnnxNetwork:
    """Return a finished run's ONNX model. Its metadata holds the fields of `ExportResult`.

    Args:
        run: The run. It caches the model, unless it is read-only or `size` is given.
        int8: Quantize the model, with value ranges from the run's training images.
        size: The side of a fixed, square input in pixels.
    """
    require_onnx_packages()
    network = model_loading.load_stored_int8_network(run) if int8 and not size else None
    network = network or (None if size else model_loading.load_cached_network(run, int8))
    if not network:
        network = _export_int8(run, size) if int8 else _export_float32(run, size)
        if not size:
            with contextlib.suppress(OSError):  # a failure to write only costs time
                _write_network(network, model_loading.get_cached_model_path(run, int8))
    if int8 and (agreement := network.metadata["int8_agreement"]) < _MIN_INT8_AGREEMENT:
        logging.getLogger("spwood").warning(
            f"In int8, {run.folder} gives only {agreement:.0%} of its top boxes on training "
            "tiles. Expect a loss of accuracy, or use float32."
        )
    return network


def _write_network(network: OnnxNetwork, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(network.content)


def _export_float32(run: Run, size: int | None) -> OnnxNetwork:
    from spwood_train.deployment.serialization import serialize_model
    from spwood_train.deployment.tracing import trace_detector

    graph, score_error, min_iou = trace_detector(model_loading.load_detector(run, "cpu"), size)
    return OnnxNetwork(serialize_model(graph, {"score_error": score_error, "min_iou": min_iou}))


def _export_int8(run: Run, size: int | None) -> OnnxNetwork:
    from spwood_train.deployment.quantization import quantize_graph
    from spwood_train.deployment.serialization import serialize_model

    try:
        dataset = read_run_dataset(run)
    except SpwoodError as error:
        raise SpwoodError(f"`int8=True` needs the run's training images. {error}") from None
    network = load_or_export_network(run, size=size)
    predictor = _build_predictor(run, network)
    tiles = sample_calibration_tiles(predictor, dataset, size)
    graph = quantize_graph(network.content, tiles[::2])  # the others measure the agreement
    checks = network.metadata
    quantized = replace(predictor, model=OnnxNetwork(serialize_model(graph, checks)))
    agreement = _measure_agreement(predictor, quantized, tiles[1::2] or tiles)
    digest = compute_file_digest(run.file_directory / WEIGHTS_FILE)
    return OnnxNetwork(serialize_model(graph, {"int8_agreement": agreement, "weights": digest}))


def _measure_agreement(first: Predictor, second: Predictor, tiles: Sequence[np.ndarray]) -> float:
    """Return the fraction of the top boxes of `first` that match a top box of `second`."""
    windows = [
        Window(index, np.array([[0, 0, *tile.shape[1::-1]]]), 0, tile, scale=1)
        for index, tile in enumerate(tiles)
    ]

    def detect_top_boxes(predictor: Predictor) -> tuple[np.ndarray, np.ndarray]:
        boxes: Instances = predictor.detect_windows(windows)
        boxes = boxes[np.argsort(-boxes.score)[:_COMPARED_BOX_COUNT]]
        return boxes.corners, boxes.compute_group_keys(len(predictor.classes))

    matches = find_best_overlaps(*detect_top_boxes(first), *detect_top_boxes(second), _MATCHING_IOU)
    return float(np.mean(matches[0] >= 0)) if len(matches[0]) else 1.0


def _build_predictor(run: Run, model: Detector | OnnxNetwork) -> Predictor:
    return Predictor.from_metadata(model, read_tensor_metadata(run.file_directory / WEIGHTS_FILE))


def _is_large_job(predictor: Predictor, images: Dataset) -> bool:
    """Return whether the images hold `_MIN_EXPORT_PIXELS`, reading few of their headers."""
    factor = sum((predictor.scale * transform.scale) ** 2 for transform in predictor.transforms)
    pixel_count = 0.0
    for index in range(len(images.names)):
        with contextlib.suppress(SpwoodError):  # an unreadable image is reported during detection
            width, height = images.require_image_size(index)
            pixel_count += width * height * factor
        if pixel_count >= _MIN_EXPORT_PIXELS:
            return True
    return False
