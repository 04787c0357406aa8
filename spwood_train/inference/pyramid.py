"""Detection on an image pyramid, for objects that are longer than any that the network learns.

Training shrinks each object to a limited range of lengths. At the run's scale a longer one shows
only its parts, so a scene is also searched at coarser levels, and each level scores only the boxes
whose length suits it.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import shapely

from spwood_data.geometry.boxes import compute_enclosing_boxes
from spwood_data.geometry.nms import apply_rotated_nms
from spwood_data.geometry.spatial_index import find_best_overlaps
from spwood_data.images.raster import Raster
from spwood_data.images.resizing import blur_image
from spwood_data.structures.instances import Instances
from spwood_train.config.schema import DetectionConfig
from spwood_train.inference.sliding_window import (
    Window,
    WindowLayout,
    merge_window_detections,
    read_windows,
)

LEVEL_FACTOR = 0.4  # the scale of a level over that of the next finer one
# A level's weight is linear in the log of a box's length, in that level's network pixels.
_RISING_LENGTHS, _FALLING_LENGTHS = (32, 80), (160, 226)
MAX_FINE_LENGTH = _FALLING_LENGTHS[1]  # the finest level has no weight for a longer box
_MATCH_IOU = 0.4  # above it, boxes of two levels are one object


def read_pyramid_windows(
    image_index: int,
    scene: Raster,
    scale: float,
    layout: WindowLayout,
    config: DetectionConfig,
    window_indices: Iterable[int] | None = None,
) -> Iterator[Window]:
    """Yield the windows at `window_indices`, by default all, after the coarser ones over them.

    Args:
        image_index: Stored in each window.
        scene: The image.
        scale: Network pixels per scene pixel on the finest level.
        layout: The windows of every level.
        config: Supplies `pyramid_levels` and `pyramid_blur`.
        window_indices: Into the finest level's windows.
    """
    windows = layout.compute_windows(scene, scale)
    indices = list(range(len(windows)) if window_indices is None else window_indices)
    for level in range(1, config.pyramid_levels):
        level_scale = scale * LEVEL_FACTOR**level
        if min(scene.shape[:2]) * level_scale < _RISING_LENGTHS[0]:
            break
        covering = _select_covering_windows(scene, level_scale, layout, windows, indices)
        for window in read_windows(image_index, scene, level_scale, *covering):
            yield window._replace(
                level=level, pixels=blur_image(window.pixels, config.pyramid_blur)
            )
    yield from read_windows(image_index, scene, scale, windows, indices)


def _select_covering_windows(
    scene: Raster, scale: float, layout: WindowLayout, fine_windows: np.ndarray, indices: list[int]
) -> tuple[np.ndarray, list[int]]:
    """Return (N, 4) windows for `scale`, and the indices of those that cover the fine `indices`.

    A few fine windows of a large scene cost fewer pixels with a margin than the level's own do.
    """
    windows, selected = layout.compute_windows(scene, scale), fine_windows[indices, None]
    is_needed = ((windows[:, :2] < selected[..., 2:]) & (windows[:, 2:] > selected[..., :2])).all(2)
    own_indices = np.unique(is_needed.nonzero()[1]).tolist()
    widened = _widen_windows(fine_windows, round(layout.gap / scale / 2))
    widened = widened.clip(0, np.tile(fine_windows[-1, 2:], 2))
    is_cheaper = _compute_area(widened[indices]) < _compute_area(windows[own_indices])
    return (widened, indices) if is_cheaper else (windows, own_indices)


def _widen_windows(windows: np.ndarray, margin: int) -> np.ndarray:
    return windows + np.array([-margin, -margin, margin, margin])


def _compute_area(windows: np.ndarray) -> int:
    return int((windows[:, 2:] - windows[:, :2]).prod(1).sum())


def merge_pyramid_detections(
    results: Iterable[tuple[Window, Instances]], iou_threshold: float
) -> Instances:
    """Return the detections of one scene in scene pixels, without duplicates.

    Args:
        results: Each window with its detections, in the order of `read_pyramid_windows`.
        iou_threshold: Of NMS across windows and levels.
    """
    searched: list[np.ndarray] = []  # windows of the finest level

    def record_windows() -> Iterator[tuple[Window, Instances]]:
        for window, detections in results:
            if not window.level:
                searched.append(window.bounds)
            yield window, detections

    levels = itertools.groupby(record_windows(), lambda result: result[0].scale)
    merged = {scale: merge_window_detections(items, iou_threshold) for scale, items in levels}
    if len(merged) == 1 and searched:
        return merged.popitem()[1]
    fused = fuse_levels({scale: merged[scale] for scale in sorted(merged)[::-1]}, iou_threshold)
    return fused[_find_centers_inside(fused, searched)]


def fuse_levels(detections_by_scale: Mapping[float, Instances], iou_threshold: float) -> Instances:
    """Apply NMS across levels, and give each box the weighted mean of the levels' scores for it.

    A level that suits a box and does not detect it scores it 0. Clutter seldom scores high on two
    levels, so the mean also removes false positives.

    Args:
        detections_by_scale: Of one scene, in its pixels, finest level first.
        iou_threshold: A box is suppressed above this IoU with a better box of its class.
    """
    scales, levels = list(detections_by_scale), list(detections_by_scale.values())
    pooled = Instances.concatenate(levels)
    weights = _compute_level_weights(pooled, scales)
    own_levels = np.repeat(np.arange(len(levels)), list(map(len, levels)))
    is_own = own_levels[:, None] == np.arange(len(levels))
    priorities = pooled.score * weights[is_own]
    rows = np.flatnonzero(priorities > 0)
    corners, classes = pooled.corners[rows], pooled.class_index[rows]
    rows = rows[apply_rotated_nms(corners, priorities[rows], classes, iou_threshold)]
    kept, weights = pooled[rows], weights[rows]
    scores = is_own[rows] * kept.score[:, None]
    needs_match = ~is_own[rows] & (weights > 0)
    for index, level in enumerate(levels):
        others = np.flatnonzero(needs_match[:, index])
        queries = kept.corners[others], kept.class_index[others]
        matches, _ = find_best_overlaps(*queries, level.corners, level.class_index, _MATCH_IOU)
        scores[others, index] = np.append(level.score, 0)[matches]  # -1 is no match
    kept = replace(kept, score=np.average(scores, 1, weights))
    return kept[np.argsort(-kept.score, kind="stable")]


def _compute_level_weights(boxes: Instances, scales: list[float]) -> np.ndarray:
    """Return (N, levels) weights. The finest level has no lower limit, the coarsest no upper."""
    lengths = compute_enclosing_boxes(boxes.corners)[:, 2:4].max(1, initial=1e-6)
    log_lengths = np.log(np.outer(lengths, scales))
    rising = np.interp(log_lengths, np.log(_RISING_LENGTHS), (0, 1))
    falling = np.interp(log_lengths, np.log(_FALLING_LENGTHS), (1, 0))
    rising[:, 0] = falling[:, -1] = 1
    return rising * falling


def _find_centers_inside(boxes: Instances, windows: list[np.ndarray]) -> np.ndarray:
    """Return the mask of the `boxes` whose center is in a window, or within a pixel of it."""
    bounds = _widen_windows(np.reshape(windows, (-1, 4)), 1)
    tree = shapely.STRtree(shapely.box(*bounds.T))
    rows, _ = tree.query(shapely.points(boxes.corners.mean(1)))
    return np.bincount(rows, minlength=len(boxes)) > 0
