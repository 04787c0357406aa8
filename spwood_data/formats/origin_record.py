"""Telling whether a box was edited: by the record that it carries, or by those spwood wrote."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spwood_data.formats.builder import normalize_class_name
from spwood_data.formats.shapes import Shape
from spwood_data.geometry.boxes import compute_hbox_corners
from spwood_data.geometry.spatial_index import find_overlapping_pairs
from spwood_data.storage.files import normalize_image_name
from spwood_data.storage.parsers import parse_number
from spwood_data.structures.class_names import compute_class_key
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import BOX_CENTER, Origin, encode_weak_labels

RECORD_KEY = "spwood"  # of the shape's JSON field or CVAT attribute
RANK_PREFIX = re.compile(r"^rank\d+_")  # of the images in a completion's review/
MAX_UNEDITED_DISTANCE = 0.25  # pixels; tools round the coordinates that they save


class Provenance(NamedTuple):
    """The keyword arguments of `DatasetBuilder.add_instance` that say who made a label."""

    origin: Origin = Origin.GIVEN
    score: float = 1.0
    weak_label: Sequence[float] = BOX_CENTER


def create_origin_records(dataset: Dataset) -> list[str | None]:
    """Return each object's record as one line of JSON, or None if the object is given."""
    objects, weak_bounds = dataset.objects, dataset.objects.weak_bounds
    records: list[str | None] = [None] * len(objects)
    for row in np.flatnonzero(objects.origin != Origin.GIVEN).tolist():
        record = {
            "origin": Origin(objects.origin[row]).text,
            "score": round(float(objects.score[row]), 4),
            "class": dataset.classes[objects.class_index[row]],
            "corners": objects.corners[row].ravel().tolist(),
        }
        if objects.origin[row] == Origin.REFINED:
            record["weak_label"] = weak_bounds[row].tolist()
        records[row] = json.dumps(record)
    return records


def parse_origin_record(text: object, class_name: object, shape: Shape) -> Provenance:
    """Return the recorded provenance, or that of a given label if the shape has been edited."""
    try:
        record = json.loads(str(text))
        origin, score = Origin.from_text(record["origin"]), _parse_score(record["score"])
        recorded_class = normalize_class_name(record["class"])
        recorded_corners = np.array(record["corners"], float).reshape(1, 4, 2)
        weak_bounds = np.array(record.get("weak_label", [0] * 4), float).reshape(1, 4)
    except ValueError, KeyError, TypeError, AttributeError, OverflowError:
        origin = None
    if origin is None:
        raise ValueError(
            f"its '{RECORD_KEY}' field, which records the box's origin, is damaged. "
            "Restore it, or delete the shape and draw it again"
        )
    corners = np.reshape(shape.coordinates, (1, 4, 2))
    is_moved = not compute_corner_distance(corners, recorded_corners)[0] < MAX_UNEDITED_DISTANCE
    class_key = compute_class_key(normalize_class_name(str(class_name)))
    if is_moved or class_key != compute_class_key(recorded_class):
        return Provenance()
    if "weak_label" not in record:
        return Provenance(origin, score)
    return Provenance(origin, score, encode_weak_labels(weak_bounds, corners)[0].tolist())


def parse_stated_origin(origin_text: object, score: object) -> Provenance:
    """Return the provenance of a shape that spwood wrote, but that has no record.

    If the origin has been lost too, it is model-labelled until `apply_stored_origins` finds it.
    """
    origin = Origin.from_text(origin_text)
    if origin == Origin.GIVEN:
        return Provenance()
    return Provenance(origin or Origin.MODEL_LABELED, 1.0 if score is None else _parse_score(score))


def compute_corner_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (N,) Hausdorff distances in x or y between (N, 4, 2) corners in any order."""
    distances = np.abs(first[:, :, None] - second[:, None]).max(-1)
    return np.maximum(distances.min(1).max(1), distances.min(2).max(1))


def match_objects(dataset: Dataset, record: Dataset) -> np.ndarray:
    """Return the row in `record` of each object that is unedited, and -1 for the others."""
    objects, recorded = dataset.objects, record.objects
    keys, recorded_keys = list_image_keys(dataset), list_image_keys(record)
    # Renamed images share one group, in which class and position alone decide.
    groups = {key: index for index, key in enumerate(set(keys) & set(recorded_keys), 1)}
    image_groups, recorded_groups = (
        np.array([groups.get(key, 0) for key in names], int) for names in (keys, recorded_keys)
    )
    (rows, recorded_rows), _ = find_overlapping_pairs(
        _create_center_squares(objects.corners),
        image_groups[objects.image_index],
        _create_center_squares(recorded.corners),
        recorded_groups[recorded.image_index],
        0,
    )
    pairs = objects.corners[rows], recorded.corners[recorded_rows]
    distances = compute_corner_distance(*pairs)
    classes, recorded_classes = (
        np.array([compute_class_key(name) for name in d.classes], str) for d in (dataset, record)
    )
    is_same_class = (
        classes[objects.class_index[rows]] == recorded_classes[recorded.class_index[recorded_rows]]
    )
    is_integer = (objects.corners == objects.corners.round()).all()  # as some exports truncate
    tolerance = 1 if is_integer else MAX_UNEDITED_DISTANCE
    is_match = is_same_class & (distances < tolerance)
    farthest_first = np.flatnonzero(is_match)[np.argsort(-distances[is_match], kind="stable")]
    matches = np.full(len(objects), -1)
    matches[rows[farthest_first]] = recorded_rows[farthest_first]
    return matches


def list_image_keys(dataset: Dataset) -> list[str]:
    """Return the image names without directories, suffixes and the rank prefix of review/."""
    return [RANK_PREFIX.sub("", normalize_image_name(name)) for name in dataset.names]


def _parse_score(value: object) -> float:
    score = parse_number(value, "'score'")
    if not 0 <= score <= 1:
        raise ValueError(f"'score' is {score:g}; expected a number from 0 to 1")
    return score


def _create_center_squares(corners: np.ndarray) -> np.ndarray:
    centers = corners.mean(1)
    return compute_hbox_corners(np.hstack([centers - 1, centers + 1]))
