"""Converting rotated boxes to horizontal boxes or points."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.geometry.boxes import compute_hbox_corners, compute_hboxes
from spwood_data.sampling.hashing import draw_uniform, hash_objects, rank_objects
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import AnnotationType


def weaken_labels(
    dataset: Dataset, mix: Sequence[int], seed: int = 0, jitter: float = 0
) -> Dataset:
    """Replace boxes with the hbox or the mean of their corners.

    Args:
        dataset: The labels. None may be weaker than the type that it is assigned.
        mix: The ratio of rotated boxes to hboxes to points, met in each class to within one object.
        seed: The key of the hashes.
        jitter: The maximum error, as a fraction of the object's extent: of a point along the
            object's axes, and of each side of an hbox.
    """
    objects, types = dataset.objects, _assign_annotation_types(dataset, mix, seed)
    hboxes, centers = compute_hboxes(objects.corners), objects.corners.mean(1, keepdims=True)
    if jitter:
        errors = jitter * draw_uniform(hash_objects(dataset, f"jitter {seed}"), 4)
        sizes = hboxes[:, [2, 3, 2, 3]] - hboxes[:, [0, 1, 0, 1]]
        hboxes = (hboxes + errors * sizes).round(6)
        sides = objects.corners[:, [1, 3]] - objects.corners[:, :1]
        centers += (errors[:, :2, None] * sides).sum(1, keepdims=True)
    choices = np.broadcast_arrays(objects.corners, compute_hbox_corners(hboxes), centers.round(6))
    weak = replace(objects, annotation_type=types, corners=np.choose(types[:, None, None], choices))
    is_ambiguous = dataset.is_box_type_ambiguous and mix[0] > 0
    return replace(dataset, objects=weak, is_box_type_ambiguous=is_ambiguous)


def _assign_annotation_types(dataset: Dataset, mix: Sequence[int], seed: int) -> np.ndarray:
    objects, old_types = dataset.objects, dataset.objects.annotation_type
    ranks, sizes = rank_objects(hash_objects(dataset, f"kind {seed}"), objects.class_index)
    # An object gets the type whose interval of the cumulative mix contains (rank + 1/2) / size.
    ends = np.cumsum(mix)[:2]
    types = ((2 * ranks + 1)[:, None] * sum(mix) >= 2 * sizes[:, None] * ends).sum(1, np.int8)
    if (is_stronger := types < old_types).any():
        old, new = (AnnotationType(t[is_stronger][0]).name.lower() for t in (old_types, types))
        raise SpwoodError(
            f"Some labels are {old} and cannot become {new}. Weaken a split of stronger labels."
        )
    # A box without area would look like a valid label once weakened, so it keeps its type.
    return np.where(objects.is_degenerate, old_types, types)
