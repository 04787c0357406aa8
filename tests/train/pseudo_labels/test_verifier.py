from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.mixture import GaussianMixture

from spwood_data import Instances, SpwoodError, split
from spwood_data.completion.label_matching import LabelMatches
from spwood_data.geometry.boxes import compute_corners
from spwood_data.sampling.weak_labels import weaken_labels
from spwood_train import train
from spwood_train.data.transforms.affine import extract_patch
from spwood_train.preprocessing.prepare import prepare_training_set
from spwood_train.pseudo_labels import crop_encoder
from spwood_train.pseudo_labels.hbox_orientation import orient_hboxes
from spwood_train.pseudo_labels.mining import select_verified_labels
from spwood_train.pseudo_labels.verification import (
    accept_detections,
    rank_candidates,
    sample_clutter,
)
from spwood_train.pseudo_labels.verifier import Verifier, fit_logistic_regression

from train_helpers import SMALL_CONFIG, create_box_dataset

BARS = np.array([(60, 60, 60, 20, 0.4), (200, 90, 60, 20, 1.2), (120, 220, 60, 20, -0.7)])


@pytest.fixture
def training_set(tmp_path):
    """Three white bars, of which the last has no label."""
    dataset = create_box_dataset(tmp_path, BARS)
    dataset = replace(dataset, objects=dataset.objects[:2])
    return prepare_training_set(dataset, replace(SMALL_CONFIG.data, scale=1))


def test_fit_logistic_regression_matches_scikit_learn():
    rng = np.random.default_rng(0)
    classes = rng.integers(3, size=500)
    features = rng.normal(size=(500, 6)) + np.eye(6)[classes]
    weight, bias = fit_logistic_regression(torch.tensor(features).float(), classes, 3)
    actual = (torch.tensor(features).float() @ weight + bias).softmax(1).numpy()
    expected = (
        LogisticRegression(alpha=100, tol=1e-8).fit(features, classes).predict_proba(features)
    )
    assert actual == pytest.approx(expected, abs=2e-3)


def test_verifier_accepts_unlabeled_object_and_rejects_background(training_set):
    def encode_center(image_indices, boxes):
        patches = [extract_patch(training_set.image_cache[0], box[:2], 2, 4) for box in boxes]
        return torch.tensor(np.array(patches)).flatten(1).float()

    verifier = Verifier(encode_center, training_set, 400, seed=0)
    corners = compute_corners(np.array([BARS[2], (250, 250, 60, 20, 0)]))
    detections = Instances.from_arrays(0, 0, corners)
    probabilities = verifier.compute_probabilities(detections, detections[:0])
    assert probabilities[0] > 0.6 > 0.1 > probabilities[1]
    assert training_set.dataset.objects.class_index.tolist() == [0, 0]


def test_verifier_rejects_lookalikes_of_its_clutter(training_set):
    def encode_position(image_indices, boxes):
        is_on_bar = np.linalg.norm(boxes[:, None, :2] - BARS[:, :2], axis=2) < 6
        return torch.tensor(np.c_[is_on_bar.any(1), is_on_bar[:, 2]]).float()

    verifier = Verifier(encode_position, training_set, 400, seed=0)
    bars = Instances.from_arrays(0, 0, compute_corners(BARS[1:]))
    assert (verifier.compute_probabilities(bars, bars[:0]) > 0.6).all()
    labeled, lookalike = verifier.compute_probabilities(bars, bars[np.ones(100, int)])
    assert labeled > 0.6 > 0.3 > lookalike


def test_crop_encoder_aligns_crops_with_boxes_and_keeps_their_order(
    training_set, tmp_path, monkeypatch
):
    import transformers

    torch.manual_seed(0)
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "model")
    monkeypatch.setattr(crop_encoder, "fetch_crop_encoder", lambda: tmp_path / "model")
    images = replace(training_set.image_cache, factors=(), excluded_blocks=())
    encoder = crop_encoder.CropEncoder(replace(images, paths=images.paths * 2), torch.device("cpu"))
    boxes = np.array([BARS[0], BARS[1] + [0, 0, 0, 0, 1.5], BARS[2]])
    first, crossed, last = encoder(np.array([1, 0, 0]), boxes)
    assert (first - last).norm() < 0.2 * (first - crossed).norm()


def test_orient_hboxes_takes_detected_boxes_and_drops_undetected_labels(tmp_path):
    dataset = create_box_dataset(tmp_path, BARS)
    config = replace(SMALL_CONFIG.data, scale=1, round_classes=())
    weak = prepare_training_set(weaken_labels(dataset, (0, 1, 0)), config)
    oriented = orient_hboxes(weak, dataset.objects, np.array([0, -1, 2]))
    assert oriented.boxes == pytest.approx(BARS[[0, 2]], abs=0.01)
    assert np.array_equal(
        oriented.dataset.objects.annotation_type, dataset.objects.annotation_type[:2]
    )
    assert orient_hboxes(weak, dataset.objects, np.full(3, -1)) is weak


