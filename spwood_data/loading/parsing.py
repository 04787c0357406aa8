"""Parsing the label files of some images of an inventory into one dataset."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from spwood_data.formats.builder import DatasetBuilder, ParseResult, ValidationIssue
from spwood_data.formats.registry import YOLO, FormatSpec
from spwood_data.formats.yolo_classes import read_class_names
from spwood_data.formatting import format_count
from spwood_data.loading.area_labels import apply_areas, list_areas
from spwood_data.loading.directory_names import parse_subset_name
from spwood_data.loading.image_names import assign_image_names
from spwood_data.loading.inventory import Inventory
from spwood_data.loading.label_sources import LabelSource
from spwood_data.loading.orientation import align_labels_with_exif
from spwood_data.loading.pairing import ImageEntry, LabelEntry
from spwood_data.loading.stored_origins import apply_stored_origins
from spwood_data.storage.files import read_lines
from spwood_data.structures.class_names import compute_class_key, index_classes
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import AnnotationType, Instances

_AGREEMENT_TOLERANCE = 1.0  # pixels; an export may round coordinates


def parse_subsets(
    inventory: Inventory, subsets: Sequence[str], *, counts_only: bool = False
) -> ParseResult:
    """Parse the labels of `subsets`, collecting issues instead of raising them.

    Args:
        inventory: The dataset's files.
        subsets: Names from `inventory.subset_names`.
        counts_only: The caller needs no true geometry, so YOLO rows need no image.
    """
    entries = inventory.get_images(subsets)
    images = dict(sorted(zip(assign_image_names(entries), entries, strict=True)))
    labels = {name: _drop_empty_files(image.labels) for name, image in images.items()}
    # Layer n holds each image's nth source. Later layers must only repeat the first.
    layers = []
    for depth in range(max([1, *map(len, labels.values())])):
        layer_labels = {name: sources[depth] for name, sources in labels.items() if sources[depth:]}
        layers.append(_parse_layer(inventory, images, layer_labels, counts_only))
    result = layers[0]
    issues = [*inventory.errors, *(i for s in subsets for i in inventory.subset_errors.get(s, ()))]
    for layer in layers[1:]:
        issues += _find_disagreements(result, layer, labels)
    issues += [issue for layer in layers for issue in layer.issues]

    areas = list_areas(inventory.root, images, has_layers=inventory.has_layers)
    result = apply_areas(replace(result, issues=issues), areas)
    dataset, objects, issues = result.dataset, result.dataset.objects, result.issues
    is_background = np.array([image.is_background for image in images.values()], bool)
    for index in np.flatnonzero(is_background & dataset.has_objects).tolist():
        message = f"background.txt names {dataset.names[index]}, which has labels."
        issues.append(ValidationIssue(message))
    is_rotated = objects.annotation_type == AnnotationType.RBOX
    dataset = replace(
        dataset,
        is_labeled=dataset.is_labeled | is_background,
        is_complete=is_background,
        is_box_type_ambiguous=bool(is_rotated.any() and objects.is_axis_aligned[is_rotated].all()),
    )
    return replace(result, dataset=dataset, issues=issues)


def _drop_empty_files(entries: list[LabelEntry]) -> list[LabelEntry]:
    """Drop files of zero bytes, which are placeholders, if the image has another source."""
    if len(entries) < 2:
        return entries
    return [entry for entry in entries if entry.path.stat().st_size] or entries[:1]


def _parse_layer(
    inventory: Inventory,
    images: Mapping[str, ImageEntry],
    labels: Mapping[str, LabelEntry],
    counts_only: bool,
) -> ParseResult:
    paths = {name: image.path for name, image in images.items() if image.path}
    by_source: dict[LabelSource, dict[str, LabelEntry]] = defaultdict(dict)
    for name, entry in labels.items():
        by_source[entry.source][name] = entry
    listed_classes = _read_listed_classes(inventory.root, list(by_source))
    by_reader: dict[tuple[FormatSpec, tuple[str, ...]], dict[str, Path]] = defaultdict(dict)
    results = []
    for source, entries in by_source.items():
        if source.format.is_single_file:
            results.append(_select_from_document(inventory.documents[source], entries, paths))
            continue
        classes = _read_yolo_classes(inventory.root, source) if source.format is YOLO else []
        key = source.format, tuple(classes or listed_classes)
        by_reader[key] |= {name: entry.path for name, entry in entries.items()}
    for (label_format, declared), files in by_reader.items():
        builder = DatasetBuilder(paths, declared)
        builder.counts_only = counts_only
        label_format.read(files, builder)
        results.append(builder.build(list(files)))
    results = [apply_stored_origins(align_labels_with_exif(result)) for result in results]
    has_yolo_classes = any(source.format is YOLO for source in by_source)
    return _concatenate(results, images, [] if has_yolo_classes else listed_classes)


def _select_from_document(
    document: ParseResult, entries: Mapping[str, LabelEntry], paths: Mapping[str, Path]
) -> ParseResult:
    """Return the document's labels for `entries`, with references replaced by image names."""
    names = {entry.reference: name for name, entry in entries.items()}
    is_selected = np.array([reference in names for reference in document.dataset.names], bool)
    dataset = document.dataset.select_images(is_selected)
    sizes = dataset.stated_sizes
    return replace(
        document,
        dataset=replace(
            dataset,
            names=tuple(names[reference] for reference in dataset.names),
            paths=tuple(paths.get(names[reference]) for reference in dataset.names),
            stated_sizes={name: sizes[key] for key, name in names.items() if key in sizes},
        ),
        label_files={name: entry.path for name, entry in entries.items()},
        locations=document.locations[is_selected[document.dataset.objects.image_index]],
        issues=list(document.issues),
    )


