"""The transforms of test-time augmentation (TTA)."""

from typing import NamedTuple

import numpy as np

from spwood_data.images.resizing import resize_image


class TtaTransform(NamedTuple):
    """A resize, followed by flips."""

    scale: float = 1.0
    flip_axes: tuple[int, ...] = ()  # 0 flips vertically, and 1 horizontally

    def transform_image(self, pixels: np.ndarray) -> np.ndarray:
        return np.flip(resize_image(pixels, self.scale), self.flip_axes)

    def invert_points(self, points: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Map (..., 2) points back to their images, whose transformed (x, y) sizes are `sizes`."""
        is_flipped = [axis in self.flip_axes for axis in (1, 0)]
        return np.where(is_flipped, sizes - points, points) / self.scale


# In greedy order: each transform adds the most accuracy to those before it.
TTA_TRANSFORMS = (
    TtaTransform(),
    TtaTransform(1.25, (0, 1)),
    TtaTransform(1.0, (0,)),
    TtaTransform(1.25, (1,)),
)
