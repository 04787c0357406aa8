from dataclasses import replace

import numpy as np
import pytest

from spwood_data import AnnotationType, Instances
from spwood_data.geometry.boxes import compute_corners
from spwood_train.preprocessing.prepare import prepare_training_set
from spwood_train.pseudo_labels.plausibility import find_label_parts, has_plausible_length

from train_helpers import SMALL_CONFIG, create_box_dataset


@pytest.fixture
def training_set(tmp_path):
    """One label, 100 x 40 px, at (150, 150)."""
    dataset = create_box_dataset(tmp_path, [(150, 150, 100, 40, 0.1)])
    return prepare_training_set(dataset, replace(SMALL_CONFIG.data, scale=1))


def create_detections(*rows):
    """Return horizontal boxes, 10 px wide, from rows of x, y, length and class index."""
    x, y, length, class_index = np.transpose(rows)
    corners = compute_corners(np.column_stack([x, y, length, 10 + 0 * x, 0.0 * x]))
    return Instances.from_arrays(0, class_index, corners)


def test_has_plausible_length_limits_only_classes_with_labels(training_set):
    detections = create_detections(*[(0, 0, n, 0) for n in (65, 75, 135, 145)], (0, 0, 20, 1))
    expected = [False, True, True, False, True]
    assert has_plausible_length(detections, training_set).tolist() == expected


def test_find_label_parts_needs_short_box_of_same_class_inside_rotated_label(training_set):
    detections = create_detections(
        (170, 150, 30, 0), (170, 150, 30, 1), (150, 150, 70, 0), (150, 200, 30, 0)
    )
    assert find_label_parts(detections, training_set).tolist() == [True, False, False, False]
    training_set.dataset.objects.annotation_type[:] = AnnotationType.HBOX
    assert not find_label_parts(detections, training_set).any()
