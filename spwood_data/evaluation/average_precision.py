"""Precision-recall curves and their average precision."""

import numpy as np

from spwood_data.evaluation.protocol import ApMetric

_RECALL_STEPS = {"voc07": np.arange(0, 1.1, 0.1), "coco": np.linspace(0, 1, 101)}


def compute_precision_curve(
    is_true_positive: np.ndarray, object_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the recall and the interpolated precision at each true positive.

    Args:
        is_true_positive: (N,) mask of the detections, by descending score.
        object_count: The number of ground-truth objects.
    """
    counts = np.arange(1, is_true_positive.sum() + 1)
    precision = counts / (np.flatnonzero(is_true_positive) + 1)
    return counts / object_count, np.maximum.accumulate(precision[::-1])[::-1]


def compute_average_precision(
    is_true_positive: np.ndarray, object_count: int, metric: ApMetric
) -> float:
    """Return the AP, from 0 to 1. The arguments are those of `compute_precision_curve`."""
    if metric == "ultralytics":
        return _integrate_interpolated_curve(is_true_positive, object_count)
    recall, precision = compute_precision_curve(is_true_positive, object_count)
    if metric == "all-point":
        return float(precision.sum() / object_count)
    return float(np.append(precision, 0)[np.searchsorted(recall, _RECALL_STEPS[metric])].mean())


def _integrate_interpolated_curve(is_true_positive: np.ndarray, object_count: int) -> float:
    """Apply the trapezoidal rule to 101 linearly interpolated precisions. The maximum is 0.995."""
    if not len(is_true_positive):
        return 0.0
    counts, steps = np.cumsum(is_true_positive), _RECALL_STEPS["coco"]
    recall = np.r_[0, counts, counts[-1], object_count] / object_count
    precision = np.r_[1, counts / np.arange(1, len(counts) + 1), 0, 0]
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(np.trapezoid(np.interp(steps, recall, envelope), steps))
