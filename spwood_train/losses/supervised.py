"""Eq. 5: the SOS-Student's loss on labeled tiles, with any mix of annotation types in each."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from spwood_data.structures.instances import AnnotationType
from spwood_train.config.schema import Config, LossConfig
from spwood_train.data.batch import Targets
from spwood_train.losses import gaussians
from spwood_train.losses.boxes import angle_loss, axis_loss, compute_hboxes_in_frame, iou_loss
from spwood_train.losses.classification import sparse_focal_loss
from spwood_train.losses.reduction import compute_trimmed_mean, compute_weighted_mean, gather_slots
from spwood_train.losses.target_assignment import Assignment
from spwood_train.modeling.box_coder import DensePredictions, decode_axis_angles, replace_angles

_MIN_ANGLE_SCORE = 0.1
_REGION_TRIM_FRACTION = 0.05
_INITIAL_BOX_WEIGHT = 3  # gives the Hellinger distance about the gradient norm of the IoU loss


def compute_supervised_losses(
    predictions: DensePredictions,
    targets: Targets,
    incomplete_mask: Tensor,
    assignment: Assignment,
    config: Config,
) -> dict[str, Tensor]:
    """Return the weighted scalar terms of eq. 5, under their names in the run's metrics.

    Args:
        predictions: The student's predictions for B labeled tiles.
        targets: The (B, N) labels of those tiles.
        incomplete_mask: (B, rows, columns) on the finest level; true where labels may be missing.
        assignment: The result of `assign_targets`.
        config: The run's settings.
    """
    losses = {"class": _class_loss(predictions, targets, incomplete_mask, assignment, config.loss)}
    # The other terms are zero at negative locations, so most of those are dropped.
    indices, assignment = assignment.select_positives()
    predictions = predictions[torch.arange(len(indices), device=indices.device)[:, None], indices]
    if not config.loss.watershed:  # the only term that reads the outlines
        targets = targets._replace(outline=targets.outline[:, :, :1])
    matched = Targets(*(gather_slots(column, assignment.slot_index) for column in targets))
    losses |= _compute_location_losses(predictions, matched, assignment, config.loss)
    if config.data.two_views or targets.may_contain_points:
        losses |= _compute_instance_losses(predictions, targets, matched, assignment, config)
    return losses


def _class_loss(
    predictions: DensePredictions,
    targets: Targets,
    incomplete_mask: Tensor,
    assignment: Assignment,
    config: LossConfig,
) -> Tensor:
    logits, grid, is_positive = predictions.logits, predictions.grid, assignment.is_positive
    class_index = gather_slots(targets.class_index, assignment.slot_index)
    classes = torch.arange(logits.shape[-1], device=logits.device)
    one_hot = is_positive[..., None] & (class_index[..., None] == classes)
    x, y = (grid.xy // grid.strides[0]).long().unbind(-1)
    # A labeled object is known not to be of any other class.
    is_uncertain = (incomplete_mask[:, y, x] & ~is_positive)[..., None]
    losses = sparse_focal_loss(logits, one_hot, is_uncertain, config.thr, config.omega)
    return losses.sum() / is_positive.sum().clamp(min=1)


def _compute_location_losses(
    predictions: DensePredictions, matched: Targets, assignment: Assignment, config: LossConfig
) -> dict[str, Tensor]:
    """Compute the terms that compare each location with `matched`, its (B, L) target."""
    is_point = matched.annotation_type == AnnotationType.POINT
    has_size = assignment.is_positive & (matched.boxes[..., 2] > 0)
    if not (config.region or config.watershed):
        has_size &= ~is_point
    boxes = _convert_to_label_form(predictions.boxes, matched)
    iou_losses = iou_loss(boxes, matched.boxes)
    center_errors = (boxes[..., :2] - matched.boxes[..., :2]).abs().sum(-1)
    point_losses = config.point_centre * center_errors + config.region * iou_losses * has_size
    box_losses = torch.where(is_point, point_losses, iou_losses)
    is_hbox = matched.annotation_type == AnnotationType.HBOX
    axis_losses = axis_loss(predictions.axes, matched.boxes, is_hbox)
    terms = {
        "box": compute_weighted_mean(box_losses, assignment.centerness),
        "axis": config.axis * compute_weighted_mean(axis_losses, has_size & ~matched.is_round),
    }
    if matched.may_contain_points and config.watershed:
        losses = gaussians.watershed_loss(boxes, matched.outline)
        mean = compute_trimmed_mean(losses, has_size & is_point, _REGION_TRIM_FRACTION)
        terms["watershed"] = config.watershed * mean
    name, quality, mask = "centerness", assignment.centerness, assignment.is_positive
    if predictions.initial_boxes is not None:
        initial_boxes = _convert_to_label_form(predictions.initial_boxes, matched)
        losses = gaussians.hellinger_loss(initial_boxes, matched.boxes)
        mean = compute_weighted_mean(losses, assignment.centerness * has_size)
        terms["draft"] = _INITIAL_BOX_WEIGHT * mean
        name, quality, mask = "quality", (-iou_losses.detach()).exp().clamp(max=1), has_size
    quality = quality * matched.score
    losses = binary_cross_entropy_with_logits(predictions.quality, quality, reduction="none")
    return terms | {name: compute_weighted_mean(losses, mask)}


def _convert_to_label_form(boxes: Tensor, matched: Targets) -> Tensor:
    """Zero the angles of round objects, and convert boxes with horizontal labels to hboxes."""
    boxes = replace_angles(boxes, boxes[..., 4] * ~matched.is_round)
    detached = replace_angles(boxes, boxes[..., 4].detach())
    hboxes = compute_hboxes_in_frame(detached, matched.boxes[..., 4])
    return torch.where((matched.annotation_type == AnnotationType.HBOX)[..., None], hboxes, boxes)


def _compute_instance_losses(
    predictions: DensePredictions,
    targets: Targets,
    matched: Targets,
    assignment: Assignment,
    config: Config,
) -> dict[str, Tensor]:
    """Compute the terms that use one prediction per instance: the mean over its positives."""
    terms: dict[str, Tensor] = {}
    scores = predictions.logits.detach().gather(-1, matched.class_index[..., None]).sigmoid()
    values = torch.cat([predictions.boxes[..., 2:4], predictions.axes, scores], -1)
    means, is_present = assignment.average_by_instance(values, targets.slot_count)
    sizes, axes, scores = means.split([2, 2, 1], -1)
    angles = decode_axis_angles(axes) * ~targets.is_round

    # In the scene's frame, an instance's angles in the two views should be equal.
    scene_angles = targets.flip_sign * (angles - targets.rotation) * ~targets.is_round
    if config.data.two_views:
        has_angle = is_present & ~targets.is_round & (scores[..., 0] >= _MIN_ANGLE_SCORE)
        losses, mask = angle_loss(*scene_angles.chunk(2)), torch.logical_and(*has_angle.chunk(2))
        terms["angle"] = config.loss.angle * compute_weighted_mean(losses, mask)
    if not targets.may_contain_points:
        return terms

    is_point = is_present & (targets.annotation_type == AnnotationType.POINT)
    boxes = torch.cat([targets.boxes[..., :2], sizes, angles[..., None].detach()], -1)
    # Present instances come first, and there cannot be more of them than locations.
    slots = (~is_present).byte().argsort(dim=1, stable=True)[:, : assignment.slot_index.shape[1]]
    columns = (gather_slots(column, slots) for column in (boxes, is_present, targets.cell_index))
    losses, mask = gaussians.overlap_loss(*columns), gather_slots(is_point, slots)
    terms["overlap"] = config.loss.overlap * compute_weighted_mean(losses, mask)
    if config.data.two_views and config.loss.point_views:
        scene_boxes = replace_angles(boxes / targets.scale[..., None], scene_angles.detach())
        losses = gaussians.wasserstein_loss(*scene_boxes.chunk(2))
        mask = torch.logical_and(*is_point.chunk(2))
        terms["point_views"] = config.loss.point_views * compute_weighted_mean(losses, mask)
    return terms
