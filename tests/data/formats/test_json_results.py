import json
import math

import numpy as np
import pytest
from pycocotools import mask

from spwood_data import SpwoodError, evaluate_files

# The ship is upright, so a wrong angle or a wrong reading of bbox has an IoU below 0.5.
SHIP, PLANE = [10, 10, 20, 10, 20, 50, 10, 50], [60, 60, 80, 60, 80, 70, 60, 70]
DOTA_FILES = {
    "data/labelTxt/0007.txt": f"{' '.join(map(str, SHIP))} ship 0",
    "data/labelTxt/b.txt": f"{' '.join(map(str, PLANE))} plane 0",
}
CLASS_FILE = {"classes.txt": "car\nship\nplane\ntank"}


def create_coco_labels(names):
    """Return labels whose IDs are unrelated to the names and to the order of the classes."""
    images = [{"id": n, "file_name": f"{name}.png"} for n, name in zip((2, 7), names, strict=True)]
    annotations = [
        {"id": 1, "image_id": 2, "category_id": 9, "segmentation": [SHIP]},
        {"id": 2, "image_id": 7, "category_id": 1, "segmentation": [PLANE]},
    ]
    categories = [{"id": 9, "name": "ship"}, {"id": 1, "name": "plane"}]
    return {"images": images, "categories": categories, "annotations": annotations}


COCO_FILES = {
    "data/annotations/instances_train.json": json.dumps(create_coco_labels(["c", "d"])),
    "data/annotations/instances_val.json": json.dumps(create_coco_labels(["0007", "b"])),
}


@pytest.fixture
def evaluate_ship(write_files):
    """Return the AP of the ship for a JSON file of one entry, or of any other content."""

    def evaluate(content, files):
        is_entry = isinstance(content, dict) and "images" not in content
        text = json.dumps([{"score": 0.9} | content] if is_entry else content)
        root = write_files(files | {"results.json": text})
        return evaluate_files(root / "results.json", root / "data").classes["ship"].ap

    return evaluate


def encode_ship_mask():
    pixels = np.zeros((90, 90), np.uint8, order="F")
    pixels[10:50, 10:20] = 1
    return {"size": [90, 90], "counts": mask.encode(pixels)["counts"].decode()}


@pytest.mark.parametrize(
    "shape",
    [
        {"bbox": [10, 10, 10, 40]},
        {"bbox": [0, 0, 90, 90], "segmentation": [SHIP]},
        {"segmentation": encode_ship_mask()},
        {"bbox": [15, 30, 40, 10, 90]},  # detectron2
    ],
)
def test_evaluate_files_reads_coco_results_by_ids_of_validation_file(evaluate_ship, shape):
    assert evaluate_ship({"image_id": 2, "category_id": 9} | shape, COCO_FILES | CLASS_FILE) == 1
    assert evaluate_ship({"image_id": 7, "category_id": 9} | shape, COCO_FILES) == 0


@pytest.mark.parametrize(
    "entry",
    [
        {"image_id": 7, "file_name": "0007.png", "category_id": 2, "poly": SHIP},
        {"image_id": 7, "file_name": "0007.png", "category_id": 2, "bbox": [10, 10, 10, 40]},
        {"image_id": 7, "category_id": 2, "rbox": [15, 30, 40, 10, math.pi / 2]},
        {"image_id": 7, "category_id": 1, "poly": SHIP},  # an old Ultralytics
        {"image_id": "0007", "category_id": 1, "bbox": [15, 30, 40, 10, math.pi / 2]},  # mmrotate
    ],
)
def test_evaluate_files_reads_results_by_class_list_and_stem(evaluate_ship, entry):
    assert evaluate_ship(entry, DOTA_FILES | CLASS_FILE) == 1


def test_evaluate_files_reads_whole_coco_file_and_empty_list(evaluate_ship):
    content = create_coco_labels(["0007", "b"])
    content["annotations"] = [entry | {"score": 1} for entry in content["annotations"]]
    assert evaluate_ship(content, DOTA_FILES) == 1
    assert evaluate_ship([], DOTA_FILES) == 0


@pytest.mark.parametrize(
    ("changes", "files", "expected"),
    [
        ({"image_id": 7}, DOTA_FILES, "category IDs without names"),
        ({"image_id": 2}, DOTA_FILES | CLASS_FILE, "image IDs that are no image names"),
        ({"image_id": 3}, COCO_FILES, "detection 1: its image_id 3 is not in"),
        ({"category_id": 0}, COCO_FILES, "category_id 0, but the classes are numbered"),
        ({"score": None}, COCO_FILES, "detection 1: .*score"),
        ({"bbox": [1, 1, 4, 4, 0.5]}, COCO_FILES, "five numbers is ambiguous"),
        ({"poly": [1, 2]}, COCO_FILES, "'poly' has 2 numbers, not 8"),
        ({"bbox": [1e30, 1, 4, 4]}, COCO_FILES, "out of range"),
    ],
)
def test_evaluate_files_explains_unusable_results(evaluate_ship, changes, files, expected):
    with pytest.raises(SpwoodError, match=expected):
        evaluate_ship({"image_id": 2, "category_id": 1, "bbox": [1, 1, 4, 4]} | changes, files)
