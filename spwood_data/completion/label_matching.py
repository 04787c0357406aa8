"""Matching detections to sparse labels of any annotation type, without full ground truth."""

from dataclasses import dataclass

import numpy as np

from spwood_data.geometry.nms import apply_rotated_nms
from spwood_data.geometry.spatial_index import find_overlapping_pairs
from spwood_data.structures.instances import Instances
from spwood_data.structures.similarity import MIN_SIMILARITY, find_similar_pairs

_CROSS_CLASS_NMS_IOU = 0.5  # above it, detections of two classes are one object
# Of the median score of the labeled objects, which is high because the model was trained on them.
SCORE_THRESHOLD_FRACTION = 0.7
# Of those thresholds, for prediction: there a missed object costs as much as a false positive.
PREDICTION_THRESHOLD_FACTOR = 0.9
_PRIOR_WEIGHT = 3  # of the median over all classes in each class's median, in labels


@dataclass(frozen=True)
class LabelMatches:
    """The result of `match_detections_to_labels`."""

    matched_indices: np.ndarray  # for each label, the row of its detection, or -1
    unmatched_detections: Instances  # detections of objects that have no label
    score_thresholds: np.ndarray  # for each class, the minimum score of a reliable detection

    @property
    def relative_score(self) -> np.ndarray:
        """Each unmatched detection's score divided by the threshold of its class."""
        detections = self.unmatched_detections
        return detections.score / self.score_thresholds[detections.class_index]


def match_detections_to_labels(
    detections: Instances, labels: Instances, class_count: int
) -> LabelMatches:
    """Match one to one within each class, greedily by similarity times score.

    Args:
        detections: Scored rotated boxes.
        labels: Rotated boxes, hboxes or points, with the same image and class indices.
        class_count: The number of score thresholds to estimate. All are infinite without a match.
    """
    rows, label_rows, similarities = find_similar_pairs(detections, labels)
    is_same_class = detections.class_index[rows] == labels.class_index[label_rows]
    priorities = similarities * detections.score[rows] * is_same_class
    matched_indices, used_rows = np.full(len(labels), -1), set()
    for pair in np.argsort(-priorities, kind="stable")[: np.count_nonzero(priorities)].tolist():
        if matched_indices[label_rows[pair]] < 0 and rows[pair] not in used_rows:
            matched_indices[label_rows[pair]] = rows[pair]
            used_rows.add(rows[pair])

    # Across classes, a detection on a label takes precedence, and then the higher score.
    is_labeled = np.isin(np.arange(len(detections)), rows)
    scores, groups = detections.score + is_labeled, detections.image_index
    kept = apply_rotated_nms(detections.corners, scores, groups, _CROSS_CLASS_NMS_IOU)
    unmatched = detections[np.sort(kept[~is_labeled[kept]])]
    matched = detections[matched_indices[matched_indices >= 0]]
    return LabelMatches(matched_indices, unmatched, _estimate_thresholds(matched, class_count))


def find_duplicates(boxes: Instances, others: Instances) -> np.ndarray:
    """Return a mask of the `boxes` that show the same object as one of `others`, of any class."""
    (rows, _), _ = find_overlapping_pairs(
        boxes.corners, boxes.image_index, others.corners, others.image_index, MIN_SIMILARITY
    )
    return np.bincount(rows, minlength=len(boxes)) > 0


def _estimate_thresholds(matched: Instances, class_count: int) -> np.ndarray:
    if not len(matched):
        return np.full(class_count, np.inf)
    prior = [np.median(matched.score)] * _PRIOR_WEIGHT
    class_scores = (matched.score[matched.class_index == index] for index in range(class_count))
    return SCORE_THRESHOLD_FRACTION * np.array([np.median([*s, *prior]) for s in class_scores])
