"""COCO's dialects, SODA-A and Label Studio."""

import copy
import json
import math
import re

import numpy as np
import pytest

from spwood_data import AnnotationType, SpwoodError, read_dataset
from spwood_data.formats.builder import DatasetBuilder
from spwood_data.formats.registry import COCO, LABEL_STUDIO, SODA
from spwood_data.images.codecs import encode_image
from spwood_data.structures.instances import Origin

BOAT = [20, 10, 60, 40, 54, 48, 14, 18]
DEGREES = math.degrees(math.atan2(3, 4))
MASK = {"size": [4, 4], "counts": [5, 2, 2, 2, 5]}
SIZE = {"original_width": 200, "original_height": 50}
RECTANGLE = {"x": 10, "y": 20, "width": 25, "height": 20, "rotation": DEGREES}


def build_coco(*annotations, categories=({"id": 1, "name": "boat"},)):
    return {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": list(categories),
        "annotations": [{"image_id": 1, "category_id": 1, **entry} for entry in annotations],
    }


def build_soda():
    return {
        "images": {"file_name": "a.jpg", "width": 96, "height": 64, "id": 1},
        "annotations": [{"poly": BOAT, "category_id": 0}, {"poly": BOAT, "category_id": 9}],
        "categories": [{"id": 0, "name": "ship"}, {"id": 9, "name": "ignore"}],
    }


def build_task(*values, image="a.png", **annotation):
    results = [{"id": str(n), **SIZE, "value": value} for n, value in enumerate(values)]
    return {"data": {"image": image}, "annotations": [{"result": results, **annotation}]}


@pytest.fixture
def read_json_labels(write_files):
    return lambda content: read_dataset(write_files({"a.json": json.dumps(content)}))


@pytest.fixture
def parse_document(write_files):
    """Run one reader on one document, and return its builder."""

    def run_reader(label_format, content):
        builder = DatasetBuilder({})
        label_format.read({"a": write_files({"a.json": json.dumps(content)}) / "a.json"}, builder)
        return builder

    return run_reader


@pytest.mark.parametrize(
    "annotation",
    [
        {"segmentation": [BOAT, [90, 5]]},
        {"segmentation": [[90, 5, 91, 6], BOAT, [90, 5, 90, 5, 90, 5]]},
        {"segmentation": BOAT, "bbox": [12, 24, 50, 10, 0.64]},
        {"bbox": [37, 29, 50, 10, -DEGREES]},
        {"bbox": [12, 24, 50, 10], "attributes": {"rotation": str(DEGREES)}, "category_id": "1"},
    ],
)
def test_read_coco_gives_the_same_box_in_every_dialect(read_json_labels, annotation):
    corners = read_json_labels(build_coco(annotation)).objects.corners
    assert corners.ravel() == pytest.approx(np.array(BOAT))


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        ({"bbox": [12, 24, 50, 10, 0.64]}, "ambiguous.*degrees.*radians"),
        ({"bbox": [12, 24, 50, 10, 0]}, "ambiguous"),
        ({"bbox": [12, 24, 50, 10], "theta": 0.64}, "field 'theta'"),
        ({"bbox": [12, 24, 50, 10], "attributes": {"angle": 30}}, "field 'angle'"),
        ({"bbox": [12, 24, 50, 10], "bbox_mode": 3}, "bbox_mode 3"),
        ({"segmentation": [BOAT[:7]]}, "7 numbers"),
        ({"segmentation": MASK | {"counts": [5, 200]}}, "do not fit"),
        ({"keypoints": [0, 0, 0]}, "not labelled"),
    ],
)
def test_read_coco_names_the_cause_of_a_bad_annotation(read_json_labels, annotation, message):
    with pytest.raises(SpwoodError, match=rf"a\.json, annotation 1: .*{message}"):
        read_json_labels(build_coco(annotation))


def test_read_coco_follows_bbox_mode(read_json_labels):
    boxes = (
        {"bbox": [37, 29, 50, 10, 0], "bbox_mode": 4},
        {"bbox": [12, 24, 62, 34], "bbox_mode": 0},
    )
    corners = read_json_labels(build_coco(*boxes)).objects.corners
    assert corners.reshape(2, 8).tolist() == [[12, 24, 62, 24, 62, 34, 12, 34]] * 2


