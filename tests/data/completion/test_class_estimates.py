import numpy as np
import pytest

from spwood_data import AnnotationType, Instances
from spwood_data.completion.class_estimates import ClassEstimate, estimate_classes
from spwood_data.geometry.boxes import compute_corners, compute_hbox_corners, compute_hboxes
from spwood_data.visualization.tables import build_estimate_table, describe_estimates

BOXES = np.array([(100 * k, 50, 40, 10, 0.7) for k in range(40)], float)
CORNERS = compute_corners(BOXES)
IS_HELD_OUT = np.arange(40) >= 30
LABEL_CORNERS = {
    AnnotationType.RBOX: CORNERS,
    AnnotationType.HBOX: compute_hbox_corners(compute_hboxes(CORNERS)),
    AnnotationType.POINT: BOXES[:, None, :2].repeat(4, 1),
}


def estimate_class(annotation_type, held_out_scores, inferred_corners=CORNERS):
    """Estimate from a model that scores every label that it learned 0.8."""
    labels = Instances.from_arrays(0, 0, LABEL_CORNERS[annotation_type], annotation_type)
    scores = np.r_[[0.8] * 30, held_out_scores]
    detections = Instances.from_arrays(0, 0, CORNERS, score=scores)[scores > 0]
    return estimate_classes(detections, labels, IS_HELD_OUT, inferred_corners, [40])[0]


@pytest.mark.parametrize("annotation_type", list(AnnotationType))
@pytest.mark.parametrize(("detected_count", "advice"), [(8, []), (3, ["more labels"])])
def test_estimate_classes_counts_only_held_out_labels(annotation_type, detected_count, advice):
    scores = [0.9] * detected_count + [0.1] * (9 - detected_count) + [0]
    estimate = estimate_class(annotation_type, scores)
    assert estimate.recall == pytest.approx(detected_count / 10, abs=0.02)
    assert (estimate.held_out_count, estimate.advice) == (10, advice)


def test_estimate_classes_advises_boxes_if_inferred_sizes_disagree_with_detections():
    boxes = BOXES.copy()
    boxes[::2, 2:4] *= 3
    estimate = estimate_class(AnnotationType.POINT, [0.9] * 10, compute_corners(boxes))
    assert (estimate.size_agreement, "boxes" in estimate.advice) == (0.5, True)


def test_estimate_classes_without_detections_has_zero_recall():
    labels = Instances.from_arrays(0, 0, CORNERS)
    estimates = estimate_classes(labels[:0], labels, IS_HELD_OUT, CORNERS, [40, 0])
    assert estimates == [ClassEstimate(40, 10, 0, None), ClassEstimate(0, 0, None, None)]


def test_describe_estimates_names_each_class_under_its_advice():
    estimates = {
        "truck": ClassEstimate(90, 27, 0.8, 0.9),
        "ship": ClassEstimate(90, 27, 0.1, 0.2),
        "crane": ClassEstimate(4, 0, None, 1.0),
    }
    labels_line, boxes_line = describe_estimates(estimates)
    assert "more of ship, crane:" in labels_line
    assert "points for ship:" in boxes_line
    assert build_estimate_table(estimates).rows[2] == ["crane", "4", "0", "-", "100%"]


def test_estimate_classes_shrinks_recall_of_class_with_few_held_out_labels():
    """Both classes detect all learned labels. The second misses its only held-out one."""
    labels = Instances.from_arrays(0, np.isin(np.arange(40), [0, 1, 2, 39]), CORNERS)
    detections = labels[:39]
    common, rare = estimate_classes(detections, labels, IS_HELD_OUT, CORNERS, [36, 4])
    assert 0.7 < rare.recall < common.recall
