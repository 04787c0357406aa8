"""A run's score threshold for each class, which `show`, `predict` and `complete` share."""

import contextlib
import json
import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from spwood_data.completion.label_matching import (
    PREDICTION_THRESHOLD_FACTOR,
    match_detections_to_labels,
)
from spwood_data.concurrency import ProgressCallback
from spwood_data.errors import SpwoodError
from spwood_data.geometry.nms import apply_rotated_nms
from spwood_data.storage.checksums import compute_file_digest
from spwood_data.storage.files import read_lines
from spwood_data.structures.dataset import Dataset, filter_by_score
from spwood_data.structures.instances import Instances
from spwood_data.tiling.windows import DEFAULT_TILE_GAP, DEFAULT_TILE_SIZE, compute_windows
from spwood_data.visualization.defaults import DEFAULT_PREDICTION_THRESHOLD
from spwood_train.checkpoint.run_dataset import read_run_dataset
from spwood_train.checkpoint.run_directory import METRICS_FILE, WEIGHTS_FILE, Run
from spwood_train.checkpoint.tensor_io import read_tensor_metadata
from spwood_train.inference.tta import TTA_TRANSFORMS
from spwood_train.runtime.array_cache import load_or_compute

if TYPE_CHECKING:
    from spwood_train.inference.predictor import Predictor

type Anchors = dict[int, list[np.ndarray]]  # by image index, (x, y) in the pixels of its file

_CROSS_CLASS_NMS_IOU = 0.5  # above it, detections of two classes are one object
_DEFAULT_PIXEL_BUDGET = 32e6  # network pixels


def load_score_thresholds(run: Run, predictor: Predictor, score: float | None = None) -> np.ndarray:
    """Return the minimum score of a reliable detection for each of `predictor.classes`.

    A run stores them with its weights. For an older run they are estimated once, and cached.

    Args:
        run: A finished run.
        predictor: The run's predictor.
        score: If given, the threshold of every class.
    """
    if score is not None:
        return np.full(len(predictor.classes), float(score))
    weights = run.file_directory / WEIGHTS_FILE
    if stored := read_tensor_metadata(weights).get("score_thresholds"):
        return np.array([stored[name] for name in predictor.classes], float)
    try:
        key = "score thresholds", PREDICTION_THRESHOLD_FACTOR, compute_file_digest(weights)
        return load_or_compute(
            key, lambda: estimate_score_thresholds(predictor, read_run_dataset(run))
        )
    except SpwoodError as error:
        logged = _read_mining_thresholds(run, predictor.classes)
        source = f"{DEFAULT_PREDICTION_THRESHOLD}" if logged is None else "those of its last mining"
        logging.getLogger("spwood").warning(
            f"{run.folder} stores no score thresholds, and its labels cannot be read, so it uses "
            f"{source}. {error}"
        )
        return _replace_undefined(np.zeros(len(predictor.classes)) if logged is None else logged)


def select_reliable_detections(detections: Instances, thresholds: np.ndarray) -> Instances:
    """Return those that reach their class's threshold, with one class for each object."""
    detections = detections[detections.score >= thresholds[detections.class_index]]
    corners, scores, groups = detections.corners, detections.score, detections.image_index
    return detections[np.sort(apply_rotated_nms(corners, scores, groups, _CROSS_CLASS_NMS_IOU))]


def apply_score_thresholds(
    detections: Dataset, thresholds: np.ndarray, score: float | None
) -> Dataset:
    """Return the reliable detections, or with `score` all that reach it, as AP needs."""
    if score is not None:
        return filter_by_score(detections, score)
    return replace(detections, objects=select_reliable_detections(detections.objects, thresholds))


def estimate_score_thresholds(
    predictor: Predictor, dataset: Dataset, pixel_budget: float = _DEFAULT_PIXEL_BUDGET
) -> np.ndarray:
    """Detect objects around the given labels of the training `dataset`, and derive the thresholds.

    They follow those of `match_detections_to_labels`. Without any match, the default applies.
    About `pixel_budget` network pixels are searched, and at least one window.
    """
    dataset = dataset.select_given_labels().align_classes(predictor.classes)
    objects = dataset.objects
    is_usable = (objects.class_index < len(predictor.classes)) & ~objects.is_degenerate
    dataset = replace(dataset, objects=objects[is_usable])
    dataset = dataset.select_images(dataset.has_objects)
    anchors = select_label_anchors(dataset, predictor.scale, pixel_budget)
    detections, labels = detect_near_anchors(predictor, dataset, anchors)
    matches = match_detections_to_labels(detections, labels, len(predictor.classes))
    return _replace_undefined(PREDICTION_THRESHOLD_FACTOR * matches.score_thresholds)


