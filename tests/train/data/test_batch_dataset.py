"""Tiles and their targets must agree under every augmentation."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from spwood_data import read_dataset
from spwood_data.geometry.boxes import compute_enclosing_boxes, wrap_angle
from spwood_data.images.codecs import write_image
from spwood_data.sampling.weak_labels import weaken_labels
from spwood_train.config.loader import apply_overrides
from spwood_train.data.batch_dataset import BatchDataset
from spwood_train.data.training_set import MinedLabels
from spwood_train.preprocessing.prepare import prepare_training_set

from train_helpers import SMALL_CONFIG, create_box_dataset, sample_bar_targets


@pytest.mark.parametrize("two_views", [False, True])
@pytest.mark.parametrize("rotate", [False, True])
def test_build_batch_aligns_targets_with_pixels_in_every_view(tmp_path, rotate, two_views):
    overrides = {"mosaic": False, "rotate": rotate, "scale": 0.8, "tile": 128, "zoom": [1, 1.3]}
    overrides["random_crops"] = 0
    config = apply_overrides(SMALL_CONFIG, {"data": overrides | {"two_views": two_views}})
    batches = BatchDataset(
        prepare_training_set(create_box_dataset(tmp_path, [(140, 160, 50, 20, 0.5)]), config.data),
        config,
    )
    for step in range(15):
        batch = batches.build_batch(step)
        targets = batch.targets
        assert targets.is_visible.sum(1).tolist() == [1] * 4
        for tile, box in zip(
            batch.labeled_images.numpy(), targets.boxes[:, 0].numpy(), strict=True
        ):
            y, x = np.nonzero(tile[..., 0] > 190)
            assert np.array([x.mean(), y.mean()]) + 0.5 == pytest.approx(box[:2], abs=0.3)
            axis = np.angle((((x - x.mean()) + 1j * (y - y.mean())) ** 2).sum()) / 2
            assert abs(wrap_angle(axis - box[4])) < 0.03
            assert len(x) == pytest.approx(box[2] * box[3], rel=0.12)
        scene_angles = targets.flip_sign[:, 0] * (targets.boxes[:, 0, 4] - targets.rotation[:, 0])
        assert scene_angles == pytest.approx([0.5] * 4, abs=1e-5)
        assert targets.boxes[:, 0, 2] / targets.scale[:, 0] == pytest.approx([40] * 4)


def test_build_batch_centers_mosaic_targets_on_objects(tmp_path):
    dataset = create_box_dataset(
        tmp_path, [(60, 60, 30, 14, 1), (100, 70, 30, 14, 0), (200, 200, 90, 30, -1)]
    )
    batches = BatchDataset(prepare_training_set(dataset, SMALL_CONFIG.data), SMALL_CONFIG)
    for step in range(5):
        batch = batches.build_batch(step)
        tile, slot = batch.targets.is_visible.nonzero().T
        x, y = batch.targets.boxes[tile, slot, :2].long().T
        assert len(tile) > 12
        assert (batch.labeled_images[tile, y, x] == 255).all()


def test_build_batch_shrinks_only_sparse_labels(tmp_path):
    def get_min_scale(targets, length):
        is_selected = targets.is_visible & (
            (targets.boxes[..., 2] / targets.scale - length).abs() < 1
        )
        return targets.scale[is_selected].min().item()

    zoom = {"zoom": [0.75, 1.33], "zoomed_length": None, "shrunk_to": 40, "random_crops": 0}
    targets = sample_bar_targets(tmp_path, score=0.9, **zoom)
    assert get_min_scale(targets, 100) == pytest.approx(0.4, rel=0.05)
    assert get_min_scale(targets, 120) == pytest.approx(0.75, rel=0.05)
    assert get_min_scale(
        sample_bar_targets(tmp_path, is_complete=True, **zoom), 100
    ) == pytest.approx(0.75, rel=0.05)


def test_build_batch_doubles_crops_without_second_views(synthetic_dataset):
    training_set = prepare_training_set(read_dataset(synthetic_dataset), SMALL_CONFIG.data)
    single, paired = (
        BatchDataset(
            training_set,
            apply_overrides(SMALL_CONFIG, {"data": {"two_views": two_views, "mosaic": False}}),
        ).build_batch(0)
        for two_views in (False, True)
    )
    assert single.labeled_images.shape == paired.labeled_images.shape
    assert single.incomplete_mask.shape == paired.incomplete_mask.shape
    assert (len(single.image_indices), len(paired.image_indices)) == (4, 2)


def test_build_batch_labels_pseudo_labels_but_not_hard_negatives(tmp_path):
    dataset = create_box_dataset(
        tmp_path, [(100 + 400 * k, 150, 30, 14, k) for k in range(3)], (300, 1000)
    )
    prepared = prepare_training_set(
        replace(dataset, objects=dataset.objects[:1]), SMALL_CONFIG.data
    )
    detections = [replace(dataset.objects[k : k + 1], score=np.array([0.9])) for k in (1, 2)]
    batches = BatchDataset(
        prepared.add_mined_labels(MinedLabels.from_instances(*detections)), SMALL_CONFIG
    )
    labeled_area = white_area = 0
    angles = set()
    for batch in map(batches.build_batch, range(4)):
        targets = batch.targets
        scene_angles = targets.flip_sign * (targets.boxes[..., 4] - targets.rotation)
        angles |= set(scene_angles[targets.is_visible].round().tolist())
        labeled_area += targets.boxes[targets.is_visible][:, 2:4].prod(1).sum()
        white_area += (batch.labeled_images[..., 0] > 190).sum()
    assert angles == {0, 1}
    assert 1.1 < white_area / labeled_area < 1.7


def test_batch_dataset_caps_pseudo_labels_within_each_class(tmp_path):
    dataset = create_box_dataset(tmp_path, [(100, 150, 30, 14, 1), (200, 150, 30, 14, 1)])
    objects = replace(dataset.objects, class_index=np.arange(2))
    dataset = replace(dataset, classes=("bar", "other"), objects=objects)
    detections = replace(objects[np.zeros(1000, int)], score=np.full(1000, 0.5))
    config = apply_overrides(SMALL_CONFIG, {"data": {"class_balance": 0}})
    training_set = prepare_training_set(dataset, config.data)
    mined = MinedLabels.from_instances(detections, detections)
    cdf = BatchDataset(training_set.add_mined_labels(mined), config).label_cdf
    # The first class weighs 1 + 1000 * 0.5**2, of which its given label keeps two fifths.
    assert np.diff(cdf, prepend=0)[:2] == pytest.approx([0.4 * 251 / 252, 1 / 252])


def test_build_batch_rotates_hbox_with_the_view(tmp_path):
    dataset = weaken_labels(create_box_dataset(tmp_path, [(150, 150, 50, 20, 1.2)]), (0, 1, 0))
    targets = (
        BatchDataset(prepare_training_set(dataset, SMALL_CONFIG.data), SMALL_CONFIG)
        .build_batch(0)
        .targets
    )
    assert torch.equal(
        targets.boxes[targets.is_visible][:, 4], targets.rotation[targets.is_visible]
    )
    short, long = sorted(compute_enclosing_boxes(dataset.objects.corners)[0, 2:4])
    assert targets.boxes[0, 0, 2:4] / targets.scale[0, 0] == pytest.approx([short, long])


@pytest.mark.parametrize(("is_complete", "expected_fraction"), [(False, 0.3), (True, 0.45)])
def test_build_batch_samples_more_random_crops_from_complete_images(
    tmp_path, is_complete, expected_fraction
):
    is_empty = ~sample_bar_targets(tmp_path, is_complete).is_visible.any(1)
    assert is_empty.float().mean().item() == pytest.approx(expected_fraction, rel=0.15)


def test_pad_slots_appends_invisible_slots_of_unit_scale(tmp_path):
    dataset = create_box_dataset(tmp_path, [(150, 150, 50, 20, 1.2)])
    training_set = prepare_training_set(dataset, SMALL_CONFIG.data)
    targets = BatchDataset(training_set, SMALL_CONFIG).build_batch(0).targets
    slot_count = targets.slot_count
    padded = targets.pad_slots(slot_count + 3)
    assert padded.slot_count == slot_count + 3
    assert all(
        map(torch.equal, targets, (column[:, :slot_count] for column in padded), strict=True)
    )
    # The last slot of a collated tile is always padding too.
    padding = {name: column[:, slot_count - 1 :] for name, column in padded._asdict().items()}
    assert (padding.pop("scale") == 1).all()
    assert not any(column.any() for column in padding.values())
    assert targets.pad_slots(1) is targets


@pytest.mark.parametrize(("size_balance", "expected_odds"), [(0, 1), (0.5, 2), (1, 4)])
def test_batch_dataset_weights_labels_by_crop_side(tmp_path, size_balance, expected_odds):
    # With their mean context of 40 px, the crops are 60 and 240 px wide.
    dataset = create_box_dataset(tmp_path, [(40, 40, 20, 8, 0.3), (150, 150, 200, 20, 0.3)])
    config = apply_overrides(SMALL_CONFIG, {"data": {"scale": 1, "size_balance": size_balance}})
    probability = BatchDataset(prepare_training_set(dataset, config.data), config).label_cdf[0]
    assert probability / (1 - probability) == pytest.approx(expected_odds, rel=1e-3)


@pytest.mark.parametrize(("scene_count", "is_varied"), [(2, True), (40, False)])
def test_build_batch_varies_tones_only_for_classes_in_few_scenes(tmp_path, scene_count, is_varied):
    create_box_dataset(
        tmp_path, [(20 + 40 * (k % 7), 20 + 40 * (k // 7), 30, 14, 1) for k in range(40)]
    )
    for index in range(1, scene_count):
        for suffix in ("png", "txt"):
            (tmp_path / f"a.{suffix}").copy(tmp_path / f"{index}.{suffix}")
    training_set = prepare_training_set(read_dataset(tmp_path), SMALL_CONFIG.data)
    config = apply_overrides(SMALL_CONFIG, {"data": {"crop_colour": 1, "mosaic": False}})
    batches = BatchDataset(training_set, config)
    tiles = torch.cat([batches.build_batch(index).labeled_images for index in range(5)])
    assert (len(tiles.amin((1, 2, 3)).unique()) > 1) == is_varied


@pytest.mark.parametrize(("candidate_count", "expected_fraction"), [(1, 0.5), (4, 0.94)])
def test_build_batch_prefers_textured_random_crops(tmp_path, candidate_count, expected_fraction):
    dataset = create_box_dataset(tmp_path, [(40, 40, 30, 14, 1)], size=(300, 3000))
    pixels = np.zeros((300, 3000, 3), np.uint8)
    pixels[:, 1500:] = np.random.default_rng(0).integers(150, 250, (300, 1500, 3))
    write_image(tmp_path / "a.png", pixels)
    dataset = replace(dataset, is_complete=np.zeros(1, bool))
    overrides = {"mosaic": False, "tile": 64, "scale": 1, "random_crops": 1}
    overrides["crop_candidates"] = candidate_count
    config = apply_overrides(SMALL_CONFIG, {"data": overrides})
    batches = BatchDataset(prepare_training_set(dataset, config.data), config)
    tiles = torch.cat([batches.build_batch(index).labeled_images for index in range(50)])
    is_textured = tiles.float().mean((1, 2, 3)) > 100
    assert is_textured.float().mean() == pytest.approx(expected_fraction, abs=0.08)
