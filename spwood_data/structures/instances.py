"""Labels or detections, stored as one array per attribute."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from typing import Self

import numpy as np

from spwood_data.geometry.boxes import compute_area, compute_hbox_corners, compute_hboxes

BOX_CENTER = (0.5, 0.5, 0.5, 0.5)  # the `Instances.weak_label` of a box that records none
_ORIGIN_TEXTS = ("given", "refined", "model-labelled")


class AnnotationType(IntEnum):
    """The geometry of a label, from the strongest supervision to the weakest."""

    RBOX = 0
    HBOX = 1
    POINT = 2


class Origin(IntEnum):
    """Who made a label."""

    GIVEN = 0  # a person
    REFINED = 1  # a model, from a person's point or horizontal box
    MODEL_LABELED = 2  # a model alone

    @property
    def text(self) -> str:
        """The spelling in files, JSON keys and messages."""
        return _ORIGIN_TEXTS[self]

    @classmethod
    def from_text(cls, text: object) -> Origin | None:
        """Return the origin with this spelling, or None for any other text."""
        key = str(text).strip().lower()
        return cls(_ORIGIN_TEXTS.index(key)) if key in _ORIGIN_TEXTS else None


@dataclass(frozen=True)
class Instances:
    """Labels or detections, one row each. Indexing selects rows of every column together."""

    image_index: np.ndarray  # index into Dataset.names
    class_index: np.ndarray  # index into Dataset.classes
    corners: np.ndarray  # (N, 4, 2) pixels; a point is the same corner four times
    annotation_type: np.ndarray  # AnnotationType
    difficult: np.ndarray  # 0, 1, or 2 for an object truncated by a tile's edge
    score: np.ndarray  # 1 for a given label
    origin: np.ndarray  # Origin
    # (N, 4) the point or horizontal box that a REFINED box was made from: x0, y0, x1, y1 as
    # fractions of the box's hbox, so that shifting or scaling `corners` keeps it valid.
    weak_label: np.ndarray

    @classmethod
    def from_arrays(
        cls,
        image_index: Sequence[int] | np.ndarray | int,
        class_index: Sequence[int] | np.ndarray | int,
        corners: Sequence[object] | np.ndarray,
        annotation_type: Sequence[int] | np.ndarray | int = AnnotationType.RBOX,
        difficult: Sequence[int] | np.ndarray | int = 0,
        score: Sequence[float] | np.ndarray | float = 1.0,
        origin: Sequence[int] | np.ndarray | int = Origin.GIVEN,
        weak_label: Sequence[object] | np.ndarray = BOX_CENTER,
    ) -> Self:
        """Create instances from lists or arrays. A scalar is broadcast to every row."""
        corners = np.asarray(corners, np.float64).reshape(-1, 4, 2)
        count = len(corners)
        return cls(
            np.full(count, image_index, np.int64),
            np.full(count, class_index, np.int64),
            corners,
            np.full(count, annotation_type, np.int8),
            np.full(count, difficult, np.int8),
            np.full(count, score, np.float64),
            np.full(count, origin, np.int8),
            np.full((count, 4), np.reshape(np.array(weak_label), (-1, 4)), np.float64),
        )

    @classmethod
    def concatenate(cls, items: Sequence[Instances]) -> Self:
        """Join the rows of `items`, which may be empty."""
        items = [cls.from_arrays(0, 0, []), *items]
        return cls(*(np.concatenate([getattr(i, f.name) for i in items]) for f in fields(cls)))

    def __len__(self) -> int:
        return len(self.image_index)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        columns = (getattr(self, field.name) for field in fields(self))
        if not isinstance(rows, np.ndarray):
            return type(self)(*(column[rows] for column in columns))
        if rows.dtype == bool:
            if rows.shape != (len(self),):
                raise IndexError(f"mask has shape {rows.shape}; expected ({len(self)},)")
            if rows.all():
                return self
            rows = np.flatnonzero(rows)  # once, rather than for each column
        # `take` copies whole rows, which is faster than indexing a column of several dimensions.
        return type(self)(*(column.take(rows, 0) for column in columns))

    @property
    def is_degenerate(self) -> np.ndarray:
        """(N,) mask of the boxes without area, as when their corners are collinear."""
        return (self.annotation_type != AnnotationType.POINT) & (compute_area(self.corners) < 1e-6)

    @property
    def weak_bounds(self) -> np.ndarray:
        """(N, 4) `weak_label` in pixels. A point is the same x and y twice."""
        starts, sizes = _compute_hbox_frames(self.corners)
        return (starts + self.weak_label * sizes).round(6)

    def compute_group_keys(self, class_count: int) -> np.ndarray:
        """Return (N,) integers that are equal for the rows of one image and class."""
        return self.image_index * class_count + self.class_index

    def restore_weak_labels(self) -> Self:
        """Replace each refined box with the given point or horizontal box that it was made from."""
        is_refined = self.origin == Origin.REFINED
        if not is_refined.any():
            return self
        hboxes = self.weak_bounds
        is_point = (hboxes[:, :2] == hboxes[:, 2:]).all(1)
        types = np.where(is_point, AnnotationType.POINT, AnnotationType.HBOX)
        return replace(
            self,
            corners=np.where(is_refined[:, None, None], compute_hbox_corners(hboxes), self.corners),
            annotation_type=np.where(is_refined, types, self.annotation_type).astype(np.int8),
        ).confirm_labels(is_refined)

    def confirm_labels(self, mask: np.ndarray) -> Self:
        """Mark the rows under an (N,) boolean `mask` as given labels, keeping their corners."""
        return replace(
            self,
            score=np.where(mask, 1.0, self.score),
            origin=np.where(mask, np.int8(Origin.GIVEN), self.origin),
            weak_label=np.where(mask[:, None], BOX_CENTER, self.weak_label),
        )

    @property
    def is_axis_aligned(self) -> np.ndarray:
        """(N,) mask of the objects that fill their hbox."""
        hboxes = compute_hboxes(self.corners)
        return compute_area(self.corners) >= (1 - 1e-6) * (hboxes[:, 2:] - hboxes[:, :2]).prod(1)


def encode_weak_labels(weak_bounds: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Return `Instances.weak_label` for (N, 4) pixel bounds and the (N, 4, 2) boxes made from them.

    NaN bounds stand for the box's center.
    """
    starts, sizes = _compute_hbox_frames(corners)
    offsets = weak_bounds - starts
    is_defined = (sizes > 0) & ~np.isnan(offsets)
    return np.divide(offsets, sizes, out=np.full(sizes.shape, 0.5), where=is_defined)


def _compute_hbox_frames(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 4) x, y, x, y of each hbox's top left corner, and its w, h, w, h."""
    hboxes = compute_hboxes(corners)
    starts = hboxes[:, [0, 1, 0, 1]]
    return starts, hboxes[:, [2, 3, 2, 3]] - starts
