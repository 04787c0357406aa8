"""Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the image's sides."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from spwood_data.formats import shapes
from spwood_data.formats.builder import DatasetBuilder
from spwood_data.images.image_files import IMAGE_SUFFIXES
from spwood_data.storage import parsers
from spwood_data.storage.files import normalize_reference
from spwood_data.structures.instances import AnnotationType

type _JsonObject = dict[str, Any]

_GEOMETRY_KEYS = ("x", "y", "width", "height", "rotation", "radiusX", "radiusY", "points")
_UNSUPPORTED_REGIONS = {
    "rle": "brush mask",
    "imageDataURL": "bitmask",
    "vertices": "vector",
    "sequence": "video track",
}


def read_label_studio(files: Mapping[str, Path], builder: DatasetBuilder) -> None:
    """Read the submitted annotations of each task. The keys of `files` are not used.

    A task that has only cancelled annotations, drafts or predictions leaves its image unlabelled.
    """
    builder.location_unit = "task"
    regions: list[tuple[Path, int, int, _JsonObject]] = []
    for path in files.values():
        with builder.capture_errors(path):
            for number, task in enumerate(_read_tasks(path), 1):
                with builder.capture_errors(path, number):
                    if (annotation := _select_annotation(task)) is None:
                        if task.get("predictions"):
                            builder.skip_shape(path, number, "predictions that nobody submitted")
                        continue
                    results = parsers.get_objects(annotation, "result", required=False)
                    task_regions = _merge_results(results)
                    reference = _find_image_reference(parsers.get_field(task, "data", dict))
                    first = task_regions[0] if task_regions else {}
                    size = first.get("original_width"), first.get("original_height")
                    image = builder.add_image(normalize_reference(reference), path, size)
                    regions += [(path, number, image, region) for region in task_regions]
    # There is one rectangle tool, so in an export with rotated boxes the others have the angle 0.
    is_rotated_export = any(r.get("rotation") and "width" in r for *_, r in regions)
    for path, number, image, region in regions:
        with builder.capture_errors(path, number):
            shape = _parse_shape(region, is_rotated_export)
            builder.add_instance(image, number, _get_class_name(region), shape)


def _read_tasks(path: Path) -> list[_JsonObject]:
    content = parsers.read_json(path)
    items = content if isinstance(content, list) else [content]
    tasks = [parsers.require_type(item, dict, "each task") for item in items]
    if any(isinstance(task.get("data"), dict) for task in tasks):
        return tasks
    return _expand_json_min(tasks)


def _expand_json_min(rows: Sequence[_JsonObject]) -> list[_JsonObject]:
    """Convert JSON-MIN, which has one flat row per annotation, to tasks."""
    tasks: dict[str, _JsonObject] = {}
    for row in rows:
        task = tasks.setdefault(str(row.get("id", id(row))), {"data": row, "annotations": []})
        values = [item for field in row.values() if isinstance(field, list) for item in field]
        results = [{"value": value} for value in values if isinstance(value, dict)]
        if results or row.get("annotation_id"):
            task["annotations"].append({"result": results})
    return list(tasks.values())


def _select_annotation(task: _JsonObject) -> _JsonObject | None:
    key = "completions" if "completions" in task else "annotations"  # renamed in version 1.0
    annotations = parsers.get_objects(task, key, required=False)
    submitted = [a for a in annotations if not (a.get("was_cancelled") or a.get("skipped"))]
    candidates = [a for a in submitted if a.get("ground_truth")] or submitted
    if len(candidates) > 1:
        raise ValueError(
            f"the image has {len(candidates)} annotations. In Label Studio, delete all but one or "
            "mark one as the ground truth, and export as JSON again"
        )
    return candidates[0] if candidates else None


def _find_image_reference(data: _JsonObject) -> str:
    """Return the decoded path of the task's image, whose key in `data` the project chooses."""
    paths = {key: _decode_url(value) for key, value in data.items() if isinstance(value, str)}
    images = [p for p in paths.values() if PurePosixPath(p).suffix.lower() in IMAGE_SUFFIXES]
    if "image" in paths:
        return paths["image"]
    if len({PurePosixPath(path).name for path in images}) != 1:
        raise ValueError(f"'data' must name one image file, not {len(images)}")
    return images[0]


def _decode_url(url: str) -> str:
    if "local-files" in url and "?d=" in url:
        return unquote(url.partition("?d=")[2])
    return unquote(urlsplit(url).path if url.startswith(("http://", "https://")) else url)


def _merge_results(results: Sequence[_JsonObject]) -> list[_JsonObject]:
    """Return one flat dict per region. A region has one result per control tag, with one ID."""
    regions: dict[str, _JsonObject] = defaultdict(dict)
    for result in results:
        value = parsers.get_field(result, "value", dict, required=False)
        if value.keys() & {*_GEOMETRY_KEYS, *_UNSUPPORTED_REGIONS}:  # not about the whole image
            key = f"{result.get('id')} {[value.get(name) for name in _GEOMETRY_KEYS]}"
            if any(name.endswith("labels") and name in regions[key] for name in value):
                key += "" if "id" in result else f" {len(regions)}"  # a second, identical shape
            regions[key] |= result | value
    return list(regions.values())


def _get_class_name(region: _JsonObject) -> str | None:
    keys = [key for key in region if key.endswith("labels") and region[key]] or ["choices"]
    names = [name for key in keys for name in parsers.get_field(region, key, list, required=False)]
    if len(names) > 1:
        raise ValueError(f"a region has {len(names)} labels, {names}. Keep one")
    return parsers.require_type(names[0], str, "a label") if names else None


def _parse_shape(region: _JsonObject, is_rotated_export: bool) -> shapes.Shape:
    for key, name in _UNSUPPORTED_REGIONS.items():
        if key in region:
            raise ValueError(f"a {name} is not supported. Draw a rectangle, polygon or keypoint")

    def get_number(key: str) -> float:
        return parsers.parse_number(region.get(key), f"'{key}'")

    x_scale, y_scale = get_number("original_width") / 100, get_number("original_height") / 100

    def get_pixels(x_key: str, y_key: str) -> tuple[float, float]:
        return round(get_number(x_key) * x_scale, 9), round(get_number(y_key) * y_scale, 9)

    if "points" in region:
        values = parsers.parse_numbers(region["points"], "'points'")
        if len(values) % 2:
            raise ValueError("'points' must be pairs of x and y")
        scales = x_scale, y_scale
        return shapes.from_polygon([round(v * scales[i % 2], 9) for i, v in enumerate(values)])
    x, y = get_pixels("x", "y")
    angle = math.radians(parsers.parse_number(region.get("rotation") or 0, "'rotation'") % 360)
    if "radiusX" in region:  # x and y are the center
        x_radius, y_radius = get_pixels("radiusX", "radiusY")
        return shapes.from_rbox(x, y, 2 * x_radius, 2 * y_radius, angle)
    if "height" not in region and "rectanglelabels" not in region:  # `width` is the marker's size
        return shapes.from_point(x, y)
    width, height = get_pixels("width", "height")
    if not angle:
        shape = shapes.from_hbox(x, y, round(x + width, 9), round(y + height, 9))
        return shape._replace(annotation_type=AnnotationType.RBOX) if is_rotated_export else shape
    cos, sin = math.cos(angle), math.sin(angle)  # clockwise about the top-left corner
    cx, cy = x + (width * cos - height * sin) / 2, y + (width * sin + height * cos) / 2
    return shapes.from_rbox(cx, cy, width, height, angle)
