"""COCO JSON (polygons, RLE masks, boxes and single keypoints), and SODA-A's variant of it."""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spwood_data.formats import shapes
from spwood_data.formats.builder import (
    DatasetBuilder,
    ImageDirectories,
    LabelFrame,
    Losses,
    Subsets,
    normalize_class_name,
)
from spwood_data.geometry.boxes import compute_area, compute_hboxes
from spwood_data.limits import MAX_PIXELS
from spwood_data.storage import parsers
from spwood_data.storage.files import normalize_reference
from spwood_data.structures.dataset import DEFAULT_SUBSET, Dataset
from spwood_data.structures.instances import AnnotationType, Origin

_BOX_MODES = {"0": "XYXY_ABS", "1": "XYWH_ABS", "4": "XYWHA_ABS"}  # detectron2's BoxMode
_CVAT_LICENSES = [{"name": "", "id": 0, "url": ""}]
_SODA_IGNORED_CLASS = "ignore"


class Dialect(NamedTuple):
    """What a whole file shows about the meaning of each annotation."""

    is_cvat: bool  # `iscrowd` only marks a mask
    has_cvat_rotation: bool  # a box without a rotation is a rotated box with the angle 0
    has_degrees: bool  # the fifth number of some `bbox` is too large to be radians


def read_coco(files: Mapping[str, Path], builder: DatasetBuilder) -> None:
    """Read files that each label many images. The keys of `files` are not used."""
    builder.location_unit = "annotation"
    for path in files.values():
        with builder.capture_errors(path):
            content = parsers.require_type(parsers.read_json(path), dict, "a COCO file")
            annotations = parsers.get_objects(content, "annotations", required=False)
            class_names = parse_categories(content, annotations)
            builder.declared_classes += filter(None, class_names.values())
            images = _add_images(content, path, builder)
            dialect = detect_dialect(content, annotations)
            if not dialect.is_cvat:
                builder.frames[path] = LabelFrame.UNKNOWN
            for number, entry in enumerate(annotations, 1):
                with builder.capture_errors(path, number):
                    image = _resolve_id(entry, "image_id", images)
                    class_name = _resolve_id(entry, "category_id", class_names)
                    shape = parse_shape(entry, dialect)
                    difficult = _get_difficulty(entry, dialect)
                    score = _parse_score(entry)
                    origin = Origin.MODEL_LABELED if score < 1 else Origin.GIVEN
                    builder.add_instance(
                        image, number, class_name, shape, difficult, score=score, origin=origin
                    )


def read_soda(files: Mapping[str, Path], builder: DatasetBuilder) -> None:
    """Read SODA-A's files, one per image. Regions of the category `ignore` are skipped."""
    builder.location_unit = "annotation"
    for name, path in files.items():
        with builder.capture_errors(path):
            content = parsers.require_type(parsers.read_json(path), dict, "a SODA-A file")
            annotations = parsers.get_objects(content, "annotations", required=False)
            class_names = parse_categories(content, annotations)
            known_names = {"", _SODA_IGNORED_CLASS, *builder.declared_classes}
            builder.declared_classes += [n for n in class_names.values() if n not in known_names]
            header = parsers.get_field(content, "images", dict)
            image = builder.add_image(name, path, (header.get("width"), header.get("height")))
            builder.frames[path] = LabelFrame.UNKNOWN
            for number, entry in enumerate(annotations, 1):
                with builder.capture_errors(path, number):
                    class_name = _resolve_id(entry, "category_id", class_names)
                    if class_name == _SODA_IGNORED_CLASS:
                        builder.skip_shape(path, number, "a region of the category 'ignore'")
                    else:
                        outline = _parse_outline(parsers.get_field(entry, "poly", list), "'poly'")
                        shape = shapes.from_polygon(outline)
                        builder.add_instance(image, number, class_name, shape)


def write_coco(dataset: Dataset, path: Path, include_scores: bool = False) -> None:
    """Write one JSON file. A rotated box is a polygon of four points, and a point a keypoint."""
    objects, annotations = dataset.objects, []
    bboxes = compute_hboxes(objects.corners)
    sizes = bboxes[:, 2:] - bboxes[:, :2]
    bboxes[:, 2:] = sizes.round(9)
    columns = objects.image_index, objects.class_index, objects.annotation_type, objects.difficult
    geometry = bboxes, objects.corners.reshape(-1, 8), compute_area(objects.corners).round(4)
    rows = zip(*(column.tolist() for column in (*columns, *geometry)), strict=True)
    for number, row in enumerate(rows, 1):
        image_index, class_index, annotation_type, difficult, bbox, corners, area = row
        entry = {"id": number, "image_id": image_index + 1, "category_id": class_index + 1}
        entry |= {"iscrowd": 0, "bbox": bbox, "area": area, "difficult": difficult}
        entry["segmentation"] = [corners] if annotation_type == AnnotationType.RBOX else []
        if annotation_type == AnnotationType.POINT:
            entry |= {"keypoints": [*corners[:2], 2], "num_keypoints": 1}
        if include_scores:
            entry["score"] = objects.score[number - 1]
        annotations.append(entry)
    images = [
        {"id": index + 1, "file_name": dataset.get_file_name(index)}
        | dict(zip(("width", "height"), dataset.get_image_size(index) or (), strict=False))
        for index in np.flatnonzero(dataset.is_labeled).tolist()
    ]
    categories = [{"id": n, "name": name} for n, name in enumerate(dataset.classes, 1)]
    content = {"info": {}, "categories": categories, "images": images, "annotations": annotations}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content), encoding="utf-8")


