"""`export`: a run's teacher as an ONNX file that needs neither the run nor spwood."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spwood_data.errors import SpwoodError
from spwood_data.storage.output_file import check_output_file, write_output_file
from spwood_train.checkpoint.run_directory import WEIGHTS_FILE, Run
from spwood_train.checkpoint.tensor_io import read_tensor_metadata
from spwood_train.deployment.model_cache import load_or_export_network
from spwood_train.inference.model_loading import load_stored_int8_network, require_finished_run
from spwood_train.inference.onnx_network import require_onnx_packages
from spwood_train.inference.predictor import load_predictor
from spwood_train.inference.pyramid import LEVEL_FACTOR
from spwood_train.inference.score_thresholds import load_score_thresholds

# The protobuf encoding of the IR version and the producer, with which the file begins.
_SIGNATURE = "\x08\x0a\x12\x06spwood"
_MAX_SIZE = 4096


@dataclass(frozen=True)
class ExportResult:
    """The ONNX file, and the agreement of its float32 graph with PyTorch on a random image."""

    path: Path
    score_error: float  # the maximum difference between ONNX Runtime's scores and PyTorch's
    min_iou: float  # between their boxes, at the highest-scoring locations
    int8_agreement: float | None = None  # the fraction of float32's best boxes that int8 also gives


def export(
    run: Path | str,
    *,
    size: int | None = None,
    int8: bool | None = None,
    out: Path | str | None = None,
    force: bool = False,
) -> ExportResult:
    """Write the teacher as ONNX, by default to `<run's name>.onnx`.

    Args:
        size: The side of a fixed, square input in pixels. By default the model takes any size.
        int8: Whether to quantize the convolutions, with value ranges from the run's training
            images. By default, as the run predicts on a CPU; with `size`, float32.
        force: Replace an earlier, unedited export.
    """
    trained_run = Run.open(run)
    path = Path(out or f"{trained_run.folder.resolve().name}.onnx")
    check_output_file(path, _SIGNATURE, force)
    require_finished_run(trained_run)
    require_onnx_packages()
    from spwood_train.deployment.serialization import serialize_model

    stride = trained_run.config.model.strides[-1]
    if size is not None and (size % stride or not 2 * stride <= size <= _MAX_SIZE):
        raise SpwoodError(
            f"`size` must be a multiple of {stride}, from {2 * stride} to {_MAX_SIZE}, not {size}."
        )
    network = load_stored_int8_network(trained_run) if int8 is None and not size else None
    network = network or load_or_export_network(trained_run, int8=bool(int8), size=size)
    with write_output_file(path, _SIGNATURE, force) as temporary_path:
        temporary_path.write_bytes(serialize_model(network.content, _describe_run(trained_run)))
    checks = network.metadata
    return ExportResult(
        path, checks["score_error"], checks["min_iou"], checks.get("int8_agreement")
    )


def _describe_run(run: Run) -> dict[str, Any]:
    """Return the file's metadata: what is done around the network, and the run's settings."""
    predictor = load_predictor(run, "cpu")
    value_range, levels = predictor.value_range, range(predictor.config.pyramid_levels)
    return {
        "classes": predictor.classes,
        "round": predictor.is_round.tolist(),
        "score_thresholds": load_score_thresholds(run, predictor).tolist(),
        "scale": predictor.scale,
        "level_scales": [predictor.scale * LEVEL_FACTOR**level for level in levels],
        "pyramid_blur": predictor.config.pyramid_blur,
        # The values that become 0 and 255 if an image is not 8-bit; null for its own percentiles.
        "value_range": value_range if isinstance(value_range, tuple) else None,
        "bands": predictor.bands,  # numbered from 1; null for red, green and blue
        # Metres per pixel before `scale`; null if the run has no ground resolution.
        "resolution": None if predictor.resolution == "native" else predictor.resolution,
        "nms_iou": predictor.config.nms_iou,
        "voting": predictor.config.voting,
        "config": read_tensor_metadata(run.file_directory / WEIGHTS_FILE)["config"],
    }
