"""The options that say how a GIS layer is read. Splits and runs store those that are set."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict, cast

from spwood_data.images.image_files import IMAGE_SUFFIXES


class LayerOptions(TypedDict, total=False):
    class_field: str | None  # the field that holds the class
    crs: str | None  # of a layer that states none, such as a CSV table


def get_layer_options(options: Mapping[str, Any]) -> LayerOptions:
    """Return the layer options that are set in a manifest or among keyword arguments."""
    keys = ("class_field", "crs")
    return cast(LayerOptions, {key: options[key] for key in keys if options.get(key)})


def split_layer_names(labels: str) -> tuple[str, list[str]]:
    """Split `project.gpkg:ships,trucks` into its path and layer names. Other text has no names."""
    path, separator, names = labels.rpartition(":")
    if separator and path.lower().endswith(".gpkg"):
        return path, names.split(",")
    return labels, []


def get_dataset_directory(data: Path) -> Path:
    """Return `data`, or its parent if it names one image as the dataset."""
    return data.parent if data.suffix.lower() in IMAGE_SUFFIXES and data.is_file() else data


def resolve_labels(root: Path, labels: str | None) -> str | None:
    """Return `labels` relative to `root` if it names a file only from the working directory."""
    if not labels:
        return labels
    path, root = split_layer_names(labels)[0], get_dataset_directory(root)
    if (root / path).exists() or not Path(path).is_file():
        return labels
    relative = Path(os.path.relpath(Path(path).resolve(), root.resolve()))
    return relative.as_posix() + labels.removeprefix(path)
