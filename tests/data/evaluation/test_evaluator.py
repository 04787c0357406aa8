import json

import numpy as np
import pytest

from spwood_data import EvaluationProtocol, SpwoodError, evaluate_files
from spwood_data.geometry.boxes import compute_corners, compute_hboxes

from data_helpers import format_box_corners


@pytest.mark.parametrize(
    ("object_count", "detection_count", "metric", "expected"),
    [
        (2, 1, "voc07", 6 / 11),
        (2, 1, "all-point", 1 / 2),
        (2, 1, "coco", 51 / 101),
        (10, 3, "voc07", 3 / 11),
        (3, 0, "voc07", 0),
    ],
)
def test_evaluate_samples_recall_by_metric(
    evaluate_rows, object_count, detection_count, metric, expected
):
    labels = [f"{format_box_corners(100 * k)} ship 0" for k in range(object_count)]
    detections = [f"a 0.9 {format_box_corners(100 * k)}" for k in range(detection_count)]
    assert evaluate_rows(labels, detections, {"metric": metric}).mean_ap == pytest.approx(expected)


@pytest.mark.parametrize("flag", [1, 2])
@pytest.mark.parametrize(("difficult", "expected"), [("ignore", 1), ("count", 6 / 11)])
def test_evaluate_counts_undetected_difficult_object_by_policy(
    evaluate_rows, flag, difficult, expected
):
    labels = [f"{format_box_corners(0)} ship 0", f"{format_box_corners(100)} ship {flag}"]
    assert evaluate_rows(
        labels, [f"a 0.9 {format_box_corners(0)}"], {"difficult": difficult}
    ).mean_ap == pytest.approx(expected)


def test_evaluate_ignores_detections_of_difficult_object(evaluate_rows):
    labels = [f"{format_box_corners(0)} ship 0", f"{format_box_corners(100)} ship 1"]
    detections = [f"a {s} {format_box_corners(x)}" for s, x in ((0.9, 100), (0.8, 100), (0.7, 0))]
    assert evaluate_rows(labels, detections).mean_ap == 1


@pytest.mark.parametrize(
    "detection",
    [format_box_corners(16), format_box_corners(0, width=20)],
    ids=["0.43", "exactly 0.5"],
)
def test_evaluate_requires_iou_strictly_above_threshold(evaluate_rows, detection):
    assert evaluate_rows([f"{format_box_corners(0)} ship"], [f"a 0.9 {detection}"]).mean_ap == 0


def test_evaluate_counts_duplicate_as_false_positive_beside_unmatched_object(evaluate_rows):
    labels = [f"{format_box_corners(0)} ship", f"{format_box_corners(4)} ship"]
    result = evaluate_rows(
        labels,
        [f"a 0.9 {format_box_corners(0)}", f"a 0.8 {format_box_corners(1)}"],
        {"metric": "all-point"},
    )
    assert result.mean_ap == 0.5


def test_evaluate_averages_only_classes_with_ground_truth(evaluate_rows):
    labels = [
        f"{format_box_corners(0)} Ship",
        f"{format_box_corners(100)} car",
        f"{format_box_corners(200)} tennis court",
    ]
    result = evaluate_rows(
        labels, [f"a 0.9 {format_box_corners(0)}"], car="", plane=f"a 0.5 {format_box_corners(0)}"
    )
    aps = {name: value.ap for name, value in result.classes.items()}
    assert aps == {"car": 0, "Ship": 1, "tennis court": 0, "plane": None}
    assert result.mean_ap == pytest.approx(1 / 3)


def test_evaluate_ignores_and_counts_detections_in_unlabeled_images(evaluate_rows):
    result = evaluate_rows(
        [f"{format_box_corners(0)} ship"],
        [
            f"b 0.9 {format_box_corners(0)}",
            f"c 1 {format_box_corners(0)}",
            f"a.png 0.5 {format_box_corners(0)}",
        ],
    )
    assert (result.mean_ap, result.ignored_detection_count) == (1, 2)


