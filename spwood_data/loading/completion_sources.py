"""The copies of a completion's labels: what spwood wrote, and which copy has been edited."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formats.builder import DatasetBuilder, ParseResult
from spwood_data.formats.layer_io import read_layers
from spwood_data.formats.origin_record import match_objects
from spwood_data.formats.origin_table import ORIGIN_TABLE_FILE, is_origin_table, read_origin_table
from spwood_data.formats.registry import CVAT, DOTA, LABELME
from spwood_data.geometry.boxes import compute_corners, compute_enclosing_boxes
from spwood_data.storage.file_tree import find_files_by_stem
from spwood_data.storage.files import read_lines
from spwood_data.storage.manifest import read_manifest
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Origin

COMPLETION_LAYER_FILE = "labels.gpkg"
_SOURCES = {"labelTxt": DOTA, "review": LABELME, "cvat.xml": CVAT}


def select_completion_source(directory: Path) -> Path:
    """Return a completion's `review/` or layer if it was edited, and otherwise `directory` itself.

    Raises:
        SpwoodError: The edits are in several copies of the labels, or in cvat.xml.
    """
    if not is_origin_table(directory / ORIGIN_TABLE_FILE):
        return directory
    record = read_record(directory)
    edited = [name for name in _SOURCES if _is_edited(directory, name, record)]
    layer, digest = directory / COMPLETION_LAYER_FILE, read_manifest(directory).get("layer_hash")
    if layer.is_file() and compute_layer_digest(layer) != digest:
        edited.append(layer.name)
    if len(edited) > 1:
        paths = " and ".join(str(directory / name) for name in edited)
        raise SpwoodError(f"{paths} have been edited separately. Remove those that are outdated.")
    if edited == ["cvat.xml"]:
        raise SpwoodError(
            f"{directory / 'cvat.xml'} has been edited. To use it, move it to a new directory "
            f"with the images of {directory / 'review'}, and name that directory."
        )
    return directory if edited in ([], ["labelTxt"]) else directory / edited[0]


def compute_layer_digest(path: Path) -> str:
    """Hash the features of a GIS file. Its bytes change when a GIS merely opens it."""
    import shapely

    digest = hashlib.sha256()
    for layer in read_layers(path):
        digest.update(shapely.get_coordinates(layer.geometries).astype("<f8").tobytes())
        for name in ("class", "origin", "review", "difficult", "kind"):
            digest.update("\n".join(layer.get_text(name)).encode())
    return digest.hexdigest()


def read_record(directory: Path) -> Dataset:
    """Return the objects as spwood wrote them to `directory`, which has an origin table."""
    record, line_numbers = read_origin_table(directory / ORIGIN_TABLE_FILE)
    if not np.isnan(record.objects.corners).any():
        return record
    # The table of spwood 0.3.0 has no coordinates. Its cvat.xml has, and no tool overwrites it.
    if (directory / "cvat.xml").is_file():
        return _read_source(directory, "cvat.xml").require_valid()
    labels = _read_source(directory, "labelTxt").require_valid()
    rows_by_name = dict(zip(labels.names, labels.group_rows_by_image(), strict=True))
    counts = [len(rows_by_name.get(name, ())) for name in record.names]
    if counts != np.bincount(record.objects.image_index).tolist():
        raise SpwoodError(
            f"{directory / ORIGIN_TABLE_FILE} has no coordinates, and does not list the rows in "
            f"{directory / 'labelTxt'}. Restore the completion's cvat.xml beside it."
        )
    locations = zip(record.objects.image_index.tolist(), line_numbers.tolist(), strict=True)
    rows = [rows_by_name[record.names[image]][number - 1] for image, number in locations]
    listed = labels.objects[np.array(rows, int)]
    objects = replace(record.objects, corners=listed.corners, difficult=listed.difficult)
    return replace(record, objects=objects)


def _read_source(directory: Path, name: str) -> ParseResult:
    label_format, path, class_file = _SOURCES[name], directory / name, directory / "classes.txt"
    builder = DatasetBuilder({}, read_lines(class_file) if class_file.is_file() else ())
    if label_format.is_single_file:
        label_format.read({name: path}, builder)
    elif path.is_dir():
        label_format.read(find_files_by_stem([path], {label_format.suffix}), builder)
    return builder.build(sorted(builder.label_files))


def _is_edited(directory: Path, name: str, record: Dataset) -> bool:
    if not (directory / name).exists():
        return False
    result = _read_source(directory, name)
    objects = result.dataset.objects
    # cvat.xml holds a nearly rectangular quadrilateral as a rectangle.
    matches = match_objects(_convert_to_rectangles(result.dataset), _convert_to_rectangles(record))
    if result.issues or len(objects) != len(record.objects) or (matches < 0).any():
        return True
    recorded = record.objects[matches]
    is_changed = (objects.difficult > 0) != (recorded.difficult > 0)
    if name != "labelTxt":
        is_changed |= (objects.origin == Origin.GIVEN) & (recorded.origin != Origin.GIVEN)
    return bool(is_changed.any())


def _convert_to_rectangles(dataset: Dataset) -> Dataset:
    corners = compute_corners(compute_enclosing_boxes(dataset.objects.corners))
    return replace(dataset, objects=replace(dataset.objects, corners=corners))
