"""Output directories, in which `force` replaces only what spwood wrote and nobody edited.

A command wraps its work in `write_output`. One that writes its files elsewhere in the call tree
wraps its work in `reserve_output`, and the writing in `write_directory_atomically`.
"""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path

from spwood_data.errors import SpwoodError
from spwood_data.formatting import format_list
from spwood_data.storage import locking
from spwood_data.storage.checksums import (
    CHECKSUMS_FILE,
    DIRECTORY_ENTRY,
    EVALUATIONS_DIRECTORY,
    Checksums,
    compute_checksum,
    compute_checksums,
    find_edited_files,
    read_checksums,
    walk_entries,
    write_checksums,
)
from spwood_data.storage.files import MANIFEST_FILE
from spwood_data.storage.manifest import Manifest, read_output_type, write_manifest

# A complete output whose files are being moved into the directory that contains it.
_COMMITTED = ".spwood-committed"
# A new file system has lost+found, and file managers add the other two.
_SYSTEM_NAMES = {"lost+found", ".DS_Store", "Thumbs.db"}
_IGNORED_NAMES = {
    locking.LOCK_SUFFIX,
    locking.STAGING_SUFFIX,
    EVALUATIONS_DIRECTORY,
    *_SYSTEM_NAMES,
}


# The resolved output directories that the caller has locked, each with its staging directory.
_locked_directories: ContextVar[tuple[tuple[Path, Path], ...]] = ContextVar("locked", default=())


@contextlib.contextmanager
def write_output(
    directory: Path, manifest_type: str, force: bool, inputs: Iterable[Path] = ()
) -> Iterator[tuple[Path, Manifest]]:
    """Reserve `directory`, and yield a staging directory and a manifest for the block to fill.

    Args:
        directory: Receives the staged files, unless the block raises.
        manifest_type: The output's type, such as "split".
        force: Replace an earlier, unedited output of that type.
        inputs: Paths that the command reads, which must not lie inside `directory`.
    """
    with (
        reserve_output(directory, manifest_type, force, inputs),
        write_directory_atomically(directory) as staging,
    ):
        manifest: Manifest = {}
        yield staging, manifest
        write_manifest(staging, manifest_type, manifest)


@contextlib.contextmanager
def reserve_output(
    directory: Path, expected_type: str, force: bool, inputs: Iterable[Path] = ()
) -> Iterator[None]:
    """Lock `directory` for a whole command, and run `check_output_directory` under the lock."""
    if read_output_type(directory) != expected_type and not (directory / _COMMITTED).exists():
        check_output_directory(directory, expected_type, force, inputs)  # lock no foreign path
    with lock_directory(directory):
        check_output_directory(directory, expected_type, force, inputs)
        yield


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[Path]:
    """Lock `directory`, finish a killed command's commit, and yield the staging directory."""
    with locking.lock_output(directory) as staging:
        if (directory / _COMMITTED).is_dir():
            _check_replaceable(directory, read_checksums(directory / _COMMITTED) or {})
            _finish_commit(directory)
        with contextlib.ExitStack() as stack:
            locked = (*_locked_directories.get(), (directory.resolve(), staging))
            stack.callback(_locked_directories.reset, _locked_directories.set(locked))
            yield staging


def check_output_directory(
    directory: Path, expected_type: str, force: bool, inputs: Iterable[Path] = ()
) -> None:
    """Raise unless `directory` is unused, or `force` is set and it is an unedited output.

    Args:
        expected_type: The manifest type that the command writes. No other type is replaced.
        inputs: Paths that the command reads, which must not lie inside `directory`.
    """
    if is_unused(directory):
        return
    if any(path.resolve().is_relative_to(directory.resolve()) for path in inputs):
        raise SpwoodError(f"{directory} holds this command's input. Choose another `out`.")
    if read_output_type(directory) != expected_type:
        raise SpwoodError(
            f"{directory} exists and is not a spwood {expected_type}. Choose another `out`."
        )
    if not force and (directory / CHECKSUMS_FILE).exists():
        raise SpwoodError(
            f"{directory} exists. Use `force=True` to replace it, or choose another `out`."
        )
    _check_replaceable(directory, {})


def is_unused(directory: Path) -> bool:
    """Return whether `directory` does not exist or is empty."""
    if not directory.is_dir():
        return not directory.exists()
    return all(path.name in _IGNORED_NAMES for path in directory.iterdir())


