"""Box representations and their conversions. These conventions hold throughout spwood.

Coordinates are in pixels, with x to the right and y down. Pixel (0, 0) covers the square from
(0, 0) to (1, 1).

- A *box* is (cx, cy, w, h, angle). The angle is that of the w axis, in radians from the x axis,
  clockwise on the screen. Its canonical range is [-pi/2, pi/2).
- An *hbox* is an axis-aligned box (xmin, ymin, xmax, ymax).
- *Corners* are (..., 4, 2) vertices of a quadrilateral, in either direction, from any start.

An `xp` parameter is the array module, `numpy` or `torch`, that matches the other arguments.
"""

import math
from types import ModuleType
from typing import Any

import numpy as np

Array = Any  # a NumPy array or a torch tensor
_CHUNK_SIZE = 4096  # boxes that fit in the CPU cache


def wrap_angle(angle: Array) -> Array:
    """Return the angle of the same axis in [-pi/2, pi/2)."""
    return (angle + math.pi / 2) % math.pi - math.pi / 2


def rotate_into_frame(x: Array, y: Array, angle: Array, xp: ModuleType = np) -> tuple[Array, Array]:
    """Return the components of the vector (x, y) along and across the axis at `angle`."""
    cos, sin = xp.cos(angle), xp.sin(angle)
    return x * cos + y * sin, y * cos - x * sin


def compute_corners(boxes: Array, xp: ModuleType = np) -> Array:
    """Convert (..., 5) boxes to (..., 4, 2) corners, clockwise on the screen."""
    w, h = boxes[..., 2] / 2, boxes[..., 3] / 2
    along, across = xp.stack([-w, w, w, -w], -1), xp.stack([-h, -h, h, h], -1)
    offsets = xp.stack(rotate_into_frame(along, across, -boxes[..., 4:], xp), -1)
    return offsets + boxes[..., None, :2]


def compute_enclosing_boxes(corners: np.ndarray) -> np.ndarray:
    """Return the (N, 5) minimum-area boxes around (N, 4, 2) corners, with w as the long side."""
    # One side of that box lies on the convex hull, so on a line through two of the corners.
    chords = corners[:, [1, 2, 3, 0, 2, 3]] - corners[:, [0, 1, 2, 3, 0, 1]]
    angles = np.ascontiguousarray(np.arctan2(chords[..., 1], chords[..., 0]).T)
    x, y = np.ascontiguousarray(corners.T)[:, :, None]  # N last, for contiguous inner loops
    rotated = np.stack(rotate_into_frame(x, y, angles))
    low, high = rotated.min(1), rotated.max(1)
    best = ..., (high - low).prod(0).argmin(0), np.arange(len(corners))
    angle, center, (w, h) = angles[best], (low + high)[best] / 2, (high - low)[best]
    cx, cy = rotate_into_frame(center[0], center[1], -angle)
    long_axis = wrap_angle(np.where(w >= h, angle, angle + math.pi / 2))
    return np.stack([cx, cy, np.maximum(w, h), np.minimum(w, h), long_axis], -1)


def compute_hboxes(corners: np.ndarray) -> np.ndarray:
    """Return the (N, 4) hboxes that enclose (N, 4, 2) corners."""
    hboxes = np.empty((len(corners), 4), corners.dtype)
    for start in range(0, len(corners), _CHUNK_SIZE):
        rows = slice(start, start + _CHUNK_SIZE)
        columns = np.ascontiguousarray(corners[rows].T)  # reduces many times faster with N last
        hboxes[rows, :2], hboxes[rows, 2:] = columns.min(1).T, columns.max(1).T
    return hboxes


def compute_hbox_corners(hboxes: np.ndarray) -> np.ndarray:
    """Convert (N, 4) hboxes to (N, 4, 2) corners, clockwise from the top left."""
    return hboxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)


def compute_area(corners: Array) -> Array:
    """Return the area of (..., 4, 2) corners: half the cross product of the diagonals."""
    first, second = corners[..., 2, :] - corners[..., 0, :], corners[..., 3, :] - corners[..., 1, :]
    return abs(first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]) / 2
