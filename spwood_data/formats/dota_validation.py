"""Checks for label rows that parse, but probably do not mean what they were parsed as.

Each check takes the `objects` of all files and the `names` that their class indices refer to, and
returns an error message by index in `objects`.
"""

from collections.abc import Sequence

import numpy as np

from spwood_data.formats.shapes import is_parallelogram
from spwood_data.structures.class_names import compute_class_key, index_classes
from spwood_data.structures.instances import AnnotationType, Instances

ROW_SYNTAX = "A row is 8, 4 or 2 coordinates, a class, and optionally a difficulty of 0, 1 or 2."
YOLO_ROW_MESSAGE = (
    f"this looks like a YOLO row (class first, coordinates from 0 to 1). {ROW_SYNTAX}"
)
_MAX_FRACTION = 1.25  # a normalized corner may lie outside the image


def find_normalized_rows(objects: Instances, image: np.ndarray) -> dict[int, str]:
    """Find the first row of each file whose coordinates are all fractions of the image's size.

    Args:
        objects: The rows of all files.
        image: The file index of each row, ascending.
    """
    values = objects.corners.reshape(-1, 8)
    rows = np.flatnonzero(values[:, 0] <= _MAX_FRACTION)
    rows = rows[(np.abs(values[rows] - 0.5) <= _MAX_FRACTION - 0.5).all(1)]
    fractional_rows = rows[(values[rows] % 1).any(1)]
    row_counts = np.bincount(image)
    is_normalized = np.bincount(image[rows], minlength=len(row_counts)) == row_counts
    is_normalized &= np.bincount(image[fractional_rows], minlength=len(row_counts)) > 0
    if len(rows) < len(values):
        is_normalized &= row_counts > 1  # one label can lie in the corner of a tile
    first_rows = np.searchsorted(image, np.flatnonzero(is_normalized))
    message = (
        "every coordinate in the file is between 0 and 1, so they look normalised. Give pixels."
    )
    return dict.fromkeys(first_rows.tolist(), message)


def find_class_first_rows(objects: Instances, names: list[str]) -> dict[int, str]:
    """Find rows of nine numbers that are a rectangle only if the first number is the class."""
    numbers = np.array([float(name) if name.isdecimal() else np.nan for name in names])
    rows = np.flatnonzero(
        np.isfinite(numbers)[objects.class_index] & (objects.annotation_type == AnnotationType.RBOX)
    )
    corners = objects.corners[rows]
    shifted = np.roll(corners.reshape(-1, 8), -1, 1)
    shifted[:, -1] = numbers.take(objects.class_index.take(rows))
    is_class_first = is_parallelogram(shifted.reshape(-1, 4, 2)) & ~is_parallelogram(corners)
    if 2 * is_class_first.sum() <= len(rows):
        return {}
    message = (
        f"the class index seems to come first, but it must follow the coordinates. {ROW_SYNTAX}"
    )
    return dict.fromkeys(rows[is_class_first].tolist(), message)


def find_numbered_classes(
    objects: Instances, names: list[str], declared_keys: set[str]
) -> dict[int, str]:
    """Find the first row of each class whose final 1 or 2 may be part of its name, as in `Zone 1`.

    This applies where no row writes the difficulty 0. A class is unambiguous if it is declared or
    also occurs without the number. In DOTA's own rows one constant number is the difficulty.
    """
    classes, class_index = index_classes(names, (), objects.class_index)
    errors = {}
    for index, name in enumerate(classes):
        rows = np.flatnonzero(class_index == index)
        difficulties = objects.difficult[rows]
        is_rbox = objects.annotation_type[rows] == AnnotationType.RBOX
        is_dota = is_rbox.all() and not np.ptp(difficulties)
        if difficulties.all() and not is_dota and compute_class_key(name) not in declared_keys:
            errors[int(rows[0])] = (
                f"'{name} {difficulties[0]}' is ambiguous: it is a class, or the class '{name}' "
                f"with difficulty {difficulties[0]}. List the classes in classes.txt."
            )
    return errors


def find_misread_boxes(objects: Instances, names: list[str]) -> dict[int, str]:
    """Find horizontal boxes with a negative side, and YOLO rows that parsed as boxes."""
    values, is_hbox = objects.corners.reshape(-1, 8), objects.annotation_type == AnnotationType.HBOX
    is_inverted = is_hbox & ((values[:, 4] < values[:, 0]) | (values[:, 5] < values[:, 1]))
    message = "a horizontal box is xmin ymin xmax ymax, but here a maximum is below its minimum."
    errors = dict.fromkeys(np.flatnonzero(is_inverted).tolist(), message)
    is_numbered = np.array([name.isdecimal() for name in names], bool)[objects.class_index]
    rows = np.flatnonzero(is_numbered & (objects.annotation_type != AnnotationType.POINT))
    yolo_rows = rows[(np.abs(values[rows][:, [1, 2, 3, 4, 5, 7]]) <= 1).all(1)]
    return errors | dict.fromkeys(yolo_rows.tolist(), YOLO_ROW_MESSAGE)


def find_truncated_rows(
    objects: Instances, names: list[str], last_rows: list[int], declared_classes: Sequence[str]
) -> dict[int, str]:
    """Find the rows whose class occurs once and is a prefix of another class.

    Args:
        last_rows: The rows to test, which end their file without a line break.
        declared_classes: Class names that are never reported.
    """
    classes, class_index = index_classes(names, declared_classes, objects.class_index)
    counts, keys, errors = np.bincount(class_index), list(map(compute_class_key, classes)), {}
    for row in last_rows:
        index = class_index[row]
        if counts[index] == 1 and classes[index] not in declared_classes:
            for other, key in zip(classes, keys, strict=True):
                if key != keys[index] and key.startswith(keys[index]):
                    errors[row] = (
                        f"the file ends in '{classes[index]}', which looks truncated from "
                        f"'{other}'. Finish the row, or end it with a new line."
                    )
    return errors
