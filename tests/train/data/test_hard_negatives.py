import numpy as np
import pytest

from spwood_data import Instances
from spwood_train.data.hard_negatives import HardNegativeSampler


@pytest.mark.parametrize(
    ("class_index", "expected"), [(0, [0.2, 0.8, 0]), (1, [0, 0, 1]), (2, [1 / 3] * 3)]
)
def test_sample_box_weights_negatives_of_class_by_squared_score(class_index, expected):
    corners = np.tile([(0, 0), (4, 0), (4, 2), (0, 2)], (3, 1, 1))
    negatives = Instances.from_arrays([0, 1, 2], [0, 0, 1], corners, score=[0.1, 0.2, 0.1])
    sampler, rng = HardNegativeSampler(negatives), np.random.default_rng(0)
    image_indices = [sampler.sample_box(class_index, rng)[0] for _ in range(2000)]
    assert np.bincount(image_indices, minlength=3) / 2000 == pytest.approx(expected, abs=0.04)
