import numpy as np
import pytest

from spwood_data import Instances
from spwood_data.geometry.boxes import compute_corners, compute_enclosing_boxes
from spwood_train.inference.postprocessing import fuse_detections


def test_fuse_detections_averages_equivalent_boxes_and_scores_across_transforms():
    def create_candidates(*boxes):
        return Instances.from_arrays(0, 0, compute_corners(np.array(boxes, float)), score=0.8)

    first = create_candidates((50, 50, 21, 19, 0), (200, 50, 40, 10, 1))
    fused = fuse_detections(
        [first, create_candidates((50, 50, 21, 19, np.pi / 2))], 0.3, box_voting=True
    )
    weight = 19 / 23 / (1 + 19 / 23)  # a vote is weighted by its IoU
    expected = [[50, 50, 21 - 2 * weight, 19 + 2 * weight, 0], [200, 50, 40, 10, 1]]
    assert compute_enclosing_boxes(fused.corners) == pytest.approx(np.array(expected))
    assert fused.score == pytest.approx([0.8, 0.4])


def test_fuse_detections_keeps_images_independent():
    rng = np.random.default_rng(0)

    def create_candidates(count=300):
        boxes = rng.uniform([0, 0, 20, 20, -1], [60, 60, 40, 40, 1], (count, 5))
        indices = rng.integers(3, size=(2, count))
        return Instances.from_arrays(*indices, compute_corners(boxes), score=rng.random(count))

    candidates = [create_candidates(), create_candidates()]
    batched = fuse_detections(candidates, 0.3, box_voting=True)
    for image_index in range(3):
        expected = fuse_detections(
            [item[item.image_index == image_index] for item in candidates], 0.3, box_voting=True
        )
        assert batched[batched.image_index == image_index].corners == pytest.approx(
            expected.corners
        )
        assert batched[batched.image_index == image_index].score == pytest.approx(expected.score)