@pytest.mark.parametrize(
    ("other_angle", "expected"), [(30, AnnotationType.RBOX), (0.0, AnnotationType.HBOX)]
)
def test_read_coco_types_cvat_rotation_zero_by_the_export(read_json_labels, other_angle, expected):
    attributes = {}, {"rotation": 0.0}, {"rotation": other_angle}
    content = build_coco(*({"bbox": [1, 2, 3, 4], "attributes": values} for values in attributes))
    assert read_json_labels(content).objects.annotation_type.tolist() == [expected] * 3


@pytest.mark.parametrize(("extra", "expected"), [({"attributes": {"occluded": False}}, 0), ({}, 1)])
def test_read_coco_ignores_iscrowd_only_for_cvat_masks(read_json_labels, extra, expected):
    dataset = read_json_labels(build_coco({"segmentation": MASK, "iscrowd": 1, **extra}))
    assert dataset.objects.difficult.tolist() == [expected]


@pytest.mark.parametrize(
    ("root_count", "expected"), [(0, ("boat", "car")), (1, ("x", "boat", "car"))]
)
def test_read_coco_drops_only_an_unused_parent_category(read_json_labels, root_count, expected):
    categories = [{"id": 0, "name": "x", "supercategory": "none"}]
    categories += [{"id": n, "name": c, "supercategory": "x"} for n, c in ((1, "boat"), (2, "car"))]
    annotations = [{"bbox": [1, 2, 3, 4], "category_id": n} for n in [1, *[0] * root_count]]
    assert read_json_labels(build_coco(*annotations, categories=categories)).classes == expected


def test_read_coco_accepts_numeric_class_names(read_json_labels):
    content = build_coco({"bbox": [1, 2, 3, 4]}, categories=[{"id": 1, "name": 0}])
    assert read_json_labels(content).count_classes() == {"0": 1}


def test_read_coco_marks_scored_annotations_as_model_labeled(read_json_labels):
    content = build_coco(*({"bbox": [1, 2, 3, 4], "score": score} for score in (0.5, 1, None)))
    objects = read_json_labels(content).objects
    assert objects.score.tolist() == [0.5, 1, 1]
    assert objects.origin.tolist() == [Origin.MODEL_LABELED, Origin.GIVEN, Origin.GIVEN]


def test_read_soda_skips_ignore_regions(parse_document):
    result = parse_document(SODA, build_soda()).build(["a"])
    assert result.require_valid().count_classes() == {"ship": 1}
    assert result.dataset.objects.corners.ravel().tolist() == BOAT
    assert ["'ignore'" in issue.message for issue in result.issues] == [True]


def test_read_label_studio_converts_each_region_to_pixels(read_json_labels):
    task = build_task(
        RECTANGLE | {"rectanglelabels": ["boat"]},
        RECTANGLE | {"rotation": 0, "rectanglelabels": ["boat"]},
        {"points": (np.reshape(BOAT, (4, 2)) / [2, 0.5]).tolist(), "polygonlabels": ["boat"]},
        {"x": 18.5, "y": 58, "radiusX": 12.5, "radiusY": 10, "rotation": DEGREES}
        | {"ellipselabels": ["boat"]},
        {"x": 10, "y": 20, "width": 0.4, "keypointlabels": ["buoy"]},
        {"choices": ["cloudy"]},
    )
    dataset = read_json_labels([task])
    expected = [BOAT, [20, 10, 70, 10, 70, 20, 20, 20], BOAT, BOAT, [20, 10] * 4]
    assert dataset.objects.corners.reshape(-1, 8) == pytest.approx(np.array(expected))
    assert dataset.objects.annotation_type.tolist() == [AnnotationType.RBOX] * 4 + [
        AnnotationType.POINT
    ]
    assert dataset.count_classes() == {"boat": 4, "buoy": 1}


def test_read_label_studio_merges_a_rectangle_with_its_labels(read_json_labels):
    task = build_task(RECTANGLE, RECTANGLE | {"labels": ["boat"]}, RECTANGLE | {"choices": ["red"]})
    for result in task["annotations"][0]["result"]:
        result["id"] = "shared"
    assert read_json_labels([task]).count_classes() == {"boat": 1}


