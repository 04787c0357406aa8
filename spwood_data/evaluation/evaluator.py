"""Evaluating detections against ground truth, per class and on average."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.evaluation.matching import Matches, match_detections
from spwood_data.evaluation.protocol import DOTA_PROTOCOL, EvaluationProtocol
from spwood_data.evaluation.tile_protocol import cut_into_tiles
from spwood_data.structures.dataset import Dataset

_IOU_RANGE = [percent / 100 for percent in range(50, 100, 5)]


@dataclass(frozen=True)
class ClassMetrics:
    """The metrics of one class. Each AP is from 0 to 1, or None without ground truth."""

    ap: float | None  # at the protocol's IoU
    ap75: float | None
    ap50_95: float | None  # the mean over IoUs of 0.5, 0.55, ... 0.95
    object_count: int
    detection_count: int

    def to_json(self) -> dict[str, Any]:
        return {
            "ap": self.ap,
            "ap75": self.ap75,
            "ap50_95": self.ap50_95,
            "objects": self.object_count,
            "detections": self.detection_count,
        }


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`, with the metrics by class name."""

    classes: dict[str, ClassMetrics]
    protocol: EvaluationProtocol
    ignored_detection_count: int  # those in images that have no label file
    matches: Matches = field(repr=False, compare=False)

    @property
    def image_count(self) -> int:
        return len(self.matches.ground_truth.names)

    @property
    def mean_ap(self) -> float:
        return self.compute_mean("ap")

    def compute_mean(self, metric_name: str) -> float:
        """Average `ap`, `ap75` or `ap50_95` over the classes that have ground truth."""
        aps = [getattr(m, metric_name) for m in self.classes.values() if m.ap is not None]
        return math.fsum(aps) / len(aps)

    def to_json(self) -> dict[str, Any]:
        return {
            "mAP": self.mean_ap,
            "mAP75": self.compute_mean("ap75"),
            "mAP50_95": self.compute_mean("ap50_95"),
            "classes": {name: metrics.to_json() for name, metrics in self.classes.items()},
            "protocol": self.protocol.to_json(),
            "images": self.image_count,
            "detections_left_out": self.ignored_detection_count,
        }


def evaluate(
    detections: Dataset, truth: Dataset, protocol: EvaluationProtocol = DOTA_PROTOCOL
) -> Evaluation:
    """Compute the average precision of each class. Images and classes are paired by name.

    Args:
        detections: Scored boxes in whole scenes. Those in images without labels are ignored.
        truth: The ground truth, in the same coordinates.
        protocol: The IoU threshold, AP metric and other rules.
    """
    detections = detections.align_classes(truth.classes)
    truth = replace(truth.select_images(truth.is_labeled), classes=detections.classes)
    sides = (
        cut_into_tiles(detections, truth) if protocol.name == "mmrotate" else (detections, truth)
    )
    known_names = {*truth.names, *sides[1].names}
    is_known = np.array([name in known_names for name in detections.names], bool)
    ignored_count = int((~is_known[detections.objects.image_index]).sum())
    if ignored_count and ignored_count == len(detections.objects):
        raise SpwoodError(
            f"No detection is in a labelled image: the detections name '{detections.names[0]}' "
            f"and the labels '{truth.names[0]}'. Merge tiles first, or correct `data`."
        )
    truth = sides[1]
    predicted = sides[0].align_images(truth).objects
    if protocol.get_ignore_mask(truth.objects).all():
        raise SpwoodError("The ground truth has no object that is not marked difficult.")
    predicted = predicted[np.lexsort((-predicted.score, predicted.class_index))]
    indices = match_detections(predicted, truth.objects, protocol, {protocol.iou, *_IOU_RANGE})
    matches = Matches(truth, predicted, indices[protocol.iou], indices)
    return Evaluation(_compute_class_metrics(matches, protocol), protocol, ignored_count, matches)


def _compute_class_metrics(
    matches: Matches, protocol: EvaluationProtocol
) -> dict[str, ClassMetrics]:
    is_ignored = protocol.get_ignore_mask(matches.ground_truth.objects)
    thresholds = matches.indices_by_iou
    aps = {iou: matches.compute_class_aps(iou, protocol.metric, is_ignored) for iou in thresholds}
    object_counts, metrics = matches.count_objects(is_ignored), {}
    for index, rows in enumerate(matches.get_class_slices()):
        ap_sum = math.fsum(aps[iou][index] or 0 for iou in _IOU_RANGE)
        ap50_95 = ap_sum / len(_IOU_RANGE) if object_counts[index] else None
        ap, ap75 = aps[protocol.iou][index], aps[0.75][index]
        name, detection_count = matches.ground_truth.classes[index], rows.stop - rows.start
        metrics[name] = ClassMetrics(ap, ap75, ap50_95, object_counts[index], detection_count)
    return metrics
