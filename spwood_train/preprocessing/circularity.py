"""Detecting round classes, and estimating their objects' diameters, from image gradients."""

import cv2
import numpy as np

from spwood_data.images.raster import Raster
from spwood_data.structures.dataset import Dataset
from spwood_train.data.image_cache import ImageCache
from spwood_train.data.transforms.affine import extract_patch

_PATCH_SIZE, _PATCH_RATIO = 48, 1.25  # the patch's side in its own pixels, and over the box's side
_MAX_SAMPLE_COUNT = 40
_MAX_ASPECT_RATIO = 1.2
# A circle scores 1, a square 0.57 and noise 0. Shadows and clutter bias every score toward 0.
_MIN_CONCENTRICITY = 0.55
_EDGE_RADIUS = 0.95  # of the strongest edge in a tight box
_DIAMETER_FRACTIONS = np.linspace(1, 0.5**0.5, 7)
_Y, _X = np.mgrid[:_PATCH_SIZE, :_PATCH_SIZE] + 0.5 - _PATCH_SIZE / 2
_RADII = np.hypot(_X, _Y) * 2 * _PATCH_RATIO / _PATCH_SIZE  # 1 at the box's sides
_TO_RADIAL_FRAME = np.exp(-1j * np.arctan2(_Y, _X))[..., None]
_ANNULUS = np.abs(_RADII - 0.875) < 0.325
_RINGS = [np.abs(_RADII - _EDGE_RADIUS * fraction) < 0.04 for fraction in _DIAMETER_FRACTIONS]


def detect_round_classes(dataset: Dataset, boxes: np.ndarray, images: ImageCache) -> np.ndarray:
    """Return the mask of the classes with nearly square boxes and concentric edges.

    Args:
        dataset: The labels.
        boxes: (N, 5) for each label, in the pixels of `images`. Those of size zero are ignored.
        images: The dataset's images.
    """
    objects, sides = dataset.objects, np.sort(boxes[:, 2:4], 1)
    is_round = np.zeros(len(dataset.classes), bool)
    for class_index in range(len(is_round)):
        rows = np.flatnonzero((objects.class_index == class_index) & (sides[:, 0] > 0))
        short_sides, long_sides = sides[rows].T
        if len(rows) and np.median(long_sides / short_sides) < _MAX_ASPECT_RATIO:
            rows = rows[:: -(-len(rows) // _MAX_SAMPLE_COUNT)]
            scores = [
                _measure_concentricity(images[objects.image_index[r]], boxes[r]) for r in rows
            ]
            is_round[class_index] = np.median(scores) > _MIN_CONCENTRICITY
    return is_round


def estimate_diameter_fraction(scene: Raster, box: np.ndarray) -> float:
    """Return a round object's diameter over the side of its (5,) horizontal box, in scene pixels.

    A hand-drawn box is tight. The hbox of a rotated box is up to 1.41 times too wide.
    """
    strength = np.sqrt(_compute_radial_gradients(scene, box).real.sum(-1).clip(0))
    return float(_DIAMETER_FRACTIONS[np.argmax([strength[ring].mean() for ring in _RINGS])])


def _measure_concentricity(scene: Raster, box: np.ndarray) -> float:
    """Return the alignment, from -1 to 1, of the box's inscribed circle with the edges near it."""
    gradients = _compute_radial_gradients(scene, box)[_ANNULUS]
    return float(gradients.real.sum() / (np.abs(gradients).sum() + 1e-6))


def _compute_radial_gradients(scene: Raster, box: np.ndarray) -> np.ndarray:
    """Return squared complex gradients, which are real and positive where they are radial."""
    pixel_size = _PATCH_RATIO * box[2:4].mean() / _PATCH_SIZE
    patch = extract_patch(scene, box[:2], pixel_size, _PATCH_SIZE).astype(np.float32)
    blurred = cv2.GaussianBlur(patch, (0, 0), 1)
    gradients = cv2.Sobel(blurred, -1, 1, 0) + 1j * cv2.Sobel(blurred, -1, 0, 1)
    # Squaring doubles each angle, so that edges of either polarity agree.
    return (gradients * _TO_RADIAL_FRAME) ** 2
