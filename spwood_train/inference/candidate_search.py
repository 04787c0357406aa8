"""Searching a bounded sample of a dataset's windows for boxes to suggest."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from spwood_data.concurrency import ProgressCallback
from spwood_data.geometry.boxes import compute_hbox_corners
from spwood_data.images.georeferencing import read_georeference
from spwood_data.images.reader import ImageReader
from spwood_data.images.resolution import compute_resampling_factors
from spwood_data.structures.areas import is_inside_areas
from spwood_data.structures.blocks import is_inside_blocks
from spwood_data.structures.dataset import Dataset, require_image_paths
from spwood_data.structures.instances import AnnotationType, Instances
from spwood_data.tiling.windows import DEFAULT_TILE_GAP, DEFAULT_TILE_SIZE, compute_windows
from spwood_train.inference.missing_data import find_boxes_on_missing_data
from spwood_train.inference.predictor import Predictor
from spwood_train.inference.score_thresholds import (
    Anchors,
    detect_near_anchors,
    select_label_anchors,
)

_POINT_BUDGET_FRACTION = 0.25  # of the windows, for those that hold points
_MIN_WINDOW_COST = 0.25  # of a small image, in windows: it still has to be opened and decoded
_PROBE_FRACTIONS = np.array([(x, y) for x in (0.1, 0.5, 0.9) for y in (0.1, 0.5, 0.9)])
_PLACEHOLDER_SIZE = 32  # network pixels


def search_candidates(
    predictor: Predictor,
    dataset: Dataset,
    window_budget: int,
    placeholder_count: int,
    on_progress: ProgressCallback | None = None,
) -> tuple[Instances, Instances]:
    """Detect objects in a sample of windows that depends only on `dataset`.

    Args:
        predictor: The run's predictor.
        dataset: The given labels, with the predictor's class indices.
        window_budget: The approximate number of full windows to search.
        placeholder_count: The number of random boxes of score 0 to add, which stand for the
            ground on which the model detects nothing.
        on_progress: Receives the fractional number of finished images, and the image count.

    Returns:
        The detections and the placeholders; and the labels in the searched windows.
    """
    rng = np.random.default_rng(int(dataset.compute_digest(), 16))  # each round searches others
    is_point = dataset.objects.annotation_type == AnnotationType.POINT
    point_budget = _POINT_BUDGET_FRACTION * window_budget if is_point.any() else 0
    anchors: Anchors = defaultdict(list)
    anchors |= select_label_anchors(
        replace(dataset, objects=dataset.objects[is_point]),
        predictor.scale,
        point_budget * DEFAULT_TILE_SIZE**2,
    )
    image_indices, windows = _sample_windows(predictor, dataset, window_budget - point_budget, rng)
    for image_index, window in zip(image_indices.tolist(), windows, strict=True):
        anchors[image_index].append((window[:2] + window[2:]) / 2)
    detections, labels = detect_near_anchors(predictor, dataset, anchors, on_progress)

    rows = np.arange(placeholder_count if len(windows) else 0) % max(1, len(windows))
    radius = _PLACEHOLDER_SIZE / 2 / predictor.scale
    starts, ends = np.hsplit(windows[rows], 2)
    centers = starts + radius + rng.random(starts.shape) * (ends - starts - 2 * radius)
    corners = compute_hbox_corners(np.hstack([centers - radius, centers + radius]))
    class_indices = rng.integers(len(predictor.classes), size=len(rows))
    placeholders = Instances.from_arrays(image_indices[rows], class_indices, corners, score=0)
    placeholders = placeholders[~_find_missing(predictor, dataset, placeholders)]
    return Instances.concatenate([detections, placeholders]), labels


def _sample_windows(
    predictor: Predictor, dataset: Dataset, budget: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the image indices and (N, 4) bounds of random windows that are not fully labeled."""
    size, gap = (round(n / predictor.scale) for n in (DEFAULT_TILE_SIZE, DEFAULT_TILE_GAP))
    rows = [np.zeros((0, 6))]  # image index, cost and bounds
    for index, path in enumerate(require_image_paths(dataset)):
        if dataset.is_complete[index]:
            continue
        georeference = None if predictor.resolution == "native" else read_georeference(path)
        factors = compute_resampling_factors(path, georeference, predictor.resolution)
        width, height = np.multiply(dataset.require_image_size(index), factors).round().astype(int)
        windows = compute_windows(max(1, int(width)), max(1, int(height)), size, gap)
        costs = ((windows[:, 2:] - windows[:, :2]).prod(1) / size**2).clip(_MIN_WINDOW_COST)
        bounds = windows / np.tile(factors, 2)
        is_open = _find_open_windows(dataset, index, bounds)
        rows.append(np.column_stack([np.full(len(costs), index), costs, bounds])[is_open])
    table = rng.permutation(np.vstack(rows))
    table = table[np.cumsum(table[:, 1]) <= max(1, budget)]
    return table[:, 0].astype(int), table[:, 2:]


def _find_open_windows(dataset: Dataset, image_index: int, windows: np.ndarray) -> np.ndarray:
    """Return the mask of the `windows` in which some probe is in no area and no excluded block."""
    name, (starts, ends) = dataset.names[image_index], np.hsplit(windows, 2)
    probes = (starts[:, None] + _PROBE_FRACTIONS * (ends - starts)[:, None]).reshape(-1, 2)
    is_closed = is_inside_blocks(dataset.excluded_blocks.get(name, ()), probes)
    is_closed |= is_inside_areas(dataset.areas.get(name, ()), probes)
    return ~is_closed.reshape(len(windows), -1).all(1)


def _find_missing(predictor: Predictor, dataset: Dataset, boxes: Instances) -> np.ndarray:
    paths = require_image_paths(dataset)

    def open_image(image_index: int) -> ImageReader | None:
        reader = ImageReader(paths[image_index], predictor.value_range, predictor.bands)
        return reader if reader.may_lack_data else None

    return find_boxes_on_missing_data(boxes, open_image)
