"""Drawing labeled tiles evenly, as the paper's authors do, so that no crowd of labels dominates."""

from dataclasses import replace

import numpy as np

from spwood_data.tiling.tile_labels import assign_instances_to_windows
from spwood_data.tiling.windows import DEFAULT_TILE_GAP, DEFAULT_TILE_SIZE, compute_windows
from spwood_train.data.training_set import TrainingSet


def compute_tile_weights(training_set: TrainingSet, tile_size: int) -> np.ndarray:
    """Return (N,) label weights that draw a labeled tile evenly, and then one of its labels.

    The resized scenes are tiled as by `spwood tile`, with the gap in proportion to `tile_size`.
    """
    dataset, images = training_set.dataset, training_set.image_cache
    gap, weights = tile_size * DEFAULT_TILE_GAP // DEFAULT_TILE_SIZE, np.zeros(len(dataset.objects))
    for image_index, rows in enumerate(dataset.group_rows_by_image()):
        if len(rows):
            height, width = images[image_index].shape[:2]
            objects = dataset.objects[rows]
            # `class_index` carries each label's row to its copies.
            objects = replace(objects, corners=objects.corners * images.scale, class_index=rows)
            windows = compute_windows(width, height, tile_size, gap)
            copies = assign_instances_to_windows(objects, windows)
            label_counts = np.bincount(copies.image_index)[copies.image_index]
            np.add.at(weights, copies.class_index, 1 / label_counts)
    return weights