@contextlib.contextmanager
def write_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield an empty directory, whose content is committed to `directory` unless the block raises.

    The block must write a manifest. `directory` is locked unless the caller has reserved it.
    """
    with contextlib.ExitStack() as stack:
        staging = dict(_locked_directories.get()).get(directory.resolve())
        staging = staging or stack.enter_context(lock_directory(directory))
        staging.mkdir(exist_ok=True)
        yield staging
        write_checksums(staging, compute_checksums(staging))
        commit_directory(staging, directory)


def commit_directory(source: Path, directory: Path) -> None:
    """Move a complete output into the locked `directory`, replacing spwood's earlier files.

    Args:
        source: An output with a manifest and checksums, on the file system of `directory`.
    """
    if not directory.exists():
        source.rename(directory.resolve())
        return
    _check_replaceable(directory, checksums := read_checksums(source) or {})
    recorded = checksums | (read_checksums(directory) or {})
    source.rename(directory / _COMMITTED)
    try:
        _finish_commit(directory)
    except KeyboardInterrupt:  # the earlier output is partly deleted, so the new one must arrive
        _finish_commit(directory)
        raise
    if foreign_names := [
        name
        for name, entry in walk_entries(directory, recorded)
        if name not in recorded and entry.name not in {*_IGNORED_NAMES, CHECKSUMS_FILE}
    ]:
        logging.getLogger("spwood").warning(
            f"Kept {format_list(foreign_names)} in {directory}: not part of the replaced output."
        )


def _check_replaceable(directory: Path, new_checksums: Checksums) -> None:
    """Raise if committing `new_checksums` would delete or overwrite anybody else's content."""
    old_checksums = read_checksums(directory)
    if old_checksums is None and (directory / MANIFEST_FILE).exists():
        raise SpwoodError(
            f"{directory} exists without valid checksums ({CHECKSUMS_FILE}, which spwood 0.3.0 did "
            "not write), so `force=True` cannot tell spwood's files from yours. Move or delete the "
            "directory, or choose another `out`."
        )
    old_checksums = old_checksums or {}
    if edited_names := find_edited_files(directory, old_checksums):
        raise SpwoodError(
            f"{directory} has been edited since spwood wrote it: {format_list(edited_names)}. "
            "Move or delete the edited files, or choose another `out`."
        )
    if conflicting_names := [
        name
        for name, entry in walk_entries(directory, new_checksums)
        if name in new_checksums
        and (old_checksums.get(name) in (None, DIRECTORY_ENTRY))
        and compute_checksum(entry.path) != new_checksums[name]
    ]:
        raise SpwoodError(
            f"The output would overwrite {format_list(conflicting_names)} in {directory}, which "
            "spwood did not write. Move those files, or choose another `out`."
        )


def _finish_commit(directory: Path) -> None:
    """Delete the earlier output and move the committed one in. Safe to repeat after a kill.

    The manifest is deleted first and moved in last, so a partial output never looks finished.
    """
    source = directory / _COMMITTED
    if (source / CHECKSUMS_FILE).exists():
        if old_checksums := read_checksums(directory):
            (directory / MANIFEST_FILE).unlink(missing_ok=True)
            for name, entry in reversed(list(walk_entries(directory, old_checksums))):
                if old_checksums.get(name) == DIRECTORY_ENTRY:
                    locking.remove_empty_directory(Path(entry.path))
                elif name in old_checksums:
                    os.unlink(entry.path)  # noqa: PTH108
                elif entry.name == EVALUATIONS_DIRECTORY:
                    shutil.rmtree(entry.path, ignore_errors=True)
            (directory / CHECKSUMS_FILE).unlink()
        for path in list(source.iterdir()):
            if path.name not in (CHECKSUMS_FILE, MANIFEST_FILE):
                _move_merging(path, directory / path.name)
    for name in (CHECKSUMS_FILE, MANIFEST_FILE):
        with contextlib.suppress(FileNotFoundError):
            (source / name).replace(directory / name)
    locking.remove_empty_directory(source)


def _move_merging(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():
        for path in list(source.iterdir()):
            _move_merging(path, target / path.name)
        source.rmdir()
    else:
        source.replace(target)
