"""`objects.csv`: the origins of the objects in label files that cannot hold them."""

import csv
import io
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formatting import format_count
from spwood_data.storage.files import read_text, write_csv_table
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import AnnotationType, Instances, Origin, encode_weak_labels

ORIGIN_TABLE_FILE = "objects.csv"
_KEY_COLUMNS = ("image", "line", "class", "origin", "score")
_CORNER_COLUMNS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")
_WEAK_COLUMNS = ("weak_xmin", "weak_ymin", "weak_xmax", "weak_ymax")
_COLUMNS = (*_KEY_COLUMNS, "difficult", *_CORNER_COLUMNS, *_WEAK_COLUMNS)


def write_origin_table(
    datasets: Iterable[Dataset], directory: Path, *, always: bool = False
) -> None:
    """Write the table that `apply_stored_origins` reads, if any object is not given.

    Args:
        datasets: The subsets, with their objects as they were written to the label files.
        directory: The output's root, at most three levels above the label files' directory.
        always: Write the table even if every object is given.
    """
    subsets = list(datasets)
    if always or any(subset.objects.origin.any() for subset in subsets):
        rows = (row for subset in subsets for row in _create_rows(subset))
        write_csv_table(directory / ORIGIN_TABLE_FILE, _COLUMNS, rows)


def is_origin_table(path: Path) -> bool:
    """Return whether `path` is such a table, and not a user's file of the same name."""
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        header = file.readline(1024)
    return all(column in header for column in _KEY_COLUMNS)


def read_origin_table(path: Path) -> tuple[Dataset, np.ndarray]:
    """Return the listed objects, and the line number of each in its label file.

    The corners are NaN in a table of spwood 0.3.0, which has no coordinates.
    """
    images: dict[str, int] = {}
    classes: dict[str, int] = {}
    indices, values = [], []
    reader = csv.DictReader(io.StringIO(read_text(path)))
    try:
        for row in filter(lambda row: any(row.values()), reader):
            origin = Origin.from_text(row["origin"])
            if origin is None:
                raise ValueError(row["origin"])
            image_index = images.setdefault(_unescape(row["image"]), len(images))
            class_index = classes.setdefault(_unescape(row["class"]), len(classes))
            difficulty = int(row.get("difficult", 0))
            indices.append((image_index, class_index, origin, difficulty, int(row["line"])))
            corners = [float(row.get(key, "nan")) for key in _CORNER_COLUMNS]
            weak = [float(row.get(key) or "nan") for key in _WEAK_COLUMNS]
            values.append((float(row["score"]), *corners, *weak))
    except ValueError, KeyError, TypeError, csv.Error:
        raise SpwoodError(
            f"{path}, line {reader.line_num}: expected the comma-separated row that spwood wrote, "
            "with the origin given, refined or model-labelled. Restore the file."
        ) from None
    *keys, origins, difficult, line_numbers = np.array(indices, int).reshape(-1, 5).T
    table = np.array(values, float).reshape(-1, 13)
    objects = Instances.from_arrays(
        keys[0], keys[1], table[:, 1:9], AnnotationType.RBOX, difficult, table[:, 0], origins
    )
    objects = replace(objects, weak_label=encode_weak_labels(table[:, 9:], objects.corners))
    return Dataset.from_instances(list(images), list(classes), objects), line_numbers


def _create_rows(dataset: Dataset) -> Iterator[list[object]]:
    objects, weak_bounds = dataset.objects, dataset.objects.weak_bounds
    for name, rows in zip(dataset.names, dataset.group_rows_by_image(), strict=True):
        for line_number, row in enumerate(rows.tolist(), 1):
            origin = Origin(objects.origin[row])
            yield [
                *(name, line_number, dataset.classes[objects.class_index[row]]),
                *(origin.text, round(float(objects.score[row]), 4), int(objects.difficult[row])),
                *objects.corners[row].ravel().tolist(),
                *(weak_bounds[row].tolist() if origin == Origin.REFINED else [""] * 4),
            ]


def _unescape(cell: str) -> str:
    """Remove the apostrophe that `write_csv_table` puts before a formula-like `cell`."""
    return cell[1:] if cell[:2] in ("'=", "'+", "'-", "'@") else cell


def write_origins(subsets: dict[str, Dataset], directory: Path) -> list[str]:
    """Write the origin table, and return what the label files alone do not record."""
    write_origin_table(subsets.values(), directory)
    count = sum(int(np.count_nonzero(subset.objects.origin)) for subset in subsets.values())
    message = "refined or model-labelled. Only objects.csv records that, and other tools ignore it."
    return [f"{format_count(count, 'box')} {message}"] if count else []
