import os
from dataclasses import replace

import cv2
import numpy as np
import pytest

from spwood_data import SpwoodError
from spwood_data.geometry.boxes import compute_corners
from spwood_data.geometry.iou import compute_iou
from spwood_data.images.codecs import write_image
from spwood_data.images.reader import read_image
from spwood_data.sampling.weak_labels import weaken_labels
from spwood_train.config.loader import apply_overrides, load_preset
from spwood_train.data.image_cache import ImageCache
from spwood_train.preprocessing.edge_fitting import fit_box_to_edges
from spwood_train.preprocessing.noise_estimation import estimate_denoising_sigma
from spwood_train.preprocessing.point_regions import PointRegionEstimator
from spwood_train.preprocessing.prepare import prepare_training_set
from spwood_train.preprocessing.segmenter import Segmenter, fetch_segmenter

from train_helpers import SMALL_CONFIG, create_box_dataset


class ThresholdSegmenter(Segmenter):
    """Replaces the model: every mask is the bright pixels. It counts the patches that it gets."""

    def __init__(self, predicted_iou=0.9):
        self.predicted_iou, self.patch_count = predicted_iou, 0

    def _predict_masks(self, patches):
        self.patch_count += len(patches)
        logits = [cv2.resize(patch.mean(-1) - 128, None, fx=0.25, fy=0.25) for patch in patches]
        return np.stack([logits] * 3, 1), np.full((len(patches), 3), self.predicted_iou)


def estimate_box_ious(directory, lengths, segmenter, segmented_points=300, on_progress=None):
    """Size one white box per length on a black image, and return the IoUs with the true boxes."""
    boxes = np.array([(100 + 200 * k, 100, side, side / 2, k) for k, side in enumerate(lengths)])
    directory.mkdir(exist_ok=True)
    dataset = create_box_dataset(directory, boxes, size=(200, 200 * len(boxes)))
    pixels = np.zeros_like(read_image(dataset.paths[0]))
    cv2.fillPoly(pixels, (dataset.objects.corners - 0.5).round().astype(np.int32), (255,) * 3)
    write_image(dataset.paths[0], pixels)
    points, images = weaken_labels(dataset, (0, 0, 1)), ImageCache(dataset.paths)
    estimator = PointRegionEstimator(points, boxes[:, :2], images, segmenter, on_progress)
    regions = estimator.estimate_regions(
        replace(SMALL_CONFIG.data, segmented_points=segmented_points)
    )
    corners = compute_corners(np.column_stack([boxes[:, :2], regions["shape"]]))
    return compute_iou(corners, dataset.objects.corners)


def test_estimate_regions_retries_only_points_without_accepted_mask(tmp_path):
    lengths, uniform, varied = [40] * 30, ThresholdSegmenter(), ThresholdSegmenter()
    assert estimate_box_ious(tmp_path / "uniform", lengths, uniform).min() > 0.7
    assert uniform.patch_count == 6 * 4 + 24  # calibration, then one patch per point
    lengths[27] = 100  # the class's patch truncates it
    progress = []
    ious = estimate_box_ious(
        tmp_path / "varied", lengths, varied, on_progress=lambda count, _: progress.append(count)
    )
    assert ious.min() > 0.7
    assert varied.patch_count == uniform.patch_count + 1
    assert progress == sorted(progress)
    assert progress[-1] == 30


@pytest.mark.parametrize(("predicted_iou", "segmented_points"), [(0, 300), (0.9, 2)])
def test_estimate_regions_falls_back_to_watershed(tmp_path, predicted_iou, segmented_points):
    segmenter = ThresholdSegmenter(predicted_iou)
    assert estimate_box_ious(tmp_path, [40] * 8, segmenter, segmented_points).min() > 0.75
    assert 0 < segmenter.patch_count <= 4 * segmented_points


@pytest.mark.parametrize("length", [10, 40, 300])
def test_estimate_regions_fits_any_object_size_by_watershed(tmp_path, length):
    boxes = [(150 + 380 * k, 200, length, length / 2, 0.3 + k) for k in range(3)]
    dataset = create_box_dataset(tmp_path, boxes, size=(400, 1100))
    prepared = prepare_training_set(weaken_labels(dataset, (0, 0, 1)), SMALL_CONFIG.data)
    estimated_boxes = prepared.boxes / np.array([*[prepared.image_cache.scale] * 4, 1])
    assert compute_iou(compute_corners(estimated_boxes), dataset.objects.corners).min() > 0.65
    assert 17 <= np.median(prepared.boxes[:, 2]) <= 115  # resized to suit the network
    outline_radii = np.hypot(*prepared.outlines.T).max(0)
    assert outline_radii == pytest.approx(np.hypot(*prepared.boxes[:, 2:4].T) / 2, rel=0.15)


