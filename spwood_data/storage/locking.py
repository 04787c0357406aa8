"""Exclusive access to an output path, and the staging directory that comes with the lock.

The lock file and the staging directory are siblings of an output that does not exist yet, so that
it can appear by a single rename. They are children of an existing directory, which may be a mount
point, have a read-only parent or be a shell's working directory.
"""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from spwood_data.errors import SpwoodError

LOCK_SUFFIX = ".spwood-lock"
STAGING_SUFFIX = ".spwood-staging"


class OutputLockedError(SpwoodError):
    """Another command holds the lock of an output path."""


@contextlib.contextmanager
def lock_output(output_path: Path) -> Iterator[Path]:
    """Lock a file or directory path. The operating system releases the lock if the holder dies.

    Staging directories of killed commands beside or inside `output_path` are removed first.
    Missing parent directories are created, and removed on exit if they are still empty.

    Yields:
        An empty staging directory on the file system of `output_path`, removed on exit.

    Raises:
        OutputLockedError: Another command is writing `output_path`.
    """
    path = output_path.resolve()
    with contextlib.ExitStack() as stack:
        for parent in reversed([parent for parent in path.parents if not parent.exists()]):
            stack.callback(remove_empty_directory, parent)
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_staging(path.parent)
        sibling_prefix = f".{path.name}"
        # A trainer keeps its sibling lock after it has created the run directory.
        if not path.is_dir() or (path.parent / f"{sibling_prefix}{LOCK_SUFFIX}").exists():
            staging = stack.enter_context(_lock_staging(path.parent, sibling_prefix, output_path))
        if path.is_dir():
            _remove_abandoned_staging(path)
            staging = stack.enter_context(_lock_staging(path, "", output_path))
        yield staging


def remove_empty_directory(directory: Path) -> None:
    """Remove `directory` unless it has content."""
    with contextlib.suppress(OSError):
        directory.rmdir()


@contextlib.contextmanager
def _lock_staging(directory: Path, prefix: str, output_path: Path) -> Iterator[Path]:
    import filelock  # imports asyncio, which commands that write nothing do not need

    lock_file = directory / f"{prefix}{LOCK_SUFFIX}"
    staging = directory / f"{prefix}{STAGING_SUFFIX}"
    try:
        lock = filelock.FileLock(lock_file).acquire(timeout=0)
    except filelock.Timeout:
        raise OutputLockedError(
            f"Another process is writing {output_path}. Wait for it, or choose another `out`."
        ) from None
    except OSError as error:
        raise SpwoodError(
            f"Cannot write {output_path}: {error.strerror} in {directory}. Choose another `out`."
        ) from None
    with lock:
        try:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            # filelock rejects a lock on an unlinked file. On Windows it unlinks the file itself.
            with contextlib.suppress(OSError):
                lock_file.unlink()


def _remove_abandoned_staging(directory: Path) -> None:
    for staging in list(directory.glob(f"*{STAGING_SUFFIX}")):
        if not staging.name.startswith("."):
            continue
        prefix = staging.name.removesuffix(STAGING_SUFFIX)
        with contextlib.suppress(SpwoodError, OSError), _lock_staging(directory, prefix, staging):
            pass  # acquiring the lock proves that its owner is dead; releasing it cleans up