def write_coco_dataset(subsets: Subsets, root: Path) -> ImageDirectories:
    """Write `annotations/instances_<subset>.json`, with images in `images/<subset>`."""
    image_directories = {}
    for name, subset in subsets.items():
        suffix, subdirectory = ("", "") if name == DEFAULT_SUBSET else (f"_{name}", name)
        write_coco(subset, root / "annotations" / f"instances{suffix}.json")
        image_directories[name] = [root / "images" / subdirectory] * len(subset.names)
    return image_directories


def write_coco_detections(detections: Dataset, directory: Path) -> None:
    write_coco(detections, directory / "detections.json", include_scores=True)


def list_losses(dataset: Dataset) -> Losses:
    return {("unlabelled image", "not listed, to avoid false background"): ~dataset.is_labeled}


def get_identifier(entry: Mapping[str, Any], key: str) -> str:
    """Return an ID or a name as text, so that 1, 1.0 and "1" are equal."""
    value = entry.get(key)
    if type(value) in (int, float):
        return str(value).removesuffix(".0")
    return parsers.get_field(entry, key, str)


def _resolve_id[Value](entry: Mapping[str, Any], key: str, values: Mapping[str, Value]) -> Value:
    identifier = get_identifier(entry, key)
    if identifier not in values:
        raise ValueError(f"its {key} {identifier} is not listed in the file")
    return values[identifier]


def parse_categories(
    content: Mapping[str, Any], annotations: Sequence[Mapping[str, Any]]
) -> dict[str, str]:
    """Return the class names by ID, without the unused parent category that Roboflow adds."""
    categories = parsers.get_objects(content, "categories")
    class_names: dict[str, str] = {}
    for entry in categories:
        identifier = get_identifier(entry, "id")
        name = "" if entry.get("name") is None else get_identifier(entry, "name")
        is_parent = entry.get("supercategory") == "none" and any(
            other is not entry and other.get("supercategory") == name for other in categories
        )
        if is_parent and all(get_identifier(a, "category_id") != identifier for a in annotations):
            continue
        name = normalize_class_name(name)
        if class_names.setdefault(identifier, name) != name:
            raise ValueError(f"two categories have the id {identifier}")
    return class_names


def _add_images(content: Mapping[str, Any], path: Path, builder: DatasetBuilder) -> dict[str, int]:
    """Register the file's images, and return their indices in `builder` by ID."""
    images: dict[str, int] = {}
    for entry in parsers.get_objects(content, "images"):
        identifier = get_identifier(entry, "id")
        if identifier in images:
            raise ValueError(f"two images have the same id, {identifier}")
        reference = normalize_reference(parsers.get_field(entry, "file_name", str))
        size = entry.get("width"), entry.get("height")
        images[identifier] = builder.add_image(reference, path, size)
    return images


def detect_dialect(content: Mapping[str, Any], annotations: Sequence[Mapping[str, Any]]) -> Dialect:
    attributes = [a for entry in annotations if isinstance(a := entry.get("attributes"), dict)]
    boxes = [box for entry in annotations if isinstance(box := entry.get("bbox"), list)]
    angles = [box[4] for box in boxes if len(box) == 5 and isinstance(box[4], int | float)]
    return Dialect(
        is_cvat=content.get("licenses") == _CVAT_LICENSES
        or any("occluded" in values for values in attributes),
        has_cvat_rotation=any(str(a.get("rotation") or 0).strip("-0.") for a in attributes),
        has_degrees=any(abs(angle) > math.tau + 0.01 for angle in angles),
    )


def _get_difficulty(entry: Mapping[str, Any], dialect: Dialect) -> object:
    attributes = parsers.get_field(entry, "attributes", dict, required=False)
    marks_mask = dialect.is_cvat and isinstance(entry.get("segmentation"), dict)
    is_crowd = 0 if marks_mask else entry.get("iscrowd")
    return entry.get("difficult") or attributes.get("difficult") or is_crowd


def _parse_score(entry: Mapping[str, Any]) -> float:
    """Return a model's score, or 1. Ground truth often has a placeholder of 0 or 1."""
    score = parsers.parse_number(entry.get("score") or 1, "'score'")
    return score if 0 < score < 1 else 1.0


