"""Exact, differentiable intersection area and IoU of quadrilaterals, for NumPy and torch.

`spwood_data.geometry.boxes` defines the conventions and the `xp` parameter.
"""

import math
from types import ModuleType

import numpy as np

from spwood_data.geometry.boxes import Array, compute_area

_EPSILON = 1e-12
_CHUNK_SIZE = 1024  # pairs whose temporary arrays fit in the CPU cache
# A shear preserves areas. This one tilts vertical edges, at which the kernel has no gradient.
_SHEAR = (3 - math.sqrt(5)) / 2


def compute_intersection_area(first: Array, second: Array, xp: ModuleType = np) -> Array:
    """Return the exact intersection area of each pair of (N, 4, 2) quadrilaterals, convex or not.

    With each edge read as a linear function of x, signed by its direction, the area is
    half of |sum over the 16 edge pairs of s_i s_j times the integral of |f_i - g_j||.
    That needs no sorting and no cases, so it is continuous and has a gradient.
    """
    origin = first[:, :1]
    ax0, ay0, ax1, ay1 = (v[:, None] for v in _compute_edges(first - origin, xp))
    bx0, by0, bx1, by1 = (v[None] for v in _compute_edges(second - origin, xp))
    left = xp.maximum(xp.minimum(ax0, ax1), xp.minimum(bx0, bx1))
    right = xp.minimum(xp.maximum(ax0, ax1), xp.maximum(bx0, bx1))
    width = (right - left).clip(0)
    slope_a = _compute_slope(ax1 - ax0, ay1 - ay0, xp)
    slope_b = _compute_slope(bx1 - bx0, by1 - by0, xp)
    gap_left = (ay0 + (left - ax0) * slope_a) - (by0 + (left - bx0) * slope_b)
    gap_right = gap_left + width * (slope_a - slope_b)
    total = abs(gap_left) + abs(gap_right)
    # The mean height of a trapezoid, minus its excess where the two edges cross.
    mean_gap = total / 2 + (gap_left * gap_right).clip(None, 0) / (total + _EPSILON)
    signed = width * mean_gap * xp.sign(ax1 - ax0) * xp.sign(bx1 - bx0)
    return abs(signed.sum((0, 1))) / 2


def compute_iou(first: Array, second: Array, xp: ModuleType = np) -> Array:
    """Return the IoU of each pair of (N, 4, 2) quadrilaterals, or 0 if either has no area."""
    area_a, area_b = compute_area(first), compute_area(second)
    max_area = xp.minimum(area_a, area_b)
    intersection = xp.minimum(compute_intersection_area(first, second, xp), max_area)
    return intersection / (area_a + area_b - intersection).clip(_EPSILON)


def compute_indexed_iou(first: np.ndarray, second: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the IoU of corners `first[i]` and `second[j]` for each (i, j) of (2, P) `pairs`."""
    chunks = np.array_split(pairs, pairs.shape[1] // _CHUNK_SIZE + 1, axis=1)
    return np.concatenate([compute_iou(first.take(i, 0), second.take(j, 0)) for i, j in chunks])


def _compute_edges(corners: Array, xp: ModuleType) -> tuple[Array, Array, Array, Array]:
    """Return x0, y0, x1, y1 of the sheared edges, each (4, N) for contiguous inner loops."""
    x, y = (xp.stack([corners[:, k, axis] for k in (0, 1, 2, 3, 0)]) for axis in (0, 1))
    x = x + _SHEAR * y
    return x[:4], y[:4], x[1:], y[1:]


def _compute_slope(run: Array, rise: Array, xp: ModuleType) -> Array:
    return rise / xp.where(abs(run) > _EPSILON, run, 1)
