"""Converting the shapes and masks that labeling tools draw to the three annotation types."""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from spwood_data.geometry.boxes import compute_area, compute_corners
from spwood_data.storage.parsers import parse_number
from spwood_data.structures.instances import AnnotationType

# Contours that cover less of their common rectangle are probably separate objects.
_MIN_GROUP_COVERAGE = 0.1
_WORD = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+\d*(?![a-z])")
_ROTATION_WORD = re.compile(
    r"[ro]?(angle?|ang|theta|phi|yaw|heading|azimuth|bearing|direction|deg(rees?)?|rad(ians?)?)s?\d*"
    r"|rot|rotat\w*|orient\w*|(r|o|ro|rot)b?(nd)?box(es)?|obb|poly(gon)?|quad\w*|corners|[xy][34]"
)
_NONZERO_DIGIT = re.compile(r"[1-9]")


class Shape(NamedTuple):
    annotation_type: AnnotationType
    coordinates: Sequence[float]  # x and y of four corners


def from_point(x: float, y: float) -> Shape:
    return Shape(AnnotationType.POINT, [float(x), float(y)] * 4)


def from_hbox(xa: float, ya: float, xb: float, yb: float) -> Shape:
    """Return the horizontal box with the opposite corners (`xa`, `ya`) and (`xb`, `yb`)."""
    xa, ya, xb, yb = map(float, (xa, ya, xb, yb))
    (x0, x1), (y0, y1) = (xb, xa) if xb < xa else (xa, xb), (yb, ya) if yb < ya else (ya, yb)
    return Shape(AnnotationType.HBOX, [x0, y0, x1, y0, x1, y1, x0, y1])


def from_rbox(cx: float, cy: float, w: float, h: float, angle: float) -> Shape:
    """Return a rotated box from its center, size and `angle`, in radians clockwise on screen."""
    with np.errstate(invalid="ignore"):
        corners = compute_corners(np.array([cx, cy, w, h, angle], float))
    return Shape(AnnotationType.RBOX, corners.round(9).ravel().tolist())


def from_rotated_hbox(x0: float, y0: float, x1: float, y1: float, degrees: float) -> Shape:
    """Return a horizontal box rotated clockwise about its center by `degrees`."""
    return from_rbox((x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0, math.radians(degrees))


def from_polygon(points: Any) -> Shape:
    """Return four `points` unchanged, and any other count as their minimum-area rectangle."""
    outline = np.array(points, float).reshape(-1, 2)
    if len(outline) < 3 or not np.isfinite(outline).all():
        raise ValueError("a polygon needs three or more points, all finite")
    if len(outline) == 5 and (outline[0] == outline[4]).all():
        outline = outline[:4]
    if len(outline) != 4:
        import shapely

        envelope = shapely.oriented_envelope(shapely.multipoints(outline))
        outline = np.resize(shapely.get_coordinates(envelope), (4, 2)).round(9)
    return Shape(AnnotationType.RBOX, outline.ravel().tolist())


def is_parallelogram(corners: np.ndarray) -> np.ndarray:
    """Return which of the (N, 4, 2) quadrilaterals have diagonals that about bisect each other."""
    offset = np.abs(corners[:, ::2].sum(1) - corners[:, 1::2].sum(1)).max(1)
    return offset <= 0.1 * np.ptp(corners, axis=1).max(1)


def parse_points(value: object) -> list[list[float]]:
    """Convert a non-empty list of [x, y] pairs, or raise ValueError."""
    if not isinstance(value, list) or not value:
        raise ValueError("'points' is missing or empty; expected a list of x, y pairs")
    for pair in value:
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError(f"'points' holds {str(pair)[:40]}, which is not an x, y pair")
    return [[parse_number(x, "x"), parse_number(y, "y")] for x, y in value]


def compute_mask_outline(mask: np.ndarray, left: float = 0, top: float = 0) -> np.ndarray:
    """Return (N, 2) pixel corners whose convex hull is that of the mask.

    Args:
        mask: (H, W), nonzero on the object.
        left: The image's x coordinate of the mask's first column.
        top: The image's y coordinate of the mask's first row.
    """
    x = np.flatnonzero(mask.any(0))
    if not len(x):
        raise ValueError("the mask is empty. Remove it")
    columns = mask[:, x] != 0
    y0, y1 = columns.argmax(0), len(mask) - columns[::-1].argmax(0)
    return np.column_stack([np.tile([x, x + 1], 2).ravel() + left, np.r_[y0, y1, y0, y1] + top])


def enclose_outline(outline: np.ndarray) -> Shape:
    """Return the rotated box of (N, 2) points, clockwise on the screen from its top left corner."""
    corners = np.reshape(from_polygon(outline).coordinates, (4, 2))
    x, y = (corners - corners.mean(0)).T
    return from_polygon(corners[np.argsort(np.arctan2(y, x), kind="stable")])


def merge_outlines(contours: Sequence[np.ndarray], group_id: object) -> Shape:
    """Return the rotated box of one object from its (N, 2) `contours`."""
    merged = enclose_outline(np.vstack(contours))
    boxes = [merged, *map(from_polygon, contours)]
    with np.errstate(all="ignore"):  # the builder reports coordinates that overflow
        areas = compute_area(np.reshape([box.coordinates for box in boxes], (-1, 4, 2)))
    if areas[1:].sum() < _MIN_GROUP_COVERAGE * areas[0]:
        raise ValueError(
            f"{len(contours)} outlines share their class and group_id {group_id}, which makes "
            "them one object, but they lie far apart. Ungroup them, or draw one outline"
        )
    return merged


def reject_unknown_rotation(fields: Iterable[tuple[str, object]]) -> None:
    """Raise ValueError if one of the (name, value) `fields` beside a box may rotate it.

    A value of zero, or one without a number, rotates the box under no convention.
    """
    for name, value in fields:
        if _is_rotation_name(name) and _NONZERO_DIGIT.search(str(value)):
            raise ValueError(
                f"the box has a field '{name}' whose unit, direction and pivot are unknown. "
                "Export the four corners of each box, or remove the field if it is no rotation"
            )


@functools.lru_cache(maxsize=1024)
def _is_rotation_name(name: str) -> bool:
    return any(_ROTATION_WORD.fullmatch(word.lower()) for word in _WORD.findall(name))
