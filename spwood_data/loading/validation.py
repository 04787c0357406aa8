"""The checks that `check` lists and that every other command enforces."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formats.builder import ParseResult, ValidationIssue
from spwood_data.geometry.boxes import compute_hboxes
from spwood_data.images.reader import read_image_size
from spwood_data.sampling.hashing import hash_shapes, rank_within_groups
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import AnnotationType

type ImageSize = tuple[int, int] | None  # width and height; None without a readable file

_OVERHANG_TOLERANCE = 1  # pixels: VOC counts from 1
_MAP_COORDINATE_RATIO = 20  # a coordinate this many image sides away is not from a resized image
# Boxes without area are errors above either pair of count and fraction, and else are skipped.
_DEGENERATE_LIMITS = ((0, 0.5), (10, 0.1))


def read_image_sizes(paths: Sequence[Path | None]) -> tuple[list[ImageSize], list[ValidationIssue]]:
    """Return each image's size from its header, and an error for each unreadable one."""
    sizes: list[ImageSize] = []
    issues = []
    for path in paths:
        try:
            sizes.append(read_image_size(path) if path else None)
        except (SpwoodError, OSError) as error:
            sizes.append(None)
            issues.append(ValidationIssue(str(error)))
    return sizes, issues


def validate_labels(result: ParseResult, sizes: Sequence[ImageSize]) -> Iterator[ValidationIssue]:
    """Yield the errors in parsed labels, given each image's size, and the skipped boxes."""
    yield from find_size_mismatches(result, sizes)
    yield from _find_missing_images(result)
    yield from _find_outside_objects(result, sizes)
    yield from _find_subpixel_labels(result)
    yield from _find_malformed_boxes(result)


def find_label_warnings(
    result: ParseResult, sizes: Sequence[ImageSize]
) -> Iterator[ValidationIssue]:
    """Yield what is unusual but usable: boxes that cross the image's edge, and repeated objects."""
    dataset, objects = result.dataset, result.dataset.objects
    hboxes, limits = compute_hboxes(objects.corners), _get_object_image_sizes(dataset, sizes)
    lows, highs = np.split(hboxes, 2, 1)
    overhang = np.maximum(-lows, highs - limits).max(1)
    crosses_edge = (overhang > _OVERHANG_TOLERANCE) & ~_is_outside(hboxes, limits)
    groups = objects.compute_group_keys(len(dataset.classes))
    keys = hash_shapes(objects.corners) + groups.view("u8")
    is_repeat = rank_within_groups(keys, result.locations)[0] > 0
    yield from _create_issues(result, crosses_edge, "the box reaches outside the image.", False)
    yield from _create_issues(result, is_repeat, "the object repeats an earlier one.", False)


def find_size_mismatches(
    result: ParseResult, sizes: Sequence[ImageSize]
) -> Iterator[ValidationIssue]:
    """Yield an error for each image whose size differs from the one its label file states."""
    dataset = result.dataset
    for name, path, size in zip(dataset.names, dataset.paths, sizes, strict=True):
        if size and (stated := dataset.stated_sizes.get(name, size)) != size:
            yield ValidationIssue(
                f"labelled at {stated[0]} x {stated[1]} pixels, but {path} is {size[0]} x "
                f"{size[1]}. The image was probably resized or cropped after labelling. Restore "
                "it, or rescale the labels.",
                result.label_files[name],
            )


def _find_missing_images(result: ParseResult) -> Iterator[ValidationIssue]:
    dataset = result.dataset
    if not any(dataset.paths):
        message = "There are labels but no images, so no pixel was checked."
        yield ValidationIssue(message, is_error=False)
        return
    for name, path in zip(dataset.names, dataset.paths, strict=True):
        if path is None:
            message = f"there is no image named '{name}'. Add the image, or remove its labels."
            yield ValidationIssue(message, result.label_files.get(name))


