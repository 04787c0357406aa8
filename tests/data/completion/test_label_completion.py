from dataclasses import replace

import numpy as np
import pytest

from spwood_data import AnnotationType, Dataset, Instances
from spwood_data.completion.completion_io import write_completion
from spwood_data.completion.label_completion import complete_labels
from spwood_data.geometry.boxes import (
    compute_corners,
    compute_enclosing_boxes,
    compute_hbox_corners,
    compute_hboxes,
)
from spwood_data.geometry.iou import compute_iou

BOXES = np.array([(30 + 60 * k, 50, 40, 12, 0.3 * k) for k in range(6)], float)
CORNERS = compute_corners(BOXES)
LABELS = Instances.from_arrays(
    0,
    0,
    [CORNERS[0] + 0.123, compute_hbox_corners(compute_hboxes(CORNERS[1:2]))[0], [BOXES[2, :2]] * 4],
    list(AnnotationType),
)


def run_completion(detections, labels=LABELS, **changes):
    dataset = replace(Dataset.from_instances(["a", "b"], ["ship", "pier"], labels), **changes)
    return complete_labels(dataset, detections)


def test_complete_labels_refines_labels_and_adds_only_confident_detections():
    detections = Instances.from_arrays(
        image_index=[0, 0, 0, 0, 0, 1, 0, 1],
        class_index=[0, 0, 0, 0, 0, 0, 1, 1],  # the last two repeat boxes with another class
        corners=CORNERS[[0, 1, 2, 3, 4, 5, 2, 5]],
        score=[0.6, 0.6, 0.6, 0.55, 0.1, 0.7, 0.9, 0.6],
    )
    completion = run_completion(detections)
    objects = completion.dataset.objects
    assert completion.origins.tolist() == ["given", *["refined"] * 2, *["model-labelled"] * 2]
    assert np.array_equal(objects.corners[0], LABELS.corners[0])
    assert objects.corners[1:] == pytest.approx(CORNERS[[1, 2, 3, 5]], abs=0.011)
    assert objects.score.tolist() == [1, 0.6, 0.6, 0.55, 0.7]
    assert (set(objects.class_index), set(objects.annotation_type)) == ({0}, {AnnotationType.RBOX})
    # The threshold scales with the scores, and nothing is added where labels are complete.
    assert len(run_completion(replace(detections, score=detections.score / 5)).origins) == 5
    assert len(run_completion(detections, is_complete=np.array([True, False])).origins) == 4


def test_complete_labels_fits_detection_to_hbox():
    detections = Instances.from_arrays(
        0, 0, compute_corners(BOXES[1:2] * [1.02, 1.02, 0.8, 0.8, 1]), score=0.5
    )
    assert run_completion(detections).dataset.objects.corners[1] == pytest.approx(
        CORNERS[1], abs=0.011
    )


def test_complete_labels_does_not_enlarge_circular_object_to_loose_hbox():
    labels = Instances.from_arrays(
        0, 0, compute_corners(np.array([[50, 50, 28, 28, 0.0]])), AnnotationType.HBOX
    )
    detections = Instances.from_arrays(
        0, 0, compute_corners(np.array([[50, 50, 20, 20, 0.0]])), score=0.5
    )
    completion = complete_labels(
        Dataset.from_instances(["a"], ["tank"], labels), detections, circular_classes=[0]
    )
    assert completion.dataset.objects.corners == pytest.approx(detections.corners)


@pytest.mark.parametrize("detection_count", [0, 1])
def test_complete_labels_keeps_undetected_labels(detection_count):
    completion = run_completion(Instances.from_arrays(0, 0, CORNERS[:detection_count], score=0.5))
    objects = completion.dataset.objects
    assert compute_iou(objects.corners[:2], LABELS.corners[:2]) == pytest.approx(1, abs=1e-3)
    assert compute_enclosing_boxes(objects.corners)[2, :3] == pytest.approx(
        [150, 50, 40 if detection_count else 16]
    )
    assert (objects.score.tolist(), completion.uncertainty.tolist()) == ([1, 0, 0], [2, 0])


def test_write_completion_ranks_by_uncertainty_and_escapes_class_names(synthetic_dataset, tmp_path):
    paths = tuple(sorted((synthetic_dataset / "train/images").iterdir())[:2])
    detections = Instances.from_arrays([0, 1, 1], 0, CORNERS[[0, 3, 4]], score=[0.6, 0.45, 0.47])
    write_completion(
        run_completion(detections, LABELS[:1], paths=paths, classes=("=1+1", "<b>")), tmp_path
    )
    assert sorted(p.stem for p in tmp_path.glob("review/*.json")) == ["rank1_b", "rank2_a"]
    assert "'=1+1" in (tmp_path / "objects.csv").read_text()
    assert "&lt;b&gt;" in (tmp_path / "cvat.xml").read_text()
