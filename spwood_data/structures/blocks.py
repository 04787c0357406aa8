"""Rectangles of an image that a dataset leaves out, as when they are held out for evaluation."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from spwood_data.images.reader import Block

type ImageBlocks = Mapping[str, tuple[Block, ...]]  # by image name; no value is empty

_FAR = 1 << 30  # beyond any pixel coordinate


def parse_blocks(record: Mapping[str, Sequence[Sequence[int]]]) -> ImageBlocks:
    """Convert a manifest's lists of left, top, right and bottom."""
    return {
        name: tuple((left, top, right, bottom) for left, top, right, bottom in blocks)
        for name, blocks in record.items()
        if blocks
    }


def is_inside_blocks(blocks: Sequence[Block], points: np.ndarray) -> np.ndarray:
    """Return the (N,) mask of the (N, 2) `points` that are in any of `blocks`."""
    mask, (x, y) = np.zeros(len(points), bool), points.T
    for left, top, right, bottom in blocks:
        mask |= (x >= left) & (x < right) & (y >= top) & (y < bottom)
    return mask


def intersects_blocks(blocks: Sequence[Block], hboxes: np.ndarray) -> np.ndarray:
    """Return the (N,) mask of the (N, 4) `hboxes` that share some area with any of `blocks`."""
    mask = np.zeros(len(hboxes), bool)
    for block in blocks:
        mask |= ((hboxes[:, :2] < block[2:]) & (hboxes[:, 2:] > block[:2])).all(1)
    return mask


def invert_blocks(blocks: Sequence[Block]) -> tuple[Block, ...]:
    """Return rectangles that cover the plane outside `blocks`."""
    xs, ys = (sorted({-_FAR, _FAR, *(v for b in blocks for v in b[axis::2])}) for axis in (0, 1))
    spans = itertools.product(itertools.pairwise(xs), itertools.pairwise(ys))
    cells = [(left, top, right, bottom) for (left, right), (top, bottom) in spans]
    return tuple(itertools.compress(cells, ~intersects_blocks(blocks, np.array(cells))))
