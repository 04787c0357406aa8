"""Holding out blocks of large scenes, where there are too few scenes to hold out whole ones."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.geometry.boxes import compute_hboxes
from spwood_data.images.georeferencing import LONGITUDE_LATITUDE, Georeference, read_georeference
from spwood_data.images.reader import Block
from spwood_data.sampling.hashing import hash_names
from spwood_data.structures.blocks import (
    ImageBlocks,
    intersects_blocks,
    invert_blocks,
    is_inside_blocks,
)
from spwood_data.structures.dataset import Dataset

_BLOCK_COUNT = 36  # per scene; with smaller blocks, more objects lie beside training pixels
_MIN_BLOCK_SIZE = 256  # pixels
_MAX_SLIVER_WIDTH = 2  # pixels by which adjacent rasters may overlap after warping
_TRUNCATED = 2  # the value of `Instances.difficult`


def sample_blocks(dataset: Dataset, fraction: Fraction, key: str) -> ImageBlocks:
    """Sample `fraction` of the blocks that hold a label, at least one, and of those that do not.

    Only the images that are labeled and have a file are divided. The grid depends on an image's
    size alone, so that the blocks of two splits can be compared.

    Args:
        dataset: Whole scenes.
        fraction: From 0 to 1.
        key: The purpose and the seed, as for `hash_names`.
    """
    strata: dict[bool, list[tuple[str, Block]]] = {True: [], False: []}  # by having a label
    rows_by_image, centers = dataset.group_rows_by_image(), dataset.objects.corners.mean(1)
    for index in np.flatnonzero(dataset.is_labeled & dataset.has_file).tolist():
        for block in _divide_image(*dataset.require_image_size(index)):
            has_label = bool(is_inside_blocks([block], centers[rows_by_image[index]]).any())
            strata[has_label].append((dataset.names[index], block))
    sample: dict[str, tuple[Block, ...]] = {}
    for has_label, candidates in strata.items():
        hashes = hash_names((f"{name} {block}" for name, block in candidates), key)
        count = max(has_label, round(len(candidates) * fraction))
        for row in sorted(hashes.argsort()[:count].tolist()):
            name, block = candidates[row]
            sample[name] = (*sample.get(name, ()), block)
    return sample


def exclude_blocks(
    dataset: Dataset, blocks: ImageBlocks, digests: Mapping[Path, bytes | None]
) -> Dataset:
    """Return the dataset for training: without the ground that `blocks` show, in any image.

    Args:
        dataset: A label belongs to the block that holds its center.
        blocks: Of some of its images that have a file.
        digests: Equal for the files that are copies of each other.
    """
    pairs = zip(dataset.names, dataset.paths, strict=True)
    paths = {name: path for name, path in pairs if path}
    georeferences = {name: read_georeference(path) for name, path in paths.items()}
    bounds = {name: _compute_bounds(georeferences[name]) for name in paths}
    all_bounds, names = np.array(list(bounds.values())), np.array(list(paths), object)
    excluded: dict[str, list[Block]] = {}
    for source, source_blocks in blocks.items():
        digest = digests.get(paths[source])
        copies = [n for n in paths if digests.get(paths[n]) == digest] if digest else [source]
        for name in copies:
            excluded.setdefault(name, []).extend(source_blocks)
        for name in names[intersects_blocks([bounds[source]], all_bounds)]:
            origin, target = georeferences[source], georeferences[name]
            if origin and target and name not in copies:
                excluded.setdefault(name, []).extend(_project_blocks(source_blocks, origin, target))
    by_image = {name: tuple(rects) for name, rects in excluded.items() if rects}
    return _remove_excluded_objects(replace(dataset, excluded_blocks=by_image))


def select_blocks(dataset: Dataset, blocks: ImageBlocks) -> Dataset:
    """Return the dataset for evaluation: only `blocks`, with the labels whose center is in one.

    An object that reaches outside is marked as truncated, because training saw a part of it.
    """
    dataset = dataset.select_images(np.array([name in blocks for name in dataset.names], bool))
    excluded = {name: invert_blocks(blocks[name]) for name in dataset.names}
    dataset = _remove_excluded_objects(replace(dataset, excluded_blocks=excluded))
    objects, difficult = dataset.objects, dataset.objects.difficult.copy()
    for name, rows in zip(dataset.names, dataset.group_rows_by_image(), strict=True):
        hboxes = compute_hboxes(objects.corners[rows]).clip(0)
        difficult[rows[intersects_blocks(excluded[name], hboxes)]] = _TRUNCATED
    return replace(dataset, objects=replace(objects, difficult=difficult))


def refuse_excluded_blocks(datasets: Iterable[Dataset], split: Path) -> None:
    """Raise if a copy of the images would expose held-out blocks as unlabeled training pixels."""
    if any(dataset.excluded_blocks for dataset in datasets):
        raise SpwoodError(
            f"{split} holds out blocks of its images, which a copy would give to training without "
            "their labels. Use a split made without `val`."
        )


def _remove_excluded_objects(dataset: Dataset) -> Dataset:
    return replace(dataset, objects=dataset.objects[~dataset.is_excluded(dataset.objects)])


def _divide_image(width: int, height: int) -> list[Block]:
    side = max(_MIN_BLOCK_SIZE, math.sqrt(width * height / _BLOCK_COUNT))
    columns, rows = (
        itertools.pairwise(np.linspace(0, size, max(1, round(size / side)) + 1, dtype=int).tolist())
        for size in (width, height)
    )
    return [(x[0], y[0], x[1], y[1]) for y, x in itertools.product(rows, columns)]


def _compute_bounds(georeference: Georeference | None) -> Any:
    """Return an image's west, south, east and north in degrees, or NaN if it has none."""
    ring = georeference.compute_footprint(LONGITUDE_LATITUDE) if georeference else np.empty(0)
    return np.r_[np.min(ring, 0), np.max(ring, 0)] if len(ring) else np.full(4, np.nan)


def _project_blocks(
    blocks: tuple[Block, ...], source: Georeference, target: Georeference
) -> Iterator[Block]:
    """Yield the bounds of each block in the pixels of `target`, if it overlaps that image."""
    corners = np.array(blocks)[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
    hboxes = compute_hboxes(target.to_pixels(source.to_map(corners), source.crs)).round(3)
    hboxes = hboxes[np.isfinite(hboxes).all(1)].clip(0, target.size * 2)
    for left, top, right, bottom in hboxes.tolist():
        if min(right - left, bottom - top) > _MAX_SLIVER_WIDTH:
            yield math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
