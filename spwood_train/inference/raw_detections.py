"""The network's output for a batch of windows, before NMS."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from spwood_data.geometry.boxes import compute_corners
from spwood_data.structures.instances import Instances
from spwood_train.inference.sliding_window import Window
from spwood_train.inference.tta import TtaTransform

# One image's (K, 5) boxes and (K, classes) scores, from `detect_candidates`.
type Candidates = tuple[np.ndarray, np.ndarray]


class RawDetections(NamedTuple):
    """The output under one TTA transform. It may still be pending on the network's device."""

    transform: TtaTransform
    sizes: np.ndarray  # (N, 2) width and height of each transformed window
    is_round: np.ndarray  # for each class; the angle of its boxes is set to 0
    get_candidates: Callable[[], Sequence[Candidates]]

    def decode_candidates(self) -> Instances:
        """Return boxes in window pixels, with the window's batch index as `image_index`."""
        columns = []
        for index, (boxes, scores) in enumerate(self.get_candidates()):
            locations, classes = pairs = (scores > 0).nonzero()
            columns.append((np.full(len(classes), index), classes, boxes[locations], scores[pairs]))
        batch_indices, classes, boxes, scores = map(np.concatenate, zip(*columns, strict=True))
        boxes = boxes.astype(float)
        boxes[self.is_round[classes], 4] = 0
        sizes = self.sizes[batch_indices, None]
        corners = self.transform.invert_points(compute_corners(boxes), sizes)
        return Instances.from_arrays(batch_indices, classes, corners, score=scores)


type BatchOutput = tuple[Sequence[Window], list[RawDetections]]  # one entry per TTA transform
