"""The XML dialects that have one file per image."""

import math

import numpy as np
import pytest

from spwood_data import AnnotationType, SpwoodError, read_dataset

BOAT = [20, 10, 60, 40, 54, 48, 14, 18]
ANGLE = math.atan2(3, 4)


def build_element(tag, content="", **children):
    body = "".join(build_element(name, value) for name, value in children.items())
    return f"<{tag}>{content}{body}</{tag}>"


def build_voc(*objects):
    elements = (build_element("object", f"<name>boat</name>{content}") for content in objects)
    return build_element("annotation", "\n".join(elements))


def build_hrsc(*class_ids):
    box = {"mbox_cx": 37, "mbox_cy": 29, "mbox_w": 50, "mbox_h": 10, "mbox_ang": ANGLE}
    objects = "".join(build_element("HRSC_Object", Class_ID=i, **box) for i in class_ids)
    return build_element("HRSC_Image", build_element("HRSC_Objects", objects))


def build_attribute(name, value):
    return build_element("attributes", build_element("attribute", name=name, value=value))


VERTICES = {f"{'xy'[index % 2]}{index // 2 + 1}": value for index, value in enumerate(BOAT)}
BOUNDS = {"xmin": 12, "ymin": 24, "xmax": 62, "ymax": 34}
BNDBOX = build_element("bndbox", **BOUNDS)
SSDD_FIELDS = {"cx": 37, "cy": 29, "w": 50, "h": 10, "theta": math.degrees(ANGLE)}
FAIR1M = (
    "<annotation><objects><object><coordinate>pixel</coordinate>"
    "<possibleresult><name>Tugboat</name></possibleresult><points><point>20,10</point>"
    "<point>60,40</point><point>54,48</point><point>14,18</point><point>20,10</point></points>"
    "</object></objects></annotation>"
)
DIALECTS = {
    "cvat": build_voc(BNDBOX + build_attribute("rotation", math.degrees(ANGLE))),
    "ssdd": build_voc(BNDBOX + build_element("rotated_bndbox", **VERTICES)),
    "ssdd-angle": build_voc(
        build_element("rotated_bndbox", **{f"rotated_bbox_{k}": v for k, v in SSDD_FIELDS.items()})
    ),
    "dronevehicle": build_voc(build_element("polygon", **VERTICES)),
    "corners-in-bndbox": build_voc(build_element("bndbox", **BOUNDS, **VERTICES)),
    "fair1m": FAIR1M,
    "hrsc": build_hrsc(100000001),
    "namespace": FAIR1M.replace("<annotation>", '<annotation xmlns="urn:example">'),
    "comment": FAIR1M.replace("<point>6", "<!-- checked --><point>6<!-- x -->"),
}


@pytest.fixture
def read_xml_labels(write_files):
    return lambda text, **files: read_dataset(write_files({"Annotations/a.xml": text, **files}))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_read_voc_gives_the_same_box_in_every_dialect(read_xml_labels, dialect):
    objects = read_xml_labels(DIALECTS[dialect]).objects
    assert objects.corners.ravel() == pytest.approx(np.array(BOAT))
    assert objects.annotation_type.tolist() == [AnnotationType.RBOX]


def test_read_voc_keeps_horizontal_boxes_and_points_beside_polygons(read_xml_labels):
    point = build_element("point", x=3, y=4)
    text = build_voc(build_element("polygon", **VERTICES), BNDBOX, point)
    assert read_xml_labels(text).objects.annotation_type.tolist() == [
        AnnotationType.RBOX,
        AnnotationType.HBOX,
        AnnotationType.POINT,
    ]


@pytest.mark.parametrize(
    ("other_angle", "expected"), [(30, AnnotationType.RBOX), (0.0, AnnotationType.HBOX)]
)
def test_read_voc_types_cvat_rotation_zero_by_the_export(read_xml_labels, other_angle, expected):
    other = {"Annotations/b.xml": build_voc(BNDBOX + build_attribute("rotation", other_angle))}
    dataset = read_xml_labels(build_voc(BNDBOX, BNDBOX + build_attribute("rotation", 0.0)), **other)
    assert dataset.objects.annotation_type.tolist() == [expected] * 3


@pytest.mark.parametrize(
    ("content", "field"),
    [
        (build_element("bndbox", **BOUNDS, angle=36.87), "angle"),
        (BNDBOX + "<theta>0,6</theta>", "theta"),
        (BNDBOX + "<rotationDeg>30</rotationDeg>", "rotationDeg"),
        (BNDBOX + build_element("rotated_box", cx=37, cy=29), "rotated_box"),
        (BNDBOX.replace("<bndbox>", '<bndbox rot="1.2">'), "rot"),
        (BNDBOX + build_attribute("heading", 120), "heading"),
    ],
)
def test_read_voc_names_an_unknown_rotation_field(read_xml_labels, content, field):
    with pytest.raises(SpwoodError, match=rf"a\.xml, line 1: .*field '{field}'"):
        read_xml_labels(build_voc(content))


def test_read_voc_accepts_fields_that_rotate_nothing(read_xml_labels):
    text = build_voc(BNDBOX + "<angle>0.0</angle><orientation>left</orientation><range>9</range>")
    assert read_xml_labels(text).objects.annotation_type.tolist() == [AnnotationType.HBOX]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (build_voc(build_element("robndbox", cx=1, cy=1, w=9, h=2, angle=45)), "like degrees"),
        (build_voc(build_element("polygon", x1=1, y1=1, x2=5, y2=1)), "<x3> is missing"),
        (build_voc(BNDBOX + BNDBOX), "more than one <bndbox>"),
        (build_element("annotation", build_element("item", BNDBOX)), "not in an <object>"),
        (FAIR1M.replace("pixel", "geodegree"), "<coordinate> is 'geodegree'"),
        (FAIR1M.replace("60,40", "60,5,40,5"), "<point> must be 'x,y'"),
    ],
)
def test_read_voc_names_the_cause_of_a_bad_object(read_xml_labels, text, message):
    with pytest.raises(SpwoodError, match=message):
        read_xml_labels(text)


def test_read_voc_merges_hrsc_classes_unless_they_are_listed(read_xml_labels, caplog):
    text = build_hrsc(100000005, 100000027)
    assert read_xml_labels(text).count_classes() == {"ship": 2}
    assert "read as the one class 'ship'" in caplog.text
    dataset = read_xml_labels(text, **{"classes.txt": "100000027\n100000005\n"})
    assert dataset.count_classes() == {"100000027": 1, "100000005": 1}
