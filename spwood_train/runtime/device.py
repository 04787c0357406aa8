"""Setting up for a CPU without importing torch, which takes seconds."""

import ctypes
import platform
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
# On Linux, torch can use no accelerator without one of these under /dev: NVIDIA, Jetson, WSL,
# ROCm, Intel GPUs, and the kernel's compute accelerators.
_ACCELERATOR_DEVICE_FILES = ("nvidiactl", "nvmap", "dxg", "kfd", "dri", "accel")


def is_cpu_device(device: torch.device | str | None) -> bool:
    """Return whether `prepare_device(device)` is the CPU, if possible without importing torch."""
    if device:
        return str(device) == "cpu"
    if sys.platform == "linux" and not any(
        Path("/dev", name).exists() for name in _ACCELERATOR_DEVICE_FILES
    ):
        return True
    from spwood_train.runtime.torch_device import prepare_device

    return prepare_device().type == "cpu"


def retain_freed_memory() -> None:
    """Make glibc keep freed memory, so that each activation does not cause new page faults.

    This speeds up CPU training and inference, but affects the whole process. Only the program that
    owns the process may call it: no library function does.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, size in ((_M_TRIM_THRESHOLD, 1 << 30), (_M_MMAP_THRESHOLD, 1 << 25)):
            ctypes.CDLL(None).mallopt(option, size)
