"""Collating the labels of mosaic cells into padded targets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from spwood_data.geometry.boxes import rotate_into_frame
from spwood_data.structures.instances import AnnotationType
from spwood_train.data.batch import Targets
from spwood_train.data.training_set import TrainingSet
from spwood_train.data.transforms.affine import AffineTransform
from spwood_train.data.transforms.mosaic import Cell

_SLOT_MULTIPLE = 8  # limits the number of distinct tensor shapes
# Points spread over a box, in units of its w and h, in homogeneous coordinates.
_BOX_SAMPLES = np.array([(x, y, 1) for x in np.linspace(-0.4, 0.4, 5) for y in (-1 / 3, 0, 1 / 3)])


class CellContent(NamedTuple):
    """A mosaic cell, and the one or two views of a scene that fill it."""

    cell: Cell
    transforms: tuple[AffineTransform, ...]
    rows: np.ndarray  # of all the scene's labels in the training set


def collate_targets(
    training_set: TrainingSet,
    contents: Sequence[CellContent],
    tile_count: int,
    min_visible: float = 0,
) -> Targets:
    """Return the targets of the objects whose center lies inside a cell in any of its views.

    Args:
        training_set: The labels that `CellContent.rows` refers to.
        contents: The cells of all tiles. Each has the same number of views.
        tile_count: The number of tiles per view.
        min_visible: The fraction of a box that the cell must hold too, except for its anchor.
    """
    projections = [
        _project_centers(training_set.boxes, content, min_visible) for content in contents
    ]
    rows, centers, is_visible = (np.concatenate(p, -1) for p in zip(*projections, strict=True))
    cell_index = np.repeat(np.arange(len(contents)), [len(p[0]) for p in projections])
    poses = [[(t.rotation, t.flip_sign, t.scale) for t in c.transforms] for c in contents]
    rotation, flip_sign, scale = np.transpose(poses).take(cell_index, -1)
    matrices = np.stack([[t.matrix.T for t in c.transforms] for c in contents], 1)

    labels, (w, h, angle) = training_set.dataset.objects[rows], training_set.boxes[rows, 2:].T
    # A round object's box does not rotate with the image, and its hbox has been fitted to it.
    is_round = training_set.is_round[labels.class_index]
    is_fitted = is_round & (labels.annotation_type == AnnotationType.HBOX)
    angles = np.where(is_round, 0, rotation + flip_sign * angle)

    def to_tensor(values: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(values).expand(len(matrices), *values.shape[values.ndim > 1 :])
        return tensor.float() if tensor.is_floating_point() else tensor

    targets = Targets(
        boxes=to_tensor(np.stack([centers[:, 0], centers[:, 1], w * scale, h * scale, angles], -1)),
        is_visible=to_tensor(is_visible),
        class_index=to_tensor(labels.class_index),
        annotation_type=to_tensor(np.where(is_fitted, AnnotationType.RBOX, labels.annotation_type)),
        is_round=to_tensor(is_round),
        outline=to_tensor(training_set.outlines[rows] @ matrices.take(cell_index, 1)),
        cell_index=to_tensor(cell_index),
        rotation=to_tensor(rotation),
        flip_sign=to_tensor(flip_sign),
        scale=to_tensor(scale),
        score=to_tensor(labels.score),
    )
    tile_index = np.array([content.cell.tile_index for content in contents])[cell_index]
    return _group_by_tile(targets, tile_index, tile_count)


def _project_centers(
    boxes: np.ndarray, content: CellContent, min_visible: float
) -> tuple[np.ndarray, ...]:
    """Return n rows, their (views, 2, n) centers in the tile, and their (views, n) visibility."""
    cell, scene_centers = content.cell, boxes.take(content.rows, 0)[:, :2].T
    centers = np.array(
        [t.matrix @ scene_centers + t.translation[:, None] for t in content.transforms]
    )
    is_visible = ((centers >= 0) & (centers < [[cell.width], [cell.height]])).all(1)
    for view, is_shown in zip(content.transforms, is_visible, strict=True):
        if min_visible and len(shown := boxes[content.rows[is_shown]]):
            is_anchor = (shown[:, :2] == view.anchor).all(1)
            fractions = _estimate_visible_fractions(shown, view, cell)
            is_shown[is_shown.nonzero()] = is_anchor | (fractions >= min_visible)
    indices = np.flatnonzero(is_visible.any(0))
    tile_centers = centers.take(indices, -1) + np.array([[cell.left], [cell.top]])
    return content.rows[indices], tile_centers, is_visible.take(indices, -1)


def _estimate_visible_fractions(boxes: np.ndarray, view: AffineTransform, cell: Cell) -> np.ndarray:
    """Return the fraction of each of the scene's (N, 5) boxes that lies inside the cell."""
    x, y, w, h, angles = boxes.T
    axes = rotate_into_frame(w, 0 * h, -angles), rotate_into_frame(0 * w, h, -angles)
    frames = np.stack([*axes, (x, y)], 1)
    points = _BOX_SAMPLES @ np.tensordot(view.matrix, frames, 1) + view.translation[:, None, None]
    is_inside = (points >= 0) & (points < np.array([cell.width, cell.height])[:, None, None])
    return (is_inside[0] & is_inside[1]).mean(0)


def _group_by_tile(targets: Targets, tile_index: np.ndarray, tile_count: int) -> Targets:
    """Rearrange (views, n, ...) columns as (views * tile_count, slots, ...), keeping the order."""
    object_count, counts = len(tile_index), np.bincount(tile_index, minlength=tile_count)
    slot_count = (counts.max() // _SLOT_MULTIPLE + 1) * _SLOT_MULTIPLE
    sources = np.full((tile_count, slot_count), object_count)  # the index of the padding slot
    sources[np.arange(slot_count) < counts[:, None]] = tile_index.argsort(kind="stable")
    indices = torch.from_numpy(sources)
    return Targets._make(
        column[:, indices].flatten(0, 1).contiguous()
        for column in targets.pad_slots(object_count + 1)
    )
