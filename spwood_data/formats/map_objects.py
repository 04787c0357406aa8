"""Objects on the map: their coordinates, their size on the ground, and duplicates across images."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from spwood_data.geometry.boxes import compute_hboxes
from spwood_data.images.georeferencing import LONGITUDE_LATITUDE, Georeference, read_georeference
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Origin

_MIN_OVERLAP = 0.5  # above it, boxes in two images show one object
_EDGE_MARGIN = 2  # pixels; a box this close to its image's edge may be truncated
_CLICK_RADIUS = 1e-6  # degrees, about 0.1 m: two copies of one click are closer


@dataclass(frozen=True)
class MapObjects:
    """A dataset's objects in longitude and latitude. Values are NaN for an object off the map."""

    dataset: Dataset
    georeferences: list[Georeference | None]  # for each image
    corners: np.ndarray  # (N, 4, 2); across the antimeridian, longitudes pass 180
    weak_corners: np.ndarray  # (N, 2, 2) opposite corners of `Instances.weak_bounds`
    is_duplicate: np.ndarray  # (N,) an overlapping image shows the same object better

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Read the georeferencing of the images, and find the duplicates."""
        georeferences = [read_georeference(path) if path else None for path in dataset.paths]
        objects = dataset.objects
        pixels = np.concatenate([objects.corners, objects.weak_bounds.reshape(-1, 2, 2)], 1)
        points, is_truncated = np.full(pixels.shape, np.nan), np.zeros(len(objects), bool)
        for georeference, rows in zip(georeferences, dataset.group_rows_by_image(), strict=True):
            if georeference and len(rows):
                points[rows] = georeference.to_map(pixels[rows], LONGITUDE_LATITUDE)
                lows, highs = np.hsplit(compute_hboxes(objects.corners[rows]), 2)
                is_truncated[rows] = (
                    np.minimum(lows, georeference.size - highs).min(1) < _EDGE_MARGIN
                )
        points[~np.isfinite(points[:, :4]).all((1, 2))] = np.nan
        points[..., 0] = np.unwrap(points[..., 0], period=360)
        is_duplicate = _find_duplicates(dataset, points[:, :4], points[:, 4:], is_truncated)
        return cls(dataset, georeferences, points[:, :4], points[:, 4:], is_duplicate)

    @property
    def is_on_map(self) -> np.ndarray:
        """(N,) mask of the objects that have map coordinates."""
        return np.isfinite(self.corners[:, 0, 0])


def _find_duplicates(
    dataset: Dataset, corners: np.ndarray, weak_corners: np.ndarray, is_truncated: np.ndarray
) -> np.ndarray:
    """Suppress greedily across images. An object suppresses at most one in each other image.

    A person's label is preferred, then a box that its image shows whole, then the higher score.
    """
    objects, is_duplicate = dataset.objects, np.zeros(len(corners), bool)
    rows = np.flatnonzero(np.isfinite(corners[:, 0, 0]))
    if len(np.unique(objects.image_index[rows])) < 2:
        return is_duplicate
    rows = rows[np.lexsort((-objects.score[rows], is_truncated[rows], objects.origin[rows]))]
    pairs, similarities = _find_similar_pairs(dataset, corners, weak_corners, rows)
    first, second = rows[pairs[:, np.lexsort((-similarities, pairs[0]))]].tolist()
    images, used = objects.image_index.tolist(), set()
    for row, other in zip(first, second, strict=True):
        if not (is_duplicate[row] or is_duplicate[other] or (row, images[other]) in used):
            is_duplicate[other] = True
            used.add((row, images[other]))
    return is_duplicate


def _find_similar_pairs(
    dataset: Dataset, corners: np.ndarray, weak_corners: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return (2, P) ascending indices into `rows` that may be one object, and their similarity."""
    import shapely

    objects = dataset.objects[rows]
    shapes = shapely.convex_hull(shapely.multipoints(corners[rows]))
    is_point = shapely.area(shapes) == 0
    shapes[is_point] = shapely.buffer(shapes[is_point], _CLICK_RADIUS, quad_segs=1)
    first, second = pairs = shapely.STRtree(shapes).query(shapes)
    is_candidate = (first < second) & (objects.image_index[first] != objects.image_index[second])
    first, second = pairs = pairs[:, is_candidate]
    areas = shapely.area(shapes)
    intersections = shapely.area(shapely.intersection(shapes[first], shapes[second]))
    ious = intersections / (areas[first] + areas[second] - intersections)
    # A truncated box is a part of the whole one, so it is measured against the smaller area.
    is_match = intersections > _MIN_OVERLAP * np.minimum(areas[first], areas[second])
    clicks = weak_corners[rows].mean(1)
    is_same_click = np.abs(clicks[first] - clicks[second]).max(1) < _CLICK_RADIUS
    is_same_class = objects.class_index[first] == objects.class_index[second]
    is_predicted = objects.origin[second] == Origin.MODEL_LABELED
    is_similar = np.where(
        is_same_class, is_match | is_same_click, is_predicted & (ious > _MIN_OVERLAP)
    )
    return pairs[:, is_similar], (ious + is_same_click)[is_similar]
