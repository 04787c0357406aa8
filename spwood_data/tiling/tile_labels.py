"""Assigning a scene's labels to its tiles, and mapping them back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formatting import format_list
from spwood_data.geometry.boxes import compute_area, compute_hbox_corners, compute_hboxes
from spwood_data.geometry.iou import compute_intersection_area
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Instances
from spwood_data.tiling.tile_names import parse_tile_name
from spwood_data.tiling.windows import compute_windows

_WINDOW_SIZES = range(32, 16_385)
_MIN_AREA_FRACTION = 0.7
_TRUNCATED = 2  # `Instances.difficult` of an object that crosses a tile's edge


@dataclass(frozen=True)
class TileSet:
    """Tiles with their labels, and their locations in the scenes."""

    dataset: Dataset  # of the tiles, which have no files yet
    scene_index: np.ndarray  # (N,) image index of each tile's scene
    windows: np.ndarray  # (N, 3) left, top and size, in pixels of the scene


def tile_dataset(dataset: Dataset, size: int, gap: int, scales: Sequence[float] = (1,)) -> TileSet:
    """Compute the tiles of every scene and their labels, without reading pixels.

    Args:
        dataset: Scenes of known size.
        size: A tile's side, in pixels.
        gap: The overlap of neighboring tiles, in pixels.
        scales: As in mmrotate, each divides `size` and `gap`, and nothing is resampled.
    """
    if not 0 <= gap < size:
        raise SpwoodError(f"`gap` must be at least 0 and less than `size` ({size}), not {gap}.")
    if not all(scale > 0 and int(size / scale) in _WINDOW_SIZES for scale in scales):
        raise SpwoodError(
            f"`size` ({size}) divided by each of `scales` ({format_list(scales)}) must be from "
            f"{_WINDOW_SIZES[0]} to {_WINDOW_SIZES[-1]:,} pixels."
        )
    gap_by_size = {int(size / s): min(int(gap / s), int(size / s) - 1) for s in scales}
    locations: list[tuple[int, int, int, int]] = []  # scene index, left, top and size
    instances = []
    for scene_index, rows in enumerate(dataset.group_rows_by_image()):
        width, height = dataset.require_image_size(scene_index)
        for side, overlap in gap_by_size.items():
            windows = compute_windows(width, height, side, overlap)
            assigned = assign_instances_to_windows(dataset.objects[rows], windows)
            instances.append(replace(assigned, image_index=assigned.image_index + len(locations)))
            locations += [(scene_index, x, y, side) for x, y, *_ in windows.tolist()]
    names = [f"{dataset.names[index]}__{side}__{x}___{y}" for index, x, y, side in locations]
    table = np.array(locations, int).reshape(-1, 4)
    tiles = replace(
        Dataset.from_instances(names, dataset.classes, Instances.concatenate(instances)),
        is_labeled=dataset.is_labeled[table[:, 0]],
        is_complete=dataset.is_complete[table[:, 0]],
    )
    return TileSet(tiles, table[:, 0], table[:, 1:])


def assign_instances_to_windows(
    objects: Instances, windows: np.ndarray, *, keep_all: bool = True
) -> Instances:
    """Copy each object, unclipped, to each window with 70% of its area, or else to its best one.

    Args:
        objects: The instances of one scene, in its coordinates.
        windows: (N, 4) left, top, right and bottom.
        keep_all: False drops an object of which no window has 70%, as mmrotate does.

    Returns:
        Instances in window coordinates, whose `image_index` indexes `windows`.
    """
    hboxes = compute_hboxes(objects.corners)
    rows, window_indices = _find_candidate_windows(objects.corners, hboxes, windows)
    is_inside = ((hboxes[rows] - windows[window_indices]) * [1, 1, -1, -1]).min(1) >= 0
    fractions, crossing = is_inside.astype(float), objects.corners[rows[~is_inside]]
    window_corners = compute_hbox_corners(windows[window_indices[~is_inside]].astype(float))
    intersections = compute_intersection_area(crossing, window_corners)
    fractions[~is_inside] = (intersections / compute_area(crossing).clip(1e-6)).round(9)
    is_kept = fractions >= _MIN_AREA_FRACTION
    order = np.lexsort((-fractions, rows))
    is_kept[order[np.unique(rows[order], return_index=True)[1]]] |= keep_all
    assigned = objects[rows[is_kept]]
    return replace(
        assigned,
        image_index=window_indices[is_kept],
        corners=(assigned.corners - windows[window_indices[is_kept], None, :2]).round(9),
        difficult=np.where(is_inside[is_kept], assigned.difficult, np.int8(_TRUNCATED)),
    )


def _find_candidate_windows(
    corners: np.ndarray, hboxes: np.ndarray, windows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pair each object with the windows that its hbox touches, or else with the nearest one."""
    x0, y0, x1, y1 = np.ascontiguousarray(hboxes.T)
    touching = []
    # Windows come in columns, so each is compared only with the objects that its column touches.
    for (left, right), column in groupby(windows.tolist(), itemgetter(0, 2)):
        band = np.flatnonzero((x1 >= left) & (x0 <= right))
        starts, ends = y0[band], y1[band]
        touching += [band[(ends >= top) & (starts <= bottom)] for _, top, _, bottom in column]
    rows = np.concatenate(touching)
    window_indices = np.repeat(np.arange(len(windows)), list(map(len, touching)))
    outside_rows = np.flatnonzero(np.bincount(rows, minlength=len(corners)) == 0)
    centers = (windows[:, :2] + windows[:, 2:]) / 2
    nearest = [np.abs(centers - corners[row, 0]).sum(1).argmin() for row in outside_rows]
    return np.append(rows, outside_rows), np.append(window_indices, np.array(nearest, int))


def map_tiles_to_scenes(tiles: Dataset) -> Dataset:
    """Transform objects to scene coordinates, row for row. Copies in overlapping tiles remain."""
    locations, objects = [parse_tile_name(name) for name in tiles.names], tiles.objects
    scene_names = sorted({location.scene for location in locations})
    index_by_name = {name: index for index, name in enumerate(scene_names)}
    scene_indices = np.array([index_by_name[location.scene] for location in locations], int)
    transforms = np.array([location[1:] for location in locations], float).reshape(-1, 1, 3)
    transforms = transforms[objects.image_index]
    corners = (objects.corners + transforms[..., :2]) / transforms[..., 2:]
    objects = replace(objects, image_index=scene_indices[objects.image_index], corners=corners)
    return Dataset.from_instances(scene_names, tiles.classes, objects)
