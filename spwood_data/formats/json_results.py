"""Detections as JSON: COCO's results format, and Ultralytics' and mmrotate's variants of it.

Each entry has a score, a shape, and the IDs of its image and class, whose meaning differs:

    writer       shape                 image_id               category_id
    COCO         segmentation or bbox  from the labels' file  from the labels' file
    Ultralytics  poly, rbox or bbox    the file's stem        class index + 1; in old versions + 0
    mmrotate     bbox of 5 or 8        the file's stem        class index
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formats import coco, shapes
from spwood_data.formats.dota_results import resolve_image_name
from spwood_data.geometry.spatial_index import find_best_overlaps
from spwood_data.limits import MAX_COORDINATE
from spwood_data.storage import parsers
from spwood_data.structures.class_names import index_classes
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Instances

type _Entry = Mapping[str, Any]


class _Identifiers(NamedTuple):
    """The image and class names by ID in one COCO file."""

    images: dict[str, str]
    classes: dict[str, str]


def read_json_results(
    path: Path,
    truth: Dataset,
    class_names: Sequence[str],
    list_label_files: Callable[[], Iterable[Path]],
) -> Dataset:
    """Read a list of results, or a whole COCO file whose annotations have scores.

    Args:
        path: The JSON file.
        truth: The ground truth, to whose images the IDs refer.
        class_names: The detector's classes by index, if they are known.
        list_label_files: Returns the dataset's COCO files. It is called only if they are needed.
    """
    try:
        content = parsers.read_json(path)
        is_complete_file = isinstance(content, dict) and "images" in content
        document = content if isinstance(content, dict) else {"annotations": content}
        entries = parsers.get_objects(document, "annotations")
        if not entries:
            return Dataset.from_instances((), (), Instances.concatenate([]))
        first = entries[0]
        is_ultralytics = bool({"file_name", "poly", "rbox"} & first.keys())
        is_mmrotate = isinstance(first.get("image_id"), str) and _has_rotated_bbox(first)
        has_indices = (is_ultralytics or is_mmrotate) and not is_complete_file
        identifiers = None
        if is_complete_file:
            identifiers = _parse_identifiers(content, truth)
        elif not (has_indices and class_names):
            identifiers = _find_identifiers(list_label_files(), truth)
    except ValueError as error:
        raise SpwoodError(f"{path} is not a list of detections: {error}.") from None

    image_ids = identifiers.images if identifiers and not has_indices else None
    image_names, category_ids, objects = _parse_entries(path, entries, truth, image_ids)
    detections = Dataset.from_instances(image_names, category_ids, objects)
    if identifiers and not (is_mmrotate and has_indices):
        candidates = [identifiers.classes]
    else:
        names = class_names or (truth.classes if len(truth.classes) == 1 else ())
        first_ids = (0,) if is_mmrotate else (1,) if "file_name" in first else (1, 0)
        candidates = [{str(i): n for i, n in enumerate(names, start)} for start in first_ids]
    return _name_classes(path, detections, candidates, truth)


def _has_rotated_bbox(entry: _Entry) -> bool:
    return isinstance(box := entry.get("bbox"), list) and len(box) in (5, 8)


def _parse_identifiers(content: _Entry, truth: Dataset) -> _Identifiers:
    known_names = frozenset(truth.names)
    images = {
        coco.get_identifier(entry, "id"): resolve_image_name(
            parsers.get_field(entry, "file_name", str), known_names
        )
        for entry in parsers.get_objects(content, "images")
    }
    annotations = parsers.get_objects(content, "annotations", required=False)
    return _Identifiers(images, coco.parse_categories(content, annotations))


def _find_identifiers(paths: Iterable[Path], truth: Dataset) -> _Identifiers | None:
    """Return the IDs of the COCO file that labels `truth`, if there is one."""
    tables = {path: _parse_identifiers(parsers.read_json(path), truth) for path in paths}
    covering = [path for path in tables if set(truth.names) <= set(tables[path].images.values())]
    if conflicts := [path for path in covering if tables[path] != tables[covering[0]]]:
        raise SpwoodError(
            f"{covering[0]} and {conflicts[0]} number the images or classes differently. Choose "
            "the detector's file with `labels`."
        )
    return tables[covering[0]] if covering else None


def _parse_entries(
    path: Path, entries: Sequence[_Entry], truth: Dataset, image_ids: Mapping[str, str] | None
) -> tuple[list[str], list[str], Instances]:
    """Return the image names, the category IDs, and the detections, which index both."""
    resolve_name = cache(partial(resolve_image_name, known_names=frozenset(truth.names)))
    numbered_names = defaultdict(list)  # a stem such as 0042 is written as the number 42
    for name in filter(str.isdecimal, truth.names):
        numbered_names[int(name)].append(name)

    def get_image_name(entry: _Entry) -> str:
        identifier = coco.get_identifier(entry, "image_id")
        if image_ids is not None:
            if identifier not in image_ids:
                raise ValueError(f"its image_id {identifier} is not in the labels' COCO file")
            return image_ids[identifier]
        if "file_name" in entry:
            return resolve_name(parsers.get_field(entry, "file_name", str))
        if len(names := numbered_names.get(entry["image_id"], [identifier])) > 1:
            raise ValueError(f"its image_id may be {' or '.join(names)}. Add its 'file_name'")
        return resolve_name(names[0])

    images: dict[str, int] = {}
    categories: dict[str, int] = {}
    dialect, rows = coco.detect_dialect({}, entries), []
    for number, entry in enumerate(entries, 1):
        try:
            image_index = images.setdefault(get_image_name(entry), len(images))
            category_id = coco.get_identifier(entry, "category_id")
            class_index = categories.setdefault(category_id, len(categories))
            if "score" not in entry:
                raise ValueError("it has no 'score'")
            score = parsers.parse_number(entry["score"], "'score'")
            rows.append([image_index, class_index, score, *_parse_corners(entry, dialect)])
        except ValueError as error:
            raise SpwoodError(f"{path}, detection {number}: {error}.") from None
    table = np.array(rows, float)
    if not (is_valid := (np.abs(table) <= MAX_COORDINATE).all(1)).all():
        raise SpwoodError(f"{path}, detection {is_valid.argmin() + 1}: a number is out of range.")
    if image_ids is None and all(map(str.isdecimal, images)) and not {*images} & {*truth.names}:
        raise SpwoodError(
            f"{path} has image IDs that are no image names. Set `data` to the dataset whose COCO "
            "file defines them."
        )
    objects = Instances.from_arrays(table[:, 0], table[:, 1], table[:, 3:], score=table[:, 2])
    return list(images), list(categories), objects


def _parse_corners(entry: _Entry, dialect: coco.Dialect) -> Sequence[float]:
    key = "poly" if "poly" in entry else "rbox" if "rbox" in entry else "bbox"
    is_mmrotate = isinstance(entry["image_id"], str) and not dialect.has_degrees
    if key == "bbox" and not (is_mmrotate and _has_rotated_bbox(entry)):
        return coco.parse_shape(entry, dialect).coordinates
    values = parsers.parse_numbers(entry[key], f"'{key}'")
    if len(values) == 8 and key != "rbox":
        return values
    if len(values) != 5 or key == "poly":
        raise ValueError(f"its '{key}' has {len(values)} numbers, not {8 if key == 'poly' else 5}")
    return shapes.from_rbox(*values).coordinates


def _name_classes(
    path: Path, detections: Dataset, candidates: list[dict[str, str]], truth: Dataset
) -> Dataset:
    """Replace the category IDs in `detections.classes` by one of the `candidates`' names.

    If the IDs fit several numberings, the labels under the detections show which one was used.
    """
    identifiers, results = detections.classes, []
    if not candidates[0]:
        raise SpwoodError(
            f"{path} has category IDs without names, and the labels do not number their classes. "
            "Put the model's dataset YAML file or a classes.txt beside it."
        )
    for names in (names for names in candidates if {*identifiers} <= names.keys()):
        classes, class_indices = index_classes([names[identifier] for identifier in identifiers])
        class_index = class_indices[detections.objects.class_index]
        objects = replace(detections.objects, class_index=class_index)
        results.append(replace(detections, classes=classes, objects=objects))
    if not results:
        unknown = next(identifier for identifier in identifiers if identifier not in candidates[0])
        known = list(candidates[0])
        raise SpwoodError(
            f"{path} has the category_id {unknown}, but the classes are numbered {known[0]} to "
            f"{known[-1]}. Use the class list or the labels that the detector was trained with."
        )
    return max(results, key=partial(_count_matches, truth)) if len(results) > 1 else results[0]


def _count_matches(truth: Dataset, detections: Dataset) -> int:
    """Return the number of detections that overlap a label of their class."""
    aligned = detections.align_classes(truth.classes).align_images(truth)
    first, second = aligned.objects, truth.objects
    groups = [side.compute_group_keys(len(aligned.classes)) for side in (first, second)]
    indices, _ = find_best_overlaps(first.corners, groups[0], second.corners, groups[1], 0.25)
    return int((indices >= 0).sum())
