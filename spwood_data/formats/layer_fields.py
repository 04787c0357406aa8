"""The meaning of a label layer's fields: class, origin, review and difficulty."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formats.builder import normalize_class_name, parse_class
from spwood_data.formats.layer_io import DEGREE_DIGITS, Layer
from spwood_data.formats.origin_record import RECORD_KEY
from spwood_data.structures.class_names import compute_class_key
from spwood_data.structures.instances import Origin

LAYER_NAME_FIELD = "@layer_name"  # as `class_field`: each layer's name is its class, as in QGIS
REVIEW_FIELD = "review"

_AREA_CLASSES = ("background", "complete")
# In order of precedence. A vague name counts only under the conditions of `select_class_field`.
_CLASS_FIELDS = (
    re.compile(r"(class|label|category|cls|species)[_ ]?(name)?", re.IGNORECASE),
    re.compile(r"(class|label|category|cls|species)[_ ]?id", re.IGNORECASE),
)
VAGUE_CLASS_FIELD = re.compile(r"name|type|object", re.IGNORECASE)
_CONFIRMED = re.compile(r"(confirm|accept)(ed)?")
_REJECTED = re.compile(r"reject(ed)?")
_MAX_DISTINCT_NAMES = 3  # more features whose names all differ are individuals, not classes
_NO_RECORD = (np.nan,) * 12


class FeatureAttributes(NamedTuple):
    """What the fields of one feature say."""

    class_name: str = ""
    area_kind: str = ""  # an `AreaKind`, or "" for an object
    difficult: int = 0
    is_hbox: bool = False
    origin: Origin = Origin.GIVEN  # if the feature has not been moved
    score: float = 1.0
    # Longitude and latitude of the four corners that spwood wrote, then of two opposite corners of
    # the weak label. NaN where there is none.
    record: tuple[float, ...] = _NO_RECORD


def find_class_fields(names: Iterable[str]) -> list[str]:
    """Return the field names that clearly denote a class, such as `label` or `class_id`."""
    fields = list(names)
    return next(filter(None, ([*filter(p.fullmatch, fields)] for p in _CLASS_FIELDS)), [])


def select_class_field(layer: Layer, class_field: str | None, *, is_only_layer: bool) -> str:
    """Return the field that holds the class, or raise an error that lists the fields.

    Args:
        layer: A layer with features.
        class_field: The user's choice, if any.
        is_only_layer: No other layer labels its images, so it is not a layer of named zones.
    """
    if class_field and (field := layer.find_field(class_field)):
        return field
    if layer.find_field(RECORD_KEY) and (field := layer.find_field("class")):
        return field
    candidates = find_class_fields(layer.fields)
    if class_field == LAYER_NAME_FIELD or (not candidates and layer.name.lower() in _AREA_CLASSES):
        return LAYER_NAME_FIELD
    text_fields = [name for name, values in layer.fields.items() if _is_text(name, values)]
    if not candidates and is_only_layer and len(text_fields) == 1:
        values = layer.get_text(text_fields[0])
        if not len(set(values)) == len(values) > _MAX_DISTINCT_NAMES:
            candidates = [*filter(VAGUE_CLASS_FIELD.fullmatch, text_fields)]
    if len(candidates) == 1 and not class_field:
        return candidates[0]
    cause = f"has no field '{class_field}'" if class_field else "has no clear class field"
    fields = f"Its fields are: {', '.join(layer.fields)}" if layer.fields else "It has no fields"
    selection = f"{layer.path.name}:LAYER" if layer.path.suffix.lower() == ".gpkg" else "FILE"
    raise SpwoodError(
        f"{layer} {cause}. {fields}. Name one with `class_field`, or take the layer's name with "
        f'`class_field="{LAYER_NAME_FIELD}"`. If it holds no labels, choose those that do with '
        f"`labels={selection}`."
    )


def parse_attributes(layer: Layer, class_field: str) -> list[FeatureAttributes | str]:
    """Return each feature's attributes, or the message of its error."""
    classes = layer.get_text(class_field)
    if class_field == LAYER_NAME_FIELD:
        classes[:] = layer.name
    names = "difficult", "kind", REVIEW_FIELD, "origin", "score", RECORD_KEY
    # In another author's layer, these names may mean something else.
    is_strict = layer.find_field(RECORD_KEY) is not None
    results: list[FeatureAttributes | str] = []
    for values in zip(classes, *map(layer.get_text, names), strict=True):
        try:
            results.append(_parse_feature(*values, is_strict=is_strict))
        except ValueError as error:
            results.append(f"{error}.")
    return results


def format_record(class_name: str, coordinates: np.ndarray) -> str:
    """Return the text from which an edit is detected. It fits a Shapefile's 254 characters.

    Args:
        class_name: The class that is written.
        coordinates: (4, 2) or (6, 2), as in `FeatureAttributes.record`.
    """
    numbers = " ".join(map(str, coordinates.round(DEGREE_DIGITS).ravel().tolist()))
    return f"at {numbers} as {class_name}"


def _parse_feature(
    name: str,
    difficulty: str,
    kind: str,
    review: str,
    origin_text: str,
    score_text: str,
    record: str,
    *,
    is_strict: bool,
) -> FeatureAttributes:
    review = review.lower()
    if _REJECTED.fullmatch(review):
        return FeatureAttributes(area_kind="rejected")
    if not name:
        raise ValueError("the class is empty. Fill it in, or delete the feature")
    if name.lower() in _AREA_CLASSES:
        return FeatureAttributes(area_kind=name.lower())
    class_name, difficult = parse_class(name, difficulty)
    given = FeatureAttributes(class_name, difficult=difficult, is_hbox=kind.lower() == "hbox")
    if _CONFIRMED.fullmatch(review):
        return given
    origin, score = Origin.from_text(origin_text), _parse_score(score_text)
    if is_strict and review:
        raise ValueError(f"{REVIEW_FIELD} is '{review}'; expected confirmed, rejected or nothing")
    if is_strict and origin is None and (origin_text or record):
        raise ValueError(f"origin is '{origin_text}'; expected given, refined or model-labelled")
    if origin is None and not is_strict and score < 1:
        origin = Origin.MODEL_LABELED
    if not origin:
        return given
    if not record:
        return given._replace(origin=origin, score=score)
    recorded_class, coordinates = _parse_record(record)
    if compute_class_key(recorded_class) != compute_class_key(class_name):
        return given
    return given._replace(origin=origin, score=score, record=coordinates)


def _parse_record(text: str) -> tuple[str, tuple[float, ...]]:
    numbers, _, class_name = text.removeprefix("at ").partition(" as ")
    try:
        coordinates = tuple(map(float, numbers.split()))
    except ValueError:
        coordinates = ()
    if len(coordinates) not in (8, 12) or not class_name:
        raise ValueError(
            f"its '{RECORD_KEY}' field, which records the box as written, is damaged. Restore it, "
            f"or set {REVIEW_FIELD} to confirmed or rejected"
        )
    return normalize_class_name(class_name), (coordinates + _NO_RECORD)[:12]


def _parse_score(text: str) -> float:
    """Return a number from 0 to 1, or 1 for any other text."""
    try:
        score = float(text.replace(",", ".") or 1)
    except ValueError:
        return 1.0
    return score if 0 <= score <= 1 else 1.0


def _is_text(name: str, values: np.ndarray) -> bool:
    """Return whether a field has values that are not numbers. Those of a CSV are all strings."""
    if values.dtype != object or name.lower() in ("id", "fid", REVIEW_FIELD):
        return False
    return any(value is not None and re.search(r"[^\d.,+-]", str(value)) for value in values)
