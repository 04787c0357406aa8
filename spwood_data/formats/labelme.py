"""The JSON that LabelMe and X-AnyLabeling save beside each image."""

import base64
import io
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from spwood_data.formats import origin_record, shapes
from spwood_data.formats.builder import DatasetBuilder, LabelFrame, OriginEvidence
from spwood_data.formats.origin_record import RECORD_KEY, Provenance
from spwood_data.storage.parsers import read_json
from spwood_data.structures.class_names import compute_class_key
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Origin

type _Entry = dict[str, Any]

_VERSION = "2.4.0"  # of X-AnyLabeling, whose fields these are
_X_ANYLABELING_FIELDS = {"difficult", "direction", "kie_linking"}
_LABELME_VERSION = re.compile(r"([4-9]|\d\d+)\.\d+")  # these all apply the EXIF orientation
_REGION_LABELS = ("__ignore__", "_background_")  # LabelMe's names for what is not an object
_SKIPPED_TYPES = ("line", "linestrip", "cuboid")
_POLYGON_TYPES = ("polygon", "rotation", "oriented_rectangle", "quadrilateral")
_POINT_COUNTS = {
    "ellipse": (4,),  # the corners of its rotated frame
    "rectangle": (2, 4),  # LabelMe saves two corners, and X-AnyLabeling four
    "circle": (2,),
    "point": (1,),
}


def read_labelme(files: Mapping[str, Path], builder: DatasetBuilder) -> None:
    """Add the shapes of each image's file to `builder`."""
    builder.location_unit = "shape"
    for name, path in files.items():
        with builder.capture_errors(path):
            content = read_json(path)
            if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
                raise ValueError("'shapes' is missing or is not a list")
            size = content.get("imageWidth"), content.get("imageHeight")
            _read_shapes(content, builder.add_image(name, path, size), path, builder)


def write_labelme(dataset: Dataset, directory: Path, descriptions: Sequence[str] = ()) -> None:
    """Write rotated boxes for X-AnyLabeling, each with its origin as its description.

    Args:
        dataset: The boxes.
        directory: Receives one file for each image.
        descriptions: If given, a text for each image, which X-AnyLabeling shows beside it.
    """
    directory.mkdir(exist_ok=True)
    objects, records = dataset.objects, origin_record.create_origin_records(dataset)
    along_x, along_y = (objects.corners[:, 1] - objects.corners[:, 0]).T
    directions = np.arctan2(along_y, along_x) % math.tau
    for image, rows in enumerate(dataset.group_rows_by_image()):
        entries = [
            {
                "label": dataset.classes[objects.class_index[row]],
                "score": round(objects.score[row], 4),
                "points": objects.corners[row].tolist(),
                "group_id": None,
                "description": Origin(objects.origin[row]).text,
                "difficult": bool(objects.difficult[row]),
                "shape_type": "rotation",
                "direction": directions[row],
                "flags": {},
                "attributes": {},
            }
            # X-AnyLabeling saves a shape's unknown fields unchanged.
            | ({RECORD_KEY: records[row]} if records[row] else {})
            for row in rows
        ]
        width, height = dataset.require_image_size(image)
        content = {
            "version": _VERSION,
            "flags": {},
            "checked": False,
            "shapes": entries,
            "imageData": None,
            "imagePath": dataset.get_file_name(image),
            "imageHeight": height,
            "imageWidth": width,
        } | ({"description": descriptions[image]} if descriptions else {})
        path = directory / f"{dataset.names[image]}.json"
        path.write_text(json.dumps(content), encoding="utf-8")


def _read_shapes(content: _Entry, image: int, path: Path, builder: DatasetBuilder) -> None:
    entries = [entry for entry in content["shapes"] if isinstance(entry, dict)]
    is_checked = content.get("checked") is True
    builder.frames[path] = _detect_frame(content, entries)
    evidence = None
    if is_checked or any(RECORD_KEY in entry for entry in entries):
        evidence = builder.origin_evidence[path] = OriginEvidence.VERIFIED
    elif any(map(_has_stated_origin, entries)):
        evidence = builder.origin_evidence[path] = OriginEvidence.STATED

    for number, entry, *other_entries in _group_shapes(content["shapes"]):
        with builder.capture_errors(path, number):
            if not isinstance(entry, dict):
                raise ValueError("expected a shape with 'label' and 'points'")
            label, shape_type = entry.get("label"), _get_shape_type(entry)
            if label in _REGION_LABELS:
                builder.skip_shape(path, number, f"a region labelled {label}")
            elif shape_type in _SKIPPED_TYPES:
                builder.skip_shape(path, number, f"a {shape_type}")
            else:
                for shape in _parse_shapes(entry, other_entries):
                    provenance = _parse_provenance(entry, shape, None if is_checked else evidence)
                    arguments = image, number, label, shape, _get_difficulty(entry)
                    builder.add_instance(*arguments, **provenance._asdict())


