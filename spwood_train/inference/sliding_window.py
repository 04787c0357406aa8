"""Reading a scene in overlapping windows, and merging their detections."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spwood_data.geometry.boxes import compute_hboxes
from spwood_data.geometry.nms import apply_rotated_nms
from spwood_data.images.raster import Raster, read_overview
from spwood_data.images.resizing import resize_image
from spwood_data.structures.instances import Instances
from spwood_data.tiling.windows import DEFAULT_TILE_GAP, DEFAULT_TILE_SIZE, compute_windows

_MAX_WINDOW_PIXELS = 1 << 26  # before resizing; a larger window is read in strips
_MAX_BATCH_SIZE = 64  # windows
_SEAM_MARGIN = 8  # network pixels; a box this close to a window's edge counts as truncated
_SEAM_IOU = 0.1  # two fragments of one long object may overlap little


class Window(NamedTuple):
    image_index: int
    scene_windows: np.ndarray  # (N, 4) all windows of the scene, from `WindowLayout`
    window_index: int  # into `scene_windows`
    pixels: np.ndarray  # (H, W, C) at the network's scale
    scale: float  # network pixels per scene pixel
    level: int = 0  # of the image pyramid, from the finest
    offset: tuple[int, int] = (0, 0)  # (x, y) in network pixels, if `pixels` are a crop of it

    @property
    def bounds(self) -> np.ndarray:
        """Left, top, right and bottom in scene pixels."""
        return self.scene_windows[self.window_index]


class WindowLayout(NamedTuple):
    """How windows cover a scene. Sizes are in network pixels; the default is DOTA's tiling."""

    size: int = DEFAULT_TILE_SIZE
    gap: int = DEFAULT_TILE_GAP
    is_minimal: bool = False  # windows shrink from `size` until they overlap by only `gap`

    def compute_windows(self, scene: Raster, scale: float) -> np.ndarray:
        """Return (N, 4) left, top, right, bottom in the pixels of a scene resized by `scale`."""
        size, gap = round(self.size / scale), round(self.gap / scale)
        height, width = scene.shape[:2]
        if not self.is_minimal:
            return compute_windows(width, height, size, gap)
        columns, rows = (_divide_evenly(length, size, gap) for length in (width, height))
        return np.array([(x0, y0, x1, y1) for x0, x1 in columns for y0, y1 in rows])


# By `detection.windows`.
WINDOW_LAYOUTS = {"tiles": WindowLayout(), "minimal": WindowLayout(1280, is_minimal=True)}


def _divide_evenly(length: int, max_size: int, gap: int) -> list[tuple[int, int]]:
    """Return the fewest and shortest equal intervals that cover `length` and overlap by `gap`."""
    count = max(1, math.ceil((length - gap) / (max_size - gap)))
    size = math.ceil((length + gap * (count - 1)) / count)
    starts = (index * (length - size) // max(1, count - 1) for index in range(count))
    return [(start, start + size) for start in starts]


def read_windows(
    image_index: int, scene: Raster, scale: float, windows: np.ndarray, indices: Iterable[int]
) -> Iterator[Window]:
    """Yield those of the scene's (N, 4) `windows` that are at `indices`, resized by `scale`."""
    for index in indices:
        left, top, right, bottom = windows[index].tolist()
        slices = slice(top, bottom), slice(left, right)
        if (bottom - top) * (right - left) > _MAX_WINDOW_PIXELS:
            pixels = read_overview(scene, scale, slices)
        else:
            pixels = resize_image(scene[slices], scale)
        yield Window(image_index, windows, index, pixels, scale)


def batch_windows(windows: Iterable[Window], pixel_count: int) -> Iterator[list[Window]]:
    """Yield lists of consecutive windows, each of which ends once it has `pixel_count` pixels."""
    batch, total = [], 0
    for window in windows:
        batch.append(window)
        total += math.prod(window.pixels.shape[:2])
        if total >= pixel_count or len(batch) == _MAX_BATCH_SIZE:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def merge_window_detections(
    results: Iterable[tuple[Window, Instances]], iou_threshold: float
) -> Instances:
    """Return the detections of one scene in scene pixels, without duplicates.

    Args:
        results: Each window with its detections, in scene pixels from the window's corner.
        iou_threshold: Of NMS across windows. A truncated box is suppressed at a lower IoU.
    """
    by_window, masks = zip(*(_map_to_scene(*result) for result in results), strict=True)
    if len(by_window) == 1:
        return by_window[0]
    merged = Instances.concatenate(by_window)
    rows = apply_rotated_nms(merged.corners, merged.score, merged.class_index, iou_threshold)
    merged, is_truncated = merged[rows], np.concatenate(masks)[rows]
    seam_threshold = min(iou_threshold, _SEAM_IOU)
    rows = apply_rotated_nms(merged.corners, merged.score, merged.class_index, seam_threshold)
    return merged[~is_truncated | np.isin(np.arange(len(merged)), rows)]


def _map_to_scene(window: Window, detections: Instances) -> tuple[Instances, np.ndarray]:
    """Translate to scene pixels, and drop truncated boxes that another window contains whole.

    Returns:
        The remaining detections, and the mask of those that are truncated.
    """
    windows, bounds = window.scene_windows, window.bounds
    corners = detections.corners + bounds[:2]
    image_index = np.full(len(detections), window.image_index)
    detections = replace(detections, image_index=image_index, corners=corners)
    margin = _SEAM_MARGIN / window.scale
    hboxes = compute_hboxes(corners) + margin * np.array([-1, -1, 1, 1])
    hboxes = hboxes.clip(0, np.tile(windows[-1, 2:], 2))  # the scene's own edge is not a seam

    def is_inside(outer: np.ndarray) -> np.ndarray:
        return ((hboxes[:, :2] >= outer[..., :2]) & (hboxes[:, 2:] <= outer[..., 2:])).all(-1)

    neighbors = windows[((windows[:, :2] < bounds[2:]) & (windows[:, 2:] > bounds[:2])).all(1)]
    is_kept = is_inside(bounds) | ~is_inside(neighbors[:, None]).any(0)
    return detections[is_kept], ~is_inside(bounds)[is_kept]
