"""Cropping the finest level's windows to the regions in which the next level detects anything.

That level costs a sixth as much. It gives low scores to objects that are too small for it, but
seldom none.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from spwood_data.geometry.boxes import compute_enclosing_boxes, compute_hboxes
from spwood_data.structures.instances import Instances
from spwood_train.inference.postprocessing import CANDIDATES_PER_LEVEL
from spwood_train.inference.pyramid import MAX_FINE_LENGTH
from spwood_train.inference.raw_detections import BatchOutput
from spwood_train.inference.sliding_window import Window

PROPOSAL_LEVEL = 1
_PROPOSAL_SCORE_FRACTION = 0.6  # of a class's score threshold
# In network pixels. Crops begin at multiples of the cell size, and so keep the window's locations.
_MARGIN, _CELL_SIZE = 96, 32


def run_proposed_regions(
    windows: Iterable[Window],
    run_batches: Callable[[Iterable[Window]], Iterator[BatchOutput]],
    score_thresholds: np.ndarray,
    fine_scale: float,
) -> Iterator[BatchOutput]:
    """Yield `run_batches(windows)`, with crops in place of the finest level's windows.

    Args:
        windows: In the order of `read_pyramid_windows`.
        run_batches: Starts the network.
        score_thresholds: For each class, the minimum score of a reliable detection.
        fine_scale: Network pixels per scene pixel on the finest level.
    """

    def iterate_regions(outputs: list[BatchOutput]) -> Iterator[np.ndarray]:
        for batch, (untransformed, *_) in outputs:
            candidates = untransformed.decode_candidates()
            for index, window in enumerate(batch):
                in_window = candidates[candidates.image_index == index]
                yield propose_regions(window, in_window, score_thresholds, fine_scale)

    for _, scene_windows in itertools.groupby(windows, lambda window: window.image_index):
        outputs: list[BatchOutput] = []  # of `PROPOSAL_LEVEL`, which a tiny scene lacks
        for level, group in itertools.groupby(scene_windows, lambda window: window.level):
            if outputs and not level:
                regions = np.vstack([*iterate_regions(outputs)])
                group = (crop for window in group for crop in crop_to_regions(window, regions))
            for output in run_batches(group):
                if level == PROPOSAL_LEVEL:
                    outputs.append(output)
                yield output


def propose_regions(
    window: Window, candidates: Instances, score_thresholds: np.ndarray, fine_scale: float
) -> np.ndarray:
    """Return (N, 4) hboxes in scene pixels, from the `candidates` in the pixels of `window`."""
    min_scores = _PROPOSAL_SCORE_FRACTION * score_thresholds[candidates.class_index]
    corners = candidates.corners[candidates.score >= min_scores] / window.scale + window.bounds[:2]
    if len(corners) >= CANDIDATES_PER_LEVEL:  # the network may have dropped further ones
        return window.bounds[None]
    lengths = compute_enclosing_boxes(corners)[:, 2:4].max(1)
    return compute_hboxes(corners[lengths * fine_scale < MAX_FINE_LENGTH])


def crop_to_regions(window: Window, regions: np.ndarray) -> Iterator[Window]:
    """Yield disjoint crops of `window` that cover the (N, 4) `regions` with a margin.

    There is at least one, so that the window counts as searched and as progress.
    """
    height, width = window.pixels.shape[:2]
    grid = np.zeros((-(-height // _CELL_SIZE), -(-width // _CELL_SIZE)), bool)
    origin = window.bounds[[0, 1, 0, 1]]
    hboxes = (regions - origin) * window.scale
    hboxes += _MARGIN * np.array([-1, -1, 1, 1])
    cells = np.rint(hboxes / _CELL_SIZE).astype(int)
    cells = cells.clip(0, np.tile(grid.shape[::-1], 2))
    for left, top, right, bottom in cells[(cells[:, 2:] > cells[:, :2]).all(1)].tolist():
        grid[top:bottom, left:right] = True
    for rectangle in cover_with_rectangles(grid) or [(0, 0, 1, 1)]:
        left, top, right, bottom = (_CELL_SIZE * index for index in rectangle)
        yield window._replace(pixels=window.pixels[top:bottom, left:right], offset=(left, top))


def cover_with_rectangles(
    grid: np.ndarray, left: int = 0, top: int = 0
) -> list[tuple[int, int, int, int]]:
    """Split a boolean `grid` along its empty rows and columns, until no part has any.

    Returns:
        The left, top, right and bottom of each part, with the grid's corner at `left` and `top`.
    """
    height, width = grid.shape
    if (rows := _find_runs(grid.any(1))) != [[0, height]]:
        parts = [(grid[start:end], left, top + start) for start, end in rows]
    elif (columns := _find_runs(grid.any(0))) != [[0, width]]:
        parts = [(grid[:, start:end], left + start, top) for start, end in columns]
    else:
        return [(left, top, left + width, top + height)]
    return [rectangle for part in parts for rectangle in cover_with_rectangles(*part)]


def _find_runs(mask: np.ndarray) -> list[list[int]]:
    """Return the start and the end of each run of true values."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()
