"""Losses on boxes as Gaussians, among them eq. 3 and 4, which bound the size of a point's box.

A box represents the Gaussian with covariance R diag(w / 2, h / 2)^2 R^T for its rotation R.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from spwood_data.geometry.boxes import rotate_into_frame
from spwood_train.losses.knn import find_nearest_neighbors
from spwood_train.losses.reduction import gather_slots

_OVERLAP_THRESHOLD, _LEAKY_SLOPE = math.exp(-0.5), 0.01


def compute_bhattacharyya_coefficient(first: Tensor, second: Tensor, scale: float = 1) -> Tensor:
    """Return the overlap, from 0 to 1, of the Gaussians of (..., 5) boxes with sides x `scale`."""
    x1, y1, a1, b1, angle1 = _to_gaussian(first, scale)
    x2, y2, a2, b2, angle2 = _to_gaussian(second, scale)
    cos2, sin2 = _compute_squared_cos_sin(angle1 - angle2)
    # The determinant of the summed covariance, as positive terms, which cannot cancel.
    determinant = (
        (a1 * b1) ** 2
        + (a2 * b2) ** 2
        + ((a1 * b2) ** 2 + (b1 * a2) ** 2) * cos2
        + ((a1 * a2) ** 2 + (b1 * b2) ** 2) * sin2
    )
    x, y, quadratic_form = x2 - x1, y2 - y1, torch.zeros_like(determinant)
    for a, b, angle in ((a1, b1, angle1), (a2, b2, angle2)):
        along, across = rotate_into_frame(x, y, angle, torch)
        quadratic_form = quadratic_form + (along * b) ** 2 + (across * a) ** 2
    return 2 * (a1 * b1 * a2 * b2 / determinant).sqrt() * (-quadratic_form / determinant / 4).exp()


def hellinger_loss(first: Tensor, second: Tensor) -> Tensor:
    """Return the Hellinger distance of (..., 5) boxes. Unlike IoU, it attracts disjoint boxes."""
    # At this scale, the Gaussian has the variance of a uniform distribution over the box.
    return (1.0001 - compute_bhattacharyya_coefficient(first, second, scale=3**-0.5)).sqrt()


def overlap_loss(boxes: Tensor, is_present: Tensor, cell_index: Tensor) -> Tensor:
    """Return eq. 3 for each of (B, N) objects, summed over its nearest neighbors.

    Args:
        boxes: (B, N, 5) one box per slot.
        is_present: (B, N) false for empty slots, whose results the caller must ignore.
        cell_index: (B, N) mosaic cell. Objects in different cells are not neighbors.
    """
    groups = torch.where(is_present, cell_index, -1)
    neighbors, is_valid = find_nearest_neighbors(boxes[..., :2].detach(), groups)
    overlaps = compute_bhattacharyya_coefficient(boxes[:, :, None], gather_slots(boxes, neighbors))
    excess = leaky_relu(overlaps - _OVERLAP_THRESHOLD, _LEAKY_SLOPE)
    return ((excess + _LEAKY_SLOPE * _OVERLAP_THRESHOLD) * is_valid).sum(-1)


def wasserstein_loss(first: Tensor, second: Tensor) -> Tensor:
    """Return 1 - 1 / (1 + log(1 + d)) for (..., 5) boxes, ignoring their centers.

    d is the Wasserstein distance of their Gaussians, divided by the geometric mean of their sides.
    """
    (*_, a1, b1, angle1), (*_, a2, b2, angle2) = _to_gaussian(first), _to_gaussian(second)
    cos2, sin2 = _compute_squared_cos_sin(angle1 - angle2)
    cross = ((a1 * a2 + b1 * b2) ** 2 * cos2 + (a1 * b2 + b1 * a2) ** 2 * sin2).sqrt()
    squared = (a1**2 + b1**2 + a2**2 + b2**2 - 2 * cross) / (4 * (a1 * b1 * a2 * b2).sqrt())
    return 1 - 1 / (1 + squared.clamp(min=1e-7).sqrt().log1p())


def watershed_loss(predicted: Tensor, outlines: Tensor) -> Tensor:
    """Return eq. 4, which regresses w and h to the extent of a region along the predicted axes.

    Args:
        predicted: (..., 5) boxes. Only w and h receive gradients.
        outlines: (..., K, 2) region outlines, as pixel offsets from the labeled point.
    """
    centers, angles = predicted[..., :2].detach(), predicted[..., 4:].detach()
    offsets = torch.stack(rotate_into_frame(outlines[..., 0], outlines[..., 1], angles, torch), -1)
    target = torch.cat([centers, 2 * offsets.abs().amax(-2), angles], -1)
    return wasserstein_loss(torch.cat([centers, predicted[..., 2:4], angles], -1), target)


def _to_gaussian(boxes: Tensor, scale: float = 1) -> tuple[Tensor, ...]:
    """Return x, y, the standard deviations along w and h, and the angle."""
    x, y, w, h, angle = boxes.unbind(-1)
    return x, y, *((side * (scale / 2)).clamp(min=0.05) for side in (w, h)), angle


def _compute_squared_cos_sin(angles: Tensor) -> tuple[Tensor, Tensor]:
    return angles.cos() ** 2, angles.sin() ** 2
