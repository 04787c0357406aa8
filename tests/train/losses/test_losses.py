"""Each loss against an independent reference value, and the box that minimizing it gives."""

import math
from dataclasses import replace

import numpy as np
import pytest
import shapely
import torch
from scipy.linalg import sqrtm
from scipy.spatial import KDTree
from torch import tensor
from torchvision.ops import sigmoid_focal_loss

from spwood_data import AnnotationType
from spwood_data.geometry.boxes import compute_corners
from spwood_train.config.loader import apply_overrides, load_preset
from spwood_train.config.schema import Config, TeacherConfig
from spwood_train.data.batch import Targets
from spwood_train.losses.boxes import angle_loss, axis_loss, compute_hboxes_in_frame, iou_loss
from spwood_train.losses.classification import sparse_focal_loss
from spwood_train.losses.gaussians import (
    compute_bhattacharyya_coefficient,
    overlap_loss,
    wasserstein_loss,
    watershed_loss,
)
from spwood_train.losses.knn import find_nearest_neighbors
from spwood_train.losses.reduction import compute_trimmed_mean
from spwood_train.losses.supervised import compute_supervised_losses
from spwood_train.losses.target_assignment import assign_targets
from spwood_train.losses.unsupervised import compute_unsupervised_losses
from spwood_train.modeling.box_coder import (
    DensePredictions,
    build_location_grid,
    decode_axis_angles,
)

BOX_A, BOX_B = (3.0, -2, 30, 12, 0.4), (8.0, 3, 22, 16, -0.9)
PAPER = Config()
SMALL = load_preset("small")
PAPER_WITH_REGIONS = apply_overrides(PAPER, {"loss": {"point_size": "region"}})


def compute_covariance(box):
    cos, sin = math.cos(box[4]), math.sin(box[4])
    rotation = np.array([[cos, -sin], [sin, cos]])
    return rotation @ np.diag([box[2] / 2, box[3] / 2]) ** 2 @ rotation.T


def build_targets(
    *objects, rotations=(0, 0), flip_signs=(1, 1), scales=(1, 1), is_round=False, score=1
):
    """Build two views with the same (box, annotation type) objects, all of class 0."""
    boxes = tensor([[box for box, _ in objects]] * 2, dtype=torch.float32)
    zero = torch.zeros(boxes.shape[:2], dtype=torch.long)
    return Targets(
        boxes,
        zero == 0,
        zero,
        zero + tensor([annotation_type for _, annotation_type in objects]),
        (zero == 0) & is_round,
        compute_corners(boxes, torch) - boxes[..., None, :2],
        zero,
        *(zero + tensor(values).float()[:, None] for values in (rotations, flip_signs, scales)),
        zero + float(score),
    )


