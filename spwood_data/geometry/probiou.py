"""ProbIoU (Llerena et al., 2021): 1 minus the Hellinger distance between two boxes as Gaussians."""

import math

import numpy as np

from spwood_data.geometry.boxes import compute_corners
from spwood_data.geometry.spatial_index import PairIndex


def compute_probiou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the ProbIoU of each pair of (N, 5) boxes that have an area."""
    xx, yy, xy = (_compute_covariances(first) + _compute_covariances(second)) / 2
    determinant = xx * yy - xy**2
    dx, dy = (first[:, :2] - second[:, :2]).T
    squared_distance = (yy * dx**2 + xx * dy**2 - 2 * xy * dx * dy) / determinant
    area_product = first[:, 2:4].prod(1) * second[:, 2:4].prod(1)
    shape_factor = np.sqrt(area_product / 144 / determinant)
    coefficient = shape_factor * np.exp(-squared_distance / 8)  # Bhattacharyya's
    return 1 - np.sqrt((1 - coefficient).clip(0))


def find_probiou_pairs(
    first: np.ndarray,
    first_groups: np.ndarray,
    second: np.ndarray,
    second_groups: np.ndarray,
    threshold: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (2, P) pairs of one group with a ProbIoU of at least `threshold`, and its values.

    `first` and `second` are (N, 5) and (M, 5) boxes. The pairs ascend by their row of `first`.
    """
    results = [(np.zeros((2, 0), np.int64), np.zeros(0))]
    if len(first) and len(second):
        # Boxes overlap if their centers are within sqrt(6) standard deviations. A low threshold
        # allows more, so the index gets enlarged boxes.
        min_coefficient = max(1 - (1 - threshold) ** 2, 1e-9)
        factor = max(1, math.sqrt(-8 * math.log(min_coefficient) / 6))
        a, b = (compute_corners(boxes * [1, 1, factor, factor, 1]) for boxes in (first, second))
        index = PairIndex(a, first_groups, b, second_groups)
        for rows in index.iterate_batches(np.ones(len(first), bool)):
            pairs = index.find_candidates(rows, 0)
            values = compute_probiou(first[pairs[0]], second[pairs[1]])
            results.append((pairs[:, values >= threshold], values[values >= threshold]))
    all_pairs, all_values = zip(*results, strict=True)
    return np.concatenate(all_pairs, 1), np.concatenate(all_values)


def _compute_covariances(boxes: np.ndarray) -> np.ndarray:
    """Return (3, N) xx, yy and xy of the uniform distribution over each box."""
    along, across = boxes[:, 2] ** 2 / 12, boxes[:, 3] ** 2 / 12
    cos, sin, excess = np.cos(boxes[:, 4]), np.sin(boxes[:, 4]), along - across
    return np.stack([across + excess * cos**2, across + excess * sin**2, excess * cos * sin])
