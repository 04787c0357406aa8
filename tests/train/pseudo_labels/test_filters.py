import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import norm
from sklearn.mixture import GaussianMixture

from spwood_train.config.schema import TeacherConfig
from spwood_train.modeling.box_coder import DensePredictions, build_location_grid
from spwood_train.pseudo_labels.filters import build_pseudo_label_filter
from spwood_train.pseudo_labels.gaussian_mixture import compute_mixture_thresholds, fit_mixture

CONVERGED = TeacherConfig(em_tolerance=0, em_rounds=100, em_fits=1)


def sample_scores(rng, background_count, object_count, mean=0.7):
    return np.concatenate([rng.beta(1, 40, background_count), rng.normal(mean, 0.06, object_count)])


def apply_filter(scores, level_sizes, config):
    """Filter predictions whose top class has these (1, L) probabilities."""
    strides = tuple(8 << level for level in range(len(level_sizes)))
    grid = build_location_grid(strides, tuple((1, size) for size in level_sizes), scores.device)
    logits, boxes = torch.stack([scores / 2, scores], -1).logit(), torch.zeros(*scores.shape, 5)
    predictions = DensePredictions(grid, logits, boxes[..., 0], boxes, boxes[..., :2])
    return build_pseudo_label_filter(config)(predictions)


@pytest.mark.parametrize(("iterations", "tolerance"), [(100, 1e-3), (40, 0), (100, 1e-9)])
@pytest.mark.parametrize("seed", range(3))
def test_fit_mixture_matches_scikit_learn_for_padded_rows(seed, iterations, tolerance):
    rng = np.random.default_rng(seed)
    rows = [
        sample_scores(rng, 900, 100),
        sample_scores(rng, 200, 7, 0.4),
        sample_scores(rng, 20, 30),
    ]
    padded = torch.tensor(
        np.array([np.pad(row, (0, 1000 - len(row)), constant_values=9) for row in rows])
    )
    mixture = fit_mixture(padded, padded < 9, iterations, tolerance)
    thresholds = compute_mixture_thresholds(padded, padded < 9, mixture)
    for index, row in enumerate(rows):
        initial_values = {
            "weights_init": [0.5, 0.5],
            "means_init": [[row.min()], [row.max()]],
            "precisions_init": [[[1]], [[1]]],
        }
        with warnings.catch_warnings(action="ignore"):  # it warns about each unconverged fit
            reference = GaussianMixture(
                2, tol=tolerance, max_iter=iterations, **initial_values
            ).fit(row[:, None])
        expected = reference.weights_, reference.means_, reference.covariances_
        for actual, expected_field in zip(mixture, expected, strict=True):
            assert actual[:, index, 0].numpy() == pytest.approx(expected_field.ravel(), abs=1e-7)
        upper = row[reference.predict(row[:, None]) == 1]
        density = norm.pdf(upper, reference.means_[1, 0], reference.covariances_[1, 0, 0] ** 0.5)
        assert thresholds[index] == (upper[density.argmax()] if len(upper) else 1)


def test_filter_has_threshold_per_level_for_mpf_and_one_for_cpf():
    rng = np.random.default_rng(0)
    means = np.repeat([0.05, 0.8, 0.05, 0.4], [900, 100, 200, 50])
    scores = torch.tensor(rng.normal(means, 0.01))[None]
    is_selected, thresholds = apply_filter(scores, [1000, 250], CONVERGED)
    assert thresholds[0] == pytest.approx([0.8, 0.4], abs=0.005)
    assert is_selected[0, 1200:].any()
    assert not is_selected[0, :900].any()
    is_selected, thresholds = apply_filter(scores, [1000, 250], replace(CONVERGED, filter="cpf"))
    assert thresholds[0, 0] == thresholds[0, 1] > 0.6
    assert not is_selected[0, 1000:].any()


@pytest.mark.parametrize("config", [TeacherConfig(), CONVERGED])
def test_filter_selects_nothing_on_levels_without_objects(config):
    noise = torch.tensor(sample_scores(np.random.default_rng(1), 500, 0)).clamp(max=0.15).float()
    scores = torch.cat([noise, torch.full((16,), 0.01), torch.zeros(1)])[None]
    is_selected, thresholds = apply_filter(scores, [500, 16, 1], config)
    assert not is_selected.any()
    assert thresholds.isfinite().all()


def fit_reference_threshold(scores):
    initial_values = {"weights_init": [0.5, 0.5], "precisions_init": [[[1]], [[1]]]}
    means = [[scores.min()], [scores.max()]]
    mixture = GaussianMixture(2, max_iter=30, means_init=means, **initial_values)
    with warnings.catch_warnings(action="ignore"):
        labels = mixture.fit(scores[:, None]).predict(scores[:, None])
    upper = scores[labels == mixture.means_.argmax()]
    return upper[np.abs(upper - mixture.means_.max()).argmin()]


def sample_level(rng, size, object_count, object_logit):
    """Return scores like a detector's: background near the prior of 0.01, then the objects."""
    logits = np.r_[
        rng.normal(-4.6, 0.8, size - object_count), rng.normal(object_logit, 0.7, object_count)
    ]
    return 1 / (1 + np.exp(-logits))


@pytest.mark.parametrize("seed", range(3))
def test_filter_matches_two_fits_of_scikit_learn_on_each_level(seed):
    rng = np.random.default_rng(seed)
    levels = [sample_level(rng, *level) for level in ((4096, 80, -2.3), (1024, 60, 1), (256, 0, 0))]
    scores = torch.tensor(np.concatenate(levels))[None]
    is_selected, thresholds = apply_filter(scores, [4096, 1024, 256], TeacherConfig())
    expected = [fit_reference_threshold(s[s >= fit_reference_threshold(s)]) for s in levels[:2]]
    assert thresholds[0].tolist() == pytest.approx([*expected, 1])
    assert thresholds[0, 0] < 0.2 < 0.6 < thresholds[0, 1]  # no floor overrides the mixture
    is_object = np.r_[np.arange(4096) >= 4016, np.arange(1024) >= 964, np.zeros(256, bool)]
    assert is_object[is_selected[0]].mean() > 0.9
    assert is_selected[0, :4096].sum() > 10


def test_filter_caps_fraction_of_each_listed_level():
    scores = torch.linspace(0.3, 0.9, 100).repeat(3)[None]
    config = TeacherConfig(em_fits=1, max_fractions=(0.05, 0.1))
    counts = apply_filter(scores, [100] * 3, config)[0].view(3, -1).sum(1).tolist()
    assert counts[:2] == [5, 10]
    assert counts[2] > 20
