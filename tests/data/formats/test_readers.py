"""Reading each format as its tools save it, and writing it so that other tools can read it."""

import json
import math
import os

import numpy as np
import pytest
from pycocotools import mask

from spwood_data import AnnotationType, SpwoodError, read_dataset, stats
from spwood_data.geometry.boxes import compute_area
from spwood_data.images.codecs import encode_image
from spwood_data.images.reader import read_image
from spwood_data.limits import MAX_LABEL_FILE_BYTES

from data_helpers import WIDE_PNG, build_coco_json, list_hboxes

YOLO_ROW = "1 0.1 0.1 0.4 0.1 0.4 0.3 0.1 0.3\n"
QUAD = [[10, 20], [50, 22], [49, 42], [9, 40]]


def build_labelme_json(*shapes):
    entries = [
        {"label": "船", "shape_type": shape_type, "points": points} for shape_type, points in shapes
    ]
    return json.dumps(
        {"version": "5", "shapes": entries, "imagePath": "..\\a.png"}, ensure_ascii=False
    )


def build_cvat_xml(*shapes):
    body = "\n".join(shapes)
    return f'<annotations>\n<image name="x/a.png">\n{body}</image></annotations>'


@pytest.mark.parametrize("names", ["names: [car, no]", "names:\n  1: no\n  0: car"])
@pytest.mark.parametrize("layout", ["{}/train/a", "train/{}/a", "{}/a"])
def test_read_yolo_scales_x_by_width_and_y_by_height(write_files, names, layout):
    files = {
        layout.format("images") + ".png": WIDE_PNG,
        layout.format("labels") + ".txt": YOLO_ROW + "0 .5 .5 .1 .2",
    }
    dataset = read_dataset(write_files(files | {"data.yaml": names}))
    assert list_hboxes(dataset) == [[100, 50, 400, 150], [450, 200, 550, 300]]
    assert (dataset.classes, dataset.objects.class_index.tolist()) == (("car", "no"), [1, 0])
    assert dataset.objects.annotation_type.tolist() == [AnnotationType.RBOX, AnnotationType.HBOX]


def test_read_yolo_without_images_supports_only_counting(write_files):
    directory = write_files({"labels/a.txt": YOLO_ROW})
    assert stats([directory])[0].classes["1"].kept == 1
    with pytest.raises(SpwoodError, match="fractions of the image size"):
        read_dataset(directory)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("5" + YOLO_ROW[1:], "no class 5"),
        (YOLO_ROW[:-5], "pairs"),
        (YOLO_ROW[:-9], "truncated"),
        ("0 10 20 50 22 49 42 9 40", "0 to 1"),
    ],
)
def test_read_yolo_reports_invalid_row(write_files, row, cause):
    directory = write_files(
        {"images/a.png": WIDE_PNG, "labels/a.txt": YOLO_ROW + row, "d.yaml": "names: [a, b]"}
    )
    with pytest.raises(SpwoodError, match=rf"a\.txt, line 2: .*{cause}"):
        read_dataset(directory)


