"""The LabelMe, X-AnyLabeling and CVAT readers."""

import base64
import json

import numpy as np
import pytest

from spwood_data import AnnotationType
from spwood_data.formats.builder import DatasetBuilder
from spwood_data.formats.cvat import read_cvat
from spwood_data.formats.labelme import read_labelme
from spwood_data.geometry.boxes import compute_area, compute_hboxes
from spwood_data.images.codecs import encode_image

LEFT = [[10, 10], [30, 10], [30, 20], [10, 20]]
RIGHT = [[36, 10], [60, 10], [60, 20], [36, 20]]
BOX = '<box label="boat" xtl="12" ytl="24" xbr="62" ybr="34" {}/>'


def read_document(reader, path, text):
    path.write_text(text)
    builder = DatasetBuilder({})
    reader({"a": path}, builder)
    return builder.build(list(builder.label_files))


@pytest.fixture
def read_labelme_shapes(tmp_path):
    return lambda *shapes: read_document(
        read_labelme, tmp_path / "a.json", json.dumps({"version": "5.5.0", "shapes": shapes})
    )


@pytest.fixture
def read_cvat_shapes(tmp_path):
    def read(*shapes, labels=()):
        names = "".join(f"<label><name>{name}</name></label>" for name in labels)
        meta = f"<meta><task><labels>{names}</labels></task></meta>"
        text = f'<annotations>{meta}<image name="a.png">{"".join(shapes)}</image></annotations>'
        return read_document(read_cvat, tmp_path / "annotations.xml", text)

    return read


def create_shape(shape_type, points, label="boat", **fields):
    return {"label": label, "shape_type": shape_type, "points": points, **fields}


def get_bounds(result):
    return compute_hboxes(result.require_valid().objects.corners).tolist()


def test_read_labelme_merges_outlines_of_one_class_and_group(read_labelme_shapes):
    result = read_labelme_shapes(
        create_shape("polygon", LEFT, group_id=0),
        create_shape("polygon", RIGHT, "pier", group_id=0),
        create_shape("polygon", LEFT, group_id=2),
        create_shape("polygon", RIGHT, group_id=0),
    )
    assert get_bounds(result) == [[10, 10, 60, 20], [36, 10, 60, 20], [10, 10, 30, 20]]
    assert result.dataset.objects.corners[0].tolist() == [LEFT[0], *RIGHT[1:3], LEFT[3]]


def test_read_labelme_keeps_the_order_of_shapes_and_corners(read_labelme_shapes):
    result = read_labelme_shapes(
        create_shape("polygon", RIGHT[::-1], group_id=1), create_shape("polygon", LEFT)
    )
    assert result.require_valid().objects.corners.tolist() == [RIGHT[::-1], LEFT]


@pytest.mark.parametrize(
    ("shape_type", "point_count"), [("rotation", 4), ("rectangle", 4), ("point", 1)]
)
def test_read_labelme_keeps_grouped_boxes_and_points_separate(
    read_labelme_shapes, shape_type, point_count
):
    shapes = (create_shape(shape_type, p[:point_count], group_id=1) for p in (LEFT, RIGHT))
    assert len(get_bounds(read_labelme_shapes(*shapes))) == 2


def test_read_labelme_rejects_a_group_of_distant_outlines(read_labelme_shapes):
    distant = np.add(LEFT, 900).tolist()
    result = read_labelme_shapes(*(create_shape("polygon", p, group_id=1) for p in (LEFT, distant)))
    assert "group_id 1" in str(result.issues[0])


def test_read_labelme_skips_lines_and_ignored_regions(read_labelme_shapes):
    result = read_labelme_shapes(
        create_shape("line", LEFT[:2], "shore"),
        create_shape("linestrip", LEFT, "shore"),
        create_shape("polygon", LEFT, "__ignore__"),
        create_shape("rectangle", LEFT, "_background_"),
        create_shape("points", LEFT[:2]),
    )
    assert get_bounds(result) == [[10, 10, 10, 10], [30, 10, 30, 10]]
    assert (result.dataset.classes, len(result.issues)) == (("boat",), 4)


