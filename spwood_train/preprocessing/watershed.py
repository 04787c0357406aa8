"""The Voronoi watershed of eq. 4 around one point, at many settings.

A single pair of seed and background radii suits only one object size.
"""

import math
from collections.abc import Sequence
from itertools import product

import cv2
import numpy as np

from spwood_data.images.raster import Raster
from spwood_train.data.transforms.affine import extract_patch
from spwood_train.preprocessing.regions import (
    REGION_DTYPE,
    convert_mask_to_region,
    measure_symmetry,
)

_PATCH_RADIUS = 32  # patch pixels from the center to a side
_Y, _X = np.mgrid[-_PATCH_RADIUS : _PATCH_RADIUS + 1, -_PATCH_RADIUS : _PATCH_RADIUS + 1]
_DISTANCE = np.hypot(_X, _Y)
_SEED_RADII = (2, 5, 9)  # in patch pixels
_BACKGROUND_RADII = 8 * 2 ** (np.arange(12) / 2)  # in scene pixels
_MIN_SHARP_PIXEL_SIZE = 0.7  # further upsampling only widens the edges
_MAX_NEIGHBOR_COUNT = 12
_LENGTH_EXPONENT = 0.2  # a part of an object also scores well, so longer regions get a bonus
_OBJECT, _BACKGROUND = 1, 2

type WatershedSetting = tuple[float, int]  # the background radius and the seed radius


def list_watershed_settings(object_size: float | None) -> list[WatershedSetting]:
    """Return the settings for objects of about `object_size` pixels, or of any size."""
    radii = object_size * 2 ** (np.arange(-1, 4) / 2) if object_size else _BACKGROUND_RADII
    return list(product(radii.tolist(), _SEED_RADII))


def compute_watershed_regions(
    scene: Raster, point: np.ndarray, offsets: np.ndarray, settings: Sequence[WatershedSetting]
) -> np.ndarray:
    """Return a `REGION_DTYPE` record for each setting, which is zero if it finds no region.

    Args:
        scene: The image.
        point: (x, y) in scene pixels.
        offsets: (N, 2) from `point` to the points that bound its Voronoi cell. Zeros are ignored.
        settings: Those with the same background radius share one patch.
    """
    regions = np.zeros(len(settings), REGION_DTYPE)
    for radius in dict.fromkeys(radius for radius, _ in settings):
        pixel_size = radius / _PATCH_RADIUS
        patch = cv2.medianBlur(extract_patch(scene, point, pixel_size, len(_X)), 3)
        dx, dy = (cv2.Sobel(patch, cv2.CV_32F, *order) for order in ((1, 0), (0, 1)))
        edges = np.sqrt((dx**2 + dy**2).sum(-1)) / min(1, pixel_size / _MIN_SHARP_PIXEL_SIZE)
        background = _compute_background_mask(offsets / pixel_size)
        for index, (setting_radius, seed_radius) in enumerate(settings):
            if setting_radius == radius:
                mask, quality = _run_watershed(patch, edges, background, seed_radius)
                if quality > 0:
                    quality *= measure_symmetry(mask) ** 2
                    regions[index] = convert_mask_to_region(mask, quality, pixel_size)
    regions["quality"] *= regions["shape"][:, 0] ** _LENGTH_EXPONENT
    return regions


def _compute_background_mask(offsets: np.ndarray) -> np.ndarray:
    """Return the mask of the patch's rim and of everything outside the center's Voronoi cell."""
    distances = np.hypot(*offsets.T)
    count = min(_MAX_NEIGHBOR_COUNT, np.count_nonzero(distances))
    nearest = np.argsort(np.where(distances > 0, distances, np.inf))[:count]
    x, y = offsets[nearest].T[..., None, None]
    return (_DISTANCE > _PATCH_RADIUS - 1.5) | (_X * x + _Y * y > (x * x + y * y) / 2 + 1).any(0)


def _run_watershed(
    patch: np.ndarray, edges: np.ndarray, background: np.ndarray, seed_radius: int
) -> tuple[np.ndarray, float]:
    """Return the mask that grows from the center, and a quality from its boundary's contrast."""
    markers = np.where(seed_radius >= _DISTANCE, _OBJECT, background * _BACKGROUND).astype(np.int32)
    mask = cv2.watershed(patch, markers) == _OBJECT
    boundary, surroundings = (_dilate_mask(mask, radius) & ~mask for radius in (1, 4))
    # A boundary next to a marker was determined by the marker, not by the image.
    is_near_marker = (seed_radius + 1.6 > _DISTANCE) | _dilate_mask(background, 1)
    free_fraction = 1 - is_near_marker[boundary].mean()
    weak_edge = np.sort(edges[boundary])[boundary.sum() // 5]
    quality = free_fraction * weak_edge / math.sqrt(edges[surroundings].mean() + 8)
    return mask | boundary, quality  # OpenCV assigns the boundary to neither marker


def _dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    return cv2.dilate(mask.view(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)).view(bool)
