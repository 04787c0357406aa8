"""Choosing the windows that a mining round searches within its pixel budget."""

import numpy as np

from spwood_train.data.training_set import TrainingSet
from spwood_train.inference.sliding_window import WindowLayout

_RANDOM_FRACTION = 0.3  # of the budget; random windows show the teacher unfamiliar ground
_MAX_COMPLETE_FRACTION = 0.3  # of the budget; complete scenes yield no pseudo-labels


def select_windows(
    training_set: TrainingSet, layout: WindowLayout, pixel_budget: float, seed: list[int]
) -> tuple[list[tuple[int, list[int]]], float]:
    """Select the windows with the most labels, those of rare classes above all, then random ones.

    Labels calibrate the score thresholds, and unlabeled objects tend to lie near labeled ones.

    Returns:
        Ascending image indices with their window indices, and the windows' pixel count. At least
        one window is selected.
    """
    dataset, tables = training_set.dataset, []
    class_index = dataset.objects.class_index
    weights = np.bincount(class_index)[class_index] ** -0.5
    for image_index, rows in enumerate(dataset.group_rows_by_image()):
        windows = layout.compute_windows(training_set.image_cache[image_index], 1)
        centers = training_set.boxes[rows, :2]
        for index, (start, end) in enumerate(windows.reshape(-1, 2, 2)):
            priority = weights[rows] @ ((centers >= start) & (centers < end)).all(1)
            tables.append((image_index, index, (end - start).prod(), priority))
    table = np.random.default_rng(seed).permutation(np.array(tables))
    image_indices, window_indices, areas = table[:, :3].astype(int).T

    order = np.argsort(-table[:, 3], kind="stable")
    is_complete = dataset.is_complete[image_indices[order]]
    complete_areas = np.cumsum(areas[order] * is_complete) - areas[order]
    if not is_complete.all():
        order = order[~is_complete | (complete_areas <= _MAX_COMPLETE_FRACTION * pixel_budget)]
    count = max(1, (np.cumsum(areas[order]) <= (1 - _RANDOM_FRACTION) * pixel_budget).sum())
    order[count:].sort()  # the table's own order is random
    selected = order[: max(1, (np.cumsum(areas[order]) <= pixel_budget).sum())]

    selection: dict[int, list[int]] = {}
    for row in selected[np.lexsort((window_indices[selected], image_indices[selected]))]:
        selection.setdefault(int(image_indices[row]), []).append(int(window_indices[row]))
    return [*selection.items()], float(areas[selected].sum())
