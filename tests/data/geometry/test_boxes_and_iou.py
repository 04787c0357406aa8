import math

import numpy as np
import pytest
import shapely
import torch

from spwood_data.geometry.boxes import compute_corners, compute_enclosing_boxes
from spwood_data.geometry.iou import compute_intersection_area, compute_iou
from spwood_data.geometry.nms import apply_rotated_nms
from spwood_data.geometry.spatial_index import find_overlapping_pairs

LARGE_BOX = (0, 0, 180.6422271729, 136.3633728027, 0.9559648633)
CROSSING_BOXES = (0, 0, 100, 10, math.pi / 4), (0, 0, 100, 10, -math.pi / 4)


def create_random_boxes(rng, count, spread=20):
    low, high = [-spread, -spread, 1, 1, -4], [spread, spread, 60, 60, 4]
    return rng.uniform(low, high, (count, 5))


def compute_shapely_iou(first, second):
    a, b = shapely.polygons(first), shapely.polygons(second)
    intersection = shapely.area(shapely.intersection(a, b))
    return intersection / (shapely.area(a) + shapely.area(b) - intersection)


@pytest.mark.parametrize("xp", [np, torch])
@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (LARGE_BOX, LARGE_BOX, 1),
        ((5, 7, 30, 12, 0.3), (5, 7, 12, 30, 0.3 + math.pi / 2), 1),
        (
            (135.07, 406.72, 7.9445e-7, 1971.1, 1.7708),
            (151.008, 436.2173, 302.0159, 313.7347, 3.1184),
            0,
        ),
        ((46.83, 44.03, 3.9, 1.63, 0), (46.83, 44.03, 1.63, 3.9, 1.45), 0.854834),
        ((1e6, 1e6, 4, 2, 0), (1e6 + 1, 1e6, 4, 2, 0), 0.6),
        (*CROSSING_BOXES, 0.052632),
        ((0, 0, 40, 10, 0), (16, 0, 40, 10, 0), 0.428571),
        ((0, 0, 0, 0, 0), (0, 0, 0, 0, 0), 0),
        ((0, 0, 10, 0, 1), (0, 0, 10, 10, 0), 0),
        ((0, 0, 10, 10, 0), (10, 0, 10, 10, 0), 0),
    ],
)
def test_compute_iou_matches_known_values(first, second, expected, xp):
    a, b = (compute_corners(xp.asarray([box], dtype=xp.float64), xp) for box in (first, second))
    assert float(compute_iou(a, b, xp)[0]) == pytest.approx(expected, abs=1e-6)


def test_compute_corners_rotates_clockwise_on_screen():
    corners = compute_corners(np.array([0, 0, 2 * math.sqrt(2), 0, math.pi / 4]))
    assert corners[1] == pytest.approx([1, 1])


@pytest.mark.parametrize("snap", [False, True])
def test_compute_iou_matches_shapely_for_rectangles(snap):
    rng = np.random.default_rng(0)
    boxes = create_random_boxes(rng, 6000)
    if snap:  # coincident and axis-aligned edges
        boxes = np.round(boxes / 8) * [8, 8, 8, 8, 0] + [0, 0, 8, 8, 0]
    a, b = np.split(compute_corners(boxes), 2)
    assert compute_iou(a, b) == pytest.approx(compute_shapely_iou(a, b), abs=1e-10)


def test_compute_iou_matches_shapely_for_concave_shapes_in_any_corner_order():
    corners = np.random.default_rng(1).uniform(0, 50, (8000, 4, 2))
    corners = corners[shapely.is_valid(shapely.polygons(corners))][:3000]
    a, b = np.split(corners, 2)
    assert compute_iou(a, np.roll(b[:, ::-1], 1, 1)) == pytest.approx(
        compute_shapely_iou(a, b), abs=1e-10
    )


def test_compute_iou_is_accurate_in_float32_for_nearly_identical_boxes():
    rng = np.random.default_rng(2)
    boxes = create_random_boxes(rng, 20_000, spread=500) + np.array([0, 0, 5, 5, 0])
    a, b = (
        compute_corners(x).astype("f4") for x in (boxes, boxes + rng.normal(0, 1e-3, boxes.shape))
    )
    assert compute_iou(torch.tensor(a), torch.tensor(b), torch).numpy() == pytest.approx(
        compute_iou(a.astype("f8"), b.astype("f8")), abs=1e-4
    )


@pytest.mark.parametrize("angle", [0, math.pi / 2, 0.7])
def test_compute_intersection_area_passes_gradcheck_at_vertical_edges(angle):
    box = torch.tensor([[1.0, 2, 20, 9, angle]], dtype=torch.float64, requires_grad=True)
    other = compute_corners(torch.tensor([[4.0, 4, 18, 10, 0]], dtype=torch.float64), torch)
    assert torch.autograd.gradcheck(
        lambda b: compute_intersection_area(compute_corners(b, torch), other, torch), box, atol=1e-3
    )


def test_compute_enclosing_boxes_matches_shapely_minimum_rectangle():
    corners = np.random.default_rng(3).uniform(0, 50, (500, 4, 2))
    boxes = compute_enclosing_boxes(corners)
    expected_areas = shapely.area(shapely.oriented_envelope(shapely.multipoints(corners)))
    assert boxes[:, 2] * boxes[:, 3] == pytest.approx(expected_areas)
    buffered = shapely.buffer(shapely.polygons(compute_corners(boxes)), 1e-6)
    assert shapely.contains(buffered, shapely.multipoints(corners)).all()
    assert (boxes[:, 2] >= boxes[:, 3]).all()


@pytest.mark.parametrize("max_sweep_pairs", [0, 1000], ids=["tree", "sweep"])
def test_find_overlapping_pairs_matches_brute_force(monkeypatch, max_sweep_pairs):
    monkeypatch.setattr("spwood_data.geometry.spatial_index._MAX_SWEEP_PAIRS", max_sweep_pairs)
    rng = np.random.default_rng(4)
    a, b = (compute_corners(create_random_boxes(rng, 150, spread=80)) for _ in range(2))
    a[:3], b[:3] = 8 * a[:3], 8 * b[:3]  # these span many others
    group_a, group_b = rng.choice([0, 1, 256, 70_000], (2, 150))
    i, j = np.indices((150, 150)).reshape(2, -1)
    is_expected = (compute_shapely_iou(a[i], b[j]) > 0.1) & (group_a[i] == group_b[j])
    pairs, _ = find_overlapping_pairs(a, group_a, b, group_b, 0.1)
    assert sorted(map(tuple, pairs.T)) == list(zip(i[is_expected], j[is_expected], strict=True))


@pytest.mark.parametrize("seed", range(3))
def test_apply_rotated_nms_matches_greedy_reference(seed):
    rng = np.random.default_rng(seed)
    corners, scores = compute_corners(create_random_boxes(rng, 200, spread=100)), rng.random(200)
    groups, kept = rng.integers(2, size=200), []
    for box in np.argsort(-scores):
        same_group = [other for other in kept if groups[other] == groups[box]]
        if not same_group or compute_shapely_iou(corners[same_group], corners[box]).max() <= 0.1:
            kept.append(box)
    assert apply_rotated_nms(corners, scores, groups, 0.1).tolist() == kept


def test_apply_rotated_nms_keeps_crossing_boxes():
    kept = apply_rotated_nms(
        compute_corners(np.array(CROSSING_BOXES)), np.array([0.5, 0.9]), np.zeros(2, int), 0.1
    )
    assert kept.tolist() == [1, 0]