def _concatenate(
    results: Sequence[ParseResult], images: Mapping[str, ImageEntry], listed_classes: Sequence[str]
) -> ParseResult:
    """Return one result for all `images`, from `results` that label disjoint sets of them."""
    class_names = [name for result in results for name in result.dataset.classes]
    classes, _ = index_classes([], [*listed_classes, *class_names])
    indices = {name: index for index, name in enumerate(images)}
    instances = []
    for result in results:
        objects = result.dataset.align_classes(classes).objects
        image_index = np.array([indices[name] for name in result.dataset.names], np.int64)
        instances.append(replace(objects, image_index=image_index[objects.image_index]))
    objects = Instances.concatenate(instances)
    order = np.argsort(objects.image_index, kind="stable")
    label_files = {name: path for result in results for name, path in result.label_files.items()}
    dataset = Dataset(
        tuple(images),
        tuple(image.path for image in images.values()),
        np.array([name in label_files for name in images], bool),
        np.zeros(len(images), bool),
        classes,
        objects[order],
        stated_sizes={n: size for r in results for n, size in r.dataset.stated_sizes.items()},
    )
    return ParseResult(
        dataset,
        label_files,
        np.concatenate([np.zeros(0, int), *(result.locations for result in results)])[order],
        " or ".join(dict.fromkeys(result.location_unit for result in results)),
        [issue for result in results for issue in result.issues],
    )


def _find_disagreements(
    first: ParseResult, second: ParseResult, labels: Mapping[str, Sequence[LabelEntry]]
) -> Iterator[ValidationIssue]:
    """Yield one error for each pair of sources whose objects differ in some image."""
    differences: dict[tuple[Path, ...], list[str]] = defaultdict(list)
    first_rows, second_rows = (result.dataset.group_rows_by_image() for result in (first, second))
    for index, name in enumerate(first.dataset.names):
        if name in second.label_files and not _have_same_objects(
            first.dataset, first_rows[index], second.dataset, second_rows[index]
        ):
            files = first.label_files[name], second.label_files[name]
            sources = tuple(entry.source.path for entry in labels[name] if entry.path in files)
            differences[sources].append(name)
    for names in differences.values():
        others = f", and so for {format_count(len(names) - 1, 'more image')}" if names[1:] else ""
        yield ValidationIssue(
            f"{first.label_files[names[0]]} and {second.label_files[names[0]]} hold different "
            f"labels for '{names[0]}'{others}. Choose one with `labels`, or remove the other."
        )


def _have_same_objects(
    first: Dataset, first_rows: np.ndarray, second: Dataset, second_rows: np.ndarray
) -> bool:
    """Return whether classes, annotation types and sorted coordinates agree, in any order."""
    summaries = []
    for dataset, rows in ((first, first_rows), (second, second_rows)):
        objects = dataset.objects[rows]
        keys = np.array(list(map(compute_class_key, dataset.classes)), str)[objects.class_index]
        counts = Counter(zip(keys, objects.annotation_type, objects.difficult > 0, strict=True))
        extents = np.sort(objects.corners, 1).reshape(-1, 8)
        columns = [np.sort(extents[keys == key], 0) for key in np.unique(keys)]
        summaries.append((counts, np.vstack([extents[:0], *columns])))
    (first_counts, first_values), (second_counts, second_values) = summaries
    return first_counts == second_counts and np.allclose(
        first_values, second_values, rtol=0, atol=_AGREEMENT_TOLERANCE
    )


def _list_ancestors(root: Path, source: LabelSource) -> list[Path]:
    """Return the directories from `root` down to the source's own."""
    parent = source.files[0].parent
    return [root, *reversed([parent, *parent.parents][: len(source.directories)]), parent]


def _read_listed_classes(root: Path, sources: Sequence[LabelSource]) -> list[str]:
    directories = [root, *(path for source in sources for path in _list_ancestors(root, source))]
    paths = [directory / "classes.txt" for directory in dict.fromkeys(directories)]
    return list(dict.fromkeys(line for p in paths if p.is_file() for line in read_lines(p)))


def _read_yolo_classes(root: Path, source: LabelSource) -> list[str]:
    """Read the nearest class list. If `root` is one subset, it may be one level above."""
    above = [root.resolve().parent] if parse_subset_name(root.resolve().name) else []
    return read_class_names([*reversed(_list_ancestors(root, source)), *above])
