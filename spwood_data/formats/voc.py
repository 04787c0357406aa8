"""XML with one file per image: Pascal VOC, its dialects for rotated boxes, and HRSC2016.

DIOR-R, roLabelImg   <robndbox>, by corners or by center and angle
SSDD                 <rotated_bndbox>, by corners or by center and angle
DroneVehicle         <polygon>, <bndbox> or <point>
FAIR1M               <points>
CVAT                 <bndbox> with a `rotation` attribute
HRSC2016             <mbox_*> in an <HRSC_Object>
"""

import functools
import logging
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from spwood_data.errors import SpwoodError
from spwood_data.formats import shapes
from spwood_data.formats.builder import (
    DatasetBuilder,
    ImageDirectories,
    LabelFrame,
    Losses,
    Subsets,
)
from spwood_data.storage.files import write_lines
from spwood_data.storage.parsers import parse_number, read_xml
from spwood_data.structures.dataset import DEFAULT_SUBSET, Dataset
from spwood_data.structures.instances import AnnotationType

_CORNER_NAMES = ("left_top", "right_top", "right_bottom", "left_bottom")
_CORNER_TAGS = [f"{axis}_{corner}" for corner in _CORNER_NAMES for axis in "xy"]
_BOUND_TAGS = ["xmin", "ymin", "xmax", "ymax"]
_SSDD_TAGS = [f"rotated_bbox_{name}" for name in ("cx", "cy", "w", "h", "theta")]
_HRSC_TAGS = [f"mbox_{name}" for name in ("cx", "cy", "w", "h", "ang")]
_PLAIN_OBJECT_TAGS = {"name", "type", "pose", "truncated", "occluded", "difficult", "bndbox"}
_GEOMETRY_TAG = re.compile(r".*box|polygon|points?|xmin|x1", re.IGNORECASE)
_VERTEX_TAG = re.compile(r"x(\d+)")
_HRSC_SHIP_ID = re.compile(r"1000000\d\d")


class _Annotation(NamedTuple):
    class_name: str | None
    shape: shapes.Shape
    difficult: str | None
    has_cvat_rotation: bool = False


class _HrscParser:
    """Reads HRSC2016's class IDs as `ship`, unless classes.txt lists one of them.

    The IDs are nodes of one hierarchy whose root is `ship`, so they are not disjoint classes.
    """

    def __init__(self, declared_classes: Sequence[str]) -> None:
        self._keeps_ids = any(map(_HRSC_SHIP_ID.fullmatch, declared_classes))
        self._merged_ids: set[str] = set()

    def parse_object(self, element: Any) -> _Annotation:
        texts = _get_texts(element)
        class_name = (texts.get("Class_ID") or "").strip()
        if not self._keeps_ids and _HRSC_SHIP_ID.fullmatch(class_name):
            self._merged_ids.add(class_name)
            class_name = "ship"
        return _Annotation(class_name, _parse_radian_box(texts, _HRSC_TAGS), texts.get("difficult"))

    def warn_if_merged(self) -> None:
        if len(ids := sorted(self._merged_ids)) > 1:
            logging.getLogger("spwood").warning(
                f"{len(ids)} values of <Class_ID> are read as the one class 'ship'. To keep them "
                f"apart, list them in classes.txt: {ids[0]}, {ids[1]} and so on."
            )


def read_voc(files: Mapping[str, Path], builder: DatasetBuilder) -> None:
    """Read one XML file per image, each in the dialect that its elements show."""
    hrsc_parser = _HrscParser(builder.declared_classes)
    # CVAT has one box tool, so in an export with rotated boxes the others have the angle 0. That is
    # known only at the end, so the objects from the first horizontal box on are deferred.
    deferred: list[tuple[Path, int, int, _Annotation]] = []
    is_rotated_export = False

    def add_annotation(path: Path, image: int, line_number: int, annotation: _Annotation) -> None:
        class_name, shape, difficult, _ = annotation
        if is_rotated_export and shape.annotation_type == AnnotationType.HBOX:
            shape = shape._replace(annotation_type=AnnotationType.RBOX)
        try:
            builder.add_instance(image, line_number, class_name, shape, difficult)
        except ValueError as error:
            builder.add_error(path, line_number, f"{error}.")

    for name, path in files.items():
        with builder.capture_errors(path):
            size, elements = _parse_root(root := read_xml(path))
            parse_object = hrsc_parser.parse_object if root.tag == "HRSC_Image" else _parse_object
            image = builder.add_image(name, path, size)
            builder.frames[path] = LabelFrame.UNKNOWN
            for element in elements:
                try:  # costs less than `capture_errors`, which matters for 200,000 objects
                    annotation = parse_object(element)
                except ValueError as error:
                    builder.add_error(path, element.sourceline, f"{error}.")
                    continue
                is_rotated_export |= annotation.has_cvat_rotation
                if deferred or annotation.shape.annotation_type == AnnotationType.HBOX:
                    deferred.append((path, image, element.sourceline, annotation))
                else:
                    add_annotation(path, image, element.sourceline, annotation)
    for arguments in deferred:
        add_annotation(*arguments)
    hrsc_parser.warn_if_merged()


