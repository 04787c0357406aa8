from dataclasses import replace

import numpy as np
import pytest

from spwood_data import Instances
from spwood_data.geometry.boxes import compute_corners
from spwood_data.geometry.iou import compute_iou
from spwood_data.sampling.weak_labels import weaken_labels
from spwood_data.structures.instances import AnnotationType
from spwood_train.preprocessing import prepare
from spwood_train.preprocessing.hbox_fitting import fit_shapes_to_hboxes, select_hboxes

from train_helpers import SMALL_CONFIG, create_box_dataset


def compute_shape_corners(shapes):
    return compute_corners(np.column_stack([np.zeros((len(shapes), 2)), shapes]))


def test_fit_shapes_to_hboxes_is_closer_to_the_truth_than_noisy_regions():
    rng = np.random.default_rng(0)
    widths = rng.uniform(8, 30, 300)
    truth = np.column_stack([widths * rng.uniform(1, 5, 300), widths, rng.uniform(-1.6, 1.6, 300)])
    regions = truth * np.exp(rng.normal(0, (0.15, 0.15, 0), (300, 3)))
    regions[:, 2] += rng.normal(0, 0.05, 300)
    expected = compute_shape_corners(truth)
    fitted, is_reliable = fit_shapes_to_hboxes(regions, np.ptp(expected, axis=1))
    before, after = (compute_iou(compute_shape_corners(s), expected) for s in (regions, fitted))
    assert is_reliable.mean() > 0.95
    assert after.mean() > max(0.85, before.mean() + 0.05)


def test_fit_shapes_to_hboxes_distrusts_missing_and_mismatched_regions():
    regions = np.array([(0, 0, 0), (20, 8, 0), (10, 40, 0), (38, 11, 0)], float)
    fitted, is_reliable = fit_shapes_to_hboxes(regions, np.tile([40.0, 10.0], (4, 1)))
    assert is_reliable.tolist() == [False, False, False, True]
    assert fitted[3] == pytest.approx([40, 10, 0], abs=0.3)


def test_select_hboxes_spreads_limit_over_classes_and_skips_round_ones():
    classes = np.repeat([0, 1, 2, 1], [20, 2, 5, 3])
    types = np.repeat([AnnotationType.HBOX, AnnotationType.RBOX], [27, 3])
    labels = Instances.from_arrays(0, classes, np.zeros((30, 4, 2)), types)
    is_round = np.array([False, False, True])
    assert np.bincount(classes[select_hboxes(labels, is_round, 8)]).tolist() == [6, 2]
    assert not len(select_hboxes(labels, is_round, 0))


@pytest.mark.parametrize("fit_hboxes", [False, True])
def test_prepare_training_set_rotates_hboxes_and_keeps_points(tmp_path, monkeypatch, fit_hboxes):
    monkeypatch.setattr(prepare, "fetch_segmenter", lambda: None)  # leaves the watershed
    boxes = np.array([(60 + 90 * k, 150, 50, 20, 0.3 + 0.25 * k) for k in range(4)])
    dataset = create_box_dataset(tmp_path, boxes, (300, 400))
    hboxes, points = (weaken_labels(dataset, mix).objects for mix in ((0, 1, 0), (0, 0, 1)))
    weak = replace(dataset, objects=Instances.concatenate([points[:1], hboxes[1:]]))
    config = replace(SMALL_CONFIG.data, segmented_points=9, fit_hboxes=fit_hboxes, scale=1)
    prepared = prepare.prepare_training_set(weak, config)
    expected = AnnotationType.RBOX if fit_hboxes else AnnotationType.HBOX
    types = prepared.dataset.objects.annotation_type
    assert types.tolist() == [AnnotationType.POINT, *[expected] * 3]
    ious = compute_iou(compute_corners(prepared.boxes), dataset.objects.corners)
    assert (ious[1:] > 0.8).tolist() == [fit_hboxes] * 3
    assert (weak.objects.annotation_type[1:] == AnnotationType.HBOX).all()
