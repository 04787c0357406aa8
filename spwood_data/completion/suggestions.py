"""Choosing the candidate boxes at which a label is expected to help the model most."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from spwood_data.completion.label_matching import match_detections_to_labels
from spwood_data.formats.map_objects import MapObjects
from spwood_data.geometry.boxes import compute_enclosing_boxes, compute_hboxes
from spwood_data.structures.blocks import intersects_blocks
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import AnnotationType, Instances, Origin
from spwood_data.structures.similarity import find_coincident_pairs

REASONS = ("uncertain detection", "rare class", "poor sizes from points", "unfamiliar ground")

# Maps N boxes to (N, K) descriptors of the ground around them. Equal ground is under 1 apart.
type GroundDescriptor = Callable[[Instances], np.ndarray]

_SHORTLIST_FACTOR, _MIN_SHORTLIST_SIZE = 4, 200  # the candidates whose ground is described
_MAX_CANDIDATES_PER_CLASS = 5000
_MAX_REFERENCE_COUNT = 500  # labels whose ground is described
# A threshold favors recall: detections are objects about as often as not at 1.35 times its score.
_EVEN_ODDS_SCORE, _ODDS_EXPONENT = 1.35, 4
_UNCERTAINTY_WEIGHT, _NOVELTY_WEIGHT = 2.0, 0.6  # the other two terms have the weight 1
_MIN_FAMILIARITY = 0.25  # the factor on the probability of a detection on unfamiliar ground
_SUFFICIENT_LABEL_COUNT = 20  # a class with fewer is rare, as is one with under half the mean
_SUFFICIENT_BOX_COUNT = 10  # after this many boxes, the weight of poor point sizes is halved
_MIN_SIZE_ERROR, _MAX_SIZE_ERROR = 0.25, 0.6  # between them, the weight of poor sizes rises to 1
_MIN_PLAUSIBILITY = 1e-3  # of a location without a detection
_MIN_AREA_FRACTION = 0.25  # of the smaller of a candidate and an area, which they may share


def estimate_size_errors(detections: Instances, labels: Instances, class_count: int) -> np.ndarray:
    """Return, for each class, how inconsistent the detected sizes of its points are, from 0 to 1.

    A point's error is 1 minus the IoU of its detection with a concentric, parallel box of the
    class's median size, or 1 without a detection. A class without points has the error 0.

    Args:
        detections: Scored boxes, also those below the score thresholds.
        labels: The given labels in the searched windows.
        class_count: The length of the result.
    """
    points, errors = labels[labels.annotation_type == AnnotationType.POINT], np.zeros(class_count)
    indices = match_detections_to_labels(detections, points, class_count).matched_indices
    for class_index in np.unique(points.class_index).tolist():
        rows = indices[points.class_index == class_index]
        sizes = compute_enclosing_boxes(detections.corners[rows[rows >= 0]])[:, 2:4]
        median = np.median(sizes, 0) if len(sizes) else np.ones(2)
        intersections = np.minimum(sizes, median).prod(1)
        ious = intersections / (sizes.prod(1) + median.prod() - intersections)
        errors[class_index] = 1 - ious.sum() / len(rows)
    return errors


def select_suggestions(
    dataset: Dataset,
    candidates: Instances,
    count: int,
    *,
    score_thresholds: np.ndarray,
    size_errors: np.ndarray,
    describe_ground: GroundDescriptor,
    radius: float,
) -> tuple[Instances, list[str]]:
    """Return up to `count` of the candidates, best first, and each one's entry of `REASONS`.

    None is on a given label or on another suggestion, or in an area, a complete image or an
    excluded block.

    Args:
        dataset: The given labels, with one class for each of `score_thresholds`.
        candidates: Detections of any score, and boxes of score 0 where there is no detection.
        count: The number to select.
        score_thresholds: For each class, the minimum score of a reliable detection.
        size_errors: The result of `estimate_size_errors`.
        describe_ground: Called once, on a bounded number of boxes.
        radius: In pixels. Each suggestion lowers the priority of the candidates this close to it.
    """
    candidates = _select_unanswered(dataset, candidates, score_thresholds)
    ranking = _Ranking(dataset.objects, score_thresholds, size_errors, radius)
    shortlist_size = max(_MIN_SHORTLIST_SIZE, _SHORTLIST_FACTOR * count)
    rows, _ = ranking.select(candidates, shortlist_size, np.zeros((len(candidates), 1)))
    shortlist = _drop_ground_duplicates(dataset, candidates[rows])

    step = max(1, -(-len(dataset.objects) // _MAX_REFERENCE_COUNT))
    descriptors = describe_ground(Instances.concatenate([shortlist, dataset.objects[::step]]))
    rows, reasons = ranking.select(shortlist, count, *np.split(descriptors, [len(shortlist)]))
    return shortlist[rows], [REASONS[reason] for reason in reasons]


class _Ranking:
    """Greedy selection by gain, which is the sum of one term for each of `REASONS`.

    Each selection counts as a label: it makes its class less rare and its ground more familiar,
    and lowers the priority of its class and of its surroundings.
    """

    def __init__(
        self, labels: Instances, thresholds: np.ndarray, size_errors: np.ndarray, radius: float
    ) -> None:
        self.thresholds, self.radius = thresholds, radius
        self.label_counts = np.bincount(labels.class_index, minlength=len(thresholds))
        is_box = labels.annotation_type != AnnotationType.POINT
        self.box_counts = np.bincount(labels.class_index[is_box], minlength=len(thresholds))
        self.size_weights = np.interp(size_errors, (_MIN_SIZE_ERROR, _MAX_SIZE_ERROR), (0, 1))
        self.sufficient_count = max(_SUFFICIENT_LABEL_COUNT, self.label_counts.mean() / 2)

    def select(
        self,
        candidates: Instances,
        count: int,
        descriptors: np.ndarray,
        references: np.ndarray | None = None,
    ) -> tuple[np.ndarray, list[int]]:
        """Return the rows of up to `count` candidates, and the index of each one's largest term.

        Args:
            candidates: Scored boxes.
            count: The number to select.
            descriptors: (N, K) of the ground around the candidates.
            references: (M, K) of the ground around labels. Without them, all ground is familiar.
        """
        classes, centers = candidates.class_index, candidates.corners.mean(1)
        probabilities = _estimate_probabilities(candidates, self.thresholds)
        # Mining finds background without a label, so a likely object is worth more than even odds.
        uncertainty = _UNCERTAINTY_WEIGHT * probabilities**2 * (1 - probabilities)
        plausibility = _NOVELTY_WEIGHT * np.sqrt(probabilities).clip(_MIN_PLAUSIBILITY)
        distances = np.full(len(candidates), 0.0 if references is None else np.inf)
        for reference in () if references is None else references:
            distances = np.minimum(distances, np.square(descriptors - reference).sum(1))
        # Only a true object helps a class, and detections on unfamiliar ground are often false.
        reliability = probabilities * np.exp(-distances).clip(_MIN_FAMILIARITY)
        first, second = find_coincident_pairs(candidates, candidates)
        selected_counts, expected_counts = np.zeros((2, len(self.thresholds)))
        crowding, rows, reasons = np.ones(len(candidates)), list[int](), list[int]()
        while len(rows) < count and np.isfinite(crowding).any():
            rarity = 1 - (self.label_counts + expected_counts) / self.sufficient_count
            box_ratios = (self.box_counts + expected_counts) / _SUFFICIENT_BOX_COUNT
            terms = [
                uncertainty,
                reliability * rarity.clip(0)[classes],
                reliability * (self.size_weights / (1 + box_ratios))[classes],
                plausibility * (1 - np.exp(-distances)).clip(_MIN_PLAUSIBILITY),
            ]
            row = int((sum(terms) / crowding / np.sqrt(1 + selected_counts)[classes]).argmax())
            rows.append(row)
            reasons.append(int(np.argmax([term[row] for term in terms])))
            selected_counts[classes[row]] += 1
            expected_counts[classes[row]] += reliability[row]
            distances = np.minimum(distances, np.square(descriptors - descriptors[row]).sum(1))
            neighbors = np.flatnonzero(candidates.image_index == candidates.image_index[row])
            crowding[neighbors] += np.hypot(*(centers[neighbors] - centers[row]).T) < self.radius
            crowding[second[first == row]] = crowding[row] = np.inf
        return np.array(rows, int), reasons


def _estimate_probabilities(detections: Instances, thresholds: np.ndarray) -> np.ndarray:
    """Return a heuristic probability that each detection is an object."""
    even_odds_scores = _EVEN_ODDS_SCORE * thresholds[detections.class_index]
    odds = (detections.score / even_odds_scores) ** _ODDS_EXPONENT
    return odds / (1 + odds)


def _select_unanswered(
    dataset: Dataset, candidates: Instances, thresholds: np.ndarray
) -> Instances:
    """Return the best candidates of each class at which the labels and the areas say nothing."""
    import shapely

    candidates = candidates[~candidates.is_degenerate]
    matches = match_detections_to_labels(candidates, dataset.objects, len(thresholds))
    candidates = matches.unmatched_detections
    is_answered = dataset.is_completely_labeled(candidates.image_index, candidates.corners.mean(1))
    is_answered[find_coincident_pairs(candidates, dataset.objects)[0]] = True
    rows_by_image = replace(dataset, objects=candidates).group_rows_by_image()
    for name, rows in zip(dataset.names, rows_by_image, strict=True):
        blocks, corners = dataset.excluded_blocks.get(name, ()), candidates.corners[rows]
        is_answered[rows] |= intersects_blocks(blocks, compute_hboxes(corners)) if blocks else False
        if len(rows) and name in dataset.areas:
            shapes = shapely.polygons(corners)
            areas = np.array([area.polygon for area in dataset.areas[name]], object)
            indices, area_indices = shapely.STRtree(areas).query(shapes, "intersects")
            pairs = shapes[indices], areas[area_indices]
            smaller_areas = np.minimum(*map(shapely.area, pairs))
            fractions = shapely.area(shapely.intersection(*pairs)) / smaller_areas
            is_answered[rows[indices[fractions > _MIN_AREA_FRACTION]]] = True
    candidates = candidates[~is_answered]
    order = np.argsort(np.abs(_estimate_probabilities(candidates, thresholds) - 0.7), kind="stable")
    by_class = (order[candidates.class_index[order] == index] for index in range(len(thresholds)))
    return Instances.concatenate([candidates[r[:_MAX_CANDIDATES_PER_CLASS]] for r in by_class])


def _drop_ground_duplicates(dataset: Dataset, candidates: Instances) -> Instances:
    """Drop those that show an object which an overlapping raster has as a label or a candidate."""
    candidates = replace(candidates, origin=np.full_like(candidates.origin, Origin.MODEL_LABELED))
    objects = Instances.concatenate([candidates, dataset.objects])
    located = MapObjects.from_dataset(replace(dataset, objects=objects))
    return candidates[~located.is_duplicate[: len(candidates)]]