def test_read_label_studio_reads_json_min(read_json_labels):
    region = RECTANGLE | SIZE | {"rectanglelabels": ["boat"]}
    rows = [
        {"id": 1, "photo": "/data/local-files/?d=x/a%20b.png", "annotation_id": 1, "box": [region]},
        {"id": 2, "photo": "https://example.com/c.png?token=1", "annotation_id": 2},
        {"id": 3, "photo": "d.png"},
    ]
    dataset = read_json_labels(rows)
    assert dataset.names == ("a b", "c")
    assert dataset.objects.corners.ravel() == pytest.approx(np.array(BOAT))


def test_read_label_studio_takes_only_submitted_annotations(parse_document):
    region = RECTANGLE | {"rectanglelabels": ["boat"]}
    predicted = build_task(region, image="c.png")
    predicted["predictions"] = predicted.pop("annotations")
    tasks = [build_task(region), build_task(region, image="b.png", was_cancelled=True), predicted]
    builder = parse_document(LABEL_STUDIO, tasks)
    assert len(builder.label_files) == 1
    assert [(p.location, p.is_error) for p in builder.issues] == [("task 3", False)]


def test_read_label_studio_needs_one_ground_truth_among_annotations(read_json_labels):
    task = build_task(RECTANGLE | {"rectanglelabels": ["boat"]})
    task["annotations"] += build_task(RECTANGLE | {"rectanglelabels": ["car"]})["annotations"]
    with pytest.raises(SpwoodError, match="task 1: the image has 2 annotations"):
        read_json_labels([task])
    task["annotations"][1]["ground_truth"] = True
    assert read_json_labels([task]).classes == ("car",)


def test_read_label_studio_refuses_a_brush_mask(read_json_labels):
    with pytest.raises(SpwoodError, match="brush mask is not supported"):
        read_json_labels([build_task({"rle": [0, 1], "brushlabels": ["boat"]})])


def iterate_mutations(value):
    """Yield copies of a JSON value in which one node is missing or has another type."""
    yield from (None, "x", 3, [], [None], {"x": []})
    if isinstance(value, dict | list):
        for key in list(value)[:8] if isinstance(value, dict) else range(min(len(value), 4)):
            shortened = copy.copy(value)
            del shortened[key]
            yield shortened
            for mutation in iterate_mutations(value[key]):
                changed = copy.copy(value)
                changed[key] = mutation
                yield changed


@pytest.mark.parametrize(
    ("label_format", "content"),
    [
        (
            COCO,
            build_coco(
                {"bbox": [1, 2, 3, 4], "attributes": {"rotation": 5}, "score": 0.5},
                {"segmentation": [BOAT, BOAT]},
                {"segmentation": MASK},
                {"keypoints": [1, 2, 2]},
            ),
        ),
        (SODA, build_soda()),
        (
            LABEL_STUDIO,
            [
                build_task(
                    RECTANGLE | {"rectanglelabels": ["boat"]},
                    {"points": [[1, 2], [3, 4], [1, 9]], "polygonlabels": ["boat"]},
                )
            ],
        ),
    ],
    ids=["coco", "soda", "label-studio"],
)
def test_json_readers_never_report_python_error_text(parse_document, label_format, content):
    python_text = re.compile(r"NoneType|indices|' object |unpack|convert|wrong type|argument")
    messages = {
        issue.message
        for mutation in iterate_mutations(content)
        for issue in parse_document(label_format, mutation).issues
    }
    assert len(messages) > 20
    assert list(filter(python_text.search, messages)) == []


@pytest.mark.parametrize("label_format", [COCO, LABEL_STUDIO], ids=lambda value: value.name)
def test_read_dataset_pairs_equal_base_names_by_directory(write_files, label_format):
    references = {"day1\\a.png": 1, "day2/a.png": 2}
    if label_format is COCO:
        image_ids = [n for n in references.values() for _ in range(n)]
        content = build_coco(*({"bbox": [1, 2, 3, 4], "image_id": n} for n in image_ids))
        content["images"] = [{"id": n, "file_name": name} for name, n in references.items()]
    else:
        region = RECTANGLE | {"rectanglelabels": ["boat"]}
        content = [
            build_task(*[region] * n, image=f"/data/local-files/?d={name}")
            for name, n in references.items()
        ]
    image = encode_image(np.zeros((50, 200, 3), np.uint8), ".png")
    files = {"day1/a.png": image, "day2/a.png": image, "labels.json": json.dumps(content)}
    dataset = read_dataset(write_files(files))
    assert [dataset.paths[i].parent.name for i in dataset.objects.image_index] == [
        "day1",
        "day2",
        "day2",
    ]
