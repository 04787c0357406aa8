"""Candidate regions of a point label: their record type, and how they are scored."""

import math

import cv2
import numpy as np

from spwood_data.geometry.boxes import compute_enclosing_boxes
from spwood_data.images.raster import Raster

OUTLINE_POINT_COUNT = 16
# "shape" is length, width and angle; "outline" is offsets from the point. Both in scene pixels.
REGION_DTYPE = np.dtype(
    [("quality", "f8"), ("shape", "f8", 3), ("outline", "f8", (OUTLINE_POINT_COUNT, 2))]
)

_DIRECTIONS = np.exp(1j * np.arange(OUTLINE_POINT_COUNT) * math.tau / OUTLINE_POINT_COUNT)
_SIZE_SIGMA = 0.3  # in log pixels
_OUTSIDE_EXPONENT = 8  # applied to the fraction of a region that lies inside its scene


def convert_mask_to_region(
    mask: np.ndarray, quality: float, pixel_size: float
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return a `REGION_DTYPE` record.

    Args:
        mask: Square, boolean and not empty, with the point at its center.
        quality: It is stored unchanged.
        pixel_size: Scene pixels per mask pixel.
    """
    rows, columns = np.nonzero(mask)
    pixels = np.column_stack([columns, rows]).astype(np.float32)
    box = compute_enclosing_boxes(cv2.boxPoints(cv2.minAreaRect(pixels))[None].astype(float))[0]
    axis = np.exp(1j * box[4])
    vertices = (cv2.convexHull(pixels)[:, 0] - box[:2]) @ [1, 1j] / axis
    vertices = vertices[(vertices[:, None] * _DIRECTIONS.conj()).real.argmax(0)]
    # A mask that extends further on one side of the point includes a neighbor or a shadow.
    lateral_offset = abs(((box[:2] - (len(mask) - 1) / 2) @ [1, 1j] / axis).imag)
    width_ratio = max(0.5, 1 - 2 * lateral_offset / max(box[3], 1))
    outline = (vertices.real + 1j * width_ratio * vertices.imag) * axis * pixel_size
    shape = box[2:] * [pixel_size, width_ratio * pixel_size, 1]
    return quality, shape, np.column_stack([outline.real, outline.imag])


def measure_symmetry(mask: np.ndarray) -> float:
    """Return the fraction of a boolean mask that a half turn about its center maps onto it."""
    return np.count_nonzero(mask & mask[::-1, ::-1]) / np.count_nonzero(mask)


def penalize_outside_regions(regions: np.ndarray, point: np.ndarray, scene: Raster) -> np.ndarray:
    """Lower, in place, the quality of regions that extend beyond the scene, and return them.

    The replicated border of a patch forms streaks that resemble objects.
    """
    outlines = regions["outline"] + point
    inside_extents = np.ptp(outlines.clip(0, scene.shape[1::-1]), axis=1)
    inside_fractions = (inside_extents / np.ptp(outlines, axis=1).clip(1e-9)).prod(1)
    regions["quality"] *= inside_fractions**_OUTSIDE_EXPONENT
    return regions


def score_regions(regions: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return each region's quality, times the fraction of reference points that support its size.

    Args:
        regions: The (K,) candidates of one point.
        references: The (M, L) candidates of M points of the same class.
    """
    sizes, reference_sizes = (np.log(r["shape"][..., :2].clip(1)) for r in (regions, references))
    squared_distances = ((sizes[:, None, None] - reference_sizes) ** 2).sum(-1)
    similarity = np.exp(-squared_distances / (2 * _SIZE_SIGMA**2))
    weights = references["quality"] / references["quality"].max(1, keepdims=True).clip(1e-12)
    return regions["quality"] * (similarity * weights**2).max(-1).mean(-1)
