import json
import math
import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from itertools import product

import cv2
import numpy as np
import pytest
import shapely

from spwood_data import EvaluationProtocol, SpwoodError, evaluate_files
from spwood_data.evaluation.error_analysis import analyze_errors, compute_ap_by_size
from spwood_data.evaluation.evaluator import evaluate
from spwood_data.geometry.boxes import compute_corners, compute_enclosing_boxes
from spwood_data.geometry.probiou import compute_probiou, find_probiou_pairs
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Instances

PROTOCOL_NAMES = ("mmrotate", "ultralytics", "probiou")
MMROTATE, ULTRALYTICS, PROBIOU = map(EvaluationProtocol.from_name, PROTOCOL_NAMES)
SIZES = {"0007": (2000, 1300), "b": (700, 500)}


def generate_scenes(count=120):
    """Return noisy, partly duplicate detections and crowded quadrilaterals of two classes."""
    rng = np.random.default_rng(0)
    image_index = (np.arange(count) % 4 == 0).astype(int)
    boxes = rng.uniform([0, 0, 40, 15, -2], [1, 1, 300, 60, 2], (count, 5))
    boxes[:, :2] *= np.array(list(SIZES.values()))[image_index]
    boxes[2::4] = boxes[1::4] + rng.normal(0, [6, 6, 1, 1, 0.02], (count // 4, 5))
    class_index = np.arange(count) // 4 % 2
    corners = compute_corners(boxes) + rng.normal(0, 1, (count, 4, 2))
    objects = Instances.from_arrays(image_index, class_index, corners, 0, rng.integers(0, 2, count))
    rows = rng.integers(0, count, 3 * count)
    noisy = compute_corners(boxes[rows] + rng.normal(0, [7, 7, 4, 3, 0.05], (len(rows), 5)))
    detected = replace(objects[rows], corners=noisy, score=rng.permutation(len(rows)) / 500 + 0.01)
    truth = Dataset.from_instances(list(SIZES), ["ship", "plane"], objects)
    return replace(truth, objects=detected), replace(truth, stated_sizes=SIZES)


def compute_mmrotate_aps(detections, truth, threshold=0.5):
    """Tile, match and average as mmrotate 1.x does, with shapely, OpenCV and plain loops."""

    def list_starts(side):
        count = max(1, math.ceil((side - 1024) / 824 + 1))
        return [min(824 * index, max(0, side - 1024)) for index in range(count)]

    def select_rectangles(objects, image_index, class_index, window):
        selected = objects[
            (objects.image_index == image_index) & (objects.class_index == class_index)
        ]
        for corners, score in zip(selected.corners, selected.score, strict=True):
            polygon = shapely.Polygon(corners)
            if polygon.intersection(window).area >= 0.7 * polygon.area:
                rectangle = cv2.boxPoints(cv2.minAreaRect(corners.astype(np.float32)))
                yield score, shapely.Polygon(rectangle)

    aps = {}
    for class_index, name in enumerate(truth.classes):
        records, object_count = [], 0
        for image_index, image in enumerate(truth.names):
            for x, y in product(*map(list_starts, truth.stated_sizes[image])):
                key = image_index, class_index, shapely.box(x, y, x + 1024, y + 1024)
                labels = np.array(
                    [box for _, box in select_rectangles(truth.objects, *key)], object
                )
                boxes = sorted(select_rectangles(detections.objects, *key), key=lambda p: -p[0])
                object_count, covered = object_count + len(labels), set()
                for score, box in boxes:
                    shared = shapely.area(shapely.intersection(labels, box))
                    ious = np.r_[shared / (shapely.area(labels) + box.area - shared), 0]
                    is_true = ious.max() >= threshold and ious.argmax() not in covered
                    covered |= {ious.argmax()} if is_true else set()
                    records.append((score, is_true))
        counts = np.cumsum([is_true for _, is_true in sorted(records, key=lambda r: -r[0])])
        precision, recall = counts / np.arange(1, len(counts) + 1), counts / max(1, object_count)
        steps = np.arange(0, 1.001, 0.1)
        aps[name] = np.mean([precision[recall >= step].max(initial=0) for step in steps])
    return aps


def test_evaluate_with_mmrotate_protocol_matches_independent_calculation():
    detections, truth = generate_scenes()
    result = evaluate(detections, truth, MMROTATE)
    assert result.image_count == 3 * 2 + 1
    for key, threshold in (("ap", 0.5), ("ap75", 0.75)):
        actual = {name: getattr(metrics, key) for name, metrics in result.classes.items()}
        assert actual == pytest.approx(compute_mmrotate_aps(detections, truth, threshold), abs=1e-6)
    assert abs(result.mean_ap - evaluate(detections, truth).mean_ap) > 0.005


def test_evaluate_with_mmrotate_protocol_reads_detections_in_tiles():
    def create_dataset(name, hbox):
        corners = shapely.get_coordinates(shapely.box(*hbox))[:4]
        return Dataset.from_instances([name], ["ship"], Instances.from_arrays(0, 0, corners))

    truth = replace(create_dataset("a", (1100, 0, 1120, 10)), stated_sizes={"a": (1200, 50)})
    detections = create_dataset("a__1024__176___0", (924, 0, 934, 10))  # an IoU of exactly 0.5
    assert evaluate(detections, truth, MMROTATE).mean_ap == 1
    tiles = create_dataset("a__1024__176___0", (924, 0, 944, 10))
    assert evaluate(detections, tiles, MMROTATE).mean_ap == 1
    assert evaluate(detections, tiles).mean_ap == 0
    with pytest.raises(SpwoodError, match="not one of the 1024 px tiles"):
        evaluate(replace(detections, names=("a__512__0___0",)), truth, MMROTATE)
    with pytest.raises(SpwoodError, match="no image file to give its size"):
        evaluate(detections, replace(truth, stated_sizes={}), MMROTATE)


# Feeds each image's boxes to the real validator, which also writes its JSON and text files.
VALIDATOR_SCRIPT = """
import json, sys, types, numpy as np, torch
from pathlib import Path
from ultralytics.models.yolo.obb import OBBValidator
from ultralytics.utils.ops import xyxyxyxy2xywhr
root = Path(sys.argv[1])
names, images = json.loads((root / "input.json").read_text())
options = {"save_json": True, "save_txt": True, "save_conf": True, "plots": False}
validator = OBBValidator(save_dir=root / "val", args=options)
dataset = types.SimpleNamespace(im_files=[f"images/{image['name']}.png" for image in images])
validator.dataloader = types.SimpleNamespace(dataset=dataset)
validator.data, validator.device, validator.training = {}, torch.device("cpu"), True
validator.init_metrics(types.SimpleNamespace(names=dict(enumerate(names))))
for image, path in zip(images, dataset.im_files):
    (width, height), labels, boxes = image["size"], image["labels"], image["detections"]
    labels, boxes = torch.tensor(labels).view(-1, 10), torch.tensor(boxes).view(-1, 10)
    boxes = boxes[boxes[:, 1].argsort(descending=True, stable=True)]
    batch = {
        "batch_idx": torch.zeros(len(labels)), "cls": labels[:, :1], "im_file": [path],
        "bboxes": xyxyxyxy2xywhr(labels[:, 2:]) / torch.tensor([width, height, width, height, 1]),
        "img": torch.empty(1, 0, height, width), "ori_shape": [(height, width)],
        "ratio_pad": [((1, 1), (0, 0))],
    }
    predictions = {"cls": boxes[:, 0], "conf": boxes[:, 1], "bboxes": xyxyxyxy2xywhr(boxes[:, 2:])}
    validator.update_metrics([predictions], batch)
validator.get_stats()
(root / "val/predictions.json").write_text(json.dumps(validator.jdict))
metrics = validator.metrics.box
print(json.dumps({names[c]: ap.tolist() for c, ap in zip(metrics.ap_class_index, metrics.all_ap)}))
"""


def run_ultralytics_validator(directory, detections, truth):
    """Return each class's APs at the ten thresholds. It writes to `directory / "val"`."""

    def list_rows(objects, index):
        columns = objects.class_index, objects.score, objects.corners.reshape(-1, 8)
        return np.column_stack(columns)[objects.image_index == index].tolist()

    images = [
        {"name": name, "size": truth.stated_sizes[name], "labels": list_rows(truth.objects, index)}
        | {"detections": list_rows(detections.objects, index)}
        for index, name in enumerate(truth.names)
    ]
    (directory / "input.json").write_text(json.dumps([truth.classes, images]))
    settings = {
        "YOLO_CONFIG_DIR": str(directory),
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
    }
    # In its own process, because importing it patches Pillow and OpenCV.
    command = [sys.executable, "-c", VALIDATOR_SCRIPT, directory]
    stdout = subprocess.check_output(command, env=os.environ | settings, text=True, cwd=directory)
    return json.loads(stdout.splitlines()[-1])


def write_dota_dataset(directory, truth):
    for name in ("images", "labelTxt"):
        (directory / name).mkdir(parents=True)
    for name, rows in zip(truth.names, truth.group_rows_by_image(), strict=True):
        pixels = np.zeros(truth.stated_sizes[name][::-1], np.uint8)
        cv2.imwrite(str(directory / f"images/{name}.png"), pixels)
        objects = truth.objects[rows]
        columns = objects.corners.reshape(-1, 8).tolist(), objects.class_index, objects.difficult
        lines = [
            f"{' '.join(map(str, corners))} {truth.classes[index]} {difficult}\n"
            for corners, index, difficult in zip(*columns, strict=True)
        ]
        (directory / f"labelTxt/{name}.txt").write_text("".join(lines))


@pytest.mark.skipif(not find_spec("ultralytics"), reason="needs ultralytics")
def test_evaluate_files_with_ultralytics_protocol_matches_its_validator(tmp_path):
    detections, truth = generate_scenes()
    expected = run_ultralytics_validator(tmp_path, detections, truth)
    write_dota_dataset(tmp_path / "data", truth)
    (tmp_path / "val/classes.txt").write_text("\n".join(truth.classes))
    for name in ("val", "val/predictions.json", "val/labels"):
        result = evaluate_files(tmp_path / name, tmp_path / "data", ULTRALYTICS)
        for class_name, aps in expected.items():
            metrics = result.classes[class_name]
            actual = metrics.ap, metrics.ap75, metrics.ap50_95
            assert actual == pytest.approx((aps[0], aps[5], np.mean(aps)), abs=1e-4)
            assert 0.05 < metrics.ap50_95 < metrics.ap < 0.95


def test_evaluate_with_probiou_protocol_matches_older_ultralytics_validator():
    # From `run_ultralytics_validator` with version 8.4.190.
    expected = {"ship": (0.67632, 0.47122, 0.39579), "plane": (0.75739, 0.45784, 0.43189)}
    result = evaluate(*generate_scenes(), PROBIOU)
    for class_name, aps in expected.items():
        metrics = result.classes[class_name]
        assert (metrics.ap, metrics.ap75, metrics.ap50_95) == pytest.approx(aps, abs=1e-4)


@pytest.mark.parametrize("threshold", [0.01, 0.2, 0.5])
def test_find_probiou_pairs_matches_comparison_of_all_pairs(threshold):
    first, second = (compute_enclosing_boxes(side.objects.corners) for side in generate_scenes())
    pairs = np.indices((len(first), len(second))).reshape(2, -1)
    expected = pairs[:, compute_probiou(first[pairs[0]], second[pairs[1]]) >= threshold]
    groups = np.zeros(len(first), int)
    actual, _ = find_probiou_pairs(first, groups, second, groups[: len(second)], threshold)
    assert sorted(actual.T.tolist()) == expected.T.tolist()


@pytest.mark.parametrize("protocol", [MMROTATE, ULTRALYTICS, PROBIOU])
def test_evaluate_names_protocol_and_supports_error_analysis(protocol):
    detections, truth = generate_scenes()
    result = evaluate(detections, truth, protocol)
    assert result.to_json()["protocol"]["name"] == protocol.name
    assert str(result.protocol).startswith(f"{protocol.name} protocol")
    assert analyze_errors(result).confusion[:-1].sum() == len(result.matches.ground_truth.objects)
    assert compute_ap_by_size(result)[2][0] > 0
    assert (
        evaluate(replace(detections, objects=detections.objects[:0]), truth, protocol).mean_ap == 0
    )


@pytest.mark.parametrize("name", PROTOCOL_NAMES)
@pytest.mark.parametrize(
    ("key", "value"), [("metric", "all-point"), ("difficult", "ignore"), ("task", 2)]
)
def test_from_name_refuses_option_that_contradicts_protocol(name, key, value):
    with pytest.raises(SpwoodError, match=f"`{key}` is .* in the {name} protocol, not {value}"):
        EvaluationProtocol.from_name(name, **{key: value})
