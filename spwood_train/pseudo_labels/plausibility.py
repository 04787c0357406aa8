"""Checking mined detections against the sizes of the given labels, in resized pixels."""

from dataclasses import replace

import numpy as np

from spwood_data.geometry.boxes import compute_corners, compute_enclosing_boxes
from spwood_data.structures.instances import AnnotationType, Instances
from spwood_data.structures.similarity import find_coincident_pairs
from spwood_train.data.training_set import TrainingSet

_LENGTH_QUANTILES, _LENGTH_TOLERANCE = (0.1, 0.9), 1.4
_MAX_PART_LENGTH = 0.5  # relative to the label's
_INNER_FRACTION = 0.9  # of a label's sides; a neighbor's center may lie just inside its box


def has_plausible_length(detections: Instances, training_set: TrainingSet) -> np.ndarray:
    """Return the mask of the detections that are about as long as labels of their class.

    The wide zoom lets the teacher detect any size, and most detections of other sizes are wrong.
    """
    lengths, label_lengths = compute_lengths(detections), training_set.boxes[:, 2:4].max(1)
    label_classes = training_set.dataset.objects.class_index
    is_plausible = np.ones(len(detections), bool)
    for class_index in np.unique(label_classes[label_lengths > 0]):
        known = label_lengths[(label_classes == class_index) & (label_lengths > 0)]
        low, high = np.quantile(known, _LENGTH_QUANTILES)
        is_outside = (lengths < low / _LENGTH_TOLERANCE) | (lengths > high * _LENGTH_TOLERANCE)
        is_plausible[is_outside & (detections.class_index == class_index)] = False
    return is_plausible


def find_label_parts(detections: Instances, training_set: TrainingSet) -> np.ndarray:
    """Return the mask of the detections inside a much longer label of their own class.

    A horizontal box rules out nothing, since its corners may hold other objects.
    """
    labels, boxes = training_set.dataset.objects, training_set.boxes
    is_usable = (labels.annotation_type != AnnotationType.HBOX) & (boxes[:, 2:4].min(1) > 0)
    inner_boxes = boxes[is_usable] * [1, 1, _INNER_FRACTION, _INNER_FRACTION, 1]
    labels = replace(labels[is_usable], corners=compute_corners(inner_boxes))
    rows, label_rows = find_coincident_pairs(detections, labels)
    max_lengths = _MAX_PART_LENGTH * boxes[is_usable, 2:4].max(1)[label_rows]
    is_part = compute_lengths(detections)[rows] < max_lengths
    is_part &= detections.class_index[rows] == labels.class_index[label_rows]
    return np.bincount(rows[is_part], minlength=len(detections)) > 0


def compute_lengths(instances: Instances) -> np.ndarray:
    """Return the longer side of each box."""
    return compute_enclosing_boxes(instances.corners)[:, 2:4].max(1)