def build_predictions(boxes, config=PAPER, size=256, logit=0.0):
    """Build two views, each with its one box predicted at every location."""
    strides = tuple(config.model.strides)
    grid = build_location_grid(
        strides, tuple((size // s,) * 2 for s in strides), torch.device("cpu")
    )
    boxes = (
        torch.as_tensor(boxes, dtype=torch.float32).expand(2, 5)[:, None].expand(2, len(grid.xy), 5)
    )
    axes = torch.stack([(2 * boxes[..., 4]).cos(), (2 * boxes[..., 4]).sin()], -1)
    logits = torch.full((2, len(grid.xy), 2), logit)
    return DensePredictions(grid, logits, torch.zeros(2, len(grid.xy)), boxes, axes)


def compute_terms(predictions, targets, config=PAPER, is_incomplete=False):
    grid_shape = predictions.grid.shapes[0]
    assignment = assign_targets(predictions, targets, config)
    return compute_supervised_losses(
        predictions, targets, torch.full((2, *grid_shape), is_incomplete), assignment, config
    )


def minimize_loss(start, loss, steps=150, learning_rates=(0.3, 0.3, 0.3, 0.3, 0.01)):
    """Return the result of Adam from `start`, with a decaying learning rate per component."""
    start, change = tensor(start), torch.zeros(np.shape(start), requires_grad=True)
    optimizer = torch.optim.Adam([change], 1)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 1 - step / steps
        optimizer.zero_grad()
        loss(start + change * tensor(learning_rates)).sum().backward()
        optimizer.step()
    return (start + change * tensor(learning_rates)).detach().numpy()


def test_sparse_focal_loss_weights_confident_negatives_under_mask_by_omega():
    scores = tensor([0.1, 0.6, 0.6, 0.6])
    targets, is_incomplete = tensor([False, False, False, True]), tensor([True, True, False, True])
    focal_losses = sigmoid_focal_loss(scores.logit(), targets.float())
    actual = sparse_focal_loss(
        scores.logit(), targets, is_incomplete, score_threshold=0.3, omega=0.2
    )
    assert actual == pytest.approx(focal_losses * tensor([1, 0.2, 1, 1]))
    assert actual[1] == pytest.approx(-0.75 * 0.36 * math.log(0.4) * 0.2)


@pytest.mark.parametrize("score", [1, 0.7])
def test_quality_loss_scales_target_by_pseudo_label_score(score):
    box = [100, 100, 40, 20, 0.3]
    predictions = build_predictions(box, SMALL)
    predictions = replace(predictions, initial_boxes=predictions.boxes)
    targets = build_targets((box, AnnotationType.RBOX), score=score)
    positive = assign_targets(predictions, targets, SMALL).is_positive
    loss = compute_terms(replace(predictions, quality=positive * 2.0), targets, SMALL)["quality"]
    probability = 1 / (1 + math.exp(-2))
    expected = -score * math.log(probability) - (1 - score) * math.log(1 - probability)
    assert loss == pytest.approx(expected, abs=1e-3)


def test_class_and_centerness_losses_match_closed_form():
    # Nine locations, 8 px apart, surround the center of a 40 px square.
    targets, predictions = (
        build_targets(((100, 100, 40, 40, 0), AnnotationType.RBOX)),
        build_predictions(BOX_A),
    )
    predictions.quality.fill_(1)
    positive_loss, negative_loss, negative_count = (
        0.25 * 0.25 * math.log(2),
        0.75 * 0.25 * math.log(2),
        1364 - 9,
    )
    actual = compute_terms(predictions, targets)
    assert actual["class"] == pytest.approx(
        (9 * positive_loss + (9 + 2 * negative_count) * negative_loss) / 9
    )
    masked_loss = compute_terms(predictions, targets, is_incomplete=True)["class"]
    assert masked_loss == pytest.approx(
        (9 * positive_loss + (9 + 0.2 * 2 * negative_count) * negative_loss) / 9
    )
    target = (1 + 4 * math.sqrt(12 / 28) + 4 * 12 / 28) / 9
    assert actual["centerness"] == pytest.approx(math.log(1 + math.e) - target)


def test_class_and_centerness_losses_raise_only_object_scores():
    targets, predictions = (
        build_targets(((100, 100, 40, 40, 0), AnnotationType.RBOX)),
        build_predictions(BOX_A),
    )
    for scores in (predictions.logits, predictions.quality):
        scores.requires_grad_()
    sum(compute_terms(predictions, targets).values()).backward()
    center, corner = 12 * 32 + 12, 11 * 32 + 11
    increasing = (predictions.logits.grad[0] < 0).nonzero()
    assert (len(increasing), set(increasing[:, 1].tolist())) == (9, {0})
    assert predictions.quality.grad[0, center] < 0 < predictions.quality.grad[0, corner]


def test_refiner_losses_regress_iou_and_attract_disjoint_initial_box():
    config, target = SMALL, (100, 100, 40, 10, 0)
    targets = build_targets((target, AnnotationType.RBOX))

    def compute_losses(initial_box):
        predictions = build_predictions([116, 100, 40, 10, 0], config)
        predictions.quality.fill_(1)
        return compute_terms(
            replace(predictions, initial_boxes=build_predictions(initial_box, config).boxes),
            targets,
            config,
        )

    assert compute_losses(target)["quality"] == pytest.approx(
        math.log(1 + math.e) - 3 / 7, abs=1e-4
    )
    disjoint_box = [100.0, 113, 30, 10, 0]
    assert minimize_loss(disjoint_box, lambda b: compute_losses(b)["draft"]) == pytest.approx(
        target, abs=0.3
    )


def test_assign_targets_prefers_higher_centerness_for_adjacent_boxes():
    config = SMALL
    targets = build_targets(
        ((100, 100, 60, 7, 0), AnnotationType.RBOX), ((100, 105, 40, 3, 0), AnnotationType.RBOX)
    )
    predictions = build_predictions(BOX_A, config)
    assignment = assign_targets(predictions, targets, config)
    on_center_line = assignment.is_positive[0] & (predictions.grid.xy[:, 1] == 100)
    assert assignment.slot_index[0, on_center_line].tolist() == [0, 0, 0]


def test_iou_loss_matches_negative_log_of_shapely_iou():
    a, b = shapely.polygons(compute_corners(np.array([BOX_A, BOX_B])))
    expected = -math.log((a & b).area / (a | b).area)
    assert iou_loss(tensor(BOX_A), tensor(BOX_B)) == pytest.approx(expected, abs=1e-4)


def test_box_loss_converges_to_rbox_label():
    target = (100, 100, 40, 14, 0.5)
    targets = build_targets((target, AnnotationType.RBOX))
    box = minimize_loss(
        [104.0, 97, 30, 20, 0],
        lambda box: compute_terms(build_predictions(box), targets)["box"],
        80,
    )
    assert box == pytest.approx(target, abs=0.15)


def test_compute_hboxes_in_frame_matches_shapely_bounds():
    polygon = shapely.affinity.rotate(
        shapely.Polygon(compute_corners(np.array(BOX_A))), -1, use_radians=True
    )
    x0, y0, x1, y1 = polygon.bounds
    assert compute_hboxes_in_frame(tensor(BOX_A), tensor(1.0))[2:] == pytest.approx(
        [x1 - x0, y1 - y0, 1]
    )


def test_box_loss_fits_sides_to_hbox_label_and_keeps_angle():
    expected = (100, 100, 40, 14, 0.9)
    targets = build_targets(
        (compute_hboxes_in_frame(tensor(expected), tensor(0.6)).tolist(), AnnotationType.HBOX)
    )
    box = minimize_loss(
        [103.0, 98, 30, 20, 0.9],
        lambda box: compute_terms(build_predictions(box), targets)["box"],
        120,
    )
    assert box == pytest.approx(expected, abs=0.2)
    assert box[4] == pytest.approx(0.9)


def test_box_loss_fits_center_to_point_label_by_l1():
    targets = build_targets(((100, 100, 0, 0, 0), AnnotationType.POINT))
    start = [103.0, 96, 30, 20, 0.2]
    assert compute_terms(build_predictions(start), targets)["box"] == pytest.approx(0.07)
    box = minimize_loss(
        start, lambda box: compute_terms(build_predictions(box), targets)["box"], 60
    )
    assert box == pytest.approx([100, 100, 30, 20, 0.2], abs=0.1)


def test_angle_loss_is_smooth_l1_of_wrapped_difference():
    first, second = tensor([0.5, 0.04, 1.5]), tensor([0.2, 0, -1.5])
    assert angle_loss(first, second) == pytest.approx([0.25, 0.008, math.pi - 3.05], abs=1e-6)


@pytest.mark.parametrize(
    ("view", "expected_angle"),
    [({"rotations": (0.1, 1.1)}, 1.3), ({"flip_signs": (1, -1)}, -0.3)],
    ids=["rotate", "flip"],
)
def test_angle_loss_aligns_second_view_with_first(view, expected_angle):
    targets = build_targets(((100, 100, 40, 40, 0), AnnotationType.HBOX), **view)

    def loss(second, logit=0.0):
        boxes = torch.stack([tensor([100, 100, 30, 10, 0.3]), second])
        return compute_terms(build_predictions(boxes, logit=logit), targets)["angle"]

    start = [100, 100, 30, 10, expected_angle - 0.5]
    assert loss(tensor(start)) == pytest.approx(0.2 * 0.45)
    assert loss(tensor(start), logit=-3.0) == 0
    assert minimize_loss(start, loss, 120)[4] == pytest.approx(expected_angle, abs=0.02)


def test_compute_supervised_losses_omits_view_terms_without_two_views():
    targets = build_targets(((100, 100, 40, 20, 0), AnnotationType.POINT))
    predictions = build_predictions([[100, 100, 30, 10, 0.3], [100, 100, 50, 10, 1]])
    paired = compute_terms(predictions, targets)
    single = compute_terms(
        predictions, targets, apply_overrides(PAPER, {"data": {"two_views": False}})
    )
    assert paired.pop("angle") > 0
    assert paired.pop("point_views") > 0
    assert single == paired


def test_compute_supervised_losses_ignores_angle_of_round_objects():
    targets = build_targets(
        ((100, 100, 40, 40, 0), AnnotationType.RBOX), rotations=(0, 1), is_round=True
    )
    config = apply_overrides(PAPER, {"loss": {"axis": 1}})
    actual = compute_terms(build_predictions([100, 100, 40, 40, 0.7]), targets, config)
    assert [actual["box"], actual["angle"], actual["axis"]] == pytest.approx([0, 0, 0], abs=1e-4)


def test_axis_loss_matches_closed_form():
    target, axes = tensor([0, 0, 30, 10, math.pi / 4]), tensor([0.5, 0.3])  # optimum: (0, 0.8)
    assert axis_loss(axes, target, tensor(False)) == pytest.approx(0.45 + 0.45)
    assert axis_loss(axes, target, tensor(True)) == pytest.approx(0.45)


def test_axis_loss_recovers_angle_from_hboxes_in_several_frames():
    hboxes = compute_hboxes_in_frame(
        tensor([[0, 0, 60, 10, 0.7]] * 6), torch.arange(6) * math.pi / 6
    )
    axes = minimize_loss(
        [0.0, 0], lambda v: axis_loss(v.expand(6, 2), hboxes, tensor(True)), learning_rates=0.05
    )
    assert decode_axis_angles(tensor(axes)) == pytest.approx(0.7, abs=0.06)


def test_compute_bhattacharyya_coefficient_matches_numerical_integral():
    points = np.stack(np.meshgrid(*[np.arange(-90, 90, 0.5)] * 2), -1)

    def compute_density(box):
        offsets, sigma = points - box[:2], compute_covariance(box)
        exponent = np.einsum("...i,ij,...j", offsets, np.linalg.inv(sigma), offsets)
        return np.exp(-exponent / 2) / (math.tau * math.sqrt(np.linalg.det(sigma)))

    expected = np.sqrt(compute_density(BOX_A) * compute_density(BOX_B)).sum() * 0.25
    assert compute_bhattacharyya_coefficient(tensor(BOX_A), tensor(BOX_B)) == pytest.approx(
        expected, abs=1e-5
    )


def test_overlap_loss_matches_closed_form():
    # Equal circles of sigma 10, d apart, have the coefficient exp(-d^2 / 800).
    boxes = tensor([[[x, 0, 20, 20, 0.0] for x in (0, 10, 50, 5, 6)]])
    present, cell = tensor([[True] * 4 + [False]]), tensor([[0, 0, 0, 1, 0]])
    near = math.exp(-1 / 8) - 0.99 * math.exp(-0.5)
    far, farther = 0.01 * math.exp(-2), 0.01 * math.exp(-25 / 8)
    expected = [near + farther, near + far, far + farther, 0]
    assert overlap_loss(boxes, present, cell)[0, :4] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("annotation_type", "shrinks"), [(AnnotationType.POINT, True), (AnnotationType.RBOX, False)]
)
def test_overlap_loss_shrinks_only_boxes_of_adjacent_points(annotation_type, shrinks):
    targets = build_targets(
        ((100, 100, 20, 20, 0), annotation_type), ((124, 100, 20, 20, 0), annotation_type)
    )
    box = minimize_loss(
        [0.0, 0, 40, 40, 0], lambda b: compute_terms(build_predictions(b), targets)["overlap"], 30
    )
    assert (box[2] < 37) == shrinks


@pytest.mark.parametrize(("count", "group_count"), [(1, 1), (40, 9), (64, 1), (1500, 1), (1500, 5)])
@pytest.mark.parametrize("in_rows", [False, True])
def test_find_nearest_neighbors_matches_kd_tree(count, group_count, in_rows):
    rng = np.random.default_rng(count)
    centers, group = rng.uniform(0, 1000, (count, 2)), rng.integers(group_count, size=count)
    if in_rows:  # a parking lot
        centers = np.stack(divmod(np.arange(count), 150), 1) * (60, 6) + centers / 2000
    neighbors, is_valid = find_nearest_neighbors(tensor(centers)[None].float(), tensor(group)[None])
    correct_count = 0
    for group_index in range(group_count):
        members = np.flatnonzero(group == group_index)
        for slot, row in zip(
            members, KDTree(centers[members]).query(centers[members], 9)[1], strict=True
        ):
            expected = members[row[1:][row[1:] < len(members)]]
            actual = neighbors[0, slot][is_valid[0, slot]].tolist()
            assert len(actual) == len(expected)
            assert (group[actual] == group_index).all()
            correct_count += set(actual) == set(expected)
    assert correct_count >= (count if count <= 64 else 0.99 * count)


def test_overlap_loss_is_zero_for_single_point():
    targets = build_targets(((100, 100, 20, 20, 0), AnnotationType.POINT))
    assert compute_terms(build_predictions([100, 100, 90, 90, 0]), targets)["overlap"] == 0


def test_wasserstein_loss_matches_matrix_square_root_formula():
    a, b = compute_covariance(BOX_A), compute_covariance(BOX_B)
    distance = math.sqrt(np.trace(a + b - 2 * sqrtm(sqrtm(a) @ b @ sqrtm(a))))
    size = 2 * (np.linalg.det(a) * np.linalg.det(b)) ** (1 / 8)
    expected = 1 - 1 / (1 + math.log(1 + distance / size))
    assert wasserstein_loss(tensor(BOX_A), tensor(BOX_B)) == pytest.approx(expected, abs=1e-5)


def test_watershed_loss_measures_region_along_predicted_axes():
    outline = tensor([[9.0, 0], [-4, 1], [0, 16], [2, -3]])
    distance = math.hypot(16 - 10, 9 - 5) / (2 * (16 * 9 * 10 * 5) ** 0.25)
    actual = watershed_loss(tensor([0, 0, 20, 10, math.pi / 2]), outline)
    assert actual == pytest.approx(1 - 1 / (1 + math.log(1 + distance)), abs=1e-5)


def test_watershed_loss_fits_box_to_region_and_skips_empty_region():
    start = [100.0, 100, 20, 20, 0.5]
    targets = build_targets(((100, 100, 36, 12, 0.5), AnnotationType.POINT))
    box = minimize_loss(
        start, lambda box: compute_terms(build_predictions(box), targets)["watershed"], 140
    )
    assert box == pytest.approx([100, 100, 36, 12, 0.5], abs=0.2)
    empty = build_targets(((100, 100, 0, 0, 0), AnnotationType.POINT))
    assert compute_terms(build_predictions(start), empty)["watershed"] == 0


@pytest.mark.parametrize(("side", "region"), [(0, 1), (36, 0)])
def test_compute_supervised_losses_ignores_empty_or_disabled_region(side, region):
    config = apply_overrides(SMALL, {"loss": {"region": region}})
    predictions = build_predictions([100, 100, 20, 10, 0], config)
    targets = build_targets(((100, 100, side, side / 3, 0.5), AnnotationType.POINT))
    actual = compute_terms(replace(predictions, initial_boxes=predictions.boxes), targets, config)
    assert [actual[name] for name in ("box", "draft", "axis", "quality")] == [0] * 4


def test_box_loss_converges_to_point_region():
    config, target = SMALL, (100, 100, 36, 12, 0.5)
    targets = build_targets((target, AnnotationType.POINT))
    start = [100.0, 100, 20, 20, 0.2]
    box = minimize_loss(
        start, lambda box: compute_terms(build_predictions(box, config), targets, config)["box"]
    )
    assert box == pytest.approx(target, abs=0.2)


def test_compute_trimmed_mean_drops_largest_values():
    values = torch.arange(50.0).flip(0)
    assert compute_trimmed_mean(values, values < 40, 0.05) == pytest.approx(np.arange(38).mean())


def test_point_views_loss_relates_sizes_by_view_scale():
    targets = build_targets(((100, 100, 30, 10, 0), AnnotationType.POINT), scales=(1, 0.5))

    def loss(second):
        boxes = torch.stack([tensor([100, 100, 30, 10, 0.0]), second])
        return compute_terms(build_predictions(boxes), targets)["point_views"]

    assert minimize_loss([100.0, 100, 20, 9, 0], loss, 60)[2:4] == pytest.approx([15, 5], abs=0.1)


def test_compute_unsupervised_losses_match_closed_form_and_converge_to_teacher():
    teacher = build_predictions([100, 100, 40, 20, 0], logit=math.log(3))  # scores of 0.75
    is_selected = torch.zeros(2, 1364, dtype=torch.bool)
    is_selected[0, 396:400] = True
    config = TeacherConfig(centerness=10, box=10)

    def compute_losses(box, min_count=1):
        student = build_predictions(box)
        return compute_unsupervised_losses(student, teacher, is_selected, tensor(min_count), config)

    actual = compute_losses([100, 100, 46, 20, 0])
    assert actual["pseudo_class"] == pytest.approx(
        2 * math.log(2) * (4 * 0.25**2 + 0.25 * 2724) / 3
    )
    assert actual["pseudo_centerness"] == pytest.approx(10 * 0.75 * math.log(2))
    assert actual["pseudo_box"] == pytest.approx(10 * 0.75 * (2.5 + 2.5) / 4)
    assert compute_losses([100, 100, 46, 20, 0], 8)["pseudo_box"] == pytest.approx(
        actual["pseudo_box"] / 2
    )
    box = minimize_loss([103.0, 98, 30, 26, 0.4], lambda box: compute_losses(box)["pseudo_box"])
    assert box == pytest.approx([100, 100, 40, 20, 0], abs=0.1)


def test_assign_targets_matches_brute_force():
    rng = np.random.default_rng(0)
    boxes = np.column_stack(
        [rng.uniform(0, 256, (60, 2)), np.exp(rng.uniform(2, 6.5, (60, 2))), rng.uniform(-2, 2, 60)]
    )
    predictions = build_predictions(BOX_A)
    assignment = assign_targets(
        predictions, build_targets(*((box, AnnotationType.RBOX) for box in boxes.tolist())), PAPER
    )
    xy, stride = predictions.grid.xy.numpy(), predictions.grid.stride.numpy()
    expected = np.full(len(xy), -1)
    for index in np.argsort(-boxes[:, 2] * boxes[:, 3]):
        corners = compute_corners(boxes[index])
        sides = shapely.linestrings(np.stack([corners, np.roll(corners, 1, 0)], 1))
        max_distances = shapely.distance(shapely.points(xy)[:, None], sides).max(1)
        is_on_level = stride == 8 << np.searchsorted([64, 128, 256, 512], max_distances)
        is_central = np.abs(xy - boxes[index, :2]).max(1) < 1.5 * stride
        expected[
            is_on_level & is_central & shapely.contains_xy(shapely.Polygon(corners), *xy.T)
        ] = index
    assert (expected >= 0).sum() > 100
    assert (
        torch.where(assignment.is_positive, assignment.slot_index, -1)[0].tolist()
        == expected.tolist()
    )


@pytest.mark.parametrize(("side", "stride", "count"), [(5, 8, 1), (100, 8, 9), (200, 16, 25)])
def test_assign_targets_uses_predicted_size_for_points(side, stride, count):
    predictions = build_predictions([0, 0, side, side, 0])
    center = 96 + stride / 2
    assignment = assign_targets(
        predictions, build_targets(((center, center, 0, 0, 0), AnnotationType.POINT)), PAPER
    )
    on_level = assignment.is_positive[0] & (predictions.grid.stride == stride)
    assert 0 < on_level.sum() <= count
    assert on_level[(predictions.grid.xy == center).all(1)].all()


@pytest.mark.parametrize(("length", "stride"), [(6, 4), (24, 4), (25, 8), (113, 16), (225, 32)])
def test_assign_targets_selects_level_by_length(length, stride):
    predictions = build_predictions(BOX_A, SMALL)
    targets = build_targets(((101, 99, length, length / 2, 0.3), AnnotationType.RBOX))
    is_positive = assign_targets(predictions, targets, SMALL).is_positive[0]
    assert predictions.grid.stride[is_positive].unique().tolist() == [stride]


def test_assign_targets_gives_thin_box_positives_with_offsets_coding():
    config = SMALL
    for y in np.linspace(96, 104, 9):
        targets = build_targets(((100, y, 30, 1, 0), AnnotationType.RBOX))
        assert (
            assign_targets(build_predictions(BOX_A, config), targets, config).is_positive[0].sum()
            >= 3
        )


@pytest.mark.parametrize("config", [PAPER, PAPER_WITH_REGIONS, SMALL])
@pytest.mark.parametrize("annotation_type", AnnotationType)
@pytest.mark.parametrize(
    ("predicted", "visible"),
    [
        ((100, 100, 30, 30, 0), True),
        ((900, 900, 5, 5, 1), True),
        ((100, 100, 1000, 800, 0.3), True),
        ((100, 100, 0.01, 0.01, 0), True),
        (BOX_A, False),
    ],
    ids=["equal and square", "disjoint", "huge", "tiny", "no object"],
)
def test_compute_supervised_losses_keeps_values_and_gradients_finite(
    config, annotation_type, predicted, visible
):
    targets = build_targets(
        *[((100, 100, 30, 30, 0), annotation_type)] * 2, ((120, 100, 0, 0, 0), annotation_type)
    )
    box = tensor(predicted, dtype=torch.float32, requires_grad=True)
    targets = targets._replace(is_visible=targets.is_visible & visible)
    total = sum(compute_terms(build_predictions(box, config), targets, config).values())
    total.backward()
    assert total.isfinite()
    assert box.grad.isfinite().all()


@pytest.mark.parametrize("config", [PAPER, SMALL], ids=["paper", "small"])
@pytest.mark.parametrize("annotation_type", list(AnnotationType))
@pytest.mark.parametrize("seed", range(4))
def test_select_positives_keeps_every_positive(config, annotation_type, seed):
    boxes = np.random.default_rng(seed).uniform(
        [90, 90, 30, 30, 0], [420, 420, 400, 400, 3], (2, 5)
    )
    predictions = build_predictions([0, 0, 100 * seed + 40, 100 * seed + 40, 0], config, size=512)
    assignment = assign_targets(
        predictions, build_targets(*((box.tolist(), annotation_type) for box in boxes)), config
    )
    indices, selected = assignment.select_positives()
    assert 0 < selected.is_positive.sum() == assignment.is_positive.sum()
    assert torch.equal(assignment.centerness.gather(1, indices), selected.centerness)
    candidate_level_count = len(config.model.strides) if config is PAPER else 1
    assert indices.shape[1] / candidate_level_count < len(predictions.grid.xy) / 20


def test_select_positives_keeps_target_assigned_to_two_levels():
    targets = build_targets(((252, 252, 111, 111, 0), AnnotationType.RBOX))
    predictions = build_predictions([0, 0, 40, 40, 0], PAPER_WITH_REGIONS, size=512)
    assignment = assign_targets(predictions, targets, PAPER_WITH_REGIONS)
    assert set(predictions.grid.stride[assignment.is_positive[0]].tolist()) == {8, 16}
    assert (
        assignment.select_positives()[1].is_positive.sum() == assignment.is_positive.sum() > 2 * 9
    )
