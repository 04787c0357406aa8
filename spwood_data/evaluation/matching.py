"""Matching detections to ground truth."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from spwood_data.evaluation.average_precision import compute_average_precision
from spwood_data.evaluation.protocol import ApMetric, EvaluationProtocol, compute_opencv_boxes
from spwood_data.geometry.probiou import find_probiou_pairs
from spwood_data.geometry.spatial_index import (
    IOU_TOLERANCE,
    find_best_overlaps,
    find_overlapping_pairs,
)
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Instances


@dataclass(frozen=True)
class Matches:
    """Detections by class and then by descending score, each with the object that it matches."""

    ground_truth: Dataset
    detections: Instances
    matched_indices: np.ndarray  # a row of ground_truth.objects, or -1; at the protocol's IoU
    indices_by_iou: dict[float, np.ndarray]  # the same, for each threshold that is evaluated

    def classify_detections(
        self, iou_threshold: float, is_ignored: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return per-detection masks of the true positives, and of the detections that count.

        Args:
            iou_threshold: A key of `indices_by_iou`.
            is_ignored: Per-object mask. Detections that match these objects do not count.
        """
        count, indices = len(self.detections), self.indices_by_iou[iou_threshold]
        matched_rows = np.flatnonzero(indices >= 0)
        best_rows = np.full(len(is_ignored), count)  # each object's highest-scoring detection
        np.minimum.at(best_rows, indices[matched_rows], matched_rows)
        is_true_positive, is_counted = np.zeros(count, bool), np.ones(count, bool)
        is_true_positive[best_rows[~is_ignored & (best_rows < count)]] = True
        matched_indices = indices[matched_rows]
        is_counted[matched_rows] = ~is_ignored[matched_indices]
        return is_true_positive, is_counted

    def count_objects(self, is_ignored: np.ndarray) -> list[int]:
        """Return the number of ground-truth objects in each class that are not ignored."""
        class_indices = self.ground_truth.objects.class_index[~is_ignored]
        return np.bincount(class_indices, minlength=len(self.ground_truth.classes)).tolist()

    def get_class_slices(self) -> list[slice]:
        """Return the rows of `detections` for each class."""
        class_count = len(self.ground_truth.classes)
        edges = np.searchsorted(self.detections.class_index, range(class_count + 1))
        return [slice(*pair) for pair in pairwise(edges.tolist())]

    def compute_class_aps(
        self,
        iou_threshold: float,
        metric: ApMetric,
        is_ignored: np.ndarray,
        is_exempt: np.ndarray | bool = False,
    ) -> list[float | None]:
        """Return the AP of each class, or None for a class without ground truth.

        Args:
            iou_threshold: A key of `indices_by_iou`.
            metric: How precision is averaged.
            is_ignored: Per-object mask, as for `classify_detections`.
            is_exempt: Per-detection mask of those that never count as false positives.
        """
        is_true, is_counted = self.classify_detections(iou_threshold, is_ignored)
        is_counted &= is_true | ~np.asarray(is_exempt)
        counts = self.count_objects(is_ignored)
        return [
            compute_average_precision(is_true[rows][is_counted[rows]], n, metric) if n else None
            for rows, n in zip(self.get_class_slices(), counts, strict=True)
        ]


def match_detections(
    detections: Instances, objects: Instances, protocol: EvaluationProtocol, thresholds: set[float]
) -> dict[float, np.ndarray]:
    """Return, for each IoU threshold, each detection's row of `objects`, or -1.

    Args:
        detections: By descending score within each class.
        objects: The ground truth.
        protocol: In `ultralytics` and `probiou`, a detection takes the best object that none before
            it took. In the others it takes the best of all, and may be a duplicate.
        thresholds: The IoU thresholds.
    """
    if protocol.name in ("ultralytics", "probiou"):
        pairs, ious = _find_rectangle_pairs(detections, objects, protocol, min(thresholds))
        order = np.lexsort((pairs[1], -ious, pairs[0]))
        pairs, ious = pairs[:, order], ious[order]
        return {t: _assign_greedily(pairs[:, ious >= t], len(detections)) for t in thresholds}
    shift = 2 * IOU_TOLERANCE if protocol.name == "mmrotate" else 0  # includes the threshold
    predicted, expected = protocol.convert_for_task(detections), protocol.convert_for_task(objects)
    indices, ious = find_best_matches(predicted, expected, max(0, min(thresholds) - shift))
    return {t: np.where(ious > t - shift + IOU_TOLERANCE, indices, -1) for t in thresholds}


def _find_rectangle_pairs(
    detections: Instances, objects: Instances, protocol: EvaluationProtocol, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (2, P) pairs of rectangles with an overlap from `threshold`, and its values."""
    first, second = _compute_groups(detections, objects)
    if protocol.name == "probiou":
        boxes = [compute_opencv_boxes(side.corners) for side in (detections, objects)]
        return find_probiou_pairs(boxes[0], first, boxes[1], second, threshold)
    corners = [protocol.convert_for_task(side).corners for side in (detections, objects)]
    min_iou = max(0, threshold - 2 * IOU_TOLERANCE)
    pairs, ious = find_overlapping_pairs(corners[0], first, corners[1], second, min_iou)
    return pairs, ious + IOU_TOLERANCE


def _assign_greedily(pairs: np.ndarray, detection_count: int) -> np.ndarray:
    """Accept (2, P) pairs in their order, unless their detection or their object is taken."""
    indices = [-1] * detection_count
    taken: set[int] = set()
    for detection, target in zip(*pairs.tolist(), strict=True):
        if indices[detection] < 0 and target not in taken:
            indices[detection] = target
            taken.add(target)
    return np.array(indices, np.int64)


def find_best_matches(
    detections: Instances, objects: Instances, iou_threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each detection's highest-IoU row of `objects` in its image and class, and that IoU.

    Without an IoU strictly above `iou_threshold`, they are -1 and 0.
    """
    first, second = _compute_groups(detections, objects)
    return find_best_overlaps(detections.corners, first, objects.corners, second, iou_threshold)


def _compute_groups(detections: Instances, objects: Instances) -> tuple[np.ndarray, np.ndarray]:
    class_count = max(side.class_index.max(initial=0) for side in (detections, objects)) + 1
    return detections.compute_group_keys(class_count), objects.compute_group_keys(class_count)
