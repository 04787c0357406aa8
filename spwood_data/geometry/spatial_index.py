"""Finding the pairs of overlapping boxes through a spatial index.

Throughout, `first` and `second` are (N, 4, 2) and (M, 4, 2) corners, and `first_groups` and
`second_groups` are (N,) and (M,) non-negative integers. Only boxes of one group are compared.
"""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from spwood_data.concurrency import map_in_threads
from spwood_data.geometry.boxes import compute_area, compute_hboxes
from spwood_data.geometry.iou import compute_indexed_iou

if TYPE_CHECKING:
    import shapely

# An IoU that mathematically equals a threshold must not exceed it by a rounding error.
IOU_TOLERANCE = 1e-9
_CHUNK_SIZE = 8192  # rows or pairs per thread task
_MAX_BATCH_PAIRS = 1 << 20  # candidates held at a time; each takes about 150 bytes
_MAX_SWEEP_PAIRS = 64  # per box, on average; beyond it, building and querying a tree costs less


def find_overlapping_pairs(
    first: np.ndarray,
    first_groups: np.ndarray,
    second: np.ndarray,
    second_groups: np.ndarray,
    iou_threshold: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (2, P) pairs (i, j) with an IoU strictly above `iou_threshold`, and their IoUs."""
    batches = iterate_overlapping_pairs(first, first_groups, second, second_groups, iou_threshold)
    pairs, ious = zip((np.zeros((2, 0), np.int64), np.zeros(0)), *batches, strict=True)
    return np.concatenate(pairs, 1), np.concatenate(ious)


def iterate_overlapping_pairs(
    first: np.ndarray,
    first_groups: np.ndarray,
    second: np.ndarray,
    second_groups: np.ndarray,
    iou_threshold: float,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield `find_overlapping_pairs` in bounded batches, by ascending i. No i spans two batches."""
    if not len(first) or not len(second):
        return
    index = PairIndex(first, first_groups, second, second_groups)
    for rows in index.iterate_batches(np.ones(len(first), bool)):
        candidates = index.find_candidates(rows, iou_threshold)
        yield filter_pairs_by_iou(first, second, candidates, iou_threshold)


def find_best_overlaps(
    first: np.ndarray,
    first_groups: np.ndarray,
    second: np.ndarray,
    second_groups: np.ndarray,
    iou_threshold: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each of `first`, the index in `second` with the highest IoU, and that IoU.

    Ties go to the lowest index. Without an IoU strictly above `iou_threshold`, they are -1 and 0.
    """
    best_index, best_iou = np.full(len(first), -1), np.zeros(len(first))
    batches = iterate_overlapping_pairs(first, first_groups, second, second_groups, iou_threshold)
    for (i, j), ious in batches:
        np.maximum.at(best_iou, i, ious)
        is_best = ious == best_iou[i]
        best_index[i] = len(second)
        np.minimum.at(best_index, i[is_best], j[is_best])
    return best_index, best_iou


class _Sweep(NamedTuple):
    """For each of `first`, a range of `order` that holds all that it overlaps along one axis."""

    order: np.ndarray  # (M,) the rows of `second`, by group and then by their lower bound
    starts: np.ndarray  # (N,)
    counts: np.ndarray  # (N,)


class PairIndex:
    """A spatial index of `second`, queried by rows of `first`. Neither may be empty.

    Without `second`, `first` is compared with itself, and only pairs with i < j are returned.
    A sweep along one axis finds the candidates, or an R-tree if it would visit too many.
    """

    def __init__(
        self,
        first: np.ndarray,
        first_groups: np.ndarray,
        second: np.ndarray | None = None,
        second_groups: np.ndarray | None = None,
    ) -> None:
        self.is_self_join = second is None
        self.groups = first_groups, first_groups if second_groups is None else second_groups
        hboxes, areas = compute_hboxes(first), compute_area(first)
        self.hboxes = hboxes, hboxes if second is None else compute_hboxes(second)
        self.areas = areas, areas if second is None else compute_area(second)
        # Groups are laid side by side in one plane, so that one tree serves them all.
        self.pitch = 2 * max(max(side.max(), -side.min()) for side in self.hboxes) + 1
        self.sweep = self._create_sweep(0)
        self.tree: shapely.STRtree | None = None
        self.max_counts = self.sweep.counts
        if self.max_counts.sum() > _MAX_SWEEP_PAIRS * sum(map(len, self.groups)):
            import shapely  # most commands never need it

            self.tree = shapely.STRtree(self._create_diagonals(1, slice(None)))
            self.max_counts = np.minimum(self.max_counts, self._create_sweep(1).counts)

    def iterate_batches(self, is_active: np.ndarray) -> Iterator[np.ndarray]:
        """Yield ascending rows of `first` in batches with a bounded number of candidate pairs.

        Args:
            is_active: (N,) mask of the rows to yield. The caller may clear it between batches.
        """
        counts, start = self.max_counts, 0
        while len(rows := start + np.flatnonzero(is_active[start:])):
            rows = rows[: max(1, np.searchsorted(np.cumsum(counts[rows]), _MAX_BATCH_PAIRS))]
            yield rows
            start = int(rows[-1]) + 1

    def find_candidates(self, rows: np.ndarray, iou_threshold: float) -> np.ndarray:
        """Return the (2, P) pairs of `rows` whose hboxes allow an IoU above `iou_threshold`."""
        (hboxes_a, hboxes_b), (areas_a, areas_b) = self.hboxes, self.areas
        tree = self.tree

        def query_chunk(start: int) -> np.ndarray:
            chunk = rows[start : start + _CHUNK_SIZE]
            i, j = self._query_sweep(chunk) if tree is None else self._query_tree(tree, chunk)
            if self.is_self_join:
                ordered = np.flatnonzero(i < j)
                i, j = i[ordered], j[ordered]
            a, b = hboxes_a.take(i, 0).T, hboxes_b.take(j, 0).T
            area_a, area_b = areas_a[i], areas_b[j]
            w, h = (np.minimum(a[k + 2], b[k + 2]) - np.maximum(a[k], b[k]) for k in (0, 1))
            max_area = np.minimum(w * h, np.minimum(area_a, area_b))
            is_candidate = max_area > iou_threshold * (area_a + area_b - max_area)
            return np.stack([i, j]).compress(is_candidate, 1)

        return np.concatenate(map_in_threads(query_chunk, range(0, len(rows), _CHUNK_SIZE)), 1)

    def _create_sweep(self, axis: int) -> _Sweep:
        (low, high), (other_low, other_high) = (
            [hboxes[:, column] + groups * self.pitch for column in (axis, axis + 2)]
            for hboxes, groups in zip(self.hboxes, self.groups, strict=True)
        )
        order = np.argsort(other_low, kind="stable")
        query_order = np.argsort(low)  # ordered queries make the binary searches much faster
        starts, ends = np.empty((2, len(low)), np.int64)
        max_high = np.maximum.accumulate(other_high[order])
        starts[query_order] = np.searchsorted(max_high, low[query_order])
        ends[query_order] = np.searchsorted(other_low[order], high[query_order], "right")
        return _Sweep(order, starts, ends - starts)

    def _query_sweep(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs (i, j) of the x sweep whose hboxes also overlap along y."""
        counts = self.sweep.counts[rows]
        offsets = self.sweep.starts[rows] - (np.cumsum(counts) - counts)
        j = self.sweep.order[np.repeat(offsets, counts) + np.arange(counts.sum())]
        hboxes, other_hboxes = self.hboxes
        overlaps = np.repeat(hboxes[rows, 1], counts) <= other_hboxes[:, 3][j]
        overlaps &= np.repeat(hboxes[rows, 3], counts) >= other_hboxes[:, 1][j]
        selected = np.flatnonzero(overlaps)
        return np.repeat(rows, counts)[selected], j[selected]

    def _query_tree(self, tree: shapely.STRtree, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs (i, j) whose hboxes overlap."""
        queries = tree.geometries[rows] if self.is_self_join else self._create_diagonals(0, rows)
        i, j = tree.query(queries)
        return rows[i], j

    def _create_diagonals(self, side: int, rows: np.ndarray | slice) -> np.ndarray:
        """Return the hboxes' diagonals of `first` (`side` 0) or `second` (1), shifted by group.

        The tree uses only a geometry's bounds, and a line is created faster than a rectangle.
        """
        import shapely

        # A square grid suits the tree's packing far better than one long row.
        cells = np.divmod(self.groups[side][rows], 256)
        shifts = np.stack(cells, -1) * self.pitch
        return np.asarray(
            shapely.linestrings(self.hboxes[side][rows].reshape(-1, 2, 2) + shifts[:, None])
        )


def filter_pairs_by_iou(
    first: np.ndarray, second: np.ndarray, pairs: np.ndarray, iou_threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (2, P) `pairs` with an IoU strictly above `iou_threshold`, and their IoUs."""
    chunks = np.array_split(pairs, pairs.shape[1] // _CHUNK_SIZE + 1, axis=1)
    ious = np.concatenate(map_in_threads(partial(compute_indexed_iou, first, second), chunks))
    is_above = ious > iou_threshold + IOU_TOLERANCE
    return pairs[:, is_above], ious[is_above]
