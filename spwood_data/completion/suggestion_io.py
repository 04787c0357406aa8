"""Writing suggestions as a GIS layer and as X-AnyLabeling files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from spwood_data.formats.labelme import write_labelme
from spwood_data.formats.map_objects import MapObjects
from spwood_data.formats.suggestion_record import (
    PICTURE_DIRECTORY,
    SUGGESTION_LAYER_FILE,
    Suggestion,
    convert_to_dataset,
)
from spwood_data.formats.vector import write_label_layer
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Instances

_PICTURE_SIZE = 640  # pixels of the longer side
_CONTEXT_FACTOR, _MIN_WINDOW_SIZE = 4, 160  # a picture's side, in box extents and in image pixels


def create_suggestions(
    dataset: Dataset, boxes: Instances, reasons: Sequence[str]
) -> list[Suggestion]:
    """Name and frame a picture for each of `boxes`, which have the indices of `dataset`."""
    suggestions = []
    for row, reason in enumerate(reasons):
        image_index, corners = int(boxes.image_index[row]), boxes.corners[row].round(2)
        image_size = np.array(dataset.require_image_size(image_index))
        side = max(_MIN_WINDOW_SIZE, round(_CONTEXT_FACTOR * np.ptp(corners, axis=0).max()))
        size = np.minimum(side, image_size)
        start = np.clip(corners.mean(0) - size / 2, 0, image_size - size).astype(int)
        # Labeling tools list images by name, so the name has to carry the order.
        picture = f"{row + 1:0{len(str(len(reasons)))}}-{reason.replace(' ', '-')}"
        suggestions.append(
            Suggestion(
                dataset.names[image_index],
                dataset.classes[boxes.class_index[row]],
                corners,
                reason,
                round(float(boxes.score[row]), 4),
                picture,
                tuple(np.r_[start, start + size].tolist()),
                _PICTURE_SIZE / int(size.max()),
            )
        )
    return suggestions


def write_suggestion_layer(
    suggestions: Sequence[Suggestion], dataset: Dataset, directory: Path
) -> None:
    """Write the suggestions that are on the map, if any. A feature's `id` is its rank."""
    boxes = convert_to_dataset(suggestions).align_images(dataset)
    boxes = replace(boxes, areas={}, is_complete=np.zeros_like(dataset.is_complete))
    located = MapObjects.from_dataset(boxes.select_images(boxes.has_objects))
    if located.is_on_map.any():
        reasons = np.array([suggestion.reason for suggestion in suggestions], object)
        fields = {"id": np.arange(len(suggestions)) + 1, "reason": reasons}
        located = replace(located, is_duplicate=~located.is_on_map)  # which are not written
        write_label_layer(located, directory / SUGGESTION_LAYER_FILE, fields)


def write_suggestion_shapes(suggestions: Sequence[Suggestion], directory: Path) -> None:
    """Write the X-AnyLabeling file of each picture. The pictures must exist."""
    boxes, directory = convert_to_dataset(suggestions), directory / PICTURE_DIRECTORY
    corners = np.array([item.to_picture(item.corners).round(2) for item in suggestions])
    objects = replace(boxes.objects, image_index=np.arange(len(corners)), corners=corners)
    pictures = Dataset.from_instances([s.picture for s in suggestions], boxes.classes, objects)
    paths = tuple(directory / suggestion.picture_file for suggestion in suggestions)
    descriptions = [f"{item.reason}: {item.class_name} in {item.image}" for item in suggestions]
    write_labelme(replace(pictures, paths=paths), directory, descriptions)