@pytest.mark.parametrize("length", [12, 200])
def test_estimate_regions_fits_any_object_size_by_segmenter(tmp_path, length):
    try:
        fetch_segmenter()
    except SpwoodError:
        pytest.skip("the segmenter cannot be downloaded")
    dataset = create_box_dataset(tmp_path, [(200, 200, length, length / 2, 0.4)], size=(400, 400))
    config = apply_overrides(SMALL_CONFIG, {"data": {"segmented_points": 1, "scale": 1}}).data
    prepared = prepare_training_set(weaken_labels(dataset, (0, 0, 1)), config)
    assert compute_iou(compute_corners(prepared.boxes), dataset.objects.corners) > 0.7
    watershed_only = prepare_training_set(
        weaken_labels(dataset, (0, 0, 1)), replace(config, segmented_points=0)
    )
    assert not np.array_equal(prepared.boxes, watershed_only.boxes)


def test_prepare_training_set_requires_segmenter_unless_disabled(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    dataset = create_box_dataset(tmp_path, [(150, 150, 40, 20, 1)])
    config = load_preset("small").data
    points = weaken_labels(dataset, (0, 0, 1))
    with pytest.raises(SpwoodError, match=r'`settings=\["data\.segmented_points=0"\]`'):
        prepare_training_set(points, config)
    prepared = prepare_training_set(points, replace(config, segmented_points=0))
    assert compute_iou(compute_corners(prepared.boxes), dataset.objects.corners) > 0.65
    assert len(prepare_training_set(dataset, config).boxes) == 1  # boxes need no segmenter


@pytest.mark.parametrize("offset", [0, 1.5])
def test_fit_box_to_edges_rotates_and_narrows_elongated_box(tmp_path, offset):
    scene = read_image(create_box_dataset(tmp_path, [(150, 150, 120, 16, 0.5)]).paths[0])
    point, square = np.array([150, 150 + offset]), np.array([60, 40, 0.6])
    length, width, angle = fit_box_to_edges(scene, point, np.array([120, 32, 0.62]))
    assert (length, angle) == pytest.approx((120, 0.5), abs=0.06)
    assert 15 < width < 21
    assert fit_box_to_edges(scene, point, square) is square
    assert fit_box_to_edges(0 * scene, point, np.array([90, 20, 1])).tolist() == [90, 20, 1]


def test_estimate_regions_separates_tiny_object_from_surrounding_strip(tmp_path):
    dataset = create_box_dataset(tmp_path, [(30, 40, 8, 5, 0.3)], size=(80, 110))
    pixels = read_image(dataset.paths[0]) // 4
    pixels[25:56] += 150
    write_image(dataset.paths[0], pixels)
    prepared = prepare_training_set(
        weaken_labels(dataset, (0, 0, 1)), replace(SMALL_CONFIG.data, scale=1)
    )
    assert compute_iou(compute_corners(prepared.boxes), dataset.objects.corners) > 0.6


def test_prepare_training_set_recomputes_regions_of_modified_image(tmp_path):
    for length in (30, 50):
        points = weaken_labels(create_box_dataset(tmp_path, [(150, 150, length, 20, 0)]), (0, 0, 1))
        os.utime(points.paths[0], (length, length))
        assert prepare_training_set(points, SMALL_CONFIG.data).boxes[0, 2] == pytest.approx(
            length, abs=5
        )


def test_estimate_regions_separates_adjacent_objects(tmp_path):
    dataset = create_box_dataset(tmp_path, [(150, 130 + 18 * k, 40, 16, 0) for k in range(3)])
    pixels = read_image(dataset.paths[0])
    pixels[122:174, 130:170] |= 200  # the gaps have far less contrast than the outline of all three
    write_image(dataset.paths[0], pixels)
    prepared = prepare_training_set(weaken_labels(dataset, (0, 0, 1)), SMALL_CONFIG.data)
    assert compute_iou(compute_corners(prepared.boxes), dataset.objects.corners).min() > 0.7


@pytest.mark.parametrize("has_speckle", [False, True])
def test_estimate_denoising_sigma_is_positive_only_for_speckle(tmp_path, has_speckle):
    dataset = create_box_dataset(tmp_path, [(150, 150, 90, 24, 0.5)])
    pixels = 35 + read_image(dataset.paths[0]) * 0.2
    if has_speckle:
        pixels *= np.random.default_rng(0).rayleigh(size=(300, 300, 1))
    write_image(dataset.paths[0], pixels.clip(0, 255).astype(np.uint8))
    sigma = estimate_denoising_sigma(
        ImageCache(dataset.paths), np.array([0]), np.array([[150, 150]])
    )
    assert (sigma > 1) if has_speckle else (sigma == 0)
    prepared = prepare_training_set(
        weaken_labels(dataset, (0, 0, 1)), replace(SMALL_CONFIG.data, scale=1)
    )
    assert compute_iou(compute_corners(prepared.boxes), dataset.objects.corners) > 0.7
