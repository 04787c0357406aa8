"""Loading a finished run's teacher: an ONNX model on a CPU, and otherwise PyTorch's.

torch and timm take seconds to import, so they are imported only if they are needed.
"""

import contextlib
import logging
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from spwood_data.errors import SpwoodError
from spwood_data.storage.checksums import EVALUATIONS_DIRECTORY, compute_file_digest
from spwood_train.checkpoint.evaluation_store import compute_key
from spwood_train.checkpoint.run_directory import STORED_CONFIG_DEFAULTS, WEIGHTS_FILE, Run
from spwood_train.config.loader import apply_overrides
from spwood_train.inference.onnx_network import OnnxNetwork, has_onnx_packages
from spwood_train.runtime.device import is_cpu_device

if TYPE_CHECKING:
    import torch

    from spwood_train.modeling.detector import Detector

INT8_MODEL_FILE = "int8.onnx"  # optional, in a run's directory


def load_model(
    run: Run, device: torch.device | str | None, *, allows_int8: bool = True
) -> Detector | OnnxNetwork:
    """Return the teacher of a finished run for `device`, by default the best available.

    A CPU takes the first that exists: the stored int8 model, the cached float32 one, or PyTorch's.
    """
    require_finished_run(run)
    if not is_cpu_device(device):
        return load_detector(run, device)
    network = load_stored_int8_network(run) if allows_int8 else None
    return network or load_cached_network(run) or load_detector(run, device)


def load_stored_int8_network(run: Run) -> OnnxNetwork | None:
    """Return the int8 model that training stored, or None if there is no usable one."""
    path = run.file_directory / INT8_MODEL_FILE
    if not (path.is_file() and has_onnx_packages()):
        return None
    with contextlib.suppress(SpwoodError):
        network = OnnxNetwork.from_file(path)
        if network.metadata.get("weights") == compute_file_digest(path.with_name(WEIGHTS_FILE)):
            return network
    logging.getLogger("spwood").warning(
        f"Ignoring {path}, which is damaged or does not match the run's weights. Delete it."
    )
    return None


def require_finished_run(run: Run) -> None:
    if not run.is_finished:
        raise SpwoodError(
            f"{run.folder} has not finished. Continue it: spwood train --resume --out {run.folder}"
        )


def get_cached_model_path(run: Run, int8: bool = False) -> Path:
    """Return where a run caches its ONNX model. The name changes with the weights."""
    key = compute_key(version("spwood"), compute_file_digest(run.file_directory / WEIGHTS_FILE))
    return (
        run.file_directory / EVALUATIONS_DIRECTORY / f"{'int8' if int8 else 'float32'}-{key}.onnx"
    )


def load_cached_network(run: Run, int8: bool = False) -> OnnxNetwork | None:
    """Return a run's cached ONNX model, or None if it is missing or cannot be loaded."""
    with contextlib.suppress(SpwoodError, OSError):
        return OnnxNetwork.from_file(get_cached_model_path(run, int8))
    return None


def load_detector(run: Run, device: torch.device | str | None) -> Detector:
    """Return the teacher of a finished run in PyTorch, in eval mode."""
    from spwood_train.modeling.detector import Detector
    from spwood_train.runtime.torch_device import prepare_device

    tensors, metadata = run.load_tensors(WEIGHTS_FILE)
    config = apply_overrides(STORED_CONFIG_DEFAULTS, metadata["config"])
    model = Detector(config.model, len(metadata["classes"]), config.data.channel_count)
    model.load_state_dict(tensors)
    model = model.to_device(prepare_device(device)).eval()
    model.mixed_precision = model.device.type != "cpu"  # a CPU gives ONNX Runtime's float32 boxes
    return model
