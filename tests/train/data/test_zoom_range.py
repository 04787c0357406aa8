from dataclasses import replace

import numpy as np
import pytest

from spwood_train.data.batch_dataset import BatchDataset
from spwood_train.data.zoom_range import fit_zoom_range
from spwood_train.preprocessing.prepare import prepare_training_set

from train_helpers import SMALL_CONFIG, create_box_dataset


def prepare_labels(directory, lengths, class_indices):
    boxes = [(150, 100 + row % 100, length, 8, 0.5) for row, length in enumerate(lengths)]
    dataset = create_box_dataset(directory, boxes)
    objects = replace(dataset.objects, class_index=np.array(class_indices))
    dataset = replace(dataset, classes=("bar", "other"), objects=objects)
    return prepare_training_set(dataset, SMALL_CONFIG.data)


@pytest.mark.parametrize(
    ("lengths", "class_indices", "zoom", "expected"),
    [
        ([20, 80] * 10, [0, 1] * 10, (0.3, 1.7), (0.7, 1.35)),
        ([20, 80] * 10, [0] * 10 + [1] * 10, (0.3, 1.7), (0.3, 1.7)),
        ([20, 80], [0, 1], (0.3, 1.7), (0.3, 1.7)),
        ([20, 80] * 10, [0, 1] * 10, (1, 1.2), (1, 1.2)),
    ],
    ids=["equal within classes", "varied", "too few labels", "already narrow"],
)
def test_fit_zoom_range_follows_size_spread(tmp_path, lengths, class_indices, zoom, expected):
    training_set = prepare_labels(tmp_path, lengths, class_indices)
    assert fit_zoom_range(training_set, zoom) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("scene_counts", "expected"),
    [
        ((50, 50), (0.3, 1.7)),
        ((100, 160), ((0.3 * 0.7) ** 0.5, (1.7 * 1.35) ** 0.5)),
        ((150, 160), (0.7, 1.35)),
        ((10, 160), (0.3, 1.7)),
    ],
)
def test_fit_zoom_range_narrows_with_scenes_of_rarest_class(tmp_path, scene_counts, expected):
    training_set = prepare_labels(tmp_path, [20, 80] * 160, [0] * 160 + [1] * 160)
    image_index = np.concatenate([np.arange(160) % count for count in scene_counts])
    objects = replace(training_set.dataset.objects, image_index=image_index)
    training_set = replace(training_set, dataset=replace(training_set.dataset, objects=objects))
    assert fit_zoom_range(training_set, (0.3, 1.7)) == pytest.approx(expected)


def test_build_batch_uses_the_fitted_zoom_range(tmp_path):
    training_set = prepare_labels(tmp_path, [40] * 20, [0] * 20)
    targets = BatchDataset(training_set, SMALL_CONFIG).build_batch(0).targets
    scales = targets.scale[targets.is_visible]
    assert (scales.min().item(), scales.max().item()) == pytest.approx((0.7, 1.35), rel=0.15)
