"""Recognition of label files that no reader supports, so that they are never ignored silently."""

import re
from pathlib import Path

from spwood_data.formats.registry import detect_format
from spwood_data.formats.signatures import MAX_SAMPLED_ROWS, NUMBER, TOKEN, read_head

_UNSUPPORTED_SUFFIXES = {".geojsonl": "GeoJSON Lines", ".kml": "KML", ".kmz": "KML"}
_UNSUPPORTED_SUFFIXES |= {".fgb": "FlatGeobuf", ".gml": "GML"}
# The first dialect whose keys are all present names the file.
_UNSUPPORTED_JSON = [
    ("Esri JSON", {"geometryType", "spatialReference"}),
    ("GeoJSON Lines", {"geometry", "coordinates"}),
    ("VIA JSON", {"shape_attributes"}),
    ("VIA JSON", {"_via_settings"}),
    ("Supervisely JSON", {"classTitle"}),
    ("CreateML JSON", {"annotations", "label", "coordinates"}),
    ("Datumaro JSON", {"categories", "items"}),
    ("Label Studio per-task JSON", {"result", "original_width"}),
]
_GEOMETRY_FIELD = re.compile(
    r"(b|bnd|robnd|r|o|bounding_?)?box(es|2d)?(_\w+)?|obb|poly(gons?)?|segmentation|points|vertices"
    r"|geometry|wkt|[xy]_?(min|max|center|centre|\d)?|c(ent(er|re)_?)?[xy]|left|lon(gitude)?"
    r"|region_shape_attributes",
    re.IGNORECASE,
)
_CLASS_FIELD = re.compile(
    r"(class|label|categor(y|ie)|cls)(e?s)?_?(name|id)?|object|species|region_attributes",
    re.IGNORECASE,
)
_XML_NAME = re.compile(r"<([\w.-]+)|([\w.-]+)\s*=")


def describe_unsupported_labels(path: Path) -> str | None:
    """Name the format, such as "KML", of a label file that no reader supports, else None."""
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        return _UNSUPPORTED_SUFFIXES[suffix]
    if suffix in (".csv", ".tsv"):
        lines = read_head(path).text.splitlines()[:MAX_SAMPLED_ROWS]
        has_header = any(_has_label_fields(set(TOKEN.findall(line))) for line in lines)
        is_label_table = has_header or any(map(_is_classified_row, lines))
        return f"{suffix[1:].upper()} table" if is_label_table else None
    if suffix not in (".xml", ".json", ".jsonl", ".ndjson") or detect_format(path):
        return None
    head = read_head(path)
    if suffix == ".xml":
        names = {tag or attribute for tag, attribute in _XML_NAME.findall(head.text)}
        is_metadata = path.name.lower().endswith(".aux.xml")
        return "unknown XML" if _has_label_fields(names) and not is_metadata else None
    keys = head.json_keys
    for name, dialect_keys in _UNSUPPORTED_JSON:
        if dialect_keys <= keys:
            return name
    if _has_label_fields(keys) or (suffix != ".json" and {"task", "class_names"} <= keys):
        return "unknown JSON" if suffix == ".json" else "JSON Lines"
    return None


def _is_classified_row(line: str) -> bool:
    """Return whether a table row is a box or a point, followed by a class."""
    pattern = "".join("n" if NUMBER.fullmatch(token) else "w" for token in TOKEN.findall(line))
    return re.fullmatch(r"w?(nn|n{4}|n{8})w+n?", pattern) is not None


def _has_label_fields(names: set[str]) -> bool:
    return any(map(_GEOMETRY_FIELD.fullmatch, names)) and any(map(_CLASS_FIELD.fullmatch, names))
