import math

import numpy as np
import pytest

from spwood_data import AnnotationType, SpwoodError
from spwood_data.geometry.boxes import compute_enclosing_boxes

from data_helpers import BOX_CORNERS, CLEAN_ROWS


@pytest.mark.parametrize(
    "text",
    [
        "imagesource:GoogleEarth\ngsd:null\n" + CLEAN_ROWS,
        "\ufeff" + CLEAN_ROWS,
        CLEAN_ROWS.replace("\n", "\r\n"),
        CLEAN_ROWS.replace("\n", "\r"),
        CLEAN_ROWS.replace("\n", "  \n\n \t\n"),
        CLEAN_ROWS.replace(" ", "\t"),
        CLEAN_ROWS.replace(" ", "   "),
        CLEAN_ROWS.replace(" ", ","),
        CLEAN_ROWS.replace(" ", ", "),
        CLEAN_ROWS.replace(" ", ";"),
        CLEAN_ROWS.replace(" 0\n", "\n"),
        CLEAN_ROWS.replace(" 0\n", "\n").strip(),
        CLEAN_ROWS.replace("10", "1.0e1").replace("ship", '"ship"'),
        CLEAN_ROWS.strip(),
    ],
)
def test_read_dota_ignores_separators_headers_and_line_endings(read_rows, text):
    assert read_rows(text).compute_digest() == read_rows(CLEAN_ROWS).compute_digest()


def test_read_dota_keeps_corners_outside_the_image(read_rows):
    assert read_rows(CLEAN_ROWS).objects.corners[1].tolist() == [
        [-5, 10],
        [35, 10],
        [35, 30],
        [-5, 30],
    ]


def test_read_dota_mixes_annotation_types_in_one_file(read_rows):
    objects = read_rows(f"{BOX_CORNERS} ship 2\n1 2 30 40 ship\n7.5 8 ship 1\n").objects
    assert objects.annotation_type.tolist() == [
        AnnotationType.RBOX,
        AnnotationType.HBOX,
        AnnotationType.POINT,
    ]
    assert objects.difficult.tolist() == [2, 0, 1]
    assert objects.corners[1].tolist() == [[1, 2], [30, 2], [30, 40], [1, 40]]
    assert objects.corners[2].tolist() == [[7.5, 8]] * 4


@pytest.mark.parametrize(
    "name", ["NA", "null", "7", "船", "کشتی\u200cبزرگ", "tennis court", "Boeing 737", "=1+1"]
)
def test_read_dota_preserves_class_names(read_rows, name):
    assert read_rows(f"{BOX_CORNERS} {name} 0\n").classes == (name,)


def test_read_dota_merges_class_spellings_into_the_most_frequent(read_rows):
    dataset = read_rows(
        f"{BOX_CORNERS} Ship\n{BOX_CORNERS} ship\n{BOX_CORNERS} ship\n{BOX_CORNERS} a "
        f"b\n{BOX_CORNERS} a-b\n"
    )
    assert dataset.count_classes() == {"a b": 2, "ship": 3}


def test_read_dota_requires_numeric_classes_of_short_rows_to_be_declared(read_rows):
    with pytest.raises(SpwoodError, match=r"classes\.txt"):
        read_rows("10 20 7\n")
    dataset = read_rows("10 20 7\n10 20 7 1\n10 20 30 40 7\n", **{"classes.txt": "car\n7\n"})
    assert dataset.count_classes() == {"car": 0, "7": 3}
    assert dataset.objects.annotation_type.tolist() == [
        AnnotationType.POINT,
        AnnotationType.POINT,
        AnnotationType.HBOX,
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 0.1 0.1 0.4 0.1 0.4 0.3 0.1 0.3", "YOLO"),
        ("0 0.1 0.1 0.4 0.1 0.4 1 0.1 1", "YOLO"),
        ("0 0.5 0.5 0.1 0.2", "YOLO"),
        ("1 2 3 4 5 6 7", "7 numbers"),
        (BOX_CORNERS, "8 numbers"),
        ("10 20 50 22 4", "truncated"),
        (f"{BOX_CORNERS} shi", "truncated"),
        ("10 20 nan 22 49 42 9 40 ship 0", "finite"),
        ("10 20 50 22 49 42 9 inf ship 0", "finite"),
        ("10 20 50 22 49 42 9 1e999 ship 0", "finite"),
        ("10 20 50 22 49 42 9 1e9 ship 0", "within 10,000,000"),
        ("10 20 1.2.3 22 49 42 9 40 ship 0", "not a class"),
        ("10 20 5O 22 49 42 9 40 ship 0", "not a class"),
        (f"{BOX_CORNERS} ship 0.93", "not a class"),
        (f"{BOX_CORNERS} 0.93 ship", "not a class"),
        ("10 20 30 ship", "not a class"),
        ("10,5 20,5 ship", "decimal"),
        ("50 50 20 10 ship", "xmin ymin xmax ymax"),
        (f"ship {BOX_CORNERS}", "does not start with coordinates"),
    ],
)
def test_read_dota_reports_file_line_and_cause_of_invalid_row(read_rows, row, message):
    with pytest.raises(SpwoodError, match=rf"a\.txt, line 3: .*{message}"):
        read_rows(f"gsd:1\n{BOX_CORNERS} ship 0\n{row}")


def test_read_dota_rejects_utf16(read_rows):
    with pytest.raises(SpwoodError, match=r"a\.txt is not UTF-8"):
        read_rows(CLEAN_ROWS.encode("utf-16"))


def test_read_dota_gives_one_box_for_any_corner_order(read_rows):
    boxes = compute_enclosing_boxes(
        read_rows("0 0 8 6 5 10 -3 4 a\n5 10 8 6 0 0 -3 4 a\n").objects.corners
    )
    assert boxes == pytest.approx(np.tile([2.5, 5, 10, 5, math.atan2(6, 8)], (2, 1)))


def test_read_dota_keeps_collinear_corners_as_degenerate_box(read_rows):
    objects = read_rows(f"0 0 1 1 2 2 3 3 a\n{BOX_CORNERS} a\n5 5 a\n").objects
    assert objects.is_degenerate.tolist() == [True, False, False]
    assert objects.annotation_type[0] == AnnotationType.RBOX
