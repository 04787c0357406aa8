"""Assignment of targets to the locations that must predict them.

Each target is compared only with the locations around its center, so the cost grows with the
number of targets plus the number of locations, never with their product.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from spwood_data.structures.instances import AnnotationType
from spwood_train.config.schema import Config, ModelConfig
from spwood_train.data.batch import Targets
from spwood_train.losses.reduction import gather_slots
from spwood_train.modeling.box_coder import DensePredictions, LocationGrid, encode_side_distances

_CENTER_RADIUS, _POINT_RADIUS = 1.5, 0.75  # strides
_MAX_POINT_RADIUS_FACTOR = 5
_MIN_POINT_BOX_SIZE = 24  # pixels
_MIN_BOX_WIDTH = 1.5  # strides
_CENTERNESS_BINS = 1000


class Assignment(NamedTuple):
    """The target of each location."""

    is_positive: Tensor  # (B, L)
    slot_index: Tensor  # (B, L) the target of a positive location, and any valid slot elsewhere
    centerness: Tensor  # (B, L) regression target, zero at negatives
    max_positives: int  # upper bound per tile, derived from shapes alone

    def select_positives(self) -> tuple[Tensor, Assignment]:
        """Return (B, K) location indices that include every positive, and their assignment."""
        indices = (~self.is_positive).byte().argsort(dim=1, stable=True)[:, : self.max_positives]
        is_positive, slot_index, centerness = (gather_slots(field, indices) for field in self[:3])
        return indices, Assignment(is_positive, slot_index, centerness, self.max_positives)

    def average_by_instance(self, values: Tensor, slot_count: int) -> tuple[Tensor, Tensor]:
        """Average (B, L, D) values over the positives of each of N = `slot_count` targets.

        Returns:
            The (B, N, D) means, and a (B, N) mask of the targets that have a positive.
        """
        weights = self.is_positive[..., None].to(values.dtype)
        terms = torch.cat([values * weights, weights], -1)
        sums = terms.new_zeros(len(terms), slot_count, terms.shape[-1])
        sums = sums.scatter_add(1, self.slot_index[..., None].expand_as(terms), terms)
        return sums[..., :-1] / sums[..., -1:].clamp(min=1), sums[..., -1] > 0


@torch.no_grad()
def assign_targets(predictions: DensePredictions, targets: Targets, config: Config) -> Assignment:
    """Assign each visible target the locations inside its box, near its center, on its level.

    Args:
        predictions: Give the grid and, with `loss.point_size="prediction"`, the boxes of points.
        targets: (B, N) labels in the same pixel coordinates.
        config: The run's settings.
    """
    grid, boxes, model = predictions.grid, targets.boxes, config.model
    radius, max_radius = torch.full_like(targets.scale, _CENTER_RADIUS), _CENTER_RADIUS
    if config.loss.point_size == "prediction" and targets.may_contain_points:
        is_point = targets.annotation_type == AnnotationType.POINT
        boxes = torch.where(is_point[..., None], _predict_point_boxes(predictions, boxes), boxes)
        factor = (boxes[..., 2:4].prod(-1).sqrt() / 64).clamp(1, _MAX_POINT_RADIUS_FACTOR)
        radius = torch.where(is_point, _POINT_RADIUS * factor, radius)
        max_radius = _POINT_RADIUS * _MAX_POINT_RADIUS_FACTOR

    # With `offsets`, the box's size selects the level; with `distances`, each location's distances.
    uses_offsets = model.box_coding == "offsets"
    levels: Tensor | slice = slice(None)
    if uses_offsets:
        levels = _select_levels(boxes[..., 2:4].amax(-1, keepdim=True) / 2, model)
    locations, is_candidate = _find_locations(grid, boxes, levels, math.ceil(max_radius - 0.5))
    xy, stride, box = grid.xy[locations], grid.stride[locations], boxes[:, :, None]
    is_candidate &= (xy - box[..., :2]).abs().amax(-1) < radius[..., None] * stride
    distances = _compute_distances(xy, stride, box, model)
    is_candidate &= targets.is_visible[..., None] & (distances.amin(-1) > 0)
    if not uses_offsets:
        is_candidate &= stride == grid.strides[0] * 2 ** _select_levels(distances.amax(-1), model)

    # A location takes the candidate target with the lowest cost: the one with the smallest area.
    slot_count = targets.slot_count
    area_order = boxes[..., 2:4].prod(-1).argsort(dim=1, stable=True)
    costs, max_cost = area_order.argsort(1)[..., None], slot_count * (_CENTERNESS_BINS + 1)
    if uses_offsets:  # widened boxes overlap their neighbors, so centerness takes precedence
        centerness = compute_centerness(distances.clamp(min=1e-3))
        costs = costs + slot_count * (_CENTERNESS_BINS * (1 - centerness)).long()
    costs = torch.where(is_candidate, costs, max_cost).flatten(1)
    min_costs = costs.new_full(predictions.quality.shape, max_cost)
    min_costs = min_costs.scatter_reduce(1, locations.flatten(1), costs, "amin")
    is_positive, slot_index = min_costs < max_cost, area_order.gather(1, min_costs % slot_count)
    distances = _compute_distances(grid.xy, grid.stride, gather_slots(boxes, slot_index), model)
    centerness = torch.where(is_positive, compute_centerness(distances), 0)
    return Assignment(is_positive, slot_index, centerness, slot_count * locations.shape[-1])


def compute_centerness(distances: Tensor) -> Tensor:
    """Map (..., 4) side distances to centerness: 1 at a box's center and 0 on its sides."""
    first, second = distances[..., :2], distances[..., 2:]
    return (torch.minimum(first, second) / torch.maximum(first, second)).prod(-1).sqrt()


