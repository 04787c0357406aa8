from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import shapely
from layer_helpers import write_layer, write_raster

from spwood_data import read_dataset
from spwood_data.completion.ground_appearance import describe_ground
from spwood_data.completion.suggestions import estimate_size_errors, select_suggestions
from spwood_data.geometry.boxes import compute_corners
from spwood_data.structures.areas import Area
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import AnnotationType, Instances

UNCERTAIN_SCORE = 0.4


def create_boxes(xs, image=0, class_index=0, score=UNCERTAIN_SCORE, y=50, length=20):
    boxes = np.stack(np.broadcast_arrays(np.array(xs, float), y, length, 10, 0), 1)
    return Instances.from_arrays(image, class_index, compute_corners(boxes), score=score)


def create_points(xs, class_index=0, y=500):
    corners = [[(x, y)] * 4 for x in xs]
    return Instances.from_arrays(0, class_index, corners, AnnotationType.POINT)


def create_dataset(*labels):
    """Return three images and two classes, by default with 30 points of each."""
    labels = labels or [
        create_points(range(0, 900, 30), index, 500 + 50 * index) for index in (0, 1)
    ]
    return Dataset.from_instances("abc", ("ship", "car"), Instances.concatenate(labels))


def select(dataset, candidates, count, size_errors=(0, 0), describe=None):
    return select_suggestions(
        dataset,
        Instances.concatenate(candidates),
        count,
        score_thresholds=np.full(2, UNCERTAIN_SCORE / 1.6),
        size_errors=np.array(size_errors),
        describe_ground=describe or (lambda boxes: np.zeros((len(boxes), 1))),
        radius=500,
    )


def test_select_suggestions_orders_by_uncertainty():
    candidates = create_boxes([0, 1000, 2000, 3000], score=[0.9, 0, 0.41, 0.3])
    boxes, reasons = select(create_dataset(), [candidates], 9)
    assert boxes.score.tolist() == [0.41, 0.3, 0.9, 0]
    assert (reasons[0], reasons[-1]) == ("uncertain detection", "unfamiliar ground")


@pytest.mark.parametrize("reason", ["rare class", "poor sizes from points", "unfamiliar ground"])
def test_select_suggestions_prefers_and_names_each_reason(reason):
    few_cars = create_points(range(0, 900, 30)), create_points([0], 1, 550)
    boxes, reasons = select(
        create_dataset(*few_cars) if reason == "rare class" else create_dataset(),
        [create_boxes([0]), create_boxes([0], 1, 1, score=0.37)],
        1,
        size_errors=(0, 0.7 * (reason == "poor sizes from points")),
        describe=lambda boxes: boxes.image_index[:, None] * 3.0 * (reason == "unfamiliar ground"),
    )
    assert (boxes.class_index.tolist(), reasons) == ([1], [reason])


def test_select_suggestions_spreads_over_images_and_classes():
    xs = range(0, 300, 30)
    candidates = [
        create_boxes(xs, image, index, UNCERTAIN_SCORE - 0.01 * (image + index), y=50 + 50 * index)
        for image in range(3)
        for index in range(2)
    ]
    boxes, _ = select(create_dataset(), candidates, 6)
    assert Counter(boxes.image_index.tolist()) == {0: 2, 1: 2, 2: 2}
    assert Counter(boxes.class_index.tolist()) == {0: 3, 1: 3}


def test_select_suggestions_avoids_labels_areas_blocks_and_each_other():
    dataset = replace(
        create_dataset(create_points([109], 1, 54), create_boxes([200], length=100)),
        is_complete=np.array([False, True, False]),
        areas={
            "a": (
                Area("rejected", shapely.box(301, 45, 321, 55)),
                Area("complete", shapely.box(350, 0, 450, 100)),
            )
        },
        excluded_blocks={"a": ((505, 0, 560, 100),)},
    )
    candidates = [
        create_boxes([100, 200, 300, 400, 500, 600]),
        create_boxes([609], class_index=1, score=0.2),
        create_boxes([100], image=1),
    ]
    assert select(dataset, candidates, 9)[0].corners.mean(1).tolist() == [[600, 50]]


def test_select_suggestions_takes_an_object_once_in_overlapping_rasters(tmp_path):
    write_raster(tmp_path / "a.tif")
    write_raster(tmp_path / "b.tif", left=100)
    write_layer(tmp_path / "clicks.gpkg", shapely.points([(10, 10), (20, 90)]), ["ship", "car"])
    candidates = [create_boxes([150]), create_boxes([50, 150], image=1)]
    assert len(select(read_dataset(tmp_path), candidates, 9)[0]) == 2


def test_estimate_size_errors_measures_disagreement_and_misses():
    xs = [100, 200, 300, 400]
    points = [create_points(xs, 0, 50), create_points(xs, 1, 150)]
    detections = [create_boxes(xs), create_boxes(xs[:3], 0, 1, y=150, length=[20, 40, 80])]
    errors = estimate_size_errors(*map(Instances.concatenate, (detections, points)), 3)
    assert errors == pytest.approx([0, (0.5 + 0 + 0.5 + 1) / 4, 0])


def test_describe_ground_separates_water_from_fields():
    pixels = np.random.default_rng(0).integers(0, 20, (100, 400, 3), np.uint8)
    pixels[:, :200] += np.uint8([20, 50, 90])
    pixels[:, 200:] += np.uint8([120, 130, 70])
    water, shore, field = describe_ground(create_boxes([0, 150, 399]), lambda _: pixels, 64)
    assert np.linalg.norm(water - shore) < 0.2 < 2 < np.linalg.norm(water - field)
