import math

import numpy as np
import pytest
import torch
from torch import tensor

from spwood_train.modeling.box_coder import (
    decode_axis_angles,
    decode_phases,
    decode_side_distances,
    encode_side_distances,
)


def test_decode_phases_recovers_angle():
    angles = torch.linspace(-1.57, 1.57, 50)
    phases = (2 * angles[:, None] + math.tau * torch.arange(3) / 3).cos()
    assert decode_axis_angles(decode_phases(phases)) == pytest.approx(angles, abs=1e-6)


def test_decode_axis_angles_has_atan2_gradient_that_is_finite_at_zero():
    axes = tensor([[0.6, -0.8], [0, 0]], requires_grad=True)
    decode_axis_angles(axes).sum().backward()
    assert axes.grad.numpy() == pytest.approx(np.array([[0.4, 0.3], [0, 0]]))


def test_encode_side_distances_inverts_decode_side_distances():
    xy, distances = tensor([10.0, 20]), tensor([1.0, 2, 5, 4])
    box = decode_side_distances(xy, distances, tensor(math.pi / 2))
    assert box == pytest.approx([9, 22, 6, 6, math.pi / 2])
    assert encode_side_distances(xy, box) == pytest.approx(distances)
