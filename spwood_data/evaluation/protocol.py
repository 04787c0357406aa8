"""The rules of an evaluation: DOTA's with its options, mmrotate's or Ultralytics'."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formats.dota_results import Task
from spwood_data.geometry.boxes import (
    compute_area,
    compute_corners,
    compute_enclosing_boxes,
    compute_hbox_corners,
    compute_hboxes,
)
from spwood_data.structures.instances import Instances

ApMetric = Literal["voc07", "all-point", "coco", "ultralytics"]
DifficultPolicy = Literal["ignore", "count"]
ProtocolName = Literal["dota", "mmrotate", "ultralytics", "probiou"]

# The options that each protocol fixes. DOTA's own scripts differ in all of them.
_FIXED_OPTIONS: dict[str, dict[str, Any]] = {
    "dota": {},
    "mmrotate": {"metric": "voc07", "difficult": "count", "task": 1},
    "ultralytics": {"metric": "coco", "difficult": "count", "task": 1},
    "probiou": {"metric": "ultralytics", "difficult": "count", "task": 1},
}


@dataclass(frozen=True)
class EvaluationProtocol:
    """The rules of an evaluation. The defaults are DOTA's, and `from_name` gives the others.

    Attributes:
        iou: A true positive needs an IoU above this threshold; or, except in `dota`, equal to it.
        metric: `voc07` and `coco` sample precision at 11 and 101 recalls; `all-point` at all.
            `ultralytics` interpolates it linearly at 101, for the protocol `probiou`.
        difficult: Whether difficult objects, and the detections matched to them, are ignored.
        task: DOTA's task: 1 compares rotated boxes, and 2 their hboxes.
        name: `dota` compares quadrilaterals in whole scenes, `mmrotate` their minimum-area
            rectangles in tiles, and `ultralytics` those rectangles in the images as given.
            `probiou` compares them by ProbIoU, as Ultralytics did in version 8.4.190.
    """

    iou: float = 0.5
    metric: ApMetric = "voc07"
    difficult: DifficultPolicy = "ignore"
    task: Task = 1
    name: ProtocolName = "dota"

    @classmethod
    def from_name(cls, name: ProtocolName, **options: Any) -> Self:
        """Return a named protocol with those `options` that are not None."""
        given = {key: value for key, value in options.items() if value is not None}
        return cls(name=name, **_FIXED_OPTIONS.get(name, {}) | given)

    def __post_init__(self) -> None:
        if not 0 <= self.iou < 1:
            raise SpwoodError(f"`iou` is a fraction in [0, 1), such as 0.5, not {self.iou:g}.")
        for name, value, literal in (
            ("protocol", self.name, ProtocolName),
            ("metric", self.metric, ApMetric),
            ("difficult", self.difficult, DifficultPolicy),
        ):
            if value not in (choices := get_args(literal)):
                raise SpwoodError(f"`{name}` is one of {', '.join(choices)}, not {value!r}.")
        if self.task not in get_args(Task):
            raise SpwoodError(f"`task` is 1 (rotated boxes) or 2 (horizontal), not {self.task}.")
        for name, expected in _FIXED_OPTIONS[self.name].items():
            if (actual := getattr(self, name)) != expected:
                raise SpwoodError(
                    f"`{name}` is {expected} in the {self.name} protocol, not {actual}. Omit "
                    f'`{name}`, or use `protocol="dota"`.'
                )

    def get_ignore_mask(self, objects: Instances) -> np.ndarray:
        """Return the (N,) mask of the ground-truth `objects` that do not count."""
        return (objects.difficult > 0) & (self.difficult == "ignore")

    def convert_for_task(self, objects: Instances) -> Instances:
        """Return the shapes to compare. Task 2 includes an hbox's last pixel, as VOC does."""
        if self.name != "dota":
            return replace(objects, corners=compute_corners(compute_opencv_boxes(objects.corners)))
        if self.task == 1:
            return objects
        hboxes = compute_hboxes(objects.corners) + np.array([0, 0, 1, 1])
        return replace(objects, corners=compute_hbox_corners(hboxes))

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "iou": self.iou,
            "metric": self.metric,
            "difficult": self.difficult,
            "task": self.task,
        }

    def __str__(self) -> str:
        difficult = "ignored" if self.difficult == "ignore" else "counted"
        overlap = "exact" if self.task == 1 else "Task 2"
        match = {
            "dota": f"{overlap} IoU above",
            "mmrotate": "tiles, rectangle IoU from",
            "ultralytics": "rectangle IoU from",
            "probiou": "ProbIoU from",
        }[self.name]
        rules = f"{match} {self.iou:g}, {self.metric} AP, difficult objects {difficult}"
        return f"{self.name} protocol: {rules}"


DOTA_PROTOCOL = EvaluationProtocol()


def compute_opencv_boxes(corners: np.ndarray) -> np.ndarray:
    """Return (N, 5) minimum-area boxes around (N, 4, 2) corners, as mmrotate and Ultralytics do.

    A quadrilateral often has two such boxes of equal area, and both tools take OpenCV's.
    """
    import cv2

    boxes = compute_enclosing_boxes(corners)
    box_areas = boxes[:, 2] * boxes[:, 3]
    is_rectangle = np.isclose(box_areas, compute_area(corners), rtol=1e-3)
    for row in np.flatnonzero(~is_rectangle):
        center, size, degrees = cv2.minAreaRect(corners[row].astype(np.float32))
        boxes[row] = *center, *size, np.radians(degrees)
    return boxes
