"""Breaking an evaluation down by object size and by error type."""

import math
from dataclasses import dataclass, replace

import numpy as np

from spwood_data.evaluation.evaluator import Evaluation
from spwood_data.evaluation.matching import find_best_matches
from spwood_data.geometry.boxes import compute_area
from spwood_data.structures.instances import Instances

SIZE_RANGES = {  # of the square root of a box's area, in pixels
    "under 16": (0, 16),
    "16 to 32": (16, 32),
    "32 to 96": (32, 96),
    "over 96": (96, math.inf),
}


@dataclass(frozen=True)
class ErrorAnalysis:
    """The errors among the detections that score at least `score_threshold`."""

    score_threshold: float  # the score at which F1 is best
    confusion: np.ndarray  # true class by predicted class; the last row and column are background
    false_negatives: Instances  # by descending area
    false_positives: Instances  # by descending score


def compute_ap_by_size(evaluation: Evaluation) -> list[list[float | None]]:
    """Return the AP for each of `SIZE_RANGES` and each class.

    As in COCO, objects and unmatched detections outside the size range are ignored.
    """
    matches, protocol = evaluation.matches, evaluation.protocol
    is_ignored = protocol.get_ignore_mask(matches.ground_truth.objects)
    object_sizes = np.sqrt(compute_area(matches.ground_truth.objects.corners))
    detection_sizes = np.sqrt(compute_area(matches.detections.corners))
    return [
        matches.compute_class_aps(
            protocol.iou,
            protocol.metric,
            is_ignored | (object_sizes < low) | (object_sizes >= high),
            (detection_sizes < low) | (detection_sizes >= high),
        )
        for low, high in SIZE_RANGES.values()
    ]


def analyze_errors(evaluation: Evaluation) -> ErrorAnalysis:
    """Find the false negatives, false positives and class confusion at the threshold of best F1."""
    matches, protocol = evaluation.matches, evaluation.protocol
    objects, detections = matches.ground_truth.objects, matches.detections
    is_ignored = protocol.get_ignore_mask(objects)
    is_true, is_counted = matches.classify_detections(protocol.iou, is_ignored)
    scores, object_count = detections.score[is_counted], int((~is_ignored).sum())
    score_threshold = _find_best_f1_threshold(scores, is_true[is_counted], object_count)
    is_positive = is_counted & (detections.score >= score_threshold)
    is_undetected = ~is_ignored
    is_undetected[matches.matched_indices[is_positive & is_true]] = False
    false_negatives, false_positives = objects[is_undetected], detections[is_positive & ~is_true]
    areas = compute_area(false_negatives.corners)
    false_negatives = false_negatives[np.argsort(-areas, kind="stable")]
    false_positives = false_positives[np.argsort(-false_positives.score, kind="stable")]
    confusion = _count_confusions(evaluation, false_negatives, false_positives)
    true_classes = detections.class_index[is_positive & is_true]
    np.add.at(confusion, (true_classes, true_classes), 1)
    return ErrorAnalysis(score_threshold, confusion, false_negatives, false_positives)


def _count_confusions(
    evaluation: Evaluation, false_negatives: Instances, false_positives: Instances
) -> np.ndarray:
    """Return the confusion matrix without its diagonal.

    A false positive on a false negative of another class counts as one error, not two.
    """
    protocol, background = evaluation.protocol, len(evaluation.classes)
    predicted, expected = (
        replace(protocol.convert_for_task(side), class_index=side.class_index * 0)
        for side in (false_positives, false_negatives)
    )
    matched_indices, _ = find_best_matches(predicted, expected, protocol.iou)
    best_rows = np.unique(matched_indices, return_index=True)[1]
    best_rows = best_rows[matched_indices[best_rows] >= 0]
    predicted_classes = np.full(len(false_negatives), background)
    predicted_classes[matched_indices[best_rows]] = false_positives.class_index[best_rows]
    predicted_classes[predicted_classes == false_negatives.class_index] = background
    confusion = np.zeros((background + 1, background + 1), int)
    np.add.at(confusion, (false_negatives.class_index, predicted_classes), 1)
    np.add.at(confusion[background], np.delete(false_positives.class_index, best_rows), 1)
    return confusion


def _find_best_f1_threshold(scores: np.ndarray, is_true: np.ndarray, object_count: int) -> float:
    if not len(scores):
        return 0.0
    order = np.argsort(-scores, kind="stable")
    half_f1 = np.cumsum(is_true[order]) / (object_count + np.arange(1, len(order) + 1))
    return float(scores[order[half_f1.argmax()]])
