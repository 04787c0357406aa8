"""The input and the result of `Predictor.predict_image`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from spwood_data.errors import SpwoodError
from spwood_data.geometry.boxes import compute_enclosing_boxes
from spwood_data.structures.instances import Instances

_MAX_USUAL_CHANNEL_COUNT = 4


@dataclass(frozen=True)
class Detections:
    """The N objects in one image, by descending score, in its pixels with x right and y down.

    Attributes:
        class_names: (N,) strings.
        corners: (N, 4, 2) x and y of each box's corners.
        boxes: (N, 5) center x, center y, length, width, and the angle of the length in radians
            from the x axis, clockwise on the screen, in [-pi/2, pi/2).
        scores: (N,) from 0 to 1.
    """

    class_names: np.ndarray
    corners: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray

    @classmethod
    def from_instances(cls, instances: Instances, classes: Sequence[str]) -> Self:
        ordered = instances[np.argsort(-instances.score, kind="stable")]
        names, boxes = np.array(classes, str), compute_enclosing_boxes(ordered.corners)
        return cls(names[ordered.class_index], ordered.corners, boxes, ordered.score)

    def __len__(self) -> int:
        return len(self.scores)


def validate_image_array(image: ArrayLike) -> np.ndarray:
    """Return `image` as (H, W, C) numbers, keeping a NumPy mask, or raise `SpwoodError`."""
    array = np.asanyarray(image)
    if array.dtype.kind not in "uifc":
        raise SpwoodError(
            f"`image` must be an array of integers or floats, not of {array.dtype}. For a file, "
            "use spwood_train.predict."
        )
    if array.ndim not in (2, 3) or not array.size:
        raise SpwoodError(f"`image` must have the shape (H, W) or (H, W, C), not {array.shape}.")
    array = array if array.ndim == 3 else array[..., None]
    if array.shape[0] < min(array.shape[1:]) and array.shape[2] > _MAX_USUAL_CHANNEL_COUNT:
        raise SpwoodError(
            f"`image` has the shape {array.shape}, with the channels first. It must be (H, W, C): "
            "pass np.moveaxis(image, 0, -1)."
        )
    return array
