"""One picture of the boxes that were inferred for point labels, by class."""

from collections.abc import Callable

import numpy as np

from spwood_data.formatting import format_count
from spwood_data.images.raster import Raster
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Instances
from spwood_data.visualization.drawing import append_legend, draw_instance_crop

_COLUMN_COUNT, _MAX_ROW_COUNT = 12, 20  # more rows only if there are more classes
_CROP_SIZE, _GAP = 112, 2
_CONTEXT_FACTOR = 2.2  # so that a box around a part of an object looks wrong


def draw_point_sheet(
    points: Dataset, boxes: Instances, open_image: Callable[[int], Raster]
) -> np.ndarray:
    """Return (H, W, 3) RGB bytes: for each class a heading, and crops by ascending box size.

    If the points do not all fit, the rows are shared equally among the classes, and each class is
    sampled evenly from its smallest box to its largest.

    Args:
        points: At least one point label.
        boxes: The box of each point, in the same pixels.
        open_image: Returns the RGB pixels of an image index.
    """
    counts, pitch = np.bincount(boxes.class_index), _CROP_SIZE + _GAP
    needed_rows = -(-counts // _COLUMN_COUNT)
    limits = range(1, _MAX_ROW_COUNT + 1)
    row_limit = max((n for n in limits if needed_rows.clip(max=n).sum() <= limits[-1]), default=1)
    diagonals = boxes.corners[:, 2] - boxes.corners[:, 0]
    sizes = np.linalg.norm(diagonals, axis=1)
    sheet = np.zeros((0, _COLUMN_COUNT * pitch, 3), np.uint8)
    for class_index in np.flatnonzero(counts).tolist():
        rows = np.flatnonzero(boxes.class_index == class_index)
        count = min(len(rows), row_limit * _COLUMN_COUNT)
        sample = np.linspace(0, len(rows) - 1, count).round().astype(int)
        grid = np.zeros((-(-count // _COLUMN_COUNT) * pitch, *sheet.shape[1:]), np.uint8)
        for index, row in enumerate(rows[np.argsort(sizes[rows], kind="stable")[sample]].tolist()):
            top, left = (pitch * cell for cell in divmod(index, _COLUMN_COUNT))
            grid[top : top + _CROP_SIZE, left : left + _CROP_SIZE] = draw_instance_crop(
                open_image(int(boxes.image_index[row])),
                boxes[row : row + 1],
                _CROP_SIZE,
                reference=points.objects[row : row + 1],
                context_factor=_CONTEXT_FACTOR,
            )
        total = f"{count:,} of " * (count < len(rows)) + format_count(len(rows), "point")
        heading = f"{points.classes[class_index]}: {total}, from the smallest box to the largest"
        sheet = np.vstack([append_legend(sheet, {class_index: heading}), grid])
    return sheet
