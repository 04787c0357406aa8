"""Areas of an image in which everything without a label is background."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import shapely

# "complete": every object in it has a label. "background": it holds no object. "rejected": the
# outline of a feature that the user rejected.
AreaKind = Literal["complete", "background", "rejected"]


class Area(NamedTuple):
    kind: AreaKind
    polygon: shapely.Polygon  # in the pixels of its image, and within its bounds


type ImageAreas = Mapping[str, tuple[Area, ...]]  # by image name; no value is empty


def crop_areas(areas: Sequence[Area], window: Sequence[float]) -> tuple[Area, ...]:
    """Return the parts of `areas` within the `window` x0, y0, x1, y1, in the window's pixels."""
    import shapely

    polygons = shapely.make_valid([area.polygon for area in areas], method="structure")
    left, top, right, bottom = window
    clipped = shapely.intersection(polygons, shapely.box(left, top, right, bottom))
    shifted = shapely.transform(clipped, lambda points: (points - (left, top)).round(3))
    parts, indices = shapely.get_parts(shifted, return_index=True)
    pairs = zip(parts, indices.tolist(), strict=True)
    return tuple(Area(areas[index].kind, part) for part, index in pairs if part.area > 0)


def is_inside_areas(areas: Sequence[Area], points: np.ndarray) -> np.ndarray:
    """Return the (N,) mask of the (N, 2) `points` that are in any of `areas`."""
    mask = np.zeros(len(points), bool)
    if areas and len(points):
        import shapely

        tree = shapely.STRtree(np.asarray(shapely.points(points)))
        mask[tree.query([area.polygon for area in areas], "intersects")[1]] = True
    return mask