def write_voc(dataset: Dataset, directory: Path) -> None:
    """Write one file per labeled image, with DIOR-R's `<robndbox>` or with `<bndbox>`."""
    from lxml import etree
    from lxml.builder import E

    @functools.cache
    def create_template(class_index: int, is_hbox: bool) -> bytes:
        """Serialize an object once per class, since building each is several times slower."""
        tag, tags = ("bndbox", _BOUND_TAGS) if is_hbox else ("robndbox", _CORNER_TAGS)
        name = E.name(dataset.classes[class_index].replace("%", "%%"))
        box = E(tag, *(E(coordinate_tag, "%.15g") for coordinate_tag in tags))
        element = E.object(E.type(tag), name, E.difficult("%d"), box)
        etree.indent(element, level=1)
        return b"  %s\n" % etree.tostring(element, encoding="utf-8")

    objects, entries = dataset.objects, []
    is_hbox = objects.annotation_type != AnnotationType.RBOX
    columns = objects.class_index, is_hbox, objects.difficult > 0, objects.corners.reshape(-1, 8)
    rows = zip(*(column.tolist() for column in columns), strict=True)
    for class_index, is_horizontal, is_difficult, corners in rows:
        coordinates = corners[:2] + corners[4:6] if is_horizontal else corners
        entries.append(create_template(class_index, is_horizontal) % (is_difficult, *coordinates))
    directory.mkdir(parents=True, exist_ok=True)
    for index, indices in enumerate(dataset.group_rows_by_image()):
        if dataset.is_labeled[index]:
            root = E.annotation(E.filename(dataset.get_file_name(index)))
            if size := dataset.get_image_size(index):
                root.append(E.size(E.width(str(size[0])), E.height(str(size[1])), E.depth("3")))
            *head, end = etree.tostring(root, encoding="utf-8", pretty_print=True).splitlines(True)
            content = b"".join([*head, *(entries[row] for row in indices.tolist()), end])
            (directory / f"{dataset.names[index]}.xml").write_bytes(content)


def write_dior_dataset(subsets: Subsets, root: Path) -> ImageDirectories:
    """Write DIOR-R's layout, in which lists under `ImageSets/Main` define the subsets."""
    name_counts = Counter(name for subset in subsets.values() for name in subset.names)
    if repeated := [name for name, count in name_counts.items() if count > 1]:
        raise SpwoodError(
            f"DIOR keeps all subsets in one directory, and two have an image named "
            f"'{repeated[0]}'. Rename it, or convert one at a time with `subset`."
        )
    image_directories, list_directory = {}, root / "ImageSets" / "Main"
    for name, subset in subsets.items():
        write_voc(subset, root / "Annotations" / "Oriented Bounding Boxes")
        write_lines(root / "classes.txt", subset.classes)
        if name != DEFAULT_SUBSET:
            list_directory.mkdir(parents=True, exist_ok=True)
            write_lines(list_directory / f"{name}.txt", subset.names)
        directory = root / f"JPEGImages-{'test' if name == 'test' else 'trainval'}"
        image_directories[name] = [directory] * len(subset.names)
    return image_directories


def list_losses(dataset: Dataset) -> Losses:
    return {("object", "changed from difficulty 2 to 1"): dataset.objects.difficult == 2}


def _parse_root(root: Any) -> tuple[Sequence[str | None], list[Any]]:
    """Return the stated width and height, and the elements of the objects."""
    if root.tag == "HRSC_Image":
        size = root.findtext("Img_SizeWidth"), root.findtext("Img_SizeHeight")
        elements = list(root.iter("HRSC_Object"))
    elif root.tag == "annotation":
        texts = _get_texts(next(root.iterchildren("size"), ()))
        size, elements = (texts.get("width"), texts.get("height")), list(root.iter("object"))
    else:
        raise ValueError(f"the root element is <{root.tag}>, not <annotation> or <HRSC_Image>")
    for element in () if elements else root.iter("*"):
        if _GEOMETRY_TAG.fullmatch(element.tag):
            raise ValueError(f"<{element.tag}> on line {element.sourceline} is not in an <object>")
    return size, elements


