"""Adding the answers to suggestions, from their GIS layer and their pictures, to parsed labels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formats.builder import DatasetBuilder, ParseResult, ValidationIssue
from spwood_data.formats.labelme import read_labelme
from spwood_data.formats.layer_fields import select_class_field
from spwood_data.formats.layer_io import read_layers
from spwood_data.formats.origin_record import MAX_UNEDITED_DISTANCE, compute_corner_distance
from spwood_data.formats.suggestion_record import (
    PICTURE_DIRECTORY,
    SUGGESTION_LAYER_FILE,
    Suggestion,
    convert_to_dataset,
    read_suggestions,
)
from spwood_data.geometry.boxes import compute_hbox_corners, compute_hboxes
from spwood_data.images.raster import compute_resized_shape
from spwood_data.loading.area_labels import apply_areas
from spwood_data.loading.pairing import ImageEntry
from spwood_data.loading.validation import find_size_mismatches
from spwood_data.structures.areas import Area, AreaKind, ImageAreas, crop_areas
from spwood_data.structures.class_names import compute_class_key
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import AnnotationType, Instances, Origin
from spwood_data.structures.similarity import compute_hulls, find_similar_pairs

_REJECTION_CLASSES = ("background", "rejected")  # of a shape in a picture
_CLICK_RADIUS = 3  # pixels between two clicks on one object
_MIN_HBOX_SIMILARITY = 0.6  # the hboxes of adjacent, diagonal objects overlap by less


def apply_answers(result: ParseResult, directory: Path) -> ParseResult:
    """Add the answers in `directory` to `result`, the labels for which the suggestions were made.

    A confirmed, corrected or newly drawn shape is a given label, and a rejected suggestion is an
    area. An unanswered suggestion is left out.
    """
    suggestions, base = read_suggestions(directory), result.dataset
    layers = list(_read_layer(directory / SUGGESTION_LAYER_FILE, base))
    pictures = list(_read_pictures(directory / PICTURE_DIRECTORY, suggestions, base))
    base = base.align_classes([n for p in [result, *layers, *pictures] for n in p.dataset.classes])
    boxes = convert_to_dataset(suggestions).align_classes(base.classes).align_images(base).objects
    verdicts = (_list_verdicts(boxes, _merge_answers(parts, base)) for parts in (layers, pictures))
    issues = [
        ValidationIssue(
            f"a suggestion in '{base.names[image_index]}' is {min(first)} in "
            f"{SUGGESTION_LAYER_FILE}, but {min(second)} in {PICTURE_DIRECTORY}/. Change one.",
            directory,
        )
        for image_index, first, second in zip(boxes.image_index, *verdicts, strict=True)
        if first and second and not first & second
    ]

    new_areas = _merge_areas([part.dataset.areas for part in layers + pictures])
    areas = _merge_areas([base.areas, new_areas])
    parts = [apply_areas(result, new_areas), *(apply_areas(p, areas) for p in layers + pictures)]
    merged = replace(_merge_answers(parts, base), areas=areas)
    sources = np.repeat(np.arange(len(parts)), [len(part.locations) for part in parts])
    objects = merged.objects
    is_dropped = _find_repeated_labels(objects, sources, boxes) | base.is_excluded(objects)
    is_predicted = objects.origin == Origin.MODEL_LABELED
    is_dropped |= is_predicted & _is_in_area(merged, objects, "rejected")
    rows = np.flatnonzero(~is_dropped)
    rows = rows[np.argsort(objects.image_index[rows], kind="stable")]
    merged = replace(merged, objects=objects[rows])
    return replace(
        result,
        dataset=replace(merged, is_labeled=parts[0].dataset.is_labeled | merged.has_objects),
        label_files={name: path for p in reversed(parts) for name, path in p.label_files.items()},
        locations=np.concatenate([part.locations for part in parts])[rows],
        issues=[*(issue for part in parts for issue in part.issues), *issues],
    )


def _read_layer(path: Path, base: Dataset) -> Iterator[ParseResult]:
    """Yield the given labels and the areas of each layer in `path`, if that file exists."""
    if not path.exists():
        return
    from spwood_data.loading import layer_projection  # which imports shapely

    pairs = zip(base.names, base.paths, strict=True)
    images = [ImageEntry(name, (), image_path) for name, image_path in pairs if image_path]
    index = layer_projection.MapIndex(images, None)
    for layer in read_layers(path):
        if not len(layer.geometries):
            continue
        field = select_class_field(layer, None, is_only_layer=False)
        projection = layer_projection.LayerProjection(layer, field)
        projected, is_outside = projection.project_to_map(index, images)
        is_given = np.array([item.origin == Origin.GIVEN for item in projection.attributes], bool)
        projection.report_outside(is_outside & is_given, "Move it onto a training image.")
        builder = DatasetBuilder({})
        builder.location_unit, builder.issues = "feature", projection.issues
        for image, (_, objects, classes, rows, _) in projected.items():
            image_index = np.full(len(objects), builder.add_image(image.stem, path))
            objects = replace(objects, image_index=image_index)
            builder.add_instances(objects, classes, layer.feature_ids[rows])
        areas = {image.stem: labels.areas for image, labels in projected.items() if labels.areas}
        result = builder.build(list(builder.label_files))
        result = replace(result, dataset=replace(result.dataset, areas=areas))
        yield _select_answers(result, result.dataset.objects.origin == Origin.GIVEN)


def _read_pictures(
    directory: Path, suggestions: Sequence[Suggestion], base: Dataset
) -> Iterator[ParseResult]:
    """Yield the answer in each picture's file, in the pixels and under the name of its image."""
    for suggestion in suggestions:
        if not (path := directory / f"{suggestion.picture}.json").is_file():
            continue
        result = _read_picture(path, suggestion)
        if len(result.dataset.objects) or result.dataset.areas or result.issues:
            if suggestion.image not in base.names:
                raise SpwoodError(
                    f"{path} labels '{suggestion.image}', which is no longer a training image. "
                    "Restore the image, or delete that file."
                )
            yield result


