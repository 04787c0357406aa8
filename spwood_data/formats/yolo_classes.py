"""YOLO's class lists: a dataset YAML file, Darknet's `*.names` and `classes.txt`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from spwood_data.errors import SpwoodError
from spwood_data.formats.builder import normalize_class_name
from spwood_data.storage.files import read_bytes, read_text
from spwood_data.storage.parsers import parse_yaml
from spwood_data.structures.class_names import compute_class_key

_CLASS_FILE = re.compile(r"[^.].*\.(ya?ml|names)|classes\.txt", re.IGNORECASE)
_NAMES_KEY = re.compile(rb"""(?:^|[{,\r\xbf\xfe]) *["']?names["']? *:""", re.MULTILINE)


def read_class_names(directories: Sequence[Path]) -> list[str]:
    """Return the class names by index, from the first of `directories` that declares any.

    The sources are a dataset YAML file, Darknet's `*.names` and `classes.txt`. A name that is
    repeated keeps each of its indices. Sources in one directory that disagree are an error.
    """
    for directory in directories:
        paths = sorted(filter(Path.is_file, _list_class_files(directory)))
        sources = {path: names for path in paths if (names := _read_class_file(path))}
        distinct = {tuple(map(compute_class_key, names)): path for path, names in sources.items()}
        if len(distinct) > 1:
            raise SpwoodError(
                f"{' and '.join(map(str, distinct.values()))} name different classes. Keep one."
            )
        if sources:
            return next(iter(sources.values()))
    return []


def _list_class_files(directory: Path) -> list[Path]:
    # Names, not paths: a label directory may hold tens of thousands of files.
    names = os.listdir(directory) if directory.is_dir() else []  # noqa: PTH208
    return [directory / name for name in names if _CLASS_FILE.fullmatch(name)]


def _read_class_file(path: Path) -> list[str]:
    if path.suffix.lower() not in (".yaml", ".yml"):
        return _read_class_list(path)
    if not _NAMES_KEY.search(read_bytes(path).replace(b"\0", b"")):
        return []  # not a dataset description, so its syntax does not matter
    content = parse_yaml(read_text(path), path, as_text=True)
    names = content.get("names") if isinstance(content, dict) else None
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if names and not (
        isinstance(names, list) and all(name and isinstance(name, str) for name in names)
    ):
        raise SpwoodError(f"{path}: names must list the classes, numbered from 0.")
    return list(map(normalize_class_name, names or []))


def _read_class_list(path: Path) -> list[str]:
    names = [normalize_class_name(line) for line in read_text(path).split("\n")]
    while names and not names[-1]:
        names.pop()
    for line_number, name in enumerate(names, 1):
        if not name or name.startswith("# "):
            raise SpwoodError(
                f"{path}, line {line_number}: a blank line or a comment makes the class indices "
                "after it ambiguous. Remove it, or write a class name there."
            )
    return names
