"""The labels that training withholds at first, to estimate its accuracy without validation data."""

import numpy as np

from spwood_data.structures.dataset import Dataset

DEFAULT_HOLDOUT_FRACTION = 0.3
HOLDOUT_END = 0.65  # of the run; the rest of it is long enough to learn those labels too
_MIN_LABEL_COUNT = 10  # a class with fewer needs them all
_MAX_HELD_OUT_COUNT = 60  # of a class; the standard error of its recall is then under 7 points


def select_held_out_labels(dataset: Dataset, fraction: float, seed: int) -> np.ndarray:
    """Return the mask of a random `fraction` of each class's labels.

    A label in a completely labeled image or area is never selected: its object would be trained
    as certain background.
    """
    objects, rng = dataset.objects, np.random.default_rng(seed)
    is_complete = dataset.is_completely_labeled(objects.image_index, objects.corners.mean(1))
    is_held_out = np.zeros(len(objects), bool)
    for class_index in range(len(dataset.classes)):
        rows = np.flatnonzero((objects.class_index == class_index) & ~is_complete)
        if len(rows) >= _MIN_LABEL_COUNT:
            count = min(round(fraction * len(rows)), _MAX_HELD_OUT_COUNT)
            is_held_out[rng.choice(rows, count, replace=False)] = True
    return is_held_out
