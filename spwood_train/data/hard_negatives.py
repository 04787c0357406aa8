"""Sampling the false positives that mining found, as crops of background."""

import numpy as np

from spwood_data.geometry.boxes import compute_enclosing_boxes
from spwood_data.structures.instances import Instances


class HardNegativeSampler:
    """Samples by class, so that the clutter of a common class does not displace that of a rare one.

    Args:
        negatives: Scored detections. Within a class, the weight of each is its squared score.
    """

    def __init__(self, negatives: Instances) -> None:
        self.negatives, self.boxes = negatives, compute_enclosing_boxes(negatives.corners)
        self._groups: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # rows and their CDF
        for class_index in np.unique(negatives.class_index).tolist():
            rows = np.flatnonzero(negatives.class_index == class_index)
            self._groups[class_index] = rows, np.cumsum(negatives.score[rows] ** 2)

    def __bool__(self) -> bool:
        return bool(self._groups)

    def sample_box(self, class_index: int, rng: np.random.Generator) -> tuple[int, np.ndarray]:
        """Return an image index and a (5,) box: of `class_index` if it has any, else of any."""
        if class_index in self._groups:
            rows, cdf = self._groups[class_index]
            row = rows[np.searchsorted(cdf, rng.random() * cdf[-1])]
        else:
            row = rng.integers(len(self.boxes))
        return int(self.negatives.image_index[row]), self.boxes[row]
