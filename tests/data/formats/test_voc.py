import math

import numpy as np
import pytest

from spwood_data import AnnotationType, SpwoodError, convert, read_dataset
from spwood_data.formats.voc import write_voc
from spwood_data.geometry.boxes import compute_hboxes

from data_helpers import BNDBOX_XML, BOX_CORNERS, ROBNDBOX_XML, build_voc_xml, build_xml_element


def test_read_voc_parses_corner_angle_and_horizontal_boxes(write_files):
    by_angle = build_xml_element("robndbox", cx=100, cy=50, w=40, h=20, angle=math.pi / 2)
    text = build_voc_xml(
        f"<name>Expressway-Service-area</name>{ROBNDBOX_XML}",
        f"<name>expressway-service-area</name><difficult>1</difficult>{by_angle}",
        f"<name>dam</name>{BNDBOX_XML}",
    )
    dataset = read_dataset(write_files({"Annotations/a.xml": text}))
    objects = dataset.objects
    assert (objects.class_index.tolist(), objects.difficult.tolist()) == ([1, 1, 0], [0, 1, 0])
    assert objects.annotation_type.tolist() == [
        AnnotationType.RBOX,
        AnnotationType.RBOX,
        AnnotationType.HBOX,
    ]
    assert objects.corners[0].ravel().tolist() == list(map(float, BOX_CORNERS.split()))
    assert compute_hboxes(objects.corners)[1:] == pytest.approx(
        np.array([[90, 30, 110, 70], [1, 2, 30, 40]])
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<annotation><object>", "not readable XML"),
        (build_voc_xml(BNDBOX_XML), "line 1: the object has no class name"),
        (build_voc_xml("<name>a</name>"), "neither"),
        (build_voc_xml("<name>a</name>" + BNDBOX_XML.replace("30", "nan")), "not a number"),
        (
            build_voc_xml("<name>a</name>" + BNDBOX_XML.replace("30", "3,5")),
            "<xmax> must be a number",
        ),
    ],
)
def test_read_voc_reports_invalid_xml(write_files, text, cause):
    with pytest.raises(SpwoodError, match=rf"a\.xml.*{cause}"):
        read_dataset(write_files({"Annotations/a.xml": text}))


def test_write_voc_escapes_markup_in_class_names(read_rows, tmp_path):
    dataset = read_rows(f"{BOX_CORNERS} <R&D> 1\n1 2 30 40 船 0\n")
    write_voc(dataset, tmp_path / "voc")
    assert read_dataset(tmp_path / "voc").compute_digest() == dataset.compute_digest()


def test_write_voc_keeps_markup_and_percent_signs_in_class_names(write_files):
    name = "<100%d>&é"
    root = write_files({"data/labelTxt/a.txt": f"1 2 30 40.5 {name} 1\n", "data/classes.txt": name})
    convert(root / "data", "dior", out=root / "out")
    dataset = read_dataset(root / "out")
    assert (dataset.classes, dataset.objects.difficult.tolist()) == ((name,), [1])
    assert dataset.objects.corners[0, ::2].tolist() == [[1, 2], [30, 40.5]]
