"""Recognizing the detections that lie on masked or no-data pixels."""

from collections.abc import Callable

import numpy as np

from spwood_data.images.reader import ImageReader
from spwood_data.structures.instances import Instances


def find_boxes_on_missing_data(
    boxes: Instances, open_image: Callable[[int], ImageReader | None]
) -> np.ndarray:
    """Return the (N,) mask of the boxes that lack data at most of five points inside them.

    One pixel decides nothing, since the usual no-data values, 0 and 255, also occur in objects.

    Args:
        boxes: In the pixels of the image files.
        open_image: Returns the reader for an image index, or None if the image lacks no data.
    """
    mask = np.zeros(len(boxes), bool)
    order = np.argsort(boxes.image_index, kind="stable")
    image_indices, starts = np.unique(boxes.image_index[order], return_index=True)
    for image_index, rows in zip(image_indices.tolist(), np.split(order, starts)[1:], strict=True):
        if reader := open_image(image_index):
            centers = boxes.corners[rows].mean(1, keepdims=True)
            points = np.concatenate([centers, (centers + boxes.corners[rows]) / 2], 1)
            is_missing = reader.find_missing_points(points.reshape(-1, 2))
            mask[rows] = is_missing.reshape(len(rows), -1).mean(1) > 0.5
    return mask
