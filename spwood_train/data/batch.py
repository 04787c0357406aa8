"""The inputs and targets of one training step."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Targets(NamedTuple):
    """The labels of B tiles, padded to N slots each, in tile pixels and radians.

    All first views come before any second views, and an object has the same slot in both.

    A rotated box has w as its long side. A horizontal box is rotated with the view. A point has
    the box of its estimated region, whose size is zero if no region was found.
    """

    boxes: Tensor  # (B, N, 5) cx, cy, w, h, angle
    is_visible: Tensor  # (B, N) False for padding, and for an object outside this view
    class_index: Tensor  # (B, N)
    annotation_type: Tensor  # (B, N) AnnotationType
    is_round: Tensor  # (B, N) whether the class has no orientation
    outline: Tensor  # (B, N, K, 2) a point's region, as offsets from the point
    cell_index: Tensor  # (B, N) the mosaic cell that contains the object
    rotation: Tensor  # (B, N) the angle of the scene's x axis in the view
    flip_sign: Tensor  # (B, N) -1 in a flipped view, else 1
    scale: Tensor  # (B, N) view pixels per scene pixel
    score: Tensor  # (B, N) the loss weight: 1 for a given label, less for a pseudo-label

    @property
    def may_contain_points(self) -> bool:
        """Whether the dataset has points. It reads only a shape (K > 0), so it never syncs."""
        return self.outline.shape[-2] > 0

    @property
    def slot_count(self) -> int:
        return self.class_index.shape[1]

    def pad_slots(self, slot_count: int) -> Targets:
        """Append empty slots up to `slot_count`. They have a `scale` of 1 and are otherwise 0."""
        if (padding := slot_count - self.slot_count) <= 0:
            return self
        padded = Targets._make(
            pad(column, (0, 0) * (column.dim() - 2) + (0, padding)) for column in self
        )
        padded.scale[:, self.slot_count :].fill_(1)
        return padded


class Batch(NamedTuple):
    """B labeled and U unlabeled tiles of T x T pixels and C channels."""

    labeled_images: Tensor  # (B, T, T, C) uint8
    targets: Targets
    incomplete_mask: Tensor  # (B, T / S, T / S) at the finest stride S; labels may be missing
    unlabeled_images: Tensor  # (U, T, T, C) uint8
    color_matrices: Tensor  # (B + U, 3, 4) the student's color jitter for each tile
    blur_sigmas: Tensor  # (U,) in pixels
    image_indices: Tensor  # (n,) the source image of each mosaic cell

    def to(self, device: torch.device) -> Batch:
        def move_tensor(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=tensor.is_pinned())

        targets = Targets(*map(move_tensor, self.targets))
        return Batch(move_tensor(self.labeled_images), targets, *map(move_tensor, self[2:]))
