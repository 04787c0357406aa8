"""Reading a dataset in any format, or a split, from its directory."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple, Unpack, get_args

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formats.builder import (
    ParseResult,
    ValidationIssue,
    summarize_issues,
)
from spwood_data.formats.suggestion_record import SUGGESTIONS_TYPE, list_suggestion_rounds
from spwood_data.formatting import format_count
from spwood_data.loading.directory_names import HELD_OUT_SUBSETS
from spwood_data.loading.duplicates import digest_copied_images, find_shared_scenes
from spwood_data.loading.inventory import Inventory
from spwood_data.loading.inventory_builder import build_inventory
from spwood_data.loading.layer_options import LayerOptions, get_layer_options
from spwood_data.loading.parsing import parse_subsets
from spwood_data.loading.provenance import is_dataset_release, is_sparse_or_weak
from spwood_data.loading.split_reader import parse_split
from spwood_data.loading.suggestion_answers import apply_answers
from spwood_data.loading.validation import read_image_sizes, validate_labels
from spwood_data.storage.manifest import read_manifest, read_output_type
from spwood_data.structures.dataset import DEFAULT_SUBSET, Dataset
from spwood_data.structures.instances import AnnotationType

BoxTypeName = Literal["rbox", "hbox"]

_logger = logging.getLogger("spwood")


class SubsetCollection(NamedTuple):
    subsets: dict[str, Dataset]  # with one list of classes
    provenance: dict[str, bool]  # for the manifest of whatever is derived from them


def read_dataset(
    path: Path | str,
    *,
    subset: Sequence[str] | None = None,
    labels: str | None = None,
    kind: BoxTypeName | None = None,
    **layer_options: Unpack[LayerOptions],
) -> Dataset:
    """Read the labels of a dataset or a split, without comparing them with the images.

    Args:
        path: The directory of a dataset in any format, or of a split.
        subset: The subsets to read; by default the one to train on.
        labels: Chooses among label directories or files, by a part of the path.
        kind: What rows of eight coordinates are, if every box is axis-aligned.
        layer_options: `class_field` and `crs`, for GIS layers.
    """
    result = parse_dataset(Path(path), subset, labels, **layer_options)
    return declare_box_type(get_checked_dataset(result), kind)


def read_training_dataset(
    path: Path,
    *,
    labels: str | None = None,
    kind: BoxTypeName | None = None,
    **layer_options: Unpack[LayerOptions],
) -> Dataset:
    """As `read_dataset`, but raise on whatever `check` calls an error in the training subset."""
    result = _parse_training_subset(path, labels, **layer_options)
    return declare_box_type(validate_dataset(result), kind)


def _parse_training_subset(
    path: Path, labels: str | None, **layer_options: Unpack[LayerOptions]
) -> ParseResult:
    """As `parse_dataset`, with an error for each scene that is also held out."""
    if is_split(path):
        return parse_dataset(path, None, labels, **layer_options)
    inventory = build_inventory(path, labels, **layer_options)
    subsets = inventory.select_subsets(None)
    result = parse_subsets(inventory, subsets)
    return replace(result, issues=[*result.issues, *find_held_out_copies(inventory, subsets)])


def _parse_suggestions(directory: Path) -> ParseResult:
    """Parse the labels for which the suggestions were made, as they are now, and the answers."""
    data, rounds = list_suggestion_rounds(directory)
    options = read_manifest(rounds[0])["options"]
    result = _parse_training_subset(data, options["labels"], **get_layer_options(options))
    dataset = declare_box_type(result.dataset, options["kind"])
    dataset = dataset.declare_complete() if options["complete_labels"] else dataset
    return functools.reduce(apply_answers, rounds, replace(result, dataset=dataset))


def read_subsets(
    path: Path,
    subset: Sequence[str] | None,
    labels: str | None,
    **layer_options: Unpack[LayerOptions],
) -> SubsetCollection:
    """Read and validate each of `subset`, by default all, without the boxes that have no area."""
    if is_split(path):
        result = parse_dataset(path, subset, labels, **layer_options)
        datasets = {DEFAULT_SUBSET: validate_dataset(result)}
        is_complete = read_manifest(path)["complete"]
    else:
        inventory = build_inventory(path, labels, **layer_options)
        names, issues = list_requested_subsets(inventory, subset)
        groups = [inventory.get_images([name]) for name in names]
        digests = digest_copied_images([image.path for group in groups for image in group])
        # A faithful copy leaks nothing by itself, and `split` and `train` refuse it in turn.
        if shared := list(find_shared_scenes(groups, digests)):
            _logger.warning(f"{shared[0]} Run spwood check before training.")
        datasets = {n: validate_dataset(parse_subsets(inventory, [n]), issues) for n in names}
        is_complete = all(
            is_dataset_release(inventory, [name], dataset)
            for name, dataset in datasets.items()
            if dataset.is_labeled.any()
        )
    classes = [name for dataset in datasets.values() for name in dataset.classes]
    datasets = {n: drop_degenerate_boxes(d.align_classes(classes)) for n, d in datasets.items()}
    provenance = {"sparse_or_weak": is_sparse_or_weak(path), "complete": is_complete}
    return SubsetCollection(datasets, provenance)


def list_requested_subsets(
    inventory: Inventory, subset: Sequence[str] | None
) -> tuple[list[str], list[ValidationIssue]]:
    """Return `subset`, or else every subset, with the error if that would leave images out."""
    if subset:
        return inventory.select_subsets(subset), []
    names = [n for n in inventory.list_distinct_subsets() if n not in inventory.unmatched_subsets]
    return names, list(filter(None, [inventory.describe_unassigned_images()]))


def parse_dataset(
    root: Path,
    subset: Sequence[str] | None,
    labels: str | None,
    **layer_options: Unpack[LayerOptions],
) -> ParseResult:
    """Parse a dataset or a split, collecting issues."""
    if is_split(root):
        is_suggestions = read_output_type(root) == SUGGESTIONS_TYPE
        if subset or labels or get_layer_options(layer_options):
            noun = "holds suggestions" if is_suggestions else "is a split"
            raise SpwoodError(f"{root} {noun}: its subset and labels are already chosen.")
        return _parse_suggestions(root) if is_suggestions else parse_split(root)
    inventory = build_inventory(root, labels, **layer_options)
    return parse_subsets(inventory, inventory.select_subsets(subset))


def get_checked_dataset(result: ParseResult, issues: Sequence[ValidationIssue] = ()) -> Dataset:
    """Return the dataset and log the count of skipped shapes, or raise the first error."""
    dataset = replace(result, issues=[*result.issues, *issues]).require_valid()
    if result.issues:
        _logger.warning(summarize_issues(result.issues))
    return dataset


def validate_dataset(result: ParseResult, issues: Sequence[ValidationIssue] = ()) -> Dataset:
    """Return the dataset if neither `issues` nor its labels and image headers show an error."""
    sizes, unreadable = read_image_sizes(result.dataset.paths)
    return get_checked_dataset(result, [*unreadable, *validate_labels(result, sizes), *issues])


def find_held_out_copies(inventory: Inventory, subsets: Sequence[str]) -> list[ValidationIssue]:
    """Return an error for each scene of `subsets` that is also in a val or test subset."""
    selected = inventory.get_images(subsets)
    selected_set = set(selected)
    held_out = [i for i in inventory.get_images(HELD_OUT_SUBSETS) if i not in selected_set]
    digests = digest_copied_images([image.path for image in [*selected, *held_out] if held_out])
    return list(find_shared_scenes([selected, held_out], digests))


def drop_degenerate_boxes(dataset: Dataset) -> Dataset:
    """Return `dataset` without the boxes that have no area, and log their count."""
    is_degenerate = dataset.objects.is_degenerate
    if count := int(is_degenerate.sum()):
        _logger.warning(f"Skipped {format_count(count, 'box')} without area.")
    return replace(dataset, objects=dataset.objects[~is_degenerate])


def is_split(path: Path) -> bool:
    """Return whether a manifest fixes the subset and the labels: that of a split or suggestions.

    It is also true for a run, which `parse_split` then refuses by name.
    """
    return read_output_type(path) in ("split", SUGGESTIONS_TYPE, "run")


def declare_box_type(dataset: Dataset, kind: BoxTypeName | None) -> Dataset:
    """Return `dataset` with its eight-coordinate rows declared rotated or horizontal boxes."""
    if kind is None:
        return dataset
    if kind not in get_args(BoxTypeName):
        raise SpwoodError(f"`kind` must be rbox or hbox, not {kind!r}.")
    objects = dataset.objects
    if kind == "hbox":
        if (rotated := objects.image_index[~objects.is_axis_aligned & ~objects.is_degenerate]).size:
            raise SpwoodError(
                f'`kind="hbox"`, but {dataset.names[rotated[0]]} has a rotated box. '
                "To make horizontal boxes from rotated ones, use spwood weaken."
            )
        types = np.maximum(objects.annotation_type, np.int8(AnnotationType.HBOX))
        objects = replace(objects, annotation_type=types)
    return replace(dataset, objects=objects, is_box_type_ambiguous=False)
