"""Element-wise losses on (..., 5) boxes and their angles. Each returns (...) values."""

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from spwood_data.geometry.boxes import compute_corners, rotate_into_frame, wrap_angle
from spwood_data.geometry.iou import compute_iou

_IOU_EPSILON = 1e-6
_ANGLE_BETA = 0.1


def iou_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """Return -log of the exact rotated IoU of boxes with the same shape."""
    first, second = (compute_corners(boxes.reshape(-1, 5), torch) for boxes in (predicted, target))
    return -(compute_iou(first, second, torch) + _IOU_EPSILON).log().view(predicted.shape[:-1])


def compute_hboxes_in_frame(boxes: Tensor, frame_angles: Tensor) -> Tensor:
    """Return the smallest (..., 5) boxes at (...) `frame_angles`, in radians, around `boxes`."""
    x, y, w, h, angles = boxes.unbind(-1)
    cos, sin = (angles - frame_angles).cos().abs(), (angles - frame_angles).sin().abs()
    return torch.stack([x, y, w * cos + h * sin, w * sin + h * cos, frame_angles], -1)


def angle_loss(first: Tensor, second: Tensor) -> Tensor:
    """Return eq. 2 for an object's angles in two views, both in radians in the scene's frame."""
    return _smooth_l1_loss(wrap_angle(first - second))


def axis_loss(axes: Tensor, target: Tensor, is_hbox: Tensor) -> Tensor:
    """Regress axis vectors to (cos 2a, sin 2a) times the elongation (w^2 - h^2) / (w^2 + h^2).

    The W x H hbox of a w x h box rotated by t has W^2 - H^2 = (w^2 - h^2) cos 2t. So a horizontal
    label determines the vector's component along the label's frame, and leaves the other one free.

    Args:
        axes: (..., 2) predicted axis vectors.
        target: (..., 5) labeled boxes.
        is_hbox: (...) whether the label is a horizontal box.
    """
    w2, h2 = (target[..., 2:4] ** 2).unbind(-1)
    along, across = rotate_into_frame(axes[..., 0], axes[..., 1], 2 * target[..., 4], torch)
    errors = torch.stack([along - (w2 - h2) / (w2 + h2).clamp(min=1e-6), across * ~is_hbox], -1)
    return _smooth_l1_loss(errors).sum(-1)


def _smooth_l1_loss(errors: Tensor) -> Tensor:
    return smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=_ANGLE_BETA)
