"""Building a training set from a dataset. Everything is inferred from its given labels."""

import math
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import torch

from spwood_data.completion import label_matching
from spwood_data.concurrency import ProgressCallback
from spwood_data.errors import SpwoodError
from spwood_data.formatting import format_count
from spwood_data.geometry.boxes import compute_enclosing_boxes
from spwood_data.images.resolution import NO_RESAMPLING
from spwood_data.structures.class_names import compute_class_key
from spwood_data.structures.dataset import Dataset, require_image_paths
from spwood_data.structures.instances import AnnotationType, Instances, Origin
from spwood_train.config.schema import DataConfig
from spwood_train.data.image_cache import ImageCache
from spwood_train.data.resampling import resample_labels, resolve_resolution, scale_instances
from spwood_train.data.training_set import MAX_PSEUDO_LABEL_SCORE, TrainingSet
from spwood_train.data.value_range import resolve_value_range
from spwood_train.preprocessing import hbox_fitting
from spwood_train.preprocessing.circularity import detect_round_classes, estimate_diameter_fraction
from spwood_train.preprocessing.point_regions import REGION_METHOD_VERSION, PointRegionEstimator
from spwood_train.preprocessing.regions import OUTLINE_POINT_COUNT
from spwood_train.preprocessing.segmenter import Segmenter, fetch_segmenter
from spwood_train.runtime.array_cache import get_file_version, load_or_compute

# In pixels: the minimum of the objects' lower quartile length, and the maximum of their median.
_MIN_OBJECT_SIZE, _MAX_OBJECT_SIZE = 28, 96


def prepare_training_set(
    dataset: Dataset,
    config: DataConfig,
    device: torch.device | None = None,
    on_point: ProgressCallback | None = None,
) -> TrainingSet:
    """Infer the resolution, point regions, round classes and scale, and fill the image cache.

    Args:
        dataset: A refined box counts as the weak label that it came from. Model-labelled boxes
            become pseudo-labels, and affect nothing that is inferred.
        config: Its `resolution`, `scale`, `round_classes` and `value_range` are inferred if None.
        device: For the segmenter; the CPU by default.
        on_point: Receives the finished and the total number of point labels.
    """
    dataset, unreviewed = _separate_labels(dataset)
    source_images = _open_images(dataset, config)
    key = _build_cache_key(dataset, source_images)
    dataset = resample_labels(dataset, source_images.factors)
    unreviewed = scale_instances(unreviewed, np.array(source_images.factors))
    objects, images = dataset.objects, source_images.select_rgb_bands()

    boxes = _compute_initial_boxes(objects)
    is_point = objects.annotation_type == AnnotationType.POINT
    outlines = np.zeros((len(boxes), OUTLINE_POINT_COUNT if is_point.any() else 0, 2))
    if is_point.any():
        regions = _estimate_regions(dataset, boxes, images, config, key, device, on_point)
        boxes[is_point, 2:], outlines[is_point] = regions["shape"], regions["outline"]
    if config.round_classes is None:
        is_round = detect_round_classes(dataset, boxes, images)
    else:
        is_round = _select_named_classes(dataset.classes, config.round_classes)
    _tighten_round_hboxes(boxes, objects, is_round, images, key)
    max_count = config.segmented_points if config.fit_hboxes else 0
    if len(rows := hbox_fitting.select_hboxes(objects, is_round, max_count)):
        # The estimator takes every label of type POINT, so those must be exactly `rows`.
        others = np.flatnonzero(is_point)
        centers = hbox_fitting.replace_labels(objects, others, boxes[others], AnnotationType.RBOX)
        centers = hbox_fitting.replace_labels(centers, rows, boxes[rows], AnnotationType.POINT)
        points, rows_key = replace(dataset, objects=centers), (key, rows.tolist())
        regions = _estimate_regions(points, boxes, images, config, rows_key, device, on_point)
        shapes, is_reliable = hbox_fitting.fit_shapes_to_hboxes(regions["shape"], boxes[rows, 2:4])
        rows = rows[is_reliable]
        boxes[rows, 2:] = shapes[is_reliable]
        objects = hbox_fitting.replace_labels(objects, rows, boxes[rows], AnnotationType.RBOX)
        dataset = replace(dataset, objects=objects)

    scale = config.scale or _estimate_image_scale(boxes, config.object_size)
    boxes[:, :4] *= scale
    resized_images = replace(source_images, scale=scale)
    resized_images.decode_all()
    pseudo_labels = _create_pseudo_labels(unreviewed, dataset)
    return TrainingSet(dataset, resized_images, boxes, outlines * scale, is_round, pseudo_labels)


def _estimate_regions(
    dataset: Dataset,
    boxes: np.ndarray,
    images: ImageCache,
    config: DataConfig,
    key: object,
    device: torch.device | None,
    on_point: ProgressCallback | None,
) -> np.ndarray:
    """Return the region of each point label, cached under `key` and the settings."""
    directory = fetch_segmenter() if config.segmented_points else None

    def estimate_regions() -> np.ndarray:
        segmenter = Segmenter(directory, device or torch.device("cpu")) if directory else None
        estimator = PointRegionEstimator(dataset, boxes[:, :2], images, segmenter, on_point)
        return estimator.estimate_regions(config)

    settings = REGION_METHOD_VERSION, config.object_size, config.segmented_points, directory
    return load_or_compute((key, *settings), estimate_regions)