def test_evaluate_raises_if_no_detection_is_in_labeled_image(evaluate_rows):
    with pytest.raises(SpwoodError, match="No detection is in a labelled image"):
        evaluate_rows(
            [f"{format_box_corners(0)} ship"], [f"a__1024__0___0 0.9 {format_box_corners(0)}"]
        )


@pytest.mark.parametrize(
    ("column", "protocol"),
    [
        ("ap50_voc07", EvaluationProtocol()),
        ("ap50_all_point", EvaluationProtocol(metric="all-point")),
        ("ap75_voc07", EvaluationProtocol(iou=0.75)),
        ("ap50_voc07_difficult_counted", EvaluationProtocol(difficult="count")),
    ],
)
def test_evaluate_matches_dota_devkit_on_real_detections(real_data_directory, column, protocol):
    directory = real_data_directory / "dota-detections"
    expected = {
        n: row[column] for n, row in json.loads((directory / "expected.json").read_text()).items()
    }
    metrics = evaluate_files(directory / "Task1", directory, protocol).classes
    assert {n: s.ap for n, s in metrics.items() if s.ap is not None} == pytest.approx(
        expected, abs=1e-6
    )


def test_evaluate_reports_ap75_and_ap50_95(evaluate_rows):
    result = evaluate_rows(
        [f"{format_box_corners(0)} ship"], [f"a 0.9 {format_box_corners(0, width=29)}"]
    ).classes["ship"]  # IoU 0.725
    assert (result.ap, result.ap75, result.ap50_95) == (1, 0, 0.5)


def test_evaluate_task_2_includes_last_pixel_of_hbox(write_files):
    directory = write_files(
        {"t/a.txt": "5 0 9 5 5 9 0 5 ship\n", "Task2_ship.txt": "a 1 0 0 9 4.1\n"}
    )
    protocol = EvaluationProtocol(task=2)
    assert evaluate_files(directory, directory / "t", protocol).mean_ap == 1  # 51 of 100 pixels
    write_files({"Task2_ship.txt": "a 1 0 0 9 4\n"})
    assert evaluate_files(directory, directory / "t", protocol).mean_ap == 0


@pytest.mark.parametrize(
    ("name", "value"), [("iou", 50), ("metric", "voc"), ("difficult", "skip"), ("task", 3)]
)
def test_evaluation_protocol_names_invalid_parameter_and_value(name, value):
    with pytest.raises(SpwoodError, match=rf"`{name}` is .*, not '?{value}"):
        EvaluationProtocol(**{name: value})


@pytest.mark.parametrize("task", [1, 2])
def test_evaluate_matches_dota_devkit_on_random_detections(write_files, task):
    devkit = pytest.importorskip(f"dotadevkit.evaluate.task{task}")
    rng = np.random.default_rng(task)
    boxes = rng.uniform([0, 0, 10, 10, 0], [300, 300, 60, 30, 3 * (task == 1)], (150, 5))
    noisy_boxes = np.tile(boxes, (3, 1)) + rng.normal(0, [3, 3, 2, 2, 0.1 * (task == 1)], (450, 5))
    corners, predicted = compute_corners(boxes).round(), compute_corners(noisy_boxes)
    predicted = predicted if task == 1 else compute_hboxes(predicted)
    labels = "".join(f"{' '.join(map(str, c.ravel()))} ship 0\n" for c in corners)
    detections = "".join(f"a {rng.random()} {' '.join(map(str, c.ravel()))}\n" for c in predicted)
    directory = write_files({"t/a.txt": labels, f"Task{task}_ship.txt": detections, "list": "a\n"})
    paths = str(directory / f"Task{task}_{{}}.txt"), str(directory / "t/{}.txt"), directory / "list"
    for metric in ("voc07", "all-point"):
        expected = devkit.voc_eval(*paths, "ship", use_07_metric=metric == "voc07")[2]
        protocol = EvaluationProtocol(metric=metric, task=task)
        assert evaluate_files(directory, directory / "t", protocol).mean_ap == pytest.approx(
            expected
        )
