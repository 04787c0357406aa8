"""Eq. 8: the student's loss against the teacher's dense pseudo-labels."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, smooth_l1_loss

from spwood_train.config.schema import TeacherConfig
from spwood_train.modeling.box_coder import DensePredictions, encode_side_distances, replace_angles


def compute_unsupervised_losses(
    student: DensePredictions,
    teacher: DensePredictions,
    is_selected: Tensor,
    min_count: Tensor,
    config: TeacherConfig,
) -> dict[str, Tensor]:
    """Return the weighted scalar terms of eq. 8, under their names in the run's metrics.

    Args:
        student: The student's predictions for B unlabeled tiles.
        teacher: The teacher's predictions for the same tiles, without gradients.
        is_selected: (B, L) locations that the pseudo-label filter selected.
        min_count: Scalar lower bound of each normalizer. Without it, an empty tile would have the
            largest loss.
        config: The weights of the terms.
    """
    scores = teacher.logits.sigmoid()
    weights, targets = scores.amax(-1) * is_selected, scores * is_selected[..., None]
    # Quality focal loss, with a target of zero elsewhere. Plain BCE at the selected locations would
    # have several times the gradient of eq. 1, and hold the student at the teacher's scores.
    class_losses = binary_cross_entropy_with_logits(student.logits, targets, reduction="none")
    class_losses = (student.logits.sigmoid() - targets) ** 2 * class_losses
    centerness_losses = binary_cross_entropy_with_logits(
        student.quality, teacher.quality.sigmoid(), reduction="none"
    )
    # Side distances depend on the angle, so both use the teacher's frame; the angle is added below.
    xy, aligned = student.grid.xy, replace_angles(student.boxes, teacher.boxes[..., 4])
    predicted, expected = (encode_side_distances(xy, boxes) for boxes in (aligned, teacher.boxes))
    box_losses = smooth_l1_loss(predicted, expected, reduction="none").mean(-1)
    axis_losses = smooth_l1_loss(student.axes, teacher.axes, reduction="none", beta=0.1).sum(-1)
    count = torch.maximum(is_selected.sum(), min_count)
    return {
        "pseudo_class": class_losses.sum() / torch.maximum(weights.sum(), min_count),
        "pseudo_centerness": config.centerness * (weights * centerness_losses).sum() / count,
        "pseudo_box": config.box * (weights * (box_losses + axis_losses)).sum() / count,
    }
