"""Replacing horizontal labels with the teacher's rotated boxes, as examples for the verifier."""

from dataclasses import replace

import numpy as np

from spwood_data.geometry.boxes import compute_enclosing_boxes
from spwood_data.structures.instances import AnnotationType, Instances
from spwood_train.data.training_set import TrainingSet
from spwood_train.preprocessing.hbox_fitting import replace_labels


def orient_hboxes(
    training_set: TrainingSet, detections: Instances, matched_indices: np.ndarray
) -> TrainingSet:
    """Return the set in which each detected horizontal label has its detection's box.

    The verifier sees each candidate aligned with its box, and would reject all of them if the
    labels were not. So a class with such labels also loses its undetected horizontal ones.

    Args:
        training_set: With its given labels only. Those of round classes are left unchanged.
        detections: In resized pixels.
        matched_indices: For each label, the row of its detection, or -1.
    """
    labels, boxes = training_set.dataset.objects, training_set.boxes.copy()
    is_hbox = labels.annotation_type == AnnotationType.HBOX
    is_hbox &= ~training_set.is_round[labels.class_index]
    is_oriented = is_hbox & (matched_indices >= 0)
    if not is_oriented.any():
        return training_set
    matched = detections[matched_indices[is_oriented]]
    boxes[is_oriented] = compute_enclosing_boxes(matched.corners)
    label_boxes = boxes[is_oriented]
    label_boxes[:, :4] /= training_set.image_cache.scale
    objects = replace_labels(labels, np.flatnonzero(is_oriented), label_boxes, AnnotationType.RBOX)
    dataset = replace(training_set.dataset, objects=objects)
    is_dropped = is_hbox & ~is_oriented
    is_dropped &= np.isin(labels.class_index, labels.class_index[is_oriented])
    return replace(training_set, dataset=dataset, boxes=boxes).select_labels(~is_dropped)
