"""Searching the cached training scenes with the teacher, within a pixel budget."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spwood_data.concurrency import ProgressCallback
from spwood_data.structures.instances import Instances
from spwood_train.data.training_set import TrainingSet
from spwood_train.inference.predictor import Predictor
from spwood_train.inference.pyramid import read_pyramid_windows
from spwood_train.inference.sharding import gather_detections
from spwood_train.inference.sliding_window import WindowLayout
from spwood_train.inference.tta import TTA_TRANSFORMS
from spwood_train.pseudo_labels.window_selection import select_windows
from spwood_train.runtime.distributed import get_rank_shard

# Small windows spread a budget over more scenes, and a missed object at a seam costs little.
_WINDOW_LAYOUTS = {"tiles": WindowLayout(), "minimal": WindowLayout(832, 96, is_minimal=True)}


class SearchResult(NamedTuple):
    """The result of `search_scenes`, in resized pixels."""

    detections: Instances
    labels: Instances  # all those of the training set
    is_searched: np.ndarray  # for each label, whether its center is in a searched window
    transform_count: int  # of test-time augmentation


def search_scenes(
    teacher: Predictor,
    training_set: TrainingSet,
    pixel_budget: float,
    seed: list[int],
    on_progress: ProgressCallback = lambda done, total: None,
) -> SearchResult:
    """Detect objects. Under `torchrun`, all processes must call it, and get the same result.

    Args:
        teacher: Its scale and TTA transforms are ignored.
        training_set: With its given labels only.
        pixel_budget: The approximate number of resized pixels to process. A small budget covers
            some of the windows, and a large one covers all with test-time augmentation.
        seed: Determines the random windows.
        on_progress: Receives the finished and the total number of this process's windows.
    """
    images, layout = training_set.image_cache, _WINDOW_LAYOUTS[teacher.config.windows]
    selection, pixel_count = select_windows(training_set, layout, pixel_budget, seed)
    costs = np.cumsum([pixel_count * transform.scale**2 for transform in TTA_TRANSFORMS])
    transforms = TTA_TRANSFORMS[: max(1, (costs <= pixel_budget).sum())]
    teacher = replace(teacher, scale=1, transforms=transforms)  # the cache has resized the scenes

    shard, counter = get_rank_shard(selection), itertools.count(1)
    on_progress(0, total := sum(len(indices) for _, indices in shard))
    windows = itertools.chain.from_iterable(
        read_pyramid_windows(index, images[index], 1, layout, teacher.config, window_indices)
        for index, window_indices in shard
    )
    local = teacher.detect_windows(windows, lambda _: on_progress(next(counter), total))
    detections = gather_detections(local[~images.find_boxes_on_missing_data(local)])

    labels, label_rows = training_set.dataset.objects, training_set.dataset.group_rows_by_image()
    is_searched = np.zeros(len(labels), bool)
    for index, window_indices in selection:
        bounds = layout.compute_windows(images[index], 1)[window_indices]
        centers = training_set.boxes[label_rows[index], None, :2]
        is_inside = (centers >= bounds[:, :2]) & (centers < bounds[:, 2:])
        is_searched[label_rows[index]] = is_inside.all(2).any(1)
    labels = replace(labels, corners=labels.corners * images.scale)
    return SearchResult(detections, labels, is_searched, len(transforms))