def _read_picture(path: Path, suggestion: Suggestion) -> ParseResult:
    """Parse one picture's file. The suggestion is rejected if no shape is left on it."""
    import shapely

    builder, name = DatasetBuilder({}), suggestion.image
    read_labelme({name: path}, builder)
    result = builder.build([name])
    left, top, right, bottom = suggestion.window
    height, width = compute_resized_shape((bottom - top, right - left), suggestion.scale)
    pictures = replace(result.dataset, paths=(path.with_name(suggestion.picture_file),))
    issues = [*find_size_mismatches(replace(result, dataset=pictures), [(width, height)])]

    objects = result.dataset.objects
    keys = np.array([*map(compute_class_key, result.dataset.classes)], object)[objects.class_index]
    is_given = objects.origin == Origin.GIVEN
    if path not in result.origin_evidence:  # a tool has dropped the fields that hold the origin
        written = suggestion.to_picture(suggestion.corners[None])
        is_moved = compute_corner_distance(objects.corners, written) >= MAX_UNEDITED_DISTANCE
        is_given &= is_moved | (keys != compute_class_key(suggestion.class_name))
    objects = replace(objects, corners=suggestion.to_image(objects.corners).round(2))
    shapes = compute_hulls(objects.corners)
    is_rejection, outline = np.isin(keys, _REJECTION_CLASSES), shapely.Polygon(suggestion.corners)
    is_drawn = (shapely.area(shapes) > 0) & (shapely.hausdorff_distance(outline, shapes) > 1)
    polygons = list(shapes[is_rejection & is_drawn])
    if not shapely.intersects(outline, shapes[~is_rejection]).any():
        polygons.append(outline)
    areas = [Area("rejected", polygon) for polygon in polygons]
    dataset = replace(
        result.dataset,
        objects=objects,
        stated_sizes={},
        areas={name: kept} if areas and (kept := crop_areas(areas, (0, 0, right, bottom))) else {},
    )
    result = replace(result, dataset=dataset, issues=[*result.issues, *issues])
    return _select_answers(result, is_given & ~is_rejection)


def _select_answers(result: ParseResult, is_answer: np.ndarray) -> ParseResult:
    """Keep the objects under the mask `is_answer`, and only the classes that they have."""
    dataset, objects = result.dataset, result.dataset.objects
    is_complete = _is_in_area(dataset, objects, "complete")
    message = "the suggestion is in a complete area, but has no answer. Confirm or reject it."
    unanswered = np.flatnonzero(is_complete & ~is_answer).tolist()
    issues = [*result.issues, *(result.create_issue(row, message) for row in unanswered)]
    used, class_index = np.unique(objects.class_index[is_answer], return_inverse=True)
    dataset = replace(
        dataset,
        classes=tuple(dataset.classes[index] for index in used),
        objects=replace(objects[is_answer], class_index=class_index),
    )
    return replace(result, dataset=dataset, locations=result.locations[is_answer], issues=issues)


