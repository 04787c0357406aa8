"""Estimating image noise, such as radar speckle, which fragments a point's region."""

import cv2
import numpy as np

from spwood_train.data.image_cache import ImageCache

_MAX_SAMPLE_COUNT, _RADIUS = 40, 150  # points, and pixels around each
_MAX_CLEAN_NOISE_LEVEL = 0.22  # photographs measure under 0.2, and single-look speckle about 0.5
_SIGMA_PER_NOISE_LEVEL, _MAX_SIGMA = 4.3, 2.5


def estimate_denoising_sigma(
    image_cache: ImageCache, image_indices: np.ndarray, points: np.ndarray
) -> float:
    """Return the Gaussian sigma, in pixels, for the noise around (N, 2) points; 0 if it is low."""
    levels = []
    for row in range(0, len(points), -(-len(points) // _MAX_SAMPLE_COUNT)):
        scene = image_cache[image_indices[row]]
        x, y = np.clip(points[row], 0, scene.shape[1::-1]).astype(int)
        gray = scene[max(0, y - _RADIUS) : y + _RADIUS, max(0, x - _RADIUS) : x + _RADIUS].mean(-1)
        smoothed = cv2.GaussianBlur(gray, (0, 0), 1)
        levels.append(np.median(np.abs(gray - smoothed)) / (smoothed.std() + 1))
    noise_level = float(np.median(levels))
    sigma = round(min(_SIGMA_PER_NOISE_LEVEL * noise_level, _MAX_SIGMA), 1)
    return sigma if noise_level > _MAX_CLEAN_NOISE_LEVEL else 0