def test_read_labelme_offsets_a_mask_by_its_top_left_point(read_labelme_shapes):
    pixels = np.zeros((10, 20, 3), np.uint8)
    pixels[2:5, 4:] = 255
    mask = base64.b64encode(encode_image(pixels, ".png")).decode()
    result = read_labelme_shapes(create_shape("mask", [[70, 5], [89, 14]], mask=mask))
    assert get_bounds(result) == [[74, 7, 90, 10]]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("boat", "expected a shape"),
        (create_shape("point", None), "'points' is missing"),
        (create_shape("point", [1, 2]), "not an x, y pair"),
        (create_shape("point", [["1,5", 2]]), "x must be a number, not '1,5'"),
        (create_shape("point", LEFT), "4 points; expected 1"),
        (create_shape("rectangle", LEFT[:1]), "1 points; expected 2 or 4"),
        (create_shape("mask", LEFT[:2], mask="AAAA"), "'mask' is missing or"),
        (create_shape("star", LEFT), "'star' is unknown"),
        (create_shape("polygon", LEFT, ["boat"]), "expected text"),
        (create_shape("rotation", LEFT, spwood="{"), "is damaged"),
    ],
)
def test_read_labelme_names_the_malformed_field(read_labelme_shapes, shape, expected):
    (problem,) = read_labelme_shapes(shape).issues
    assert problem.is_error and problem.location == "shape 1" and expected in problem.message


def test_read_cvat_decodes_a_mask_row_by_row(read_cvat_shapes):
    mask = '<mask label="boat" rle="21, 19, 1, 19, 140" left="70" top="5" width="20" height="10"/>'
    assert get_bounds(read_cvat_shapes(mask)) == [[71, 6, 90, 8]]


def test_read_cvat_fits_a_rotated_box_to_a_diagonal_mask(read_cvat_shapes):
    rle = ", ".join(["0", *["1", "20"] * 19, "1"])
    mask = f'<mask label="boat" rle="{rle}" left="0" top="0" width="20" height="20"/>'
    assert compute_area(read_cvat_shapes(mask).require_valid().objects.corners) == pytest.approx(
        [40]
    )


def test_read_cvat_merges_grouped_polygons(read_cvat_shapes):
    polygon = '<polygon label="boat" points="{}" group_id="3"/>'
    polygons = (polygon.format(";".join(f"{x},{y}" for x, y in p)) for p in (LEFT, RIGHT))
    assert get_bounds(read_cvat_shapes(*polygons)) == [[10, 10, 60, 20]]


def test_read_cvat_skips_lines_skeletons_and_their_classes(read_cvat_shapes):
    result = read_cvat_shapes(
        BOX.format(""),
        '<polyline label="shore" points="0,60;95,55"/>',
        '<skeleton label="crane"><points label="hook" points="1,2"/></skeleton>',
        '<cuboid label="boat"/>',
        labels=["shore", "crane", "hook", "boat", "pier"],
    )
    assert get_bounds(result) == [[12, 24, 62, 34]]
    assert (result.dataset.classes, len(result.issues)) == (("boat", "pier"), 3)


@pytest.mark.parametrize(
    ("other", "expected"), [('rotation="30"', AnnotationType.RBOX), ("", AnnotationType.HBOX)]
)
def test_read_cvat_takes_an_omitted_rotation_as_zero_beside_rotated_boxes(
    read_cvat_shapes, other, expected
):
    assert (
        read_cvat_shapes(BOX.format(""), BOX.format(other))
        .require_valid()
        .objects.annotation_type[0]
        == expected
    )


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (BOX.format('rotation="36,87"'), "'rotation' must be a number, not '36,87'"),
        ('<polygon label="boat"/>', "'points' is missing"),
        ('<points label="boat" points="1,5,2,5"/>', "not an x, y pair"),
        ('<mask label="b" rle="0, 5" left="0" top="0" width="2" height="2"/>', "'rle' does not"),
        ('<mask label="b" rle="4" left="0" top="0" width="2" height="2"/>', "mask is empty"),
        ('<star label="boat"/>', "<star> is unknown"),
    ],
)
def test_read_cvat_names_the_malformed_attribute(read_cvat_shapes, shape, expected):
    (problem,) = read_cvat_shapes(shape).issues
    assert problem.is_error and expected in problem.message
