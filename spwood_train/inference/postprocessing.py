"""Fusing overlapping detections by NMS and box voting."""

import math
from dataclasses import replace

import numpy as np

from spwood_data.geometry.boxes import compute_corners, compute_enclosing_boxes, wrap_angle
from spwood_data.geometry.nms import apply_rotated_nms
from spwood_data.geometry.spatial_index import iterate_overlapping_pairs
from spwood_data.structures.instances import Instances

CANDIDATES_PER_LEVEL = 2000  # pairs of location and class that the network keeps in a window
_VOTING_IOU = 0.3


def fuse_detections(
    candidates: list[Instances], iou_threshold: float, box_voting: bool
) -> Instances:
    """Apply rotated NMS per image and class, and return the result by descending score.

    Args:
        candidates: One entry per TTA transform, all in the same coordinate frame.
        iou_threshold: A box is suppressed above this IoU with a higher-scoring box.
        box_voting: Average overlapping boxes, weighted by IoU and squared score, and take the mean
            over the transforms of their highest score. Several transforms imply it.
    """
    pooled = Instances.concatenate(candidates)
    groups = pooled.compute_group_keys(pooled.class_index.max(initial=0) + 1)
    rows = apply_rotated_nms(pooled.corners, pooled.score, groups, iou_threshold)
    kept = pooled[rows]
    if not len(kept) or not (box_voting or len(candidates) > 1):
        return kept
    boxes = compute_enclosing_boxes(pooled.corners)
    transform_index = np.repeat(np.arange(len(candidates)), list(map(len, candidates)))
    box_sums, weight_sums = np.zeros((5, len(kept))), np.zeros(len(kept))
    max_scores = np.zeros((len(kept), len(candidates)))

    def add_votes(kept_rows: np.ndarray, voter_rows: np.ndarray, iou: np.ndarray) -> None:
        weights = pooled.score[voter_rows] ** 2 * iou
        votes = _align_box_angles(boxes[voter_rows], boxes[rows[kept_rows], 4])
        box_sums[:] += [np.bincount(kept_rows, weights * column, len(kept)) for column in votes.T]
        weight_sums[:] += np.bincount(kept_rows, weights, len(kept))
        indices = kept_rows, transform_index[voter_rows]
        np.maximum.at(max_scores, indices, pooled.score[voter_rows])

    for (kept_rows, voter_rows), iou in iterate_overlapping_pairs(
        kept.corners, groups[rows], pooled.corners, groups, _VOTING_IOU
    ):
        is_other = voter_rows != rows[kept_rows]
        add_votes(kept_rows[is_other], voter_rows[is_other], iou[is_other])
    add_votes(np.arange(len(rows)), rows, np.ones(len(rows)))  # even a zero-area box has one vote
    corners = compute_corners((box_sums / weight_sums).T)
    kept = replace(kept, corners=corners, score=max_scores.mean(1))
    return kept[apply_rotated_nms(kept.corners, kept.score, groups[rows], iou_threshold)]


def _align_box_angles(boxes: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Return equivalent (N, 5) boxes whose angles are within 45 degrees of `angles`."""
    delta = wrap_angle(boxes[:, 4] - angles)
    is_swapped = np.abs(delta) > math.pi / 4
    sides = np.where(is_swapped[:, None], boxes[:, 3:1:-1], boxes[:, 2:4])
    delta = wrap_angle(delta + is_swapped * math.pi / 2)
    return np.column_stack([boxes[:, :2], sides, angles + delta])