def detect_near_anchors(
    predictor: Predictor,
    dataset: Dataset,
    anchors: Anchors,
    on_progress: ProgressCallback | None = None,
) -> tuple[Instances, Instances]:
    """Search the window nearest to each anchor, without test-time augmentation.

    Returns:
        The detections and the labels of `dataset` to which a searched window is the nearest.
    """
    searched: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # all windows, and the chosen indices

    def select_windows(image_index: int, windows: np.ndarray) -> list[int]:
        indices = np.unique(_find_nearest_windows(windows, np.array(anchors[image_index])))
        searched[image_index] = windows, indices
        return indices.tolist()

    def select_searched(instances: Instances) -> Instances:
        mask = np.zeros(len(instances), bool)
        for image_index, (windows, indices) in searched.items():
            rows = np.flatnonzero(instances.image_index == image_index)
            nearest = _find_nearest_windows(windows, instances.corners[rows].mean(1))
            mask[rows] = np.isin(nearest, indices)
        return instances[mask]

    predictor = replace(predictor, transforms=TTA_TRANSFORMS[:1], logs_inputs=False)
    detections = predictor.detect_dataset(
        dataset, on_progress, image_indices=sorted(anchors), select_windows=select_windows
    ).objects
    return select_searched(detections), select_searched(dataset.objects)


def describe_score_thresholds(
    predictor: Predictor, dataset: Dataset, pixel_budget: float
) -> dict[str, float]:
    """Return the thresholds by class to store with the weights; none if an image is unreadable."""
    with contextlib.suppress(SpwoodError):  # which must not cost the run its weights
        thresholds = estimate_score_thresholds(predictor, dataset, pixel_budget)
        return dict(zip(predictor.classes, thresholds.tolist(), strict=True))
    return {}


def select_label_anchors(dataset: Dataset, scale: float, pixel_budget: float) -> Anchors:
    """Return, by image index, a label's center for each window that fits the budget.

    Windows are chosen greedily by labels per pixel, of the classes that have the fewest so far.
    """
    objects, centers = dataset.objects, dataset.objects.corners.mean(1)
    size, gap = round(DEFAULT_TILE_SIZE / scale), round(DEFAULT_TILE_GAP / scale)
    label_windows, costs = np.zeros(len(objects), int), list[float]()
    for image_index, rows in enumerate(dataset.group_rows_by_image()):
        windows = compute_windows(*dataset.require_image_size(image_index), size, gap)
        label_windows[rows] = len(costs) + _find_nearest_windows(windows, centers[rows])
        costs += ((windows[:, 2:] - windows[:, :2]).prod(1) * scale**2).tolist()
    anchors: Anchors = {}
    is_covered = np.zeros(len(objects), bool)
    while pixel_budget >= 0 and not is_covered.all():
        counts = np.bincount(objects.class_index, is_covered)[objects.class_index]
        gains = np.bincount(label_windows, ~is_covered / (1 + counts) ** 2, len(costs))
        best = int((gains / costs).argmax())
        rows = np.flatnonzero(label_windows == best)
        anchors.setdefault(int(objects.image_index[rows[0]]), []).append(centers[rows[0]])
        is_covered[rows] = True
        pixel_budget -= costs[best]
    return anchors


def _find_nearest_windows(windows: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return, for (N, 2) `points`, the index of the nearest of a grid of `windows`."""
    centers = (windows[:, :2] + windows[:, 2:]) / 2
    xs, ys = np.unique(centers[:, 0]), np.unique(centers[:, 1])
    columns = np.searchsorted((xs[1:] + xs[:-1]) / 2, points[:, 0])
    rows = np.searchsorted((ys[1:] + ys[:-1]) / 2, points[:, 1])
    order = np.lexsort(centers.T)
    return order[rows * len(xs) + columns]


def _read_mining_thresholds(run: Run, classes: tuple[str, ...]) -> np.ndarray | None:
    """Return the thresholds that the last mining round logged, or None."""
    with contextlib.suppress(OSError, SpwoodError):
        for line in reversed(read_lines(run.file_directory / METRICS_FILE)):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                metrics = json.loads(line)
                return np.array([metrics[f"threshold/{name}"] for name in classes], float)
    return None


def _replace_undefined(thresholds: np.ndarray) -> np.ndarray:
    is_defined = np.isfinite(thresholds) & (thresholds > 0)
    return np.where(is_defined, thresholds, DEFAULT_PREDICTION_THRESHOLD)
