"""Estimating from held-out labels how well each class is detected, and what it needs."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np

from spwood_data.completion.label_matching import (
    PREDICTION_THRESHOLD_FACTOR,
    match_detections_to_labels,
)
from spwood_data.geometry.boxes import compute_hbox_corners, compute_hboxes
from spwood_data.geometry.iou import compute_iou
from spwood_data.structures.instances import AnnotationType, Instances

MIN_LABEL_COUNT = 20  # of a class, below which it seldom learns and its estimate is mostly noise
_MIN_RECALL = 0.5
_MIN_SIZE_AGREEMENT = 0.6
_IOU_THRESHOLD = 0.5
_PRIOR_WEIGHT = 10  # in held-out labels
_SCORE_EXPONENT = 8  # of the odds that an object which scores like a held-out one is reliable

type Advice = Literal["more labels", "boxes"]


@dataclass(frozen=True)
class ClassEstimate:
    """The estimate for one class. A value without the labels to compute it is None."""

    label_count: int
    held_out_count: int  # of those in the searched windows
    recall: float | None  # of unlabeled objects in the training images, at the class's threshold
    size_agreement: (
        float | None
    )  # fraction of detected points whose inferred box fits the detection

    @property
    def advice(self) -> list[Advice]:
        """What the class needs: more labels, boxes in place of points, both or neither."""
        has_low_recall = self.recall is not None and self.recall < _MIN_RECALL
        advice: list[Advice] = []
        if self.label_count < MIN_LABEL_COUNT or has_low_recall:
            advice.append("more labels")
        if self.size_agreement is not None and self.size_agreement < _MIN_SIZE_AGREEMENT:
            advice.append("boxes")
        return advice

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"advice": self.advice}


def estimate_classes(
    detections: Instances,
    labels: Instances,
    is_held_out: np.ndarray,
    inferred_corners: np.ndarray,
    label_counts: list[int],
) -> list[ClassEstimate]:
    """Return an estimate for each class.

    Args:
        detections: Of a model that has not learned the held-out labels.
        labels: All given labels in the windows that were searched.
        is_held_out: (N,) for each of `labels`.
        inferred_corners: (N, 4, 2) the box that training inferred for each point label.
        label_counts: For each class, in all images.
    """
    class_count = len(label_counts)
    trained = match_detections_to_labels(detections, labels[~is_held_out], class_count)
    rows = match_detections_to_labels(detections, labels, class_count).matched_indices
    is_detected, is_point = rows >= 0, labels.annotation_type == AnnotationType.POINT
    scores = np.append(detections.score, 0)[rows]
    thresholds = PREDICTION_THRESHOLD_FACTOR * trained.score_thresholds
    odds = (scores / thresholds[labels.class_index]) ** _SCORE_EXPONENT
    is_fitting = np.zeros(len(labels), bool)
    expected = replace(
        labels, corners=np.where(is_point[:, None, None], inferred_corners, labels.corners)
    )
    is_fitting[is_detected] = (
        _compute_label_iou(detections.corners[rows[is_detected]], expected[is_detected])
        > _IOU_THRESHOLD
    )
    recalls = is_fitting * odds / (1 + odds)

    estimates = []
    for class_index, label_count in enumerate(label_counts):
        mask = labels.class_index == class_index
        agreements = is_fitting[mask & is_point & is_detected]
        agreement = float(agreements.mean()) if len(agreements) else None
        recall = _estimate_recall(recalls, is_held_out, mask)
        held_out_count = int((mask & is_held_out).sum())
        estimates.append(ClassEstimate(label_count, held_out_count, recall, agreement))
    return estimates


def _estimate_recall(
    recalls: np.ndarray, is_held_out: np.ndarray, mask: np.ndarray
) -> float | None:
    """Return the mean of the held-out `recalls` under `mask`, shrunk towards a prior.

    Few labels of one class are held out. The prior is the class's recall of its learned labels,
    times the ratio of held-out to learned recall over all classes.
    """
    held_out, learned = recalls[mask & is_held_out], recalls[mask & ~is_held_out]
    if not learned.any() or not len(held_out):
        return float(held_out.mean()) if len(held_out) else None
    prior = learned.mean() * min(1, recalls[is_held_out].mean() / recalls[~is_held_out].mean())
    return float((held_out.sum() + _PRIOR_WEIGHT * prior) / (len(held_out) + _PRIOR_WEIGHT))


def _compute_label_iou(corners: np.ndarray, labels: Instances) -> np.ndarray:
    """Return the IoU of (N, 4, 2) boxes with their labels, as hboxes for a horizontal label."""
    is_hbox = labels.annotation_type == AnnotationType.HBOX
    hboxes = compute_hbox_corners(compute_hboxes(corners))
    return compute_iou(np.where(is_hbox[:, None, None], hboxes, corners), labels.corners)