def _find_outside_objects(
    result: ParseResult, sizes: Sequence[ImageSize]
) -> Iterator[ValidationIssue]:
    objects = result.dataset.objects
    hboxes, limits = compute_hboxes(objects.corners), _get_object_image_sizes(result.dataset, sizes)
    is_outside = _is_outside(hboxes, limits)
    if not is_outside.any():
        return
    ratios = np.abs(hboxes[is_outside, :2]) / limits[is_outside]
    if np.median(ratios.max(1)) > _MAP_COORDINATE_RATIO or (hboxes[:, 2:] < 0).any(1).all():
        cause = "These look like map coordinates. Convert them to pixels."
    elif is_outside.sum() > 1:
        cause = "The images were probably resized or cropped after labelling. Restore them."
    else:
        cause = "Correct or remove it."
    count = f"{is_outside.sum():,} of {len(objects):,}"
    message = f"the object lies wholly outside the image ({count} do). {cause}"
    yield from _create_issues(result, is_outside, message)


def _find_subpixel_labels(result: ParseResult) -> Iterator[ValidationIssue]:
    """Find labels that span less than a pixel, as degrees and image fractions do."""
    dataset, hboxes = result.dataset, compute_hboxes(result.dataset.objects.corners)
    lows, highs = (np.full((len(dataset.names), 2), value) for value in (np.inf, -np.inf))
    for axis in (0, 1):  # `at` is many times faster in one dimension
        np.minimum.at(lows[:, axis], dataset.objects.image_index, hboxes[:, axis])
        np.maximum.at(highs[:, axis], dataset.objects.image_index, hboxes[:, axis + 2])
    extents = (highs - lows).max(1)
    is_subpixel = (extents > 0) & (extents < 1)
    if 2 * is_subpixel.sum() > (extents > 0).sum():
        for index in np.flatnonzero(is_subpixel).tolist():
            yield ValidationIssue(
                "all labels lie within one pixel. These look like map coordinates in degrees, or "
                "fractions of the image's size. Convert them to pixels.",
                result.label_files[dataset.names[index]],
            )


def _find_malformed_boxes(result: ParseResult) -> Iterator[ValidationIssue]:
    objects = result.dataset.objects
    edges = np.roll(objects.corners, -1, 1) - objects.corners
    next_edges = np.roll(edges, -1, 1)
    cross_products = edges[..., 0] * next_edges[..., 1] - edges[..., 1] * next_edges[..., 0]
    is_crossed = ((cross_products > 1e-9).sum(1) == 2) & ((cross_products < -1e-9).sum(1) == 2)
    is_crossed_rbox = is_crossed & (objects.annotation_type == AnnotationType.RBOX)
    message = "the sides cross: corners must go round the box."
    yield from _create_issues(result, is_crossed_rbox, message)

    is_degenerate = objects.is_degenerate & ~is_crossed
    count = int(is_degenerate.sum())
    if any(count > max(limit, fraction * len(objects)) for limit, fraction in _DEGENERATE_LIMITS):
        message = (
            f"the box has no area ({count:,} of {len(objects):,} have none). Check the order of "
            "the columns, and write a point as x y class."
        )
        yield from _create_issues(result, is_degenerate, message)
    else:
        message = "the box has no area, and is skipped."
        yield from _create_issues(result, is_degenerate, message, is_error=False)


def _get_object_image_sizes(dataset: Dataset, sizes: Sequence[ImageSize]) -> np.ndarray:
    """Return the (N, 2) size of each object's image; infinite where it is unknown."""
    known = [
        size or dataset.stated_sizes.get(name, (np.inf, np.inf))
        for name, size in zip(dataset.names, sizes, strict=True)
    ]
    return np.array(known).reshape(-1, 2)[dataset.objects.image_index]


def _is_outside(hboxes: np.ndarray, image_sizes: np.ndarray) -> np.ndarray:
    return ((hboxes[:, 2:] < 0) | (hboxes[:, :2] > image_sizes)).any(1)


def _create_issues(
    result: ParseResult, mask: np.ndarray, message: str, is_error: bool = True
) -> Iterator[ValidationIssue]:
    return (result.create_issue(row, message, is_error) for row in np.flatnonzero(mask).tolist())
