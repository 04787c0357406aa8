"""Estimating the number of objects of each class, including those that the model misses.

This is mark and recapture. The labels are a sample of the objects, so the fraction of them that
score high is the fraction of all objects that do. High scores are used because few false positives
reach them.
"""

from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from spwood_data.completion.class_estimates import MIN_LABEL_COUNT
from spwood_data.completion.label_matching import LabelMatches
from spwood_data.formats.map_objects import MapObjects
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Instances, Origin

# A score's weight rises from 0 to 1 between these quantiles of the labels' scores.
_WEIGHT_QUANTILES = (0.3, 0.6)
_INTERVAL_Z_SCORE = NormalDist().inv_cdf(0.95)


@dataclass(frozen=True)
class CountEstimate:
    """The number of a class's objects, and a 90% interval for the error of sampling the labels."""

    count: int
    low: int
    high: int


def estimate_counts(
    dataset: Dataset, detections: Instances, matches: LabelMatches
) -> list[CountEstimate | None]:
    """Return an estimate for each class, or None if too few of its labels are detected.

    Args:
        dataset: The given labels. An object in overlapping rasters counts once.
        detections: In all of its images, down to low scores.
        matches: Of `detections` to the labels.
    """
    labels, unmatched = dataset.objects, matches.unmatched_detections
    unmatched = unmatched[~_is_in_complete_area(dataset, unmatched)]
    unmatched = replace(unmatched, origin=np.full_like(unmatched.origin, Origin.MODEL_LABELED))
    objects = Instances.concatenate([labels, unmatched])
    scores = np.append(detections.score, 0)[matches.matched_indices]
    scores = np.append(scores, unmatched.score)
    is_label = np.arange(len(objects)) < len(labels)
    is_sample = is_label & ~_is_in_complete_area(dataset, objects)

    weights = np.zeros(len(objects))
    for class_index in range(len(dataset.classes)):
        mask = objects.class_index == class_index
        weights[mask] = _compute_weights(scores[mask], scores[mask & is_sample])
    is_counted = is_label | (weights > 0)
    located = MapObjects.from_dataset(replace(dataset, objects=objects[is_counted]))
    is_counted[np.flatnonzero(is_counted)[located.is_duplicate]] = False

    masks = (is_counted & (objects.class_index == index) for index in range(len(dataset.classes)))
    return [
        _estimate_count(
            weights[mask & is_sample], weights[mask & ~is_label].sum(), int((mask & is_label).sum())
        )
        for mask in masks
    ]


def _is_in_complete_area(dataset: Dataset, instances: Instances) -> np.ndarray:
    return dataset.is_completely_labeled(instances.image_index, instances.corners.mean(1))


def _compute_weights(scores: np.ndarray, sample_scores: np.ndarray) -> np.ndarray:
    """Return values from 0 to 1 that rise with the score; all 0 if most labels are undetected."""
    if not len(sample_scores) or not np.median(sample_scores):
        return np.zeros(len(scores))
    low, high = np.quantile(sample_scores, _WEIGHT_QUANTILES)
    return np.where(scores >= high, 1, np.interp(scores, (low, high), (0, 1)))


def _estimate_count(
    sample_weights: np.ndarray, unlabeled_weight: float, label_count: int
) -> CountEstimate | None:
    """Divide the unlabeled detections' total weight by the mean weight of an object."""
    if len(sample_weights) < MIN_LABEL_COUNT or not (mean := sample_weights.mean()):
        return None
    log_error = _INTERVAL_Z_SCORE * sample_weights.std(ddof=1) / mean / len(sample_weights) ** 0.5
    unlabeled_counts = unlabeled_weight / mean * np.exp([0, -log_error, log_error])
    return CountEstimate(*(label_count + round(count) for count in unlabeled_counts.tolist()))
