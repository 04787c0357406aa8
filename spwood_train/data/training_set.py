"""The prepared training set, and the mined labels that extend it."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from spwood_data.completion.label_matching import find_duplicates
from spwood_data.geometry.boxes import compute_corners, compute_enclosing_boxes
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Instances, Origin
from spwood_train.config.schema import DataConfig
from spwood_train.data.image_cache import ImageCache

MAX_PSEUDO_LABEL_SCORE = 0.99  # below the loss weight of a given label
_NO_ROWS = np.zeros((0, 8))


class MinedLabels(NamedTuple):
    """The pseudo-labels and hard negatives of one mining round, in resized pixels.

    `boxes` is kept beside `instances`, because converting corners back to boxes would round.
    """

    instances: Instances  # their corners are computed from `boxes`
    boxes: np.ndarray  # (N, 5) cx, cy, w, h, angle
    is_pseudo_label: np.ndarray  # (N,) False for a hard negative

    @property
    def pseudo_labels(self) -> Instances:
        return self.instances[self.is_pseudo_label]

    @classmethod
    def from_instances(cls, pseudo_labels: Instances, hard_negatives: Instances) -> Self:
        detections = Instances.concatenate([pseudo_labels, hard_negatives])
        boxes = compute_enclosing_boxes(detections.corners)
        instances = replace(detections, corners=compute_corners(boxes))
        return cls(instances, boxes, np.arange(len(boxes)) < len(pseudo_labels))

    @classmethod
    def from_arrays(
        cls, pseudo_labels: np.ndarray = _NO_ROWS, hard_negatives: np.ndarray = _NO_ROWS
    ) -> Self:
        """Invert `to_arrays` exactly. Without arguments, the result is empty."""
        rows = np.vstack([pseudo_labels, hard_negatives])
        (image_index, class_index, score), boxes = rows[:, :3].T, rows[:, 3:]
        corners = compute_corners(boxes)
        instances = Instances.from_arrays(image_index, class_index, corners, score=score)
        return cls(instances, boxes, np.arange(len(boxes)) < len(pseudo_labels))

    def to_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the pseudo-labels and the hard negatives in the checkpoint's format.

        Each is (N, 8) float64: image index, class index, score, cx, cy, w, h, angle.
        """
        mined = self.instances
        rows = np.column_stack([mined.image_index, mined.class_index, mined.score, self.boxes])
        return rows[self.is_pseudo_label], rows[~self.is_pseudo_label]


@dataclass(frozen=True)
class TrainingSet:
    """A dataset with the quantities that were inferred from its given labels.

    Attributes:
        dataset: In pixels at the run's ground resolution, which are those of the files unless
            `image_cache.factors` resample them. Given labels only, until `add_mined_labels`.
        image_cache: The resized images.
        boxes: (N, 5) for each label, as `Targets` describes, in resized pixels.
        outlines: (N, K, 2) each point's region as offsets from the point, in resized pixels.
        is_round: For each class, whether it has no orientation.
        pseudo_labels: The dataset's unreviewed model-labelled boxes, in its pixels.
        hard_negatives: Scored detections of background, in resized pixels.
    """

    dataset: Dataset
    image_cache: ImageCache
    boxes: np.ndarray
    outlines: np.ndarray
    is_round: np.ndarray
    pseudo_labels: Instances = field(default_factory=lambda: Instances.concatenate([]))
    hard_negatives: Instances = field(default_factory=lambda: Instances.concatenate([]))

    def resolve_config(self, config: DataConfig) -> DataConfig:
        """Return `config` with the inferred scale, round classes, value range and resolution."""
        names = tuple(np.array(self.dataset.classes, object)[self.is_round])
        scale, value_range = self.image_cache.scale, self.image_cache.value_range
        config = replace(config, resolution=self.image_cache.resolution)
        return replace(config, scale=scale, round_classes=names, value_range=value_range)

    def count_labeled_scenes(self) -> np.ndarray:
        """Return, for each class, the number of scenes that hold one of its given labels."""
        objects = self.dataset.objects
        given = objects[objects.origin != Origin.MODEL_LABELED]
        classes, _ = np.unique([given.class_index, given.image_index], axis=1)
        return np.bincount(classes, minlength=len(self.dataset.classes))

    def select_labels(self, mask: np.ndarray) -> Self:
        """Return the set with only the labels at which the (N,) `mask` is true."""
        dataset = replace(self.dataset, objects=self.dataset.objects[mask])
        return replace(self, dataset=dataset, boxes=self.boxes[mask], outlines=self.outlines[mask])

    def add_mined_labels(self, mined: MinedLabels) -> Self:
        """Return the set with its pseudo-labels as rotated boxes of origin MODEL_LABELED.

        A mined object replaces an unreviewed box of the same object. The other unreviewed boxes
        are retained, and none of them is trained as a hard negative.
        """
        scale, is_pseudo_label = self.image_cache.scale, mined.is_pseudo_label
        origin = np.full_like(mined.instances.origin, Origin.MODEL_LABELED)
        instances = replace(mined.instances, corners=mined.instances.corners / scale, origin=origin)
        added = instances[is_pseudo_label]
        retained = self.pseudo_labels[~find_duplicates(self.pseudo_labels, added)]
        retained_boxes = compute_enclosing_boxes(retained.corners * scale)
        objects = Instances.concatenate([self.dataset.objects, added, retained])
        is_negative = ~is_pseudo_label & ~find_duplicates(instances, retained)
        return replace(
            self,
            dataset=replace(self.dataset, objects=objects),
            boxes=np.vstack([self.boxes, mined.boxes[is_pseudo_label], retained_boxes]),
            outlines=np.pad(self.outlines, [(0, len(added) + len(retained)), (0, 0), (0, 0)]),
            hard_negatives=mined.instances[is_negative],
        )
