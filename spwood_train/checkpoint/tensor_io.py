"""Tensors with JSON metadata in safetensors files, which cannot execute code when loaded."""

import json
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from spwood_data.errors import SpwoodError
from spwood_data.storage.atomic_write import write_file_atomically
from spwood_data.storage.manifest import FORMAT_VERSION

if TYPE_CHECKING:  # reading the metadata needs no torch
    from torch import Tensor


def write_tensor_file(
    path: Path, tensors: dict[str, Tensor], metadata: dict[str, Any], *, mode_source: Path
) -> None:
    """Replace `path` atomically and durably.

    Args:
        mode_source: The file whose permissions are copied. safetensors sets owner-only access.
    """
    from safetensors.torch import save_file

    cpu_tensors = {key: value.detach().cpu().contiguous() for key, value in tensors.items()}
    header = {"spwood": json.dumps({"format": FORMAT_VERSION, **metadata})}
    with write_file_atomically(path) as temporary_path:
        try:
            save_file(cpu_tensors, temporary_path, header)
        except SafetensorError as error:
            raise SpwoodError(f"Could not save {path}: {error}") from None
        shutil.copymode(mode_source, temporary_path)
        # Without fsync, a power failure could persist the rename but not the data.
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())


def read_tensor_metadata(path: Path) -> dict[str, Any]:
    """Return the metadata of a file that `read_tensor_file` accepts, without its tensors."""
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["spwood"])


def read_tensor_file(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors, on the CPU, and the metadata."""
    try:
        with safe_open(path, "pt") as file:
            # Uncopied tensors keep the file memory-mapped, and Windows could not replace it.
            tensors = {key: file.get_tensor(key).clone() for key in list(file.keys())}
            return tensors, json.loads(file.metadata()["spwood"])
    except SafetensorError, KeyError, TypeError:
        raise SpwoodError(f"{path} is damaged. Restore it from a backup.") from None
