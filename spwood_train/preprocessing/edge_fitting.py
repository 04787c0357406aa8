"""Fitting an elongated region's box to the two straight edges on either side of its point.

The mask of a thin object is widened by blur, and includes an adjacent quay or neighbor.
"""

import cv2
import numpy as np

from spwood_data.images.raster import Raster
from spwood_train.data.transforms.affine import AffineTransform

_MIN_ASPECT_RATIO = 2.5
_HALF_WIDTH, _MARGIN = 24, 4  # of the searched strip, in strip pixels
_LENGTH_FRACTION, _SEGMENT_COUNT = 0.7, 16  # the strip is the box's middle, averaged in segments
_ROTATIONS = np.radians([0, -2.5, 2.5, -5, 5, -7.5, 7.5, -10, 10])
_OFFSETS = np.arange(_HALF_WIDTH // 3, _HALF_WIDTH + 2)
_WIDTH_RATIO = 1.12  # an object's maximum width over the median distance between its edges


def fit_box_to_edges(scene: Raster, point: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """Return `shape` rotated by at most 10 degrees, and no wider than before.

    Args:
        scene: The image.
        point: The box's center, in scene pixels.
        shape: Length and width in scene pixels, and the angle in radians.
    """
    length, width, angle = shape
    if not length > _MIN_ASPECT_RATIO * width > 0:
        return shape
    scale, middle = 2 * _HALF_WIDTH / width, _HALF_WIDTH + _MARGIN
    strip_length, profiles = int(_LENGTH_FRACTION * length * scale), []
    position = np.array([strip_length / 2, middle])
    for rotation in _ROTATIONS:
        transform = AffineTransform(point, position, -angle - rotation, scale=scale)
        strip = transform.warp_image(scene, strip_length, 2 * middle).astype(np.float32)
        segments = cv2.resize(strip, (_SEGMENT_COUNT, 2 * middle), interpolation=cv2.INTER_AREA)
        profiles.append(np.median(np.linalg.norm(np.gradient(segments, axis=0), axis=-1), 1))
    edges = np.array(profiles)
    # Lines inside an object, as on a deck, also come in pairs, so the outer pair is favored.
    scores = edges[:, middle + _OFFSETS] * edges[:, middle - 1 - _OFFSETS] * _OFFSETS
    if not scores.any():
        return shape
    rotation_index, offset_index = np.unravel_index(scores.argmax(), scores.shape)
    distance = 2 * (_OFFSETS[offset_index] + 0.5) / scale
    width = min(width, _WIDTH_RATIO * distance)
    return np.array([length, width, angle + _ROTATIONS[rotation_index]])
