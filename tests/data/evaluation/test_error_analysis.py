import pytest

from spwood_data import evaluate_files
from spwood_data.evaluation.error_analysis import analyze_errors, compute_ap_by_size

from data_helpers import format_square_corners


@pytest.fixture
def evaluation(write_files):
    objects = [(0, 20, "car"), (100, 20, "car"), (200, 50, "car"), (300, 20, "bus")]
    detections = [(0.9, 0, 20), (0.8, 300, 20), (0.7, 500, 50), (0.6, 200, 50), (0.1, 700, 20)]
    labels = "".join(f"{format_square_corners(x, side)} {name}\n" for x, side, name in objects)
    cars = "".join(f"a {score} {format_square_corners(x, side)}\n" for score, x, side in detections)
    directory = write_files({"truth/labelTxt/a.txt": labels, "Task1_car.txt": cars})
    return evaluate_files(directory, directory / "truth")


def test_analyze_errors_counts_confusion_at_best_f1_threshold(evaluation):
    errors = analyze_errors(evaluation)
    assert errors.score_threshold == 0.6
    assert errors.confusion.tolist() == [[0, 1, 0], [0, 2, 1], [0, 1, 0]]  # bus, car, background
    assert errors.false_positives.score.tolist() == [0.8, 0.7]


def test_compute_ap_by_size_ignores_other_sizes(evaluation):
    assert compute_ap_by_size(evaluation) == [
        [None, None],
        [0, pytest.approx(6 / 11)],
        [None, 0.5],
        [None, None],
    ]
