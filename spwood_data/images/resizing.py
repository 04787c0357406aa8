"""Resizing and blurring an image in memory."""

from collections.abc import Callable

import numpy as np


def resize_image(pixels: np.ndarray, scale: float) -> np.ndarray:
    """Resize (H, W, C) pixels so that every coordinate is multiplied by `scale`."""
    import cv2

    if scale == 1:
        return pixels
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    fx, fy = (max(scale, 1 / side) for side in pixels.shape[1::-1])  # at least one pixel
    return map_channel_groups(
        lambda group: cv2.resize(group, None, fx=fx, fy=fy, interpolation=method), pixels
    )


def blur_image(pixels: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian blur of `sigma` pixels, which may be 0, to (H, W, C) pixels."""
    import cv2

    if not sigma:
        return pixels
    return map_channel_groups(lambda group: cv2.GaussianBlur(group, (0, 0), sigma), pixels)


def map_channel_groups(
    function: Callable[[np.ndarray], np.ndarray], pixels: np.ndarray
) -> np.ndarray:
    """Apply `function` to (H, W, C) pixels, three channels at a time, as much of OpenCV needs."""
    if pixels.ndim == 2 or pixels.shape[2] <= 3:
        return function(pixels)
    groups = np.split(pixels, range(3, pixels.shape[2], 3), 2)
    return np.dstack([function(np.ascontiguousarray(group)) for group in groups])
