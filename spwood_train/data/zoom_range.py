"""Fitting the range of the zoom augmentation to the labels."""

import numpy as np

from spwood_data.structures.instances import Origin
from spwood_train.data.training_set import TrainingSet

_NARROW_ZOOM = (0.7, 1.35)
# Standard deviations of length within a class, in octaves: for the narrow and for the full range.
_SPREAD_RANGE = (0.4, 0.55)
_PRIOR_WEIGHT = 5  # in labels, at the upper spread: a few labels cannot show that sizes agree
_SCENE_COUNT_RANGE = (50, 150)  # of the rarest class: for the full and for the narrow range


def fit_zoom_range(training_set: TrainingSet, zoom: tuple[float, float]) -> tuple[float, float]:
    """Return `zoom`, narrowed if the labels of each class agree in length, or span many scenes.

    At one ground resolution, size tells classes and clutter apart, and a wide zoom would hide it.
    Where sizes vary within a class, unlabeled objects have sizes that a few labels lack. The
    labels of many scenes have those sizes too, and a wide zoom then only slows learning.
    """
    objects, lengths = training_set.dataset.objects, training_set.boxes[:, 2:4].max(1)
    is_used = (objects.origin != Origin.MODEL_LABELED) & (lengths > 0)
    octaves, class_index = np.log2(lengths[is_used]), objects.class_index[is_used]
    counts = np.bincount(class_index)
    residuals = octaves - np.bincount(class_index, octaves)[class_index] / counts[class_index]
    squares = float(residuals @ residuals) + _PRIOR_WEIGHT * _SPREAD_RANGE[1] ** 2
    variance = squares / (len(octaves) - np.count_nonzero(counts) + _PRIOR_WEIGHT)
    weight = float(np.interp(variance**0.5, _SPREAD_RANGE, (0, 1)))
    scene_count = training_set.count_labeled_scenes()[class_index].min(
        initial=_SCENE_COUNT_RANGE[1]
    )
    weight *= float(np.interp(scene_count, _SCENE_COUNT_RANGE, (1, 0)))
    low, high = sorted(zoom)
    narrow_low, narrow_high = (min(max(scale, low), high) for scale in _NARROW_ZOOM)
    return narrow_low ** (1 - weight) * low**weight, narrow_high ** (1 - weight) * high**weight