def create_matches(class_index, scores, lengths=10):
    boxes = np.zeros((len(scores), 5))
    boxes[:, 2], boxes[:, 3] = lengths, 5
    corners = compute_corners(boxes)
    detections = Instances.from_arrays(0, class_index, corners, score=scores)
    return LabelMatches(np.zeros(0, int), detections, np.full(2, 0.5))


def test_rank_candidates_interleaves_classes_by_root_of_label_count():
    matches = create_matches([0, 0, 0, 0, 1, 1], [0.6, 0.9, 0.8, 0.7, 0.1, 0.2])
    assert rank_candidates(matches, np.array([8, 2])).tolist() == [1, 5, 2, 3, 4, 0]


def test_sample_clutter_orders_only_weak_detections_and_favors_higher_scores():
    matches = create_matches(0, np.repeat([0.02, 0.2, 0.3], 100))
    rows = sample_clutter(matches, np.random.default_rng(0))
    assert sorted(rows) == list(range(200))
    assert (rows[:50] >= 100).mean() > 0.9


def test_accept_detections_splits_each_level_as_scikit_learn_does():
    rng = np.random.default_rng(0)
    levels = [rng.normal(np.repeat(means, [300, 100]), 0.1) for means in ([0.6, 1.1], [0.7, 1.4])]
    matches = create_matches(0, np.concatenate(levels) / 2, np.repeat([20, 80], 400))
    is_accepted, thresholds = accept_detections(matches, np.ones(800), [12, 56])
    for values, actual in zip(levels, np.split(is_accepted, 2), strict=True):
        mixture = GaussianMixture(2, tol=1e-8, max_iter=500, random_state=0).fit(values[:, None])
        expected = mixture.predict(values[:, None]) == mixture.means_.argmax()
        assert actual.tolist() == expected.tolist()
    assert thresholds == pytest.approx([0.87, 1.13, 1.2], abs=0.04)
    assert len(accept_detections(matches, np.ones(800), [])[1]) == 1


@pytest.mark.parametrize(("mean", "is_expected"), [(0.4, False), (1.6, True)])
def test_accept_detections_does_not_split_a_level_of_one_kind(mean, is_expected):
    matches = create_matches(0, np.random.default_rng(0).normal(mean, 0.1, 200) / 2)
    assert (accept_detections(matches, np.ones(200), [])[0] == is_expected).all()


def test_accept_detections_keeps_both_components_if_both_are_objects():
    values = np.random.default_rng(0).normal(np.repeat([1.0, 1.7], [300, 100]), 0.07)
    is_accepted, thresholds = accept_detections(create_matches(0, values / 2), np.ones(400), [])
    assert (is_accepted.all(), thresholds) == (True, [0.75])


def test_accept_detections_needs_both_teacher_and_verifier():
    matches = create_matches(0, [0.9, 2, 2, 0.2])
    is_accepted, _ = accept_detections(matches, np.array([0.9, 0.4, np.nan, 1]), [])
    assert is_accepted.tolist() == [True, False, False, False]


def test_select_verified_labels_takes_rejected_and_weak_detections_as_negatives():
    matches = create_matches(0, [0.91, 0.92, 0.93, 0.94, 0.95, 0.2, 0.21, 0.22])
    probabilities = np.array([0.9, 0.05, 0.3, np.nan, 0.9, 0.9, 0.3, np.nan])
    rows = np.arange(8)
    positives, negatives = select_verified_labels(matches, rows == 4, probabilities, rows == 0)
    assert positives.score.tolist() == pytest.approx([(0.99 + 0.9) / 2])
    assert negatives.score.tolist() == [0.92, 0.95, 0.21, 0.22]


def test_train_records_and_reports_that_verifier_is_unavailable(
    dataset_directory, train_kwargs, monkeypatch, caplog
):
    def refuse_download(repository, files):
        raise ConnectionError("offline")

    monkeypatch.setattr(crop_encoder, "fetch_snapshot", refuse_download)
    with pytest.raises(SpwoodError, match="dinov2-small"):
        crop_encoder.fetch_crop_encoder()
    settings = [s for s in train_kwargs["settings"] if "verified_boxes" not in s]
    run = train(split(".", sparse=50).folder, **train_kwargs | {"settings": settings}).run
    assert run.config.teacher.verified_boxes == 0
    assert "teacher.verified_boxes=0" in caplog.text