def _group_shapes(entries: list[Any]) -> Iterable[list[Any]]:
    """Return, for each object, the number of its first shape and then all of its shapes.

    Only outlines merge. On boxes and points, a group_id links objects that stay separate.
    """
    groups: dict[object, list[Any]] = {}
    for number, entry in enumerate(entries, 1):
        key: object = number
        is_outline = isinstance(entry, dict) and _get_shape_type(entry) in ("polygon", "mask")
        if is_outline and entry.get("group_id") not in (None, ""):
            key = compute_class_key(str(entry.get("label")).strip()), str(entry["group_id"])
        groups.setdefault(key, [number]).append(entry)
    return groups.values()


def _get_shape_type(entry: _Entry) -> str:
    return str(entry.get("shape_type") or "polygon").strip().lower()


def _detect_frame(content: _Entry, entries: list[_Entry]) -> LabelFrame:
    """LabelMe applies the EXIF orientation to the image that it shows. X-AnyLabeling does not."""
    version = str(content.get("version"))
    if version == _VERSION and any(map(_has_stated_origin, entries)):  # as spwood wrote it
        return LabelFrame.DISPLAYED
    if "checked" in content or any(
        entry.get("shape_type") == "rotation" or _X_ANYLABELING_FIELDS & entry.keys()
        for entry in entries
    ):
        return LabelFrame.STORED
    return LabelFrame.DISPLAYED if _LABELME_VERSION.match(version) else LabelFrame.UNKNOWN


def _has_stated_origin(entry: _Entry) -> bool:
    return entry.get("score") is not None and Origin.from_text(entry.get("description")) is not None


def _parse_provenance(
    entry: _Entry, shape: shapes.Shape, evidence: OriginEvidence | None
) -> Provenance:
    if evidence is None or Origin.from_text(entry.get("description")) == Origin.GIVEN:
        return Provenance()
    if RECORD_KEY in entry:
        return origin_record.parse_origin_record(entry[RECORD_KEY], entry.get("label"), shape)
    # spwood 0.3.0 wrote no record, but rounded to two decimals, which a drag does not.
    is_rounded = all(abs(value - round(value, 2)) < 1e-6 for value in shape.coordinates)
    if evidence == OriginEvidence.STATED and is_rounded and entry.get("score") is not None:
        return origin_record.parse_stated_origin(entry.get("description"), entry["score"])
    return Provenance()


def _get_difficulty(entry: _Entry) -> object:
    flags = entry.get("flags")
    return entry.get("difficult") or (isinstance(flags, dict) and flags.get("difficult"))


def _parse_shapes(entry: _Entry, other_entries: list[_Entry]) -> list[shapes.Shape]:
    shape_type = _get_shape_type(entry)
    if other_entries:
        contours = list(map(_parse_outline, (entry, *other_entries)))
        return [shapes.merge_outlines(contours, entry["group_id"])]
    if shape_type == "mask":
        return [shapes.enclose_outline(_parse_outline(entry))]
    points = shapes.parse_points(entry.get("points"))
    if shape_type in _POLYGON_TYPES:
        return [shapes.from_polygon(points)]
    if shape_type == "points":
        return [shapes.from_point(*point) for point in points]
    if shape_type not in _POINT_COUNTS:
        raise ValueError(
            f"the shape_type '{shape_type[:40]}' is unknown. "
            "Draw a rotation, rectangle, polygon, mask, circle or point"
        )
    if len(points) not in _POINT_COUNTS[shape_type]:
        expected = " or ".join(map(str, _POINT_COUNTS[shape_type]))
        raise ValueError(f"the {shape_type} has {len(points)} points; expected {expected}")
    if shape_type == "rectangle":
        return [shapes.from_hbox(*np.min(points, 0), *np.max(points, 0))]
    if shape_type == "point":
        return [shapes.from_point(*points[0])]
    if shape_type == "circle":
        (x, y), diameter = points[0], 2 * math.dist(*points)
        return [shapes.from_rbox(x, y, diameter, diameter, 0)]
    return [shapes.from_polygon(points)]


def _parse_outline(entry: _Entry) -> np.ndarray:
    points = np.array(shapes.parse_points(entry.get("points")))
    if _get_shape_type(entry) == "polygon":
        return points
    from PIL import Image

    try:
        with Image.open(io.BytesIO(base64.b64decode(str(entry.get("mask"))))) as image:
            mask = np.array(image.convert("L"))
    except OSError, ValueError, SyntaxError, Image.DecompressionBombError:
        raise ValueError("'mask' is missing or is not a base64-encoded image") from None
    return shapes.compute_mask_outline(mask, *np.trunc(points.min(0)))
