"""A descriptor of the ground around a box, by which unfamiliar ground is recognized."""

from collections.abc import Callable

import numpy as np

from spwood_data.images.raster import Raster, read_overview
from spwood_data.structures.instances import Instances

_THUMBNAIL_SIZE = 32
# In gray levels: the differences at which ground counts as another kind.
_UNITS = np.array([40, 15, 15, 20, 8])


def describe_ground(boxes: Instances, open_image: Callable[[int], Raster], side: int) -> np.ndarray:
    """Return (N, 5): brightness, two color differences, contrast and texture around each box.

    Args:
        boxes: Boxes or points.
        open_image: Returns the RGB pixels of an image index. It is called once for each image.
        side: Of the square that is described, in pixels.
    """
    descriptors = np.zeros((len(boxes), len(_UNITS)))
    for image_index in np.unique(boxes.image_index).tolist():
        raster = open_image(image_index)
        limits = (np.array(raster.shape[1::-1]) - side).clip(0)
        for row in np.flatnonzero(boxes.image_index == image_index).tolist():
            left, top = np.clip(boxes.corners[row].mean(0) - side / 2, 0, limits).astype(int)
            window = slice(top, top + side), slice(left, left + side)
            pixels = read_overview(raster, _THUMBNAIL_SIZE / side, window).astype(float)
            gray, (red, green, blue) = pixels.mean(2), pixels.mean((0, 1))
            texture = np.abs(np.diff(gray, axis=0)).sum() + np.abs(np.diff(gray, axis=1)).sum()
            texture /= 2 * gray.size
            descriptors[row] = gray.mean(), red - green, blue - green, gray.std(), texture
    return descriptors / _UNITS