def _merge_areas(items: Sequence[ImageAreas]) -> ImageAreas:
    merged: dict[str, tuple[Area, ...]] = defaultdict(tuple)
    for name, areas in (pair for item in items for pair in item.items()):
        merged[name] += areas
    return dict(merged)


def _merge_answers(parts: Sequence[ParseResult], base: Dataset) -> Dataset:
    """Return the objects and areas of `parts`, in their order, with the indices of `base`."""
    aligned = [part.dataset.align_classes(base.classes).align_images(base) for part in parts]
    objects = Instances.concatenate([dataset.objects for dataset in aligned])
    return replace(base, objects=objects, areas=_merge_areas([p.dataset.areas for p in parts]))


def _is_in_area(dataset: Dataset, objects: Instances, kind: AreaKind) -> np.ndarray:
    """Return the (N,) mask of the `objects` whose center is in an area of one `kind`."""
    areas = {n: tuple(a for a in items if a.kind == kind) for n, items in dataset.areas.items()}
    dataset = replace(dataset, areas=areas, is_complete=np.zeros_like(dataset.is_complete))
    return dataset.is_completely_labeled(objects.image_index, objects.corners.mean(1))


def _list_verdicts(boxes: Instances, answers: Dataset) -> list[set[str]]:
    """Return for each suggested box the quoted classes of the answers on it, or else `rejected`."""
    verdicts: list[set[str]] = [set() for _ in range(len(boxes))]
    rows, answer_rows, _ = find_similar_pairs(boxes, answers.objects)
    for row, class_index in zip(rows, answers.objects.class_index[answer_rows], strict=True):
        verdicts[row].add(f"'{answers.classes[class_index]}'")
    is_rejected = _is_in_area(answers, boxes, "rejected")
    return [v or ({"rejected"} if is_rejected[row] else v) for row, v in enumerate(verdicts)]


def _find_repeated_labels(objects: Instances, sources: np.ndarray, boxes: Instances) -> np.ndarray:
    """Return the mask of the labels whose object has a better label of its class in another file.

    A box is better than a point, and a correction better than a confirmation. Otherwise the
    earlier file wins.

    Args:
        objects: The earlier labels and the answers.
        sources: (N,) the index of each object's file, which is 0 for the earlier labels.
        boxes: The suggestions as they were written.
    """
    rows = np.flatnonzero(np.isin(objects.image_index, objects.image_index[sources > 0]))
    rows = rows[~objects.is_degenerate[rows]]
    labels, sources = objects[rows].restore_weak_labels(), sources[rows]
    types, closeness = labels.annotation_type, np.zeros(len(labels))
    _, answer_rows, similarities = find_similar_pairs(boxes, labels)
    np.maximum.at(closeness, answer_rows, similarities * (sources[answer_rows] > 0))
    ranks = np.lexsort((sources, closeness, types, labels.origin)).argsort()

    margins = np.outer(types == AnnotationType.POINT, [-1, -1, 1, 1]) * _CLICK_RADIUS
    squares = compute_hbox_corners(compute_hboxes(labels.corners) + margins)
    corners = np.where((types == AnnotationType.POINT)[:, None, None], squares, labels.corners)
    first, second, similarities = find_similar_pairs(replace(labels, corners=corners), labels)
    is_match = (ranks[first] < ranks[second]) & (sources[first] != sources[second])
    is_match &= labels.class_index[first] == labels.class_index[second]
    is_match &= (types[second] != AnnotationType.HBOX) | (similarities > _MIN_HBOX_SIMILARITY)
    order = np.flatnonzero(is_match)[np.argsort(-similarities[is_match], kind="stable")]
    is_repeated, used = np.zeros(len(objects), bool), set()
    for winner, loser in zip(first[order].tolist(), second[order].tolist(), strict=True):
        # One label replaces at most one in each other file.
        if not is_repeated[rows[loser]] and (winner, sources[loser]) not in used:
            is_repeated[rows[loser]] = True
            used.add((winner, sources[loser]))
    return is_repeated
