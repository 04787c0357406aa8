"""Listing the files below a directory, other than hidden files and spwood's outputs."""

import os
import unicodedata
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from spwood_data.errors import SpwoodError
from spwood_data.storage.files import CONTROL_CHARACTER, MANIFEST_FILE

_IGNORED_NAMES = ("__MACOSX", "lost+found")

type Directories = tuple[str, ...]  # path components, from the scanned root


class FileEntry(NamedTuple):
    parent: Path
    directories: Directories
    file_name: str
    stem: str  # in NFC: macOS spells accents in file names differently from editors
    suffix: str  # in lower case

    @property
    def path(self) -> Path:
        return self.parent / self.file_name

    def check_name(self) -> None:
        """Raise if the stem has control characters, or bytes that are not valid text."""
        if CONTROL_CHARACTER.search(self.stem):
            raise SpwoodError(f"The name of {str(self.path)!r} is not text. Rename it.")


class FileTree(NamedTuple):
    files: list[FileEntry]  # sorted by path
    outputs: list[Path]  # directories with a manifest; not entered


def scan_file_tree(root: Path, nested: bool = True) -> FileTree:
    """List `root`, recursively if `nested`. A symbolic link to an ancestor is not followed."""

    def scan_directory(parent: Path, directories: Directories, ancestors: list[Path]) -> None:
        with os.scandir(parent) as scan:
            entries = sorted((entry.name, entry.is_dir()) for entry in scan)
        for name, is_directory in entries:
            if name.startswith(".") or name in _IGNORED_NAMES or (is_directory and not nested):
                continue
            normalized = unicodedata.normalize("NFC", name)
            if not is_directory:
                stem, dot, suffix = normalized.rpartition(".")
                suffix = dot + suffix.lower()
                files.append(FileEntry(parent, directories, name, stem.strip(), suffix))
            elif (parent / name / MANIFEST_FILE).exists():
                outputs.append(parent / name)
            elif not (parent / name / "pyvenv.cfg").exists():
                target = (parent / name).resolve()
                if not any(ancestor.is_relative_to(target) for ancestor in ancestors):
                    scan_directory(parent / name, (*directories, normalized), [*ancestors, target])

    if not root.is_dir():
        cause = "is not a directory" if root.exists() else "does not exist"
        raise SpwoodError(f"{root} {cause}. Name a dataset's directory.")
    files: list[FileEntry] = []
    outputs: list[Path] = []
    scan_directory(root, (), [root.resolve()])
    return FileTree(files, outputs)


def find_files_by_stem(
    directories: Iterable[Path], suffixes: Collection[str], *, nested: bool = True
) -> dict[str, Path]:
    """Return the files that `scan_file_tree` lists, by stem. A repeated stem is an error.

    Args:
        directories: The directories to search.
        suffixes: The suffixes to select, in lower case and with the dot.
        nested: Also search subdirectories.
    """
    paths: dict[str, Path] = {}
    for file in (file for root in directories for file in scan_file_tree(root, nested).files):
        if file.suffix in suffixes:
            file.check_name()
            if file.stem in paths:
                raise SpwoodError(describe_name_collision(paths[file.stem], file.path, file.stem))
            paths[file.stem] = file.path
    return paths


def describe_name_collision(first: object, second: object, name: str) -> str:
    return (
        f"{first} and {second} share the name '{name}', so labels cannot be paired with images. "
        "Rename or remove one."
    )
