from dataclasses import replace

import numpy as np
import pytest
import shapely

from spwood_data import read_dataset
from spwood_data.images.codecs import write_image
from spwood_data.structures.areas import Area
from spwood_train.config.loader import apply_overrides
from spwood_train.data.area_sampling import AreaSampler
from spwood_train.data.batch_dataset import BatchDataset
from spwood_train.preprocessing.prepare import prepare_training_set
from spwood_train.pseudo_labels.mining import mine_pseudo_labels

from train_helpers import SMALL_CONFIG, build_blob_predictor, create_box_dataset


@pytest.mark.parametrize("two_views", [False, True])
def test_build_batch_samples_areas_and_marks_exactly_their_pixels(tmp_path, two_views):
    polygon = shapely.box(700, 700, 900, 900) - shapely.box(760, 760, 840, 840)
    pixels = np.zeros((1000, 1000, 3), np.uint8)
    pixels[shapely.contains_xy(polygon, *np.indices((1000, 1000))[::-1] + 0.5)] = 255
    write_image(tmp_path / "a.png", pixels)
    (tmp_path / "a.txt").write_text("50 50 70 52 69 62 49 60 bar")
    dataset = replace(read_dataset(tmp_path), areas={"a": (Area("background", polygon),)})
    config = apply_overrides(SMALL_CONFIG, {"data": {"scale": 0.5, "two_views": two_views}})
    batch = BatchDataset(prepare_training_set(dataset, config.data), config).build_batch(0)
    values, is_incomplete = batch.labeled_images[:, 2::4, 2::4, 0], batch.incomplete_mask
    assert (values == 255).sum() > 100
    assert is_incomplete[values == 255].float().mean() < 0.01
    assert is_incomplete[values == 0].float().mean() > 0.995


@pytest.mark.parametrize(
    ("sides", "expected"), [([], 0), ([10], 1 / 80), ([10, 20, 64], 6 / 80), ([1000], 0.2)]
)
def test_area_sampler_takes_crops_by_count_and_size_of_areas(tmp_path, sides, expected):
    dataset = create_box_dataset(tmp_path, [(20 + 25 * k, 50, 20, 10, 1) for k in range(10)])
    areas = tuple(Area("rejected", shapely.box(0, 0, side, side)) for side in sides)
    sampler = AreaSampler(replace(dataset, areas={"a": areas} if areas else {}), scale=2)
    assert sampler.crop_fraction == pytest.approx(expected)


def test_mine_pseudo_labels_turns_detection_in_area_into_hard_negative(tmp_path):
    boxes = [(50, 50, 40, 20, 0), (150, 150, 40, 20, 0), (250, 250, 40, 20, 0.1)]
    dataset = create_box_dataset(tmp_path, boxes)
    areas = {"a": (Area("rejected", shapely.box(230, 240, 270, 260)),)}
    dataset = replace(dataset, objects=dataset.objects[:1], areas=areas)
    training_set = prepare_training_set(dataset, replace(SMALL_CONFIG.data, scale=2))
    mined, _ = mine_pseudo_labels(build_blob_predictor(), training_set, 600**2, [0])
    assert mined.is_pseudo_label.tolist() == [True, False]
    assert mined.boxes[:, 0] == pytest.approx([300, 500], abs=1)
