"""Counting labels as the paper does: once in each of the overlapping tiles that hold them."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.images.reader import read_image_size
from spwood_data.structures.dataset import Dataset
from spwood_data.tiling.tile_labels import assign_instances_to_windows
from spwood_data.tiling.windows import DEFAULT_TILE_GAP, DEFAULT_TILE_SIZE, compute_windows

_MAX_ASSUMED_SIDE = 1 << 16  # so that one mistyped coordinate does not give billions of windows
_SCENES_PER_BATCH = 16

type Size = tuple[int, int]  # width and height


class TileCounts(NamedTuple):
    classes: dict[str, int]
    assumed_size_count: int  # scenes with labels whose size is unknown


class TileCounter:
    """Counts the labels of datasets and splits, reading the size of each image once."""

    def __init__(self) -> None:
        self._read_size = cache(_read_size)
        self._extents: dict[int, dict[str, Size]] = {}  # by the id of a source

    def count_labels(self, dataset: Dataset, read_source: Callable[[], Dataset]) -> TileCounts:
        """Return the counts that `tile` would give with its default size and gap.

        Args:
            read_source: Returns the cached dataset that `dataset` was drawn from. It is called if
                an image is missing: that scene has the size that its label file states, or else is
                assumed to end at its outermost label.
        """
        sizes, assumed_count = {}, 0
        source: Dataset | None = None
        for index in np.flatnonzero(dataset.has_objects).tolist():
            name, path = dataset.names[index], dataset.paths[index]
            size = self._read_size(path) if path else None
            if size is None:
                source = source or read_source()
                if (size := source.stated_sizes.get(name)) is None:
                    size = self._get_extents(source).get(name) or self._get_extents(dataset)[name]
                    assumed_count += 1
            sizes[index] = size
        return TileCounts(_count_in_windows(dataset, sizes), assumed_count)

    def _get_extents(self, dataset: Dataset) -> dict[str, Size]:
        if id(dataset) not in self._extents:
            extents = np.ones((len(dataset.names), 2))
            np.maximum.at(extents, dataset.objects.image_index, dataset.objects.corners.max(1))
            sizes = np.ceil(extents.clip(max=_MAX_ASSUMED_SIDE)).astype(int).tolist()
            self._extents[id(dataset)] = dict(zip(dataset.names, map(tuple, sizes), strict=True))
        return self._extents[id(dataset)]


def _read_size(path: Path) -> Size | None:
    with contextlib.suppress(SpwoodError, OSError):
        return read_image_size(path)
    return None


def _count_in_windows(dataset: Dataset, sizes: Mapping[int, Size]) -> dict[str, int]:
    objects = dataset.objects
    tiled_indices = [index for index, size in sizes.items() if max(size) > DEFAULT_TILE_SIZE]
    class_indices = [objects.class_index[~np.isin(objects.image_index, tiled_indices)]]
    rows_by_image = dataset.group_rows_by_image() if tiled_indices else []
    # A call for each scene would take most of the time, so a batch is laid out side by side.
    for batch in itertools.batched(tiled_indices, _SCENES_PER_BATCH, strict=False):
        windows, corners, left = [], [], 0
        for index in batch:
            scene_windows = compute_windows(*sizes[index], DEFAULT_TILE_SIZE, DEFAULT_TILE_GAP)
            windows.append(scene_windows + np.array([left, 0, left, 0]))
            corners.append(objects.corners[rows_by_image[index]] + np.array([left, 0]))
            left += sizes[index][0] + _MAX_ASSUMED_SIDE
        rows = np.concatenate([rows_by_image[index] for index in batch])
        shifted = replace(objects[rows], corners=np.concatenate(corners))
        assigned = assign_instances_to_windows(shifted, np.concatenate(windows))
        class_indices.append(assigned.class_index)
    counts = np.bincount(np.concatenate(class_indices), minlength=len(dataset.classes))
    return dict(zip(dataset.classes, counts.tolist(), strict=True))
