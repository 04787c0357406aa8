"""Cutting both sides of an evaluation into the tiles that mmrotate scores."""

from dataclasses import replace

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Instances
from spwood_data.tiling.tile_labels import assign_instances_to_windows
from spwood_data.tiling.tile_names import parse_tile_name
from spwood_data.tiling.windows import DEFAULT_TILE_GAP, DEFAULT_TILE_SIZE, compute_windows


def cut_into_tiles(detections: Dataset, truth: Dataset) -> tuple[Dataset, Dataset]:
    """Return the detections and the ground truth with one image per tile.

    Ground truth that consists of tiles is returned unchanged. Otherwise a box goes to every tile
    that holds 70% of its area, unless it was detected in a tile. Boxes are in their scene's
    coordinates, and a tile has its scene's file.
    """
    if all(parse_tile_name(name).scene != name for name in truth.names):
        return detections, truth
    windows = [_compute_scene_windows(truth, index) for index in range(len(truth.names))]
    scene_index = np.repeat(np.arange(len(windows)), list(map(len, windows)))
    origins = np.concatenate(windows)[:, :2]
    names = [
        f"{truth.names[index]}__{DEFAULT_TILE_SIZE}__{x}___{y}"
        for index, (x, y) in zip(scene_index.tolist(), origins.tolist(), strict=True)
    ]
    tiles = Dataset.from_instances(names, truth.classes, _copy_to_tiles(truth, windows))
    tiles = replace(tiles, paths=tuple(truth.paths[index] for index in scene_index))

    scene_names, known_names = set(truth.names), {*truth.names, *names}
    for name in detections.names:
        if name not in known_names and parse_tile_name(name).scene in scene_names:
            raise SpwoodError(
                f"The detections name '{name}', which is not one of the {DEFAULT_TILE_SIZE} px "
                f"tiles with a gap of {DEFAULT_TILE_GAP}. Set `data` to the tiles that they are in."
            )
    in_tiles = detections.align_images(tiles).objects
    in_tiles = replace(in_tiles, corners=in_tiles.corners + origins[in_tiles.image_index, None])
    in_scenes = _copy_to_tiles(detections.align_images(truth), windows)
    return replace(tiles, objects=Instances.concatenate([in_tiles, in_scenes])), tiles


def _compute_scene_windows(truth: Dataset, image_index: int) -> np.ndarray:
    """Return the (N, 4) windows of a scene. A small scene's window extends past it, as padding."""
    if (size := truth.get_image_size(image_index)) is None:
        raise SpwoodError(
            f"The mmrotate protocol cuts scenes into tiles, but '{truth.names[image_index]}' has "
            "no image file to give its size. Add the images, or set `data` to tiles."
        )
    origins = compute_windows(*size, DEFAULT_TILE_SIZE, DEFAULT_TILE_GAP)[:, :2]
    return np.hstack([origins, origins + DEFAULT_TILE_SIZE])


def _copy_to_tiles(scenes: Dataset, windows: list[np.ndarray]) -> Instances:
    """Return the objects with `image_index` into the concatenation of each scene's `windows`."""
    parts, start = [], 0
    for rows, scene_windows in zip(scenes.group_rows_by_image(), windows, strict=True):
        copies = assign_instances_to_windows(scenes.objects[rows], scene_windows, keep_all=False)
        offsets = scene_windows[copies.image_index, None, :2]
        corners = copies.corners + offsets
        parts.append(replace(copies, image_index=copies.image_index + start, corners=corners))
        start += len(scene_windows)
    return Instances.concatenate(parts)
