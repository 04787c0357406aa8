"""Files that declare subsets: lists such as `ImageSets/Main/val.txt`, tables and YOLO's YAML."""

import contextlib
import csv
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from spwood_data.errors import SpwoodError
from spwood_data.formats.signatures import read_head
from spwood_data.formats.unsupported import describe_unsupported_labels
from spwood_data.loading.directory_names import (
    parse_subset_name,
)
from spwood_data.loading.pairing import ImageEntry, ImageIndex
from spwood_data.storage.file_tree import Directories, FileEntry
from spwood_data.storage.files import normalize_image_name, read_lines, read_text
from spwood_data.storage.parsers import parse_yaml, read_json
from spwood_data.structures.dataset import DEFAULT_SUBSET

_TABLE_SUFFIXES = (".csv", ".tsv")
_SUBSET_COLUMN = re.compile(r"split|subset|set|partition|phase", re.IGNORECASE)


class ImageList(NamedTuple):
    path: Path  # the file that declares it
    subset: str
    images: list[ImageEntry]
    missing: list[str]  # entries that name no image and no label file


def read_subset_lists(root: Path, files: Sequence[FileEntry], index: ImageIndex) -> list[ImageList]:
    """Return every subset declaration among `files`, which are the files without labels."""
    yaml_files = (file for file in files if file.suffix in (".yaml", ".yml"))
    lists = [item for file in yaml_files for item in _read_dataset_yaml(root, file, index)]
    for file in files:
        for name, entries in _read_subset_table(file).items():
            if subset := parse_subset_name(name, exact=True):
                image_list = read_image_list(file.path, file.directories, subset, index, entries)
                lists += [image_list] if image_list.images else []
    declared = {image_list.path.resolve() for image_list in lists}
    text_files = list(filter(_may_be_image_list, files))
    # VOC's Layout/, Action/ and Segmentation/ lie beside Main/, and divide other tasks.
    voc_parents = {f.directories[:-1] for f in text_files if f.parent.name.lower() == "main"}
    for file in text_files:
        is_main = file.parent.name.lower() == "main"
        is_other_task = file.directories and file.directories[:-1] in voc_parents and not is_main
        subset = parse_subset_name(file.stem, exact=is_main)
        subset = DEFAULT_SUBSET if file.stem.lower() == "default" else subset
        if subset and not is_other_task and file.path.resolve() not in declared:
            image_list = read_image_list(file.path, file.directories, subset, index)
            has_file_names = any(normalize_image_name(name) != name for name in image_list.missing)
            is_prose = any(" " in entry for entry in image_list.missing)
            if image_list.images or is_main or (has_file_names and not is_prose):
                lists.append(image_list)
    return lists


def read_image_list(
    path: Path, directories: Directories, subset: str, index: ImageIndex, lines: Sequence[str] = ()
) -> ImageList:
    """Resolve `lines`, by default those of `path`, whose first column names an image."""
    images, missing = [], []
    preferred = None if subset == DEFAULT_SUBSET else subset
    for line_index, line in enumerate(lines or read_lines(path)):
        matches = index.find_referenced(line, directories, preferred)
        if not matches:
            first_column = re.split(r"[\s,;]", line)[0].strip('"')
            matches = index.find_referenced(first_column, directories, preferred)
        images += matches
        if not matches and (line_index or lines or path.suffix.lower() not in _TABLE_SUFFIXES):
            missing.append(line)  # but not the header of a table
    return ImageList(path, subset, images, missing)


def _read_subset_table(file: FileEntry) -> dict[str, list[str]]:
    """Return the entries by name in `{"val": ["a.png"]}`, or in a table with a `split` column."""
    table = defaultdict(list)
    with contextlib.suppress(SpwoodError, csv.Error):  # then it is some other file
        if file.suffix == ".json" and {"train", "val", "test"} & read_head(file.path).json_keys:
            content = read_json(file.path)
            items = content.items() if isinstance(content, dict) else ()
            return {key: list(map(str, v)) for key, v in items if v and isinstance(v, list)}
        if file.suffix == ".csv" and _has_subset_column(file.path):
            header, *rows = csv.reader(read_lines(file.path))
            for index in (i for i, name in enumerate(header) if _SUBSET_COLUMN.fullmatch(name)):
                for row in filter(lambda row: len(row) == len(header) > 1, rows):
                    file_names = [cell for cell in row if normalize_image_name(cell) != cell]
                    table[row[index]].append((file_names or [row[index == 0]])[0])
    return table


def _has_subset_column(path: Path) -> bool:
    header = read_head(path).text.partition("\n")[0]
    return bool(_SUBSET_COLUMN.search(header)) and not describe_unsupported_labels(path)


def _may_be_image_list(file: FileEntry) -> bool:
    if file.suffix not in (".list", ".lst", *_TABLE_SUFFIXES):
        return file.suffix == ".txt"
    is_named = parse_subset_name(file.stem, exact=True)
    return bool(is_named) and not describe_unsupported_labels(file.path)


def _read_dataset_yaml(root: Path, file: FileEntry, index: ImageIndex) -> Iterator[ImageList]:
    content = None
    with contextlib.suppress(SpwoodError):  # the class reader reports a damaged dataset description
        content = parse_yaml(read_text(file.path), file.path, as_text=True)
    if not isinstance(content, dict) or not {"names", "nc"} & content.keys():
        return
    base = content.get("path")
    for key, values in content.items():
        if not (subset := parse_subset_name(str(key), exact=True)):
            continue
        for value in values if isinstance(values, list) else [values]:
            path = isinstance(value, str) and _locate_declared_path(file.parent, base, value)
            if not path:
                continue
            directories = Path(os.path.relpath(path, root)).parts
            if path.is_dir():
                depth = len(directories)
                images = [i for i in index.images if i.directories[:depth] == directories]
                yield ImageList(file.path, subset, images, [])
            elif path.suffix.lower() == ".txt":
                yield read_image_list(path, directories[:-1], subset, index)


def _locate_declared_path(directory: Path, base: object, value: str) -> Path | None:
    """Return the longest tail of `base/value` below `directory`: its head is another machine's."""
    if value in ("", "null", "~"):
        return None
    declared = PurePosixPath(*(str(name or "").replace("\\", "/") for name in (base, value)))
    components = [name for name in declared.parts if name not in ("/", "..")]
    tails = (directory.joinpath(*components[start:]) for start in range(len(components)))
    return next(filter(Path.exists, tails), None)
