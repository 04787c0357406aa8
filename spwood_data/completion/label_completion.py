"""Merging sparse, weak labels and a model's detections into a full set of rotated boxes."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from spwood_data.completion.count_estimates import CountEstimate, estimate_counts
from spwood_data.completion.label_matching import match_detections_to_labels
from spwood_data.geometry.boxes import compute_corners, compute_enclosing_boxes, compute_hboxes
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import AnnotationType, Instances, Origin, encode_weak_labels

_UNCERTAINTY_SIGMA = 0.3  # of the Gaussian around the score threshold, in log score
_DEFAULT_BOX_SIZE = 16  # pixels: the side of a point's box if no label has a detection


@dataclass(frozen=True)
class Completion:
    """The result of `complete_labels`."""

    dataset: Dataset  # every image labeled, and every object a rotated box with its origin
    score_thresholds: dict[str, float]  # by class: the minimum score of a model-labelled object
    uncertainty: np.ndarray  # for each image: the approximate number of uncertain objects
    count_estimates: dict[str, CountEstimate | None]  # by class, with the objects that are missed

    @property
    def origins(self) -> np.ndarray:
        """The stored spelling of each object's origin."""
        return np.array([origin.text for origin in Origin])[self.dataset.objects.origin]

    def origin_counts(self) -> dict[str, int]:
        """Return the object count by origin: `given`, `refined` and `model-labelled`."""
        return self.dataset.count_origins()


def complete_labels(
    dataset: Dataset,
    detections: Instances,
    score_threshold: float | np.ndarray | None = None,
    circular_classes: ArrayLike = (),
) -> Completion:
    """Refine the weak labels, and add the confident detections that match no label.

    Boxes that an earlier round refined are refined again from the user's weak labels, and those
    that it model-labelled are predicted again.

    Args:
        dataset: The labels, of any annotation type and origin.
        detections: Detections in the dataset's images, with its class indices.
        score_threshold: One value, or one for each class. By default estimated from the labels.
        circular_classes: The indices of the classes whose objects are circular.
    """
    previous = dataset.objects[dataset.objects.origin != Origin.MODEL_LABELED]
    dataset = dataset.select_given_labels()
    labels, class_count = dataset.objects, len(dataset.classes)
    matches = match_detections_to_labels(detections, labels, class_count)
    if score_threshold is not None:
        thresholds = np.full(class_count, np.maximum(score_threshold, 1e-9))
        matches = replace(matches, score_thresholds=thresholds)
    thresholds, indices = matches.score_thresholds, matches.matched_indices
    boxes = _fit_boxes(labels, detections, indices, np.isin(labels.class_index, circular_classes))
    was_box = previous.annotation_type == AnnotationType.RBOX
    keeps_box = (indices < 0) & (previous.origin == Origin.REFINED) & was_box
    boxes[keeps_box] = previous.corners[keeps_box]
    refined = _replace_weak_labels(labels, boxes, np.append(detections.score, 0)[indices])

    unmatched = matches.unmatched_detections
    is_allowed = ~dataset.is_completely_labeled(unmatched.image_index, unmatched.corners.mean(1))
    candidates = unmatched[is_allowed]
    relative_scores = matches.relative_score[is_allowed]
    added = candidates[relative_scores >= 1]
    origins = np.full_like(added.origin, Origin.MODEL_LABELED)
    added = replace(added, corners=added.corners.round(2), origin=origins)

    closeness = np.exp(-((np.log(relative_scores.clip(1e-9)) / _UNCERTAINTY_SIGMA) ** 2) / 2)
    is_uncertain = (indices < 0) | (refined.score < thresholds[labels.class_index])
    weights = np.append(closeness, is_uncertain & (refined.origin == Origin.REFINED))
    image_indices = np.append(candidates.image_index, labels.image_index)
    objects = Instances.concatenate([refined, added])
    return Completion(
        replace(dataset, is_labeled=np.ones_like(dataset.is_labeled), objects=objects),
        dict(zip(dataset.classes, thresholds.clip(max=1).tolist(), strict=True)),
        np.bincount(image_indices, weights, len(dataset.names)),
        dict(zip(dataset.classes, estimate_counts(dataset, detections, matches), strict=True)),
    )


def _replace_weak_labels(labels: Instances, corners: np.ndarray, scores: np.ndarray) -> Instances:
    """Replace points and hboxes with the (N, 4, 2) `corners`. Rotated boxes stay as given."""
    is_given = labels.annotation_type == AnnotationType.RBOX
    corners = np.where(is_given[:, None, None], labels.corners, corners)
    weak_bounds = np.where(is_given[:, None], np.nan, compute_hboxes(labels.corners))
    return Instances.from_arrays(
        labels.image_index,
        labels.class_index,
        corners,
        difficult=labels.difficult,
        score=np.where(is_given, 1, scores),
        origin=np.where(is_given, Origin.GIVEN, Origin.REFINED),
        weak_label=encode_weak_labels(weak_bounds, corners),
    )


def _fit_boxes(
    labels: Instances, detections: Instances, matched_indices: np.ndarray, is_circular: np.ndarray
) -> np.ndarray:
    """Return, for each label, the corners of its detection, moved and scaled to fit the label."""
    hboxes, is_matched = compute_hboxes(labels.corners), matched_indices >= 0
    centers, sizes = (hboxes[:, :2] + hboxes[:, 2:]) / 2, hboxes[:, 2:] - hboxes[:, :2]
    boxes = np.column_stack([centers, sizes, np.zeros(len(labels))])
    detected = detections.corners[matched_indices[is_matched]]
    boxes[is_matched] = compute_enclosing_boxes(detected)

    is_point = labels.annotation_type == AnnotationType.POINT
    # A point and a detection both have a small center error. An hbox gives the exact center.
    boxes[:, :2] = np.where(is_point[:, None], (boxes[:, :2] + centers) / 2, centers)
    scales = np.sqrt(sizes[is_matched].prod(1) / np.ptp(detected, axis=1).prod(1))
    # The hbox of a circular object may be far wider than the object.
    scales = np.where(is_circular[is_matched], scales.clip(max=1), scales)
    scales = np.where(is_point[is_matched], 1, scales)
    boxes[is_matched, 2:4] *= scales[:, None]
    for class_index in np.unique(labels.class_index[is_point & ~is_matched]):
        in_class = labels.class_index == class_index
        references = boxes[in_class & is_matched if is_matched[in_class].any() else is_matched]
        median_size = np.median(references[:, 2:4], 0) if len(references) else _DEFAULT_BOX_SIZE
        boxes[in_class & is_point & ~is_matched, 2:4] = median_size
    corners = compute_corners(boxes)
    # No rectangle is fitted: where pixels are not square, one on the ground is a parallelogram.
    offsets = detected - detected.mean(1, keepdims=True)
    corners[is_matched] = boxes[is_matched, None, :2] + offsets * scales[:, None, None]
    return corners.round(2)