def _open_images(dataset: Dataset, config: DataConfig) -> ImageCache:
    """Return the images at the run's resolution and value range, before `config.scale`."""
    resolution, factors = resolve_resolution(dataset, config.resolution)
    images = ImageCache(
        require_image_paths(dataset),
        value_range=config.value_range,
        bands=config.bands,
        resolution=resolution,
        factors=factors,
        excluded_blocks=[dataset.excluded_blocks.get(name, ()) for name in dataset.names],
    )
    return replace(images, value_range=resolve_value_range(images, dataset.has_objects))


def _build_cache_key(dataset: Dataset, images: ImageCache) -> object:
    """Identify the labels and the pixels from which sizes are estimated."""
    files = [*map(get_file_version, images.paths)]
    key = version("spwood"), dataset.compute_digest(), files, images.value_range
    is_plain = not images.bands and set(images.factors) == {NO_RESAMPLING}
    return key if is_plain else (key, images.bands, images.factors)


def _separate_labels(dataset: Dataset) -> tuple[Dataset, Instances]:
    """Return the validated given labels and the model-labelled boxes, without degenerate ones."""
    objects, given = dataset.objects, dataset.select_given_labels()
    unreviewed = objects[(objects.origin == Origin.MODEL_LABELED) & ~objects.is_degenerate]
    given = replace(given, objects=given.objects[~given.objects.is_degenerate])
    if len(unreviewed) and not len(given.objects):
        raise SpwoodError(
            f"The data has {format_count(len(unreviewed), 'model-labelled box')} and no reviewed "
            "label. Correct or confirm some, or add `complete_labels=True` if you reviewed all."
        )
    if not len(given.objects):
        raise SpwoodError("There is no label to learn from. Label at least one object.")
    if given.is_box_type_ambiguous:
        raise SpwoodError(
            "Every box is axis-aligned, as in DOTA's horizontal release. For horizontal boxes "
            'around rotated objects, add `kind="hbox"`. For axis-aligned objects, add '
            '`kind="rbox"`.'
        )
    return given, unreviewed


def _compute_initial_boxes(objects: Instances) -> np.ndarray:
    """Return (N, 5) boxes. A horizontal box has the angle 0, and a point also has size 0."""
    boxes = compute_enclosing_boxes(objects.corners)
    is_weak = objects.annotation_type != AnnotationType.RBOX
    boxes[is_weak, 2:4], boxes[is_weak, 4] = np.ptp(objects.corners[is_weak], axis=1), 0
    return boxes


def _tighten_round_hboxes(
    boxes: np.ndarray, labels: Instances, is_round: np.ndarray, images: ImageCache, key: object
) -> None:
    """Shrink, in place, each round object's horizontal box to its diameter, cached under `key`."""
    is_hbox = labels.annotation_type == AnnotationType.HBOX
    if len(rows := np.flatnonzero(is_round[labels.class_index] & is_hbox)):
        ratios = (estimate_diameter_fraction(images[labels.image_index[r]], boxes[r]) for r in rows)
        boxes[rows, 2:4] *= load_or_compute((key, is_round.tolist()), lambda: np.c_[[*ratios]])


def _create_pseudo_labels(unreviewed: Instances, given: Dataset) -> Instances:
    """Drop the boxes of objects that have a given label, and scale the scores as mining does."""
    # A model-labelled box that was later weakened has no rotated box to train on.
    boxes = unreviewed[unreviewed.annotation_type == AnnotationType.RBOX]
    if not len(boxes):
        return boxes
    scores, score_thresholds = boxes.score.clip(1e-4), np.ones(len(given.classes))
    np.minimum.at(score_thresholds, boxes.class_index, scores)
    scores = label_matching.SCORE_THRESHOLD_FRACTION * scores / score_thresholds[boxes.class_index]
    boxes = replace(boxes, score=scores.clip(max=MAX_PSEUDO_LABEL_SCORE))
    matches = label_matching.match_detections_to_labels(boxes, given.objects, len(given.classes))
    return matches.unmatched_detections


def _select_named_classes(classes: tuple[str, ...], names: tuple[str, ...]) -> np.ndarray:
    keys = [compute_class_key(name) for name in classes]
    if unknown := [name for name in names if compute_class_key(name) not in keys]:
        raise SpwoodError(
            f"data.round_classes names '{unknown[0]}', but the classes are: {', '.join(classes)}."
        )
    return np.isin(keys, [compute_class_key(name) for name in names])


def _estimate_image_scale(boxes: np.ndarray, object_size: float | None) -> float:
    """Return the scale that brings `object_size`, or most box lengths, into range."""
    lengths = boxes[:, 2:4].max(1)
    if not (object_size or lengths.any()):
        return 1.0
    quartile, median = np.quantile(object_size or lengths[lengths > 0], [0.25, 0.5]).tolist()
    scale = min(max(1, _MIN_OBJECT_SIZE / quartile), _MAX_OBJECT_SIZE / median)
    # Rounded to half octaves, so that splits of one dataset mostly agree and share a cache.
    return min(max(2 ** (round(2 * math.log2(scale)) / 2), 1 / 64), 4)
