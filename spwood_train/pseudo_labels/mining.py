"""Mining: the teacher searches whole training scenes for unlabeled objects.

Confident detections train the student as down-weighted pseudo-labels, and low-scoring ones as hard
negatives. Each round replaces the previous round's result, so an error need not persist.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from spwood_data.completion import label_matching
from spwood_data.concurrency import ProgressCallback
from spwood_data.structures.instances import Instances
from spwood_train.data.training_set import MAX_PSEUDO_LABEL_SCORE, MinedLabels, TrainingSet
from spwood_train.inference.predictor import Predictor
from spwood_train.pseudo_labels import verification
from spwood_train.pseudo_labels.hbox_orientation import orient_hboxes
from spwood_train.pseudo_labels.plausibility import find_label_parts, has_plausible_length
from spwood_train.pseudo_labels.scene_search import search_scenes

# Scores relative to the class's threshold. Few objects fall in this range, and much clutter does.
_HARD_NEGATIVE_RANGE = (0.35, 0.7)
_MIN_PSEUDO_LABEL_SCORE = 1.2  # relative too; a wrong pseudo-label costs more than a missed one
_MIN_FALSE_POSITIVE_SCORE = 0.5  # relative too, where the labels rule an object out
_MIN_PLAUSIBLE_PROBABILITY = 0.6  # of the verifier; from it on, a low score is no hard negative


def mine_pseudo_labels(
    teacher: Predictor,
    training_set: TrainingSet,
    pixel_budget: float,
    seed: list[int],
    on_progress: ProgressCallback = lambda done, total: None,
    verify: verification.BoxVerifier | None = None,
    level_limits: Sequence[float] = (),
) -> tuple[MinedLabels, dict[str, float]]:
    """Run one mining round. The first five arguments are those of `search_scenes`.

    Args:
        verify: If given, it takes part in the selection. Only rank 0 calls it.
        level_limits: The half lengths that divide verified boxes into levels, each of which gets
            its own threshold.

    Returns:
        The mined labels, and metrics to log.
    """
    dataset, images = training_set.dataset, training_set.image_cache
    search = search_scenes(teacher, training_set, pixel_budget, seed, on_progress)
    detections, labels = search.detections, search.labels
    matches = label_matching.match_detections_to_labels(detections, labels, len(dataset.classes))
    unmatched = matches.unmatched_detections
    centers = unmatched.corners.mean(1) / images.scale
    is_false_positive = dataset.is_completely_labeled(unmatched.image_index, centers)
    is_false_positive |= find_label_parts(unmatched, training_set)
    metrics: dict[str, float] = {"looks": search.transform_count}
    if verify:
        label_counts = np.bincount(labels.class_index, minlength=len(dataset.classes))
        examples = orient_hboxes(training_set, detections, matches.matched_indices)
        probabilities = verification.verify_detections(
            matches, label_counts, partial(verify, examples), seed
        )
        is_accepted, thresholds = verification.accept_detections(
            matches, np.where(is_false_positive, np.nan, probabilities), level_limits
        )
        metrics |= {f"level_threshold/{level}": value for level, value in enumerate(thresholds)}
        positives, negatives = select_verified_labels(
            matches, is_false_positive, probabilities, is_accepted
        )
    else:
        positives, negatives = select_mined_labels(matches, is_false_positive)
    positives = positives[has_plausible_length(positives, training_set)]
    metrics |= {"mined": len(positives), "false_alarms": len(negatives)}
    for class_index, name in enumerate(dataset.classes):
        metrics[f"mined/{name}"] = int((positives.class_index == class_index).sum())
        metrics[f"threshold/{name}"] = matches.score_thresholds[class_index]
    return MinedLabels.from_instances(positives, negatives), metrics


def select_mined_labels(
    matches: label_matching.LabelMatches, is_false_positive: np.ndarray
) -> tuple[Instances, Instances]:
    """Select pseudo-labels and hard negatives among the detections that match no label.

    Args:
        matches: The unmatched detections, and each class's score threshold.
        is_false_positive: For each unmatched detection, whether the labels rule it out.

    Returns:
        The pseudo-labels, with scores relative to those of labeled objects, and the hard negatives.
    """
    detections, relative_score = matches.unmatched_detections, matches.relative_score
    is_hard_negative = _find_hard_negatives(relative_score, is_false_positive)
    is_pseudo_label = (relative_score >= _MIN_PSEUDO_LABEL_SCORE) & ~is_false_positive
    scores = _scale_scores(relative_score)
    return replace(detections, score=scores)[is_pseudo_label], detections[is_hard_negative]


def select_verified_labels(
    matches: label_matching.LabelMatches,
    is_false_positive: np.ndarray,
    probabilities: np.ndarray,
    is_accepted: np.ndarray,
) -> tuple[Instances, Instances]:
    """Return `select_mined_labels` for the results of the module `verification`."""
    detections, relative_score = matches.unmatched_detections, matches.relative_score
    is_hard_negative = _find_hard_negatives(relative_score, is_false_positive)
    is_hard_negative &= is_false_positive | ~(probabilities >= _MIN_PLAUSIBLE_PROBABILITY)
    is_hard_negative |= probabilities < verification.MAX_REJECTED_PROBABILITY
    scores = (_scale_scores(relative_score) + probabilities.clip(max=MAX_PSEUDO_LABEL_SCORE)) / 2
    return replace(detections, score=scores)[is_accepted], detections[is_hard_negative]


def _find_hard_negatives(relative_score: np.ndarray, is_false_positive: np.ndarray) -> np.ndarray:
    low, high = _HARD_NEGATIVE_RANGE
    return np.where(
        is_false_positive,
        relative_score > _MIN_FALSE_POSITIVE_SCORE,
        (relative_score > low) & (relative_score < high),
    )


def _scale_scores(relative_score: np.ndarray) -> np.ndarray:
    """Return soft targets. With 1, a wrong pseudo-label would come to score like a correct one."""
    scores = relative_score * label_matching.SCORE_THRESHOLD_FRACTION
    return scores.clip(max=MAX_PSEUDO_LABEL_SCORE)