def parse_shape(entry: Mapping[str, Any], dialect: Dialect) -> shapes.Shape:
    segmentation = entry.get("segmentation")
    if isinstance(segmentation, dict):
        return shapes.from_polygon(_decode_mask_outline(segmentation))
    if segmentation and (outline := _join_polygons(parsers.get_field(entry, "segmentation", list))):
        return shapes.from_polygon(outline)
    keypoints = parsers.parse_numbers(entry.get("keypoints") or [], "'keypoints'")
    if len(keypoints) == 3 and not _has_box_area(entry):
        if not any(keypoints):
            raise ValueError("the keypoint is not labelled, and the bbox is empty")
        return shapes.from_point(*keypoints[:2])
    return _parse_box(entry, dialect)


def _has_box_area(entry: Mapping[str, Any]) -> bool:
    box = parsers.parse_numbers(entry.get("bbox") or [], "'bbox'")
    return len(box) >= 4 and all(box[2:4])


def _parse_box(entry: Mapping[str, Any], dialect: Dialect) -> shapes.Shape:
    box = parsers.parse_numbers(parsers.get_field(entry, "bbox", list), "'bbox'")
    mode = str(entry.get("bbox_mode", "")).removeprefix("BoxMode.")
    mode = _BOX_MODES.get(mode, mode)
    if len(box) == 5 and (mode == "XYWHA_ABS" or (not mode and dialect.has_degrees)):
        cx, cy, width, height, degrees = box
        return shapes.from_rbox(cx, cy, width, height, -math.radians(degrees))
    if len(box) == 5:
        raise ValueError(
            "a bbox of five numbers is ambiguous: it may be a center and degrees (detectron2), or "
            'a corner and radians (theta). Add "bbox_mode": 4 for detectron2\'s form, or give the '
            "four corners as 'segmentation'"
        )
    if len(box) != 4:
        raise ValueError(f"'bbox' must be x, y, width and height, not {len(box)} numbers")
    if mode not in ("", "XYWH_ABS", "XYXY_ABS"):
        raise ValueError(f"bbox_mode {entry['bbox_mode']} is not supported for four numbers")
    attributes = dict(parsers.get_field(entry, "attributes", dict, required=False))
    degrees = parsers.parse_number(attributes.pop("rotation", 0) or 0, "the attribute 'rotation'")
    shapes.reject_unknown_rotation([*entry.items(), *attributes.items()])
    x0, y0, x1, y1 = box
    if mode != "XYXY_ABS":
        x1, y1 = round(x0 + x1, 9), round(y0 + y1, 9)
    if degrees or dialect.has_cvat_rotation:
        return shapes.from_rotated_hbox(x0, y0, x1, y1, degrees)
    return shapes.from_hbox(x0, y0, x1, y1)


def _parse_outline(values: object, name: str) -> list[float]:
    coordinates = parsers.parse_numbers(values, name)
    if len(coordinates) % 2:
        raise ValueError(f"{name} has {len(coordinates)} numbers, which are not x and y pairs")
    return coordinates


def _join_polygons(segmentation: list[Any]) -> list[float]:
    """Return the coordinates of an object's polygons, without stray points and lines."""
    is_nested = any(isinstance(polygon, list) and len(polygon) != 2 for polygon in segmentation)
    polygons = segmentation if is_nested else [segmentation]
    outlines = [_parse_outline(polygon, "a polygon of 'segmentation'") for polygon in polygons]
    outlines = [outline for outline in outlines if len(outline) >= 6]
    if len(outlines) > 1:
        outlines = list(filter(_has_area, outlines)) or outlines
    return [coordinate for outline in outlines for coordinate in outline]


def _has_area(outline: Sequence[float]) -> bool:
    points = np.reshape(outline, (-1, 2))
    return not np.isfinite(points).all() or np.linalg.matrix_rank(points - points[0], 1e-6) == 2


def _decode_mask_outline(rle: dict[str, Any]) -> np.ndarray:
    """Return the outer corners of the first and last pixel in each column of a mask, as (N, 2)."""
    from pycocotools import mask

    size = parsers.parse_numbers(parsers.get_field(rle, "size", list), "'size'")
    if len(size) != 2 or not all(side.is_integer() and side > 0 for side in size):
        raise ValueError("the 'size' of a mask must be its height and width in pixels")
    height, width = map(int, size)
    if height * width > MAX_PIXELS:
        raise ValueError(f"a mask of {width} x {height} pixels is over the limit")
    encoded: Any = {"size": [height, width], "counts": rle.get("counts")}
    if not isinstance(encoded["counts"], str):
        counts = parsers.parse_numbers(parsers.get_field(rle, "counts", list), "'counts'")
        if not all(count >= 0 for count in counts) or not 0 < sum(counts) <= height * width:
            raise ValueError(f"the 'counts' of a mask do not fit its {width} x {height} pixels")
        encoded = mask.frPyObjects(encoded | {"counts": list(map(int, counts))}, height, width)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # its own NumPy use
        return shapes.compute_mask_outline(mask.decode(encoded))