def _parse_object(element: Any) -> _Annotation:
    nodes = element[:]  # faster than iterating over the element
    children = {child.tag: child for child in nodes}
    if len(children) < len(nodes):
        for tag in ("name", "bndbox", "robndbox", "rotated_bndbox", "polygon", "points", "point"):
            if len(element.findall(tag)) > 1:
                raise ValueError(f"the object has more than one <{tag}>. Use one <object> each")
    name = children["name"].text if "name" in children else element.findtext("possibleresult/name")
    difficult = children["difficult"].text if "difficult" in children else None
    if shape := _parse_rotated_shape(children):
        return _Annotation(name, shape, difficult)
    if "bndbox" in children:
        shape = _parse_bndbox(element, children)
        has_rotation = "attributes" in children and shape.annotation_type == AnnotationType.RBOX
        return _Annotation(name, shape, difficult, has_rotation)
    if "point" in children:
        x, y = _parse_numbers(_get_texts(children["point"]), ["x", "y"])
        return _Annotation(name, shapes.from_point(x, y), difficult)
    raise ValueError("the object has neither <robndbox> nor <bndbox>, <polygon> or <points>")


def _parse_rotated_shape(children: Mapping[str, Any]) -> shapes.Shape | None:
    if "robndbox" in children:
        texts = _get_texts(children["robndbox"])
        if "x1" in texts:
            return _parse_vertices(texts)
        if "cx" not in texts:
            return shapes.Shape(AnnotationType.RBOX, _parse_numbers(texts, _CORNER_TAGS))
        return _parse_radian_box(texts, ["cx", "cy", "w", "h", "angle"])
    if "rotated_bndbox" in children:
        texts = _get_texts(children["rotated_bndbox"])
        if "x1" in texts:
            return _parse_vertices(texts)
        cx, cy, width, height, degrees = _parse_numbers(texts, _SSDD_TAGS)
        return shapes.from_rbox(cx, cy, width, height, math.radians(degrees))
    if "polygon" in children and len(children["polygon"]):
        return _parse_vertices(_get_texts(children["polygon"]))
    if "points" in children:
        unit = children["coordinate"].text if "coordinate" in children else None
        if unit and unit.strip().lower() != "pixel":
            raise ValueError(f"<coordinate> is '{unit}'. Convert the points to pixels")
        return shapes.from_polygon([_parse_point(point.text) for point in children["points"]])
    return None


def _parse_bndbox(element: Any, children: Mapping[str, Any]) -> shapes.Shape:
    box = children["bndbox"]
    texts = _get_texts(box)
    if "x3" in texts:
        return _parse_vertices(texts)
    x0, y0, x1, y1 = _parse_numbers(texts, _BOUND_TAGS)
    if len(texts) > 4 or children.keys() - _PLAIN_OBJECT_TAGS or box.attrib or element.attrib:
        attributes = {
            (attribute.findtext("name") or "").strip(): attribute.findtext("value")
            for attribute in element.iterfind("attributes/attribute")
        }
        degrees = parse_number(attributes.pop("rotation", 0), "the attribute 'rotation'")
        shapes.reject_unknown_rotation([*attributes.items(), *_iterate_fields(element)])
        if degrees:
            return shapes.from_rotated_hbox(x0, y0, x1, y1, degrees)
    return shapes.from_hbox(x0, y0, x1, y1)


def _iterate_fields(element: Any) -> Iterator[tuple[str, str]]:
    """Yield the name and text of every element and XML attribute in `element`."""
    for descendant in element.iter("*"):
        yield descendant.tag, " ".join(descendant.itertext())
        yield from descendant.items()


def _parse_radian_box(texts: Mapping[str, Any], tags: Sequence[str]) -> shapes.Shape:
    """Parse center x and y, width, height and a clockwise angle in radians, in that order."""
    cx, cy, width, height, angle = _parse_numbers(texts, tags)
    if abs(angle) > math.tau + 0.01:
        raise ValueError(f"<{tags[4]}> is {angle:g}, which looks like degrees. It must be radians")
    return shapes.from_rbox(cx, cy, width, height, angle)


def _parse_vertices(texts: Mapping[str, Any]) -> shapes.Shape:
    """Parse a polygon of <x1>, <y1>, <x2> and so on. The numbers may also start at 0."""
    last = max([3, *(int(match[1]) for tag in texts if (match := _VERTEX_TAG.fullmatch(tag)))])
    indices = range(0 if "x0" in texts else 1, min(last, len(texts) + 1) + 1)
    tags = [f"{axis}{index}" for index in indices for axis in "xy"]
    return shapes.from_polygon(_parse_numbers(texts, tags))


def _parse_point(text: str | None) -> list[float]:
    coordinates = (text or "").split(",")
    if len(coordinates) != 2:
        raise ValueError(f"<point> must be 'x,y', not '{text or ''}'")
    return [parse_number(coordinate, "a coordinate of <point>") for coordinate in coordinates]


def _parse_numbers(texts: Mapping[str, Any], tags: Sequence[str]) -> list[float]:
    try:
        return [float(texts[tag]) for tag in tags]
    except KeyError, TypeError, ValueError:  # repeat it slowly, to name the element
        return [parse_number(texts.get(tag), f"<{tag}>") for tag in tags]


def _get_texts(element: Any) -> dict[str, str | None]:
    return {child.tag: child.text for child in element[:]}
