"""Reading a split: its label files, and the images of its source."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formats.area_record import decode_areas
from spwood_data.formats.builder import (
    DatasetBuilder,
    ParseResult,
)
from spwood_data.formats.dota import read_dota
from spwood_data.loading.image_names import find_images_by_stem
from spwood_data.loading.stored_origins import apply_stored_origins
from spwood_data.storage.file_tree import find_files_by_stem
from spwood_data.storage.files import read_lines
from spwood_data.storage.manifest import read_manifest, resolve_stored_path
from spwood_data.storage.manifest_schema import SplitManifest
from spwood_data.structures.blocks import parse_blocks
from spwood_data.structures.dataset import Dataset


def read_split(directory: Path) -> Dataset:
    """Read the split in `directory`, or raise its first error."""
    return parse_split(directory).require_valid()


def parse_split(directory: Path) -> ParseResult:
    """Parse a split, collecting issues. The source's label files are never opened."""
    manifest = cast(SplitManifest, read_manifest(directory, "split"))
    labeled = set(read_lines(directory / "labelled.txt"))
    names = sorted(labeled | set(read_lines(directory / "unlabelled.txt")))
    label_files = find_files_by_stem([directory / "labelTxt"], {".txt"})
    if mismatched := labeled ^ label_files.keys():
        raise SpwoodError(
            f"{directory}: '{min(mismatched)}' must be both in labelled.txt and in labelTxt/, or "
            "in neither."
        )
    stored = manifest.get("image_files", {})
    image_directories = resolve_image_directories(directory, manifest)
    images = find_images_by_stem({*names} - {*stored}, image_directories)
    paths = {name: resolve_stored_path(directory, path) for name, path in stored.items()}
    images |= {name: path for name, path in paths.items() if path.is_file()}
    builder = DatasetBuilder(images, manifest["classes"])
    read_dota(label_files, builder)
    result = apply_stored_origins(builder.build(names))
    complete = labeled if manifest["complete"] else set(manifest["background"])
    dataset = replace(
        result.dataset,
        is_complete=np.array([name in complete for name in names], bool),
        is_box_type_ambiguous=manifest["kind_in_doubt"],
        areas=decode_areas(manifest, directory),
        excluded_blocks=parse_blocks(manifest.get("excluded_blocks", {})),
    )
    return replace(result, dataset=dataset)


def resolve_image_directories(directory: Path, manifest: Mapping[str, Any]) -> list[Path]:
    """Return the absolute paths of the image directories of the split in `directory`."""
    return [resolve_stored_path(directory, stored) for stored in manifest["image_folders"]]
