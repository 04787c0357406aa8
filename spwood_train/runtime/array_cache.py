"""A disk cache of memory-mapped arrays, shared between runs. It is safe to delete at any time."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

from spwood_data.storage.atomic_write import write_file_atomically

_MAX_CACHE_BYTES = 48 << 30  # holds DOTA's train and val
_MIN_FREE_DISK_BYTES = 4 << 30


def get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spwood"
    return Path(os.environ.get("SPWOOD_CACHE") or default) / "scenes"


def get_file_version(path: Path) -> tuple[Path, int, int]:
    """Return the absolute path, the size and the modification time, for use in a cache key."""
    status = path.stat()
    return path.absolute(), status.st_size, status.st_mtime_ns


def load_or_compute(key: object, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Return the cached result of `compute`. `repr(key)` must identify all of its inputs."""
    path = _get_cache_path(key)
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.asarray(np.load(path, mmap_mode="r"))
    values = compute()
    if store_array(key, values):
        with contextlib.suppress(OSError):
            return np.asarray(np.load(path, mmap_mode="r"))
    return values


def is_cached(key: object) -> bool:
    return _get_cache_path(key).is_file()


def store_array(key: object, values: np.ndarray) -> bool:
    """Write an entry if possible, and return whether it was. A failure only costs time."""
    with contextlib.suppress(OSError):
        if has_cache_space(values.nbytes):
            with write_file_atomically(_get_cache_path(key)) as temporary_path:
                np.save(temporary_path, values)
            return True
    return False


def has_cache_space(byte_count: int) -> bool:
    """Return whether the cache directory is writable and has space for `byte_count` more bytes."""
    with contextlib.suppress(OSError):
        (directory := get_cache_directory()).mkdir(parents=True, exist_ok=True)
        available = min(_MAX_CACHE_BYTES, shutil.disk_usage(directory).free - _MIN_FREE_DISK_BYTES)
        return byte_count < available and os.access(directory, os.W_OK)
    return False


def trim_cache() -> None:
    """Delete the oldest entries until the cache is within its size limit."""
    with contextlib.suppress(OSError):
        files = [(path.stat(), path) for path in get_cache_directory().glob("*.npy")]
        total_bytes = 0
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            total_bytes += status.st_size
            if total_bytes > _MAX_CACHE_BYTES:
                path.unlink()


def _get_cache_path(key: object) -> Path:
    digest = hashlib.blake2b(repr(key).encode(), digest_size=16).hexdigest()
    return get_cache_directory() / f"{digest}.npy"
