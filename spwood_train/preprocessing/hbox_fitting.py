"""Inferring the rotated box in a horizontal label, from the region around the label's center.

A horizontal box gives two of a rotated box's three unknowns, and the region gives all three less
precisely. Near 45 degrees, the horizontal box alone says nothing about the width.
"""

from dataclasses import replace

import numpy as np

from spwood_data.geometry.boxes import compute_corners
from spwood_data.structures.instances import AnnotationType, Instances
from spwood_train.preprocessing.point_regions import compute_class_quota, subsample_rows

# Standard deviations: of the log aspect ratios of the label and of the region, and of its angle.
_LABEL_SIGMA, _ASPECT_SIGMA, _ANGLE_SIGMA = 0.03, 0.15, 0.08
_OFFSETS = np.linspace(-3, 3, 25)  # searched, in standard deviations
_MIN_AGREEMENT = 0.5  # the IoU of a usable region's horizontal box with the label


def select_hboxes(labels: Instances, is_round: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` ascending rows of horizontal labels, spread over the classes."""
    is_hbox = (labels.annotation_type == AnnotationType.HBOX) & ~is_round[labels.class_index]
    classes, counts = np.unique(labels.class_index[is_hbox], return_counts=True)
    quota = compute_class_quota(counts, max_count)
    groups = (np.flatnonzero(is_hbox & (labels.class_index == index)) for index in classes)
    return np.array(sorted(row for g in groups for row in subsample_rows(g.tolist(), quota)), int)


def replace_labels(
    labels: Instances, rows: np.ndarray, boxes: np.ndarray, annotation_type: AnnotationType
) -> Instances:
    """Return `labels` with (N, 5) `boxes` of `annotation_type` at (N,) `rows`."""
    corners, types = labels.corners.copy(), labels.annotation_type.copy()
    corners[rows], types[rows] = compute_corners(boxes), annotation_type
    return replace(labels, corners=corners, annotation_type=types)


def fit_shapes_to_hboxes(shapes: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the most probable (N, 3) shapes that fill the labels, and the mask of reliable ones.

    Args:
        shapes: (N, 3) length, width and angle of each region, or zeros without one.
        sizes: (N, 2) width and height of each horizontal label.
    """
    lengths, widths = shapes[:, :2].T.clip(1e-6)
    extents = np.column_stack(_compute_extents(lengths, widths, shapes[:, 2]))
    intersections = np.minimum(extents, sizes).prod(1)
    unions = extents.prod(1) + sizes.prod(1) - intersections

    aspect_offsets, angle_offsets = np.reshape(np.meshgrid(_OFFSETS, _OFFSETS), (2, -1, 1))
    aspects = lengths / widths * np.exp(_ASPECT_SIGMA * aspect_offsets)
    angles = shapes[:, 2] + _ANGLE_SIGMA * angle_offsets
    unit_width, unit_height = _compute_extents(aspects, np.ones(1), angles)
    # The width that each candidate needs to fill the label along x, and along y.
    along_x, along_y = sizes[:, 0] / unit_width, sizes[:, 1] / unit_height
    errors = np.log(along_x / along_y) / _LABEL_SIGMA
    priors = np.square(aspect_offsets) + np.square(angle_offsets)
    best = (np.square(errors) + priors).argmin(0), np.arange(len(shapes))
    fitted_widths = np.sqrt(along_x[best] * along_y[best])
    fitted_lengths = fitted_widths * aspects[best]
    fitted = np.column_stack([fitted_lengths, fitted_widths, angles[best]])
    return fitted, intersections > _MIN_AGREEMENT * unions


def _compute_extents(
    lengths: np.ndarray, widths: np.ndarray, angles: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the width and the height of the horizontal boxes around rotated ones."""
    cos, sin = np.abs(np.cos(angles)), np.abs(np.sin(angles))
    return lengths * cos + widths * sin, lengths * sin + widths * cos
