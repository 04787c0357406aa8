"""The manifest, which marks a directory as a spwood output and says how it was made."""

import json
import os
from pathlib import Path
from typing import Any

from spwood_data.errors import SpwoodError
from spwood_data.storage.atomic_write import write_file_atomically
from spwood_data.storage.files import MANIFEST_FILE, read_text
from spwood_data.storage.manifest_schema import MANIFEST_TYPES, ManifestHeader, find_schema_errors

FORMAT_VERSION = 1

type Manifest = dict[str, Any]


def write_manifest(directory: Path, manifest_type: str, content: Manifest) -> None:
    """Write `content`, with the format version and `manifest_type`, as `directory`'s manifest."""
    manifest = {**content, "format": FORMAT_VERSION, "type": manifest_type}
    with write_file_atomically(directory / MANIFEST_FILE) as path:
        text = json.dumps(manifest, indent=1, ensure_ascii=False)
        path.write_text(text + "\n", encoding="utf-8", newline="\n")


def read_manifest(directory: Path, expected_type: str | None = None) -> Manifest:
    """Return `directory`'s manifest, validated against the schema of its type."""
    path = directory / MANIFEST_FILE
    if not path.is_file():
        cause = f"has no {MANIFEST_FILE}" if directory.exists() else "does not exist"
        raise SpwoodError(
            f"{directory} {cause}. Name the directory of a spwood {expected_type or 'output'}."
        )
    manifest = _parse_manifest(path)
    if expected_type and manifest["type"] != expected_type:
        raise SpwoodError(f"{directory} is a spwood {manifest['type']}, not a {expected_type}.")
    _validate_manifest(path, manifest, MANIFEST_TYPES.get(manifest["type"], ManifestHeader))
    return manifest


def read_output_type(directory: Path) -> str | None:
    """Return the manifest's type, or None for a directory that spwood did not write."""
    path = directory / MANIFEST_FILE
    return _parse_manifest(path)["type"] if path.is_file() else None


def list_outputs(parent: Path, manifest_type: str) -> list[Path]:
    """Return the outputs of one type directly under `parent`, by ascending manifest mtime."""
    directories = [path.parent for path in parent.glob(f"[!.]*/{MANIFEST_FILE}")]
    matches = [path for path in directories if read_output_type(path) == manifest_type]
    return sorted(matches, key=lambda path: ((path / MANIFEST_FILE).stat().st_mtime_ns, path.name))


def to_stored_path(path: Path, directory: Path) -> str:
    """Return `path` as stored in `directory`'s manifest, so that the two can move together."""
    try:
        return Path(os.path.relpath(path.resolve(), directory.resolve())).as_posix()
    except ValueError:  # on another Windows drive
        return path.resolve().as_posix()


def resolve_stored_path(directory: Path, stored: str) -> Path:
    """Return the absolute path that `to_stored_path` stored in `directory`'s manifest."""
    return (directory.resolve() / stored).resolve()


def _parse_manifest(path: Path) -> Manifest:
    try:
        manifest = json.loads(read_text(path))
    except ValueError, RecursionError:
        manifest = None
    if not isinstance(manifest, dict):
        raise _create_damage_error(path, "it is not a JSON object")
    _validate_manifest(path, manifest, ManifestHeader)
    if manifest["format"] > FORMAT_VERSION:
        raise SpwoodError(f"{path} was written by a later spwood. Upgrade spwood to open it.")
    return manifest


def _validate_manifest(path: Path, manifest: Manifest, schema: type) -> None:
    if cause := next(find_schema_errors(manifest, schema), None):
        raise _create_damage_error(path, cause)


def _create_damage_error(path: Path, cause: str) -> SpwoodError:
    return SpwoodError(f"{path} is damaged: {cause}. Restore it, or create the output again.")
