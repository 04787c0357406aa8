"""CVAT for images 1.1: one XML file for a whole task, job or project."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from spwood_data.formats import origin_record, shapes
from spwood_data.formats.builder import DatasetBuilder, OriginEvidence, normalize_class_name
from spwood_data.formats.origin_record import RECORD_KEY, Provenance
from spwood_data.geometry.boxes import compute_area, compute_enclosing_boxes
from spwood_data.limits import MAX_PIXELS
from spwood_data.storage.files import normalize_reference
from spwood_data.storage.parsers import parse_number, read_xml
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Origin

_MIN_BOX_COVERAGE = 0.99  # the fraction of its enclosing box that a rectangle fills
_SKIPPED_TAGS = ("polyline", "skeleton", "cuboid")
_UNEDITED_SOURCES = ("file", "auto")  # CVAT changes a shape's source when it is moved or resized


def read_cvat(files: Mapping[str, Path], builder: DatasetBuilder) -> None:
    """Add the images and shapes of each document to `builder`."""
    for path in files.values():
        with builder.capture_errors(path):
            root = read_xml(path)
            if root.find("track") is not None:
                raise ValueError("this is CVAT's video format. Export as 'CVAT for images 1.1'")
            builder.declared_classes += _list_classes(root)
            reader = _DocumentReader(root, path, builder)
            for entry in root.iterchildren("image"):
                with builder.capture_errors(path, entry.sourceline):
                    reader.read_image(entry)


def write_cvat(dataset: Dataset, path: Path) -> None:
    """Write rotated boxes with their origins and scores. Any other quadrilateral is a polygon."""
    from lxml.builder import E

    objects, boxes = dataset.objects, compute_enclosing_boxes(dataset.objects.corners)
    is_box = compute_area(objects.corners) >= _MIN_BOX_COVERAGE * boxes[:, 2] * boxes[:, 3]
    records = origin_record.create_origin_records(dataset)

    def create_shape(row: int) -> Any:
        metadata = {
            "origin": Origin(objects.origin[row]).text,
            "score": f"{objects.score[row]:.4f}",
            "difficult": str(bool(objects.difficult[row])).lower(),
            RECORD_KEY: records[row],
        }
        attributes = [E.attribute(value, name=name) for name, value in metadata.items() if value]
        class_name = dataset.classes[objects.class_index[row]]
        common = {"label": class_name, "occluded": "0", "z_order": "0"}
        common["source"] = "auto" if records[row] else "manual"
        if not is_box[row]:
            points = ";".join(f"{x},{y}" for x, y in objects.corners[row].tolist())
            return E.polygon(*attributes, points=points, **common)
        x, y, w, h, angle = boxes[row]
        geometry = {"xtl": x - w / 2, "ytl": y - h / 2, "xbr": x + w / 2, "ybr": y + h / 2}
        geometry["rotation"] = round(math.degrees(angle), 4) % 360
        return E.box(*attributes, **common, **{key: f"{v:.4f}" for key, v in geometry.items()})

    labels = E.labels(*(E.label(E.name(name)) for name in dataset.classes))
    root = E.annotations(E.version("1.1"), E.meta(E.task(labels)))
    rows_by_image = dataset.group_rows_by_image()
    for number, image in enumerate(np.argsort(dataset.names).tolist()):
        width, height = map(str, dataset.require_image_size(image))
        frame = {"id": str(number), "name": dataset.get_file_name(image)}
        elements = map(create_shape, rows_by_image[image])
        root.append(E.image(*elements, **frame, width=width, height=height))
    with path.open("wb") as file:
        root.getroottree().write(file, encoding="utf-8", xml_declaration=True, pretty_print=True)


class _DocumentReader:
    """Reads the images of one document, whose shapes depend on what else it holds."""

    def __init__(self, root: Any, path: Path, builder: DatasetBuilder) -> None:
        self.path, self.builder = path, builder
        origins = set(root.xpath("image/*/attribute[@name='origin']/text()"))
        self.has_origins = any(Origin.from_text(text) is not None for text in origins)
        self.has_sources = any(s in _UNEDITED_SOURCES for s in root.xpath("image/*/@source"))
        self.has_records = root.xpath(f"boolean(image/*/attribute[@name='{RECORD_KEY}']/text())")
        # CVAT omits a rotation of 0, so such a box is horizontal only if none is rotated.
        self.is_rotated = self.has_origins or root.xpath("boolean(image/box[@rotation != 0])")
        if self.has_records:
            builder.origin_evidence[path] = OriginEvidence.VERIFIED
        elif self.has_origins:
            builder.origin_evidence[path] = OriginEvidence.STATED

    def read_image(self, entry: Any) -> None:
        path, builder = self.path, self.builder
        if not entry.get("name"):
            raise ValueError("the image's 'name' is missing")
        size = entry.get("width"), entry.get("height")
        # A project's export keeps each subset's images in a directory of that name.
        reference = "/".join(filter(None, (entry.get("subset"), entry.get("name"))))
        image = builder.add_image(normalize_reference(reference), path, size)
        for element, *other_elements in _group_shapes(entry):
            with builder.capture_errors(path, element.sourceline):
                if element.tag in _SKIPPED_TAGS:
                    builder.skip_shape(path, element.sourceline, f"a {element.tag}")
                elif other_elements:
                    contours = list(map(_parse_outline, (element, *other_elements)))
                    shape = shapes.merge_outlines(contours, element.get("group_id"))
                    self._add_object(image, element, shape)
                elif element.tag != "tag":  # which describes the whole image
                    for shape in _parse_shapes(element, self.is_rotated):
                        self._add_object(image, element, shape)

    def _add_object(self, image: int, element: Any, shape: shapes.Shape) -> None:
        attributes = {child.get("name"): child.text for child in element.iterchildren("attribute")}
        provenance = self._parse_provenance(element, attributes, shape)
        arguments = element.sourceline, element.get("label"), shape, attributes.get("difficult")
        self.builder.add_instance(image, *arguments, **provenance._asdict())

    def _parse_provenance(
        self, element: Any, attributes: Mapping[str, str | None], shape: shapes.Shape
    ) -> Provenance:
        origin = Origin.from_text(attributes.get("origin"))
        if origin == Origin.GIVEN or not (self.has_origins or self.has_records):
            return Provenance()
        if record := attributes.get(RECORD_KEY):
            return origin_record.parse_origin_record(record, element.get("label"), shape)
        is_unedited = element.get("source") in _UNEDITED_SOURCES
        if not (is_unedited if self.has_sources else origin is not None):
            return Provenance()
        return origin_record.parse_stated_origin(attributes.get("origin"), attributes.get("score"))


def _group_shapes(image: Any) -> Iterable[list[Any]]:
    """Return the shapes of each object. Only outlines merge, if they share label and group."""
    groups = defaultdict(list)
    for index, element in enumerate(image.iterchildren("*")):
        group_id = element.get("group_id")
        is_grouped = element.tag in ("polygon", "mask") and group_id not in (None, "", "0")
        groups[(element.get("label"), group_id) if is_grouped else index].append(element)
    return groups.values()


def _list_classes(root: Any) -> list[str]:
    """Return the declared labels, without those that only skipped shapes use."""
    used: dict[bool, set[str]] = {True: set(), False: set()}
    for element in root.iterfind("image/*"):
        is_skipped = element.tag in _SKIPPED_TAGS
        used[is_skipped].update(child.get("label") for child in element.iter("*"))
    names, skipped = root.xpath("meta//labels/label/name/text()[1]"), used[True] - used[False]
    return [normalize_class_name(str(name)) for name in names if name not in skipped]


def _parse_numbers(element: Any, *names: str) -> list[float]:
    return [parse_number(element.get(name), f"'{name}'") for name in names]


def _parse_points(element: Any) -> list[list[float]]:
    pairs = element.get("points", "").split(";")
    return shapes.parse_points([pair.split(",") for pair in pairs if pair.strip()])


def _parse_shapes(element: Any, is_rotated: bool) -> list[shapes.Shape]:
    degrees = parse_number(element.get("rotation", 0), "'rotation'")
    if element.tag == "box":
        x0, y0, x1, y1 = _parse_numbers(element, "xtl", "ytl", "xbr", "ybr")
        if is_rotated or "rotation" in element.attrib:
            return [shapes.from_rotated_hbox(x0, y0, x1, y1, degrees)]
        return [shapes.from_hbox(x0, y0, x1, y1)]
    if element.tag == "ellipse":
        cx, cy, rx, ry = _parse_numbers(element, "cx", "cy", "rx", "ry")
        return [shapes.from_rbox(cx, cy, 2 * rx, 2 * ry, math.radians(degrees))]
    if element.tag == "points":
        return [shapes.from_point(*point) for point in _parse_points(element)]
    if element.tag == "polygon":
        return [shapes.from_polygon(_parse_points(element))]
    if element.tag == "mask":
        return [shapes.enclose_outline(_parse_outline(element))]
    raise ValueError(
        f"the shape <{element.tag}> is unknown. Draw a box, ellipse, polygon, mask or points"
    )


def _parse_outline(element: Any) -> np.ndarray:
    if element.tag == "polygon":
        return np.array(_parse_points(element))
    left, top, width, height = _parse_numbers(element, "left", "top", "width", "height")
    if not (width >= 1 and height >= 1 and width * height <= MAX_PIXELS):
        raise ValueError(f"a mask of {width:g} x {height:g} pixels is empty or over the limit")
    # The runs go row by row, and alternate between background and object.
    run_lengths = element.get("rle", "").replace(",", " ").split()
    pixel_count = int(width) * int(height)
    if not all(map(str.isdecimal, run_lengths)) or sum(map(int, run_lengths)) != pixel_count:
        raise ValueError(f"'rle' does not list the {width:g} x {height:g} pixels of the mask")
    mask = np.repeat(np.arange(len(run_lengths)) % 2 == 1, list(map(int, run_lengths)))
    return shapes.compute_mask_outline(mask.reshape(int(height), int(width)), left, top)
