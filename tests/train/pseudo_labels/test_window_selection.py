from dataclasses import replace

import numpy as np

from spwood_train.inference.sliding_window import WindowLayout
from spwood_train.preprocessing.prepare import prepare_training_set
from spwood_train.pseudo_labels.window_selection import select_windows

from train_helpers import SMALL_CONFIG, create_box_dataset


def test_select_windows_prefers_labels_of_rare_classes_then_samples_the_rest(tmp_path):
    window_by_label = [3] * 2 + [7] * 7 + [15]
    boxes = [(100 * window + 50, 50, 30, 14, row) for row, window in enumerate(window_by_label)]
    dataset = create_box_dataset(tmp_path, boxes, (100, 2000))
    objects = replace(dataset.objects, class_index=np.array([0] * 9 + [1]))
    dataset = replace(dataset, classes=("bar", "rare"), objects=objects)
    training_set = prepare_training_set(dataset, replace(SMALL_CONFIG.data, scale=1))

    def select(window_count, seed):
        [(_, indices)], pixel_count = select_windows(
            training_set, WindowLayout(100, 0), window_count * 100**2, [seed]
        )
        assert pixel_count == len(indices) * 100**2
        assert indices == sorted(set(indices))
        return indices

    assert select(0, 0) == [7]
    selections = [select(3, seed) for seed in range(10)]
    assert {len(indices) for indices in selections} == {3}
    assert set.intersection(*map(set, selections)) == {7, 15}
    assert select(99, 0) == [*range(20)]
