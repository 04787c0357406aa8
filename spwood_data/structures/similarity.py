"""Finding boxes and labels of any annotation type that may show one object."""

import numpy as np

from spwood_data.geometry.boxes import (
    compute_enclosing_boxes,
    compute_hbox_corners,
    compute_hboxes,
    rotate_into_frame,
)
from spwood_data.geometry.iou import compute_indexed_iou
from spwood_data.geometry.spatial_index import find_overlapping_pairs
from spwood_data.structures.instances import Instances

MIN_SIMILARITY = 0.3  # above it, a detection and a label may be one object


def compute_hulls(corners: np.ndarray) -> np.ndarray:
    """Return the (N,) shapely polygons or points of (N, 4, 2) `corners`."""
    import shapely

    return np.array(shapely.convex_hull(shapely.multipoints(corners)), object)


def find_coincident_pairs(boxes: Instances, others: Instances) -> np.ndarray:
    """Return the (2, P) rows of one image at which either one contains the other's center."""
    import shapely

    pairs = [np.zeros((2, 0), int)]
    for image_index in np.intersect1d(boxes.image_index, others.image_index).tolist():
        rows, other_rows = (np.flatnonzero(i.image_index == image_index) for i in (boxes, others))
        corners, other_corners = boxes.corners[rows], others.corners[other_rows]
        shapes, other_shapes = compute_hulls(corners), compute_hulls(other_corners)
        centers, other_centers = (np.array(shapely.centroid(s)) for s in (shapes, other_shapes))
        forward = shapely.STRtree(other_centers).query(shapes, "intersects")
        backward = shapely.STRtree(other_shapes).query(centers, "intersects")
        first, second = np.hstack([forward, backward])
        pairs.append(np.stack([rows[first], other_rows[second]]))
    return np.hstack(pairs)


def find_similar_pairs(
    detections: Instances, labels: Instances
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return detection rows and label rows that may be one object, and their similarity.

    The similarity is the IoU for a box, and for a point falls from 1 at the center to 0 at an edge.
    """
    corners, hboxes = detections.corners, compute_hboxes(detections.corners)
    padded = compute_hbox_corners(compute_hboxes(labels.corners) + np.array([-1, -1, 1, 1]))
    pairs, _ = find_overlapping_pairs(
        corners, detections.image_index, padded, labels.image_index, 0
    )
    rows, label_rows = pairs
    boxes = compute_enclosing_boxes(corners)[rows]
    x, y = (labels.corners[label_rows, 0] - boxes[:, :2]).T
    offsets = np.stack(rotate_into_frame(x, y, boxes[:, 4]), 1)
    choices = [  # in the order of AnnotationType
        compute_indexed_iou(corners, labels.corners, pairs),
        compute_indexed_iou(compute_hbox_corners(hboxes), labels.corners, pairs),
        1 - (2 * np.abs(offsets) / boxes[:, 2:4]).max(1),
    ]
    similarities = np.choose(labels.annotation_type[label_rows], choices)
    is_similar = similarities > MIN_SIMILARITY
    return rows[is_similar], label_rows[is_similar], similarities[is_similar]