def test_read_coco_parses_polygons_masks_boxes_and_points(write_files):
    pixels = np.zeros((500, 1000), np.uint8, order="F")
    pixels[20:30, 100:140] = 1
    packed = mask.encode(pixels)
    runs = [100 * 500 + 20, *[10, 490] * 39, 10, 470 + 860 * 500]
    text = build_coco_json(
        {"segmentation": [np.ravel(QUAD).tolist()], "bbox": [0, 0, 1, 1]},
        {"segmentation": [[0, 10, 5, 5, 10, 0, 15, 5], [20, 10, 10, 20, 5, 15]]},
        {"segmentation": {"size": [500, 1000], "counts": packed["counts"].decode()}},
        {"segmentation": {"size": [500, 1000], "counts": runs}, "iscrowd": 1.0},
        {"segmentation": [], "bbox": [1, 2, 30, 40]},
        {"bbox": [80, 40, 40, 20], "attributes": {"rotation": 90}},
        {"bbox": [0, 0, 2 * math.sqrt(2), 0, 45]},
        {"bbox": [5, 6, 0, 0], "keypoints": [5, 6, 2]},
    )
    dataset = read_dataset(write_files({"annotations.json": text}))
    objects = dataset.objects
    assert objects.corners[0].tolist() == QUAD
    assert compute_area(objects.corners[1]) == pytest.approx(200)
    assert list_hboxes(dataset)[2:6] == [[100, 20, 140, 30]] * 2 + [
        [1, 2, 31, 42],
        [90, 30, 110, 70],
    ]
    assert objects.corners[6, 1] == pytest.approx([1, -1])
    # CVAT rotated one box, so the others are rotated too.
    assert objects.annotation_type.tolist() == [AnnotationType.RBOX] * 7 + [AnnotationType.POINT]
    assert objects.difficult.tolist() == [0, 0, 0, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("label_directory", ["", "images/", "labels/"])
def test_read_labelme_parses_each_shape_type(write_files, label_directory):
    text = build_labelme_json(
        ("rotation", QUAD),
        ("rectangle", [[30, 40], [1, 2]]),
        ("rectangle", [[1, 2], [30, 2], [30, 40], [1, 40]]),
        ("point", [[7, 8]]),
        ("circle", [[50, 50], [53, 54]]),
    )
    images = "images/" if label_directory else ""
    files = {
        f"{label_directory}a.json": "\ufeff" + text,
        f"{images}a.png": WIDE_PNG,
        f"{images}b.png": WIDE_PNG,
    }
    dataset = read_dataset(write_files(files | {"README.txt": "notes"}))
    assert list_hboxes(dataset)[1:] == [[1, 2, 30, 40]] * 2 + [[7, 8, 7, 8], [45, 45, 55, 55]]
    assert dataset.objects.annotation_type.tolist() == [
        AnnotationType.RBOX,
        AnnotationType.HBOX,
        AnnotationType.HBOX,
        AnnotationType.POINT,
        AnnotationType.RBOX,
    ]
    assert (dataset.classes, dataset.is_labeled.tolist()) == (("船",), [True, False])


def test_read_cvat_parses_boxes_and_points(write_files):
    box = '<box label="car" xtl="80" ytl="40" xbr="120" ybr="60"'
    text = build_cvat_xml(
        f'{box} rotation="90"/>',
        f'{box} rotation="30"><attribute name="difficult">true</attribute></box>',
        f"{box}/>",
        '<points label="car" points="1,2;3.5,4"/>',
        '<tag label="cloudy"/>',
    )
    dataset = read_dataset(write_files({"annotations.xml": text, "images/x/a.png": WIDE_PNG}))
    objects = dataset.objects
    assert list_hboxes(dataset)[0] == [90, 30, 110, 70]
    assert objects.corners[1, 1] - objects.corners[1, 0] == pytest.approx(
        [40 * math.sqrt(0.75), 20]
    )
    assert objects.annotation_type.tolist() == [
        AnnotationType.RBOX,
        AnnotationType.RBOX,
        AnnotationType.RBOX,
        AnnotationType.POINT,
        AnnotationType.POINT,
    ]
    assert (objects.difficult.sum(), dataset.has_file.all()) == (1, True)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", build_coco_json({"bbox": [1, 2, 3, 4]})[:-9], "line 1: not readable JSON"),
        (
            "a.json",
            build_coco_json({"bbox": [1, 2, 3, 4], "category_id": 9}),
            "annotation 1: .*not listed",
        ),
        (
            "a.json",
            build_coco_json({"bbox": [1, 2, 3, 4]}).replace('"ship"', "null"),
            "no class name",
        ),
        ("a.json", build_coco_json({}), "annotation 1: 'bbox' is missing"),
        (
            "a.json",
            build_coco_json({"bbox": None}),
            "annotation 1: 'bbox' must be a list, not null",
        ),
        ("a.json", build_coco_json({"bbox": [1, 2, math.nan, 4]}), "annotation 1: .*not a number"),
        (
            "a.json",
            build_coco_json({"segmentation": {"size": [10**6] * 2, "counts": [1]}}),
            "over the limit",
        ),
        (
            "a.json",
            build_labelme_json(("point", [[1, 2]]), ("star", QUAD[:2])),
            "shape 2: the shape_type 'star' is unknown",
        ),
        ("a.json", '{"shapes": ' + "[" * 100_000, "nested too deeply"),
        ("a.xml", build_cvat_xml('<box label="a" xtl="1"/>'), "line 3: 'ytl' is missing"),
        ("a.xml", "<annotations><track/></annotations>", "video format"),
        ("a.xml", "<annotation>" + "<a>" * 5000 + "</a>" * 5000 + "</annotation>", "depth"),
    ],
    ids=lambda value: value[:30],
)
def test_read_dataset_reports_cause_of_invalid_document(write_files, name, text, cause):
    with pytest.raises(SpwoodError, match=rf"{name}.*{cause}"):
        read_dataset(write_files({name: text}))


def test_readers_reject_files_over_the_size_limits(write_files):
    directory = write_files({"labelTxt/a.txt": "1 2 ship\n"})
    os.truncate(directory / "labelTxt/a.txt", MAX_LABEL_FILE_BYTES + 1)
    with pytest.raises(SpwoodError, match="over the limit of 1 GiB"):
        read_dataset(directory)
    bitmap = bytearray(encode_image(np.zeros((4, 4, 3), np.uint8), ".bmp"))
    bitmap[18:26] = (40_000).to_bytes(4, "little") * 2
    with pytest.raises(SpwoodError, match="40,000 x 40,000 pixels, over the limit"):
        read_image(write_files({"huge.bmp": bytes(bitmap)}) / "huge.bmp")


@pytest.mark.parametrize(
    ("directory", "subset", "objects", "expected_class"),
    [
        ("dior-r", None, 1, "golffield"),
        ("rolabelimg", None, "<object>", "dog"),
        ("xanylabeling-dota", None, "\n", "small-vehicle"),
        ("yolo-obb-dota8", ["train", "val"], "\n", "13"),
        ("yolo-obb-roboflow", None, "\n", "tennis court"),
    ],
)
def test_read_dataset_reads_exports_of_real_tools(
    real_data_directory, directory, subset, objects, expected_class
):
    root = real_data_directory / "formats" / directory
    dataset = read_dataset(root, subset=subset)
    if objects == "\n":
        objects = sum(
            len(p.read_text().strip().splitlines())
            for p in root.rglob("*.txt")
            if "label" in str(p.relative_to(root))
        )
    elif objects == "<object>":
        objects = sum(path.read_text().count("<object>") for path in root.glob("*.xml"))
    assert (len(dataset.objects), expected_class in dataset.classes) == (objects, True)
    assert dataset.has_file.any()
    assert 10 < np.median(np.sqrt(compute_area(dataset.objects.corners))) < 500
