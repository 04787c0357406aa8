"""Adapting a dataset to what a target format can store, and copying its images."""

from collections import Counter
from dataclasses import replace

import numpy as np

from spwood_data.concurrency import ProgressCallback, map_in_threads
from spwood_data.errors import SpwoodError
from spwood_data.formats.builder import ImageDirectories, Subsets
from spwood_data.formats.registry import DATASET_FORMATS
from spwood_data.formatting import format_count
from spwood_data.images.image_files import copy_image
from spwood_data.structures.instances import AnnotationType

_HBOX_LOSS = "horizontal box", 'written as rotated: read back with `kind="hbox"`'


def adapt_to_format(subsets: Subsets, to: str) -> tuple[Subsets, list[str]]:
    """Return `subsets` as the format `to` can store them, and a description of each loss."""
    target, adapted = DATASET_FORMATS[to], {}
    loss_counts: Counter[tuple[str, str]] = Counter()
    for name, subset in subsets.items():
        objects, classes = subset.objects, subset.classes
        is_point = objects.annotation_type == AnnotationType.POINT
        if target.point_error and is_point.any():
            raise SpwoodError(target.point_error)
        point_loss = target.point_loss if target.has_points else "left out: the format has none"
        loss_counts["point", point_loss] += int(is_point.sum()) if point_loss else 0
        objects = objects if target.has_points else objects[~is_point]
        if not target.has_hboxes:
            is_hbox = objects.annotation_type == AnnotationType.HBOX
            loss_counts[_HBOX_LOSS] += int(is_hbox.sum())
            types = np.where(is_hbox, np.int8(AnnotationType.RBOX), objects.annotation_type)
            objects = replace(objects, annotation_type=types)
        if not target.allows_spaces:
            classes = tuple(class_name.replace(" ", "-") for class_name in classes)
        loss_counts.update({k: int(mask.sum()) for k, mask in target.list_losses(subset).items()})
        adapted[name] = replace(subset, classes=classes, objects=objects)
    losses = [f"{format_count(n, noun)} {text}" for (noun, text), n in loss_counts.items() if n]
    renamed = dict.fromkeys(c for subset in subsets.values() for c in subset.classes if " " in c)
    if renamed and not target.allows_spaces:
        losses.append(f"spaces became hyphens in: {', '.join(renamed)}")
    return adapted, losses


def describe_lost_areas(subsets: Subsets) -> list[str]:
    """Return the loss of the areas in a format that is not a GIS layer, if there are any."""
    count = sum(len(areas) for subset in subsets.values() for areas in subset.areas.values())
    return [f"{format_count(count, 'area')} left out: only GIS layers hold them"] if count else []


def copy_subset_images(
    subsets: Subsets, directories: ImageDirectories, on_progress: ProgressCallback | None = None
) -> None:
    """Copy each image that has a file into its entry of `directories`, which is created."""
    copies = [
        (path, directories[name][index] / subset.get_file_name(index))
        for name, subset in subsets.items()
        for index, path in enumerate(subset.paths)
        if path
    ]
    for directory in {target.parent for _, target in copies}:
        directory.mkdir(parents=True, exist_ok=True)
    map_in_threads(lambda paths: copy_image(*paths), copies, on_progress)