def _select_levels(distances: Tensor, config: ModelConfig) -> Tensor:
    """Return the index of the pyramid level whose range contains each distance, in pixels."""
    zeros = torch.zeros_like(distances, dtype=torch.long)
    return sum((distances > limit for limit in config.all_level_limits), zeros)


def _compute_distances(xy: Tensor, stride: Tensor, boxes: Tensor, config: ModelConfig) -> Tensor:
    """Return (..., 4) distances in pixels from locations to the sides of their boxes."""
    distances = encode_side_distances(xy, boxes)
    if config.box_coding == "distances":
        return distances
    # Offsets can point to a box from outside it, so a thin box is widened to contain locations.
    margins = (_MIN_BOX_WIDTH * stride[..., None] - boxes[..., 2:4]).clamp(min=0) / 2
    return distances + torch.cat([margins, margins], -1)


def _find_locations(
    grid: LocationGrid, boxes: Tensor, levels: Tensor | slice, radius: int
) -> tuple[Tensor, Tensor]:
    """Return (B, N, K) locations within `radius` cells of the box centers, and their validity."""
    stride, origin, rows, columns, start = grid.levels[levels][..., None, None].unbind(-3)
    steps = torch.arange(-radius, radius + 1, device=boxes.device)
    x, y = (((boxes[..., k, None, None, None] - origin) / stride + 0.5).floor() for k in (0, 1))
    x, y = x + steps, y + steps[:, None]
    is_valid = ((x >= 0) & (x < columns)) & ((y >= 0) & (y < rows))
    return torch.where(is_valid, start + y * columns + x, 0).long().flatten(2), is_valid.flatten(2)


def _predict_point_boxes(predictions: DensePredictions, boxes: Tensor) -> Tensor:
    """Return boxes at the targets' centers, with the finest level's predicted size and angle."""
    nearest = _find_locations(predictions.grid, boxes, slice(1), 0)[0][..., 0]
    predicted = gather_slots(predictions.boxes, nearest)
    sizes = predicted[..., 2:4].clamp(min=_MIN_POINT_BOX_SIZE)
    return torch.cat([boxes[..., :2], sizes, predicted[..., 4:]], -1)
