"""The record of what spwood wrote in an output directory, which limits what `force` may replace.

Checksums depend on content alone, so a record survives copying and is reproducible.
"""

import contextlib
import hashlib
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from isal import isal_zlib

from spwood_data.storage.atomic_write import write_file_atomically

CHECKSUMS_FILE = ".spwood-checksums"
# A cache in a run, which is not recorded and is deleted when the run is replaced.
EVALUATIONS_DIRECTORY = ".spwood-evaluations"
DIRECTORY_ENTRY = "directory"
IN_PROGRESS_ENTRY = "in progress"  # a file that a trainer keeps rewriting: any content is spwood's

type Checksums = dict[str, str]  # by POSIX path, relative to the output directory

_CHUNK_BYTES = 1 << 20


def compute_checksum(path: str | Path) -> str:
    """Return a file's size and CRC-32, or the type of an entry that is not a regular file."""
    status = os.lstat(path)
    if not stat.S_ISREG(status.st_mode):
        return DIRECTORY_ENTRY if stat.S_ISDIR(status.st_mode) else "special"
    crc = 0
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        while chunk := file.read(min(status.st_size, _CHUNK_BYTES)):
            crc = isal_zlib.crc32(chunk, crc)
    return f"{status.st_size} {crc:08x}"


def compute_file_digest(path: Path) -> str:
    """Return 128 bits of a file's SHA-256, which unlike a CRC identifies it among many files."""
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def compute_checksums(directory: Path) -> Checksums:
    """Return the checksum of every entry under `directory`."""
    return {name: compute_checksum(entry.path) for name, entry in walk_entries(directory)}


def walk_entries(
    directory: Path | str, recorded: Checksums | None = None, prefix: str = ""
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield each entry with its relative path, sorted, and a directory before its content.

    Symbolic links are not followed, nor are directories that are missing from `recorded`.
    """
    with os.scandir(directory) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        name = prefix + entry.name
        is_directory = entry.is_dir(follow_symlinks=False)
        yield name, entry
        if is_directory and (recorded is None or name in recorded):
            yield from walk_entries(entry.path, recorded, f"{name}/")


def read_checksums(directory: Path) -> Checksums | None:
    """Return the record of `directory`, or None if it is missing or unreadable."""
    try:
        checksums = json.loads((directory / CHECKSUMS_FILE).read_bytes())
    except FileNotFoundError, ValueError:
        return None
    return checksums if isinstance(checksums, dict) else None


def write_checksums(directory: Path, checksums: Checksums) -> None:
    """Replace the record of `directory`."""
    with write_file_atomically(directory / CHECKSUMS_FILE) as path:
        path.write_bytes(json.dumps(checksums, indent=0, sort_keys=True).encode())


def update_checksums(directory: Path, changes: Checksums) -> None:
    """Add entries to the record of `directory`. A directory without a record is left without."""
    if (checksums := read_checksums(directory)) is not None:
        write_checksums(directory, checksums | changes)


def finalize_checksums(directory: Path) -> None:
    """Record the current content of the existing files that are marked `IN_PROGRESS_ENTRY`."""
    changes = {
        name: compute_checksum(directory / name)
        for name, value in (read_checksums(directory) or {}).items()
        if value == IN_PROGRESS_ENTRY and (directory / name).exists()
    }
    update_checksums(directory, changes)


@contextlib.contextmanager
def record_nested_outputs(directory: Path) -> Iterator[None]:
    """Add the outputs that the block creates under `directory` to that directory's own record."""
    earlier_records = set(directory.rglob(CHECKSUMS_FILE))
    try:
        yield
    finally:
        for record in set(directory.rglob(CHECKSUMS_FILE)) - earlier_records:
            name = record.relative_to(directory)
            changes = {parent.as_posix(): DIRECTORY_ENTRY for parent in name.parents[:-1]}
            nested = (read_checksums(record.parent) or {}) | {record.name: compute_checksum(record)}
            changes |= {(name.parent / key).as_posix(): value for key, value in nested.items()}
            update_checksums(directory, changes)


def find_edited_files(directory: Path, checksums: Checksums) -> list[str]:
    """Return the recorded entries whose content has changed. Deleting a file is not an edit."""
    return [
        name
        for name, entry in walk_entries(directory, checksums)
        if checksums.get(name, IN_PROGRESS_ENTRY) != IN_PROGRESS_ENTRY
        and checksums[name] != compute_checksum(entry.path)
    ]
