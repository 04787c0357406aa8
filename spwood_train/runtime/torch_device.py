"""torch's devices: their selection, mixed precision and memory."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Iterator

import torch

from spwood_data.errors import SpwoodError
from spwood_data.formatting import format_count
from spwood_train.config.schema import Config
from spwood_train.runtime import distributed


def prepare_device(name: torch.device | str | None = None) -> torch.device:
    """Return the named device, or else the best available one, and raise if it is unusable."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name) if name else accelerator or torch.device("cpu")
    except RuntimeError:
        raise SpwoodError(f"`device` must be cpu, cuda, cuda:N or mps, not '{name}'.") from None
    if device.type == "cpu":
        return device
    if (
        accelerator is None
        or device.type != accelerator.type
        or (device.index or 0) >= torch.accelerator.device_count()
    ):
        raise SpwoodError(f"This machine has no usable device '{name}'. Omit `device`.")
    if device.type == "cuda":
        _check_cuda_kernels(device)
    return device


def _check_cuda_kernels(device: torch.device) -> None:
    """Raise if the installed torch has no code that the GPU can run.

    A binary (`sm_80`) runs on its own major version from its minor version on, and PTX
    (`compute_80`) on anything later. ROCm builds list neither, and are not checked.
    """
    targets = re.findall(r"\b(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    major, minor = torch.cuda.get_device_capability(device)
    capability = 10 * major + minor
    # CUDA 13 renamed 10.1 to 11.0.
    aliases = (101, 110) if capability in (101, 110) else (capability,)
    if not targets or any(
        int(version) <= alias and (prefix == "compute" or int(version) // 10 == alias // 10)
        for prefix, version in targets
        for alias in aliases
    ):
        return
    is_newer = capability > max(int(version) for _, version in targets)
    raise SpwoodError(
        f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(device)} "
        f"(sm_{capability}), only for {', '.join(torch.cuda.get_arch_list())}. Install a torch "
        f"built for {'a newer' if is_newer else 'an older'} CUDA version "
        '(https://pytorch.org/get-started/locally/), or use `device="cpu"`.'
    )


@functools.cache
def select_compute_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if the hardware computes it faster than float32, else float32."""
    if device.type == "cuda":
        is_faster = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        flags = torch.cpu.get_capabilities() if device.type == "cpu" else {}
        # Only AMD has SSE4a. Without AMX, Intel's bfloat16 instructions are slower than float32.
        is_faster = bool(flags.get("amx_bf16") or (flags.get("avx512_bf16") and flags.get("sse4a")))
    return torch.bfloat16 if is_faster else torch.float32


def create_autocast(device: torch.device, enabled: bool = True) -> torch.autocast:
    """Return an autocast context. It affects layers only: box arithmetic stays in float32."""
    enabled = enabled and select_compute_dtype(device) == torch.bfloat16
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", torch.bfloat16, enabled)


def get_cuda_memory_bytes(device: torch.device) -> int:
    """Return the total memory of a CUDA device, or 0 for any other device."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def describe_device(device: torch.device) -> str:
    """Return the hardware and precision for display, such as "2 CPU threads, float32"."""
    name = device.type
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif device.type == "cpu":
        name = format_count(torch.get_num_threads(), "CPU thread")
    if (process_count := distributed.get_world_size()) > 1:
        name = f"{process_count} x {name}"
    return f"{name}, {str(select_compute_dtype(device)).removeprefix('torch.')}"


@contextlib.contextmanager
def explain_out_of_memory(config: Config) -> Iterator[None]:
    """Convert an out-of-memory error to a SpwoodError that names settings for a smaller batch."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The CPU allocator raises a plain RuntimeError.
        is_memory_error = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not is_memory_error and "can't allocate memory" not in str(error):
            raise
        data, max_stride = config.data, config.model.strides[-1]
        settings = [f"data.tile={max(2, data.tile // 2 // max_stride) * max_stride}"]
        if data.labelled_tiles > 1:
            settings = [
                f"data.labelled_tiles={data.labelled_tiles // 2}",
                f"data.unlabelled_tiles={math.ceil(data.unlabelled_tiles / 2)}",
                f"schedule.accumulation={2 * config.schedule.accumulation}",
            ]
        raise SpwoodError(
            f"Out of memory. Start a new run with `settings={json.dumps(settings)}`"
        ) from None
