"""Choosing the detections that the verifier checks in a mining round, and those that it accepts."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from spwood_data.completion.label_matching import LabelMatches
from spwood_data.structures.instances import Instances
from spwood_train.data.training_set import TrainingSet
from spwood_train.pseudo_labels.gaussian_mixture import compute_mixture_boundaries, fit_mixture
from spwood_train.pseudo_labels.plausibility import compute_lengths
from spwood_train.runtime.distributed import run_on_main_process

MAX_REJECTED_PROBABILITY, _MIN_ACCEPTED_PROBABILITY = 0.1, 0.5
_MAX_CLUTTER_SCORE = 0.5  # relative to the class's threshold; about 1% below it are objects
# The scores of a level with only objects, or with none, still split into two components.
_THRESHOLD_RANGE = (0.75, 1.2)
_MIN_MIXTURE_SIZE, _EM_ROUNDS, _EM_TOLERANCE = 10, 200, 1e-7

# Receives the labels to fit to, candidates and clutter, and uses as many of the first candidates
# and clutter as it has time for. Returns the probability of each of those candidates' classes.
type BoxVerifier = Callable[[TrainingSet, Instances, Instances], np.ndarray]


def verify_detections(
    matches: LabelMatches,
    label_counts: np.ndarray,
    verify: Callable[[Instances, Instances], np.ndarray],
    seed: list[int],
) -> np.ndarray:
    """Return the verifier's probability for each unmatched detection, or NaN if unchecked."""
    detections, ranking = matches.unmatched_detections, rank_candidates(matches, label_counts)
    clutter = detections[sample_clutter(matches, np.random.default_rng(seed))]
    values = run_on_main_process(lambda: verify(detections[ranking], clutter))
    probabilities = np.full(len(detections), np.nan)
    probabilities[ranking[: len(values)]] = values
    return probabilities


def rank_candidates(matches: LabelMatches, label_counts: np.ndarray) -> np.ndarray:
    """Order the unmatched detections by score, with a class's share the root of its label count."""
    detections = matches.unmatched_detections
    order = np.lexsort((-detections.score, detections.class_index))
    classes = detections.class_index[order]
    ranks = np.arange(len(order)) - np.searchsorted(classes, classes)
    return order[np.argsort(ranks / np.sqrt(label_counts[classes].clip(1)), kind="stable")]


def sample_clutter(matches: LabelMatches, rng: np.random.Generator) -> np.ndarray:
    """Return the rows of the weak detections in a random order, which favors the less weak."""
    scores = matches.relative_score
    rows = np.flatnonzero((scores > 0) & (scores < _MAX_CLUTTER_SCORE))
    return rows[np.argsort(rng.exponential(1 / scores[rows] ** 2))]


def accept_detections(
    matches: LabelMatches, probabilities: np.ndarray, level_limits: Sequence[float]
) -> tuple[np.ndarray, list[float]]:
    """Threshold the product of relative score and probability, by a mixture on each level.

    Args:
        matches: The unmatched detections, in resized pixels.
        probabilities: Of the verifier, or NaN for a detection that cannot be accepted.
        level_limits: The ascending half lengths that divide the levels; none for a single one.

    Returns:
        The mask of the accepted detections, and each level's threshold.
    """
    products = matches.relative_score * probabilities
    levels = np.searchsorted(level_limits, compute_lengths(matches.unmatched_detections) / 2)
    is_plausible = probabilities >= MAX_REJECTED_PROBABILITY
    thresholds = [
        _fit_threshold(products[is_plausible & (levels == level)])
        for level in range(len(level_limits) + 1)
    ]
    is_accepted = products >= np.take(thresholds, levels)
    return is_accepted & (probabilities >= _MIN_ACCEPTED_PROBABILITY), thresholds


def _fit_threshold(values: np.ndarray) -> float:
    """Return the lowest value of the upper component, within `_THRESHOLD_RANGE`.

    Eq. 7 takes that component's mode, which would drop half of a level's objects. If the mean of
    the lower component reaches the range too, both are objects, and the range's minimum applies.
    """
    if len(values) < _MIN_MIXTURE_SIZE:
        return _THRESHOLD_RANGE[1]
    scores = torch.tensor(values)[None]
    is_valid = torch.ones_like(scores, dtype=torch.bool)
    mixture = fit_mixture(scores, is_valid, _EM_ROUNDS, _EM_TOLERANCE)
    if mixture.means.min() >= _THRESHOLD_RANGE[0]:
        return _THRESHOLD_RANGE[0]
    return float(compute_mixture_boundaries(scores, is_valid, mixture).clamp(*_THRESHOLD_RANGE))
