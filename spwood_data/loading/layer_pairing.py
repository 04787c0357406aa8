"""Pairing GIS layers with the images under them. The layers of a dataset add up."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import shapely

from spwood_data.errors import SpwoodError
from spwood_data.formats.builder import DatasetBuilder, OriginEvidence, ValidationIssue
from spwood_data.formats.layer_fields import select_class_field
from spwood_data.formats.layer_io import Layer, read_layers
from spwood_data.formats.origin_record import compute_corner_distance
from spwood_data.images.georeferencing import parse_crs
from spwood_data.loading.directory_names import are_subsets_compatible, infer_subset
from spwood_data.loading.inventory import Inventory
from spwood_data.loading.label_sources import LabelSource
from spwood_data.loading.layer_projection import (
    LayerProjection,
    MapIndex,
    ProjectedLabels,
    explain_outside_features,
)
from spwood_data.loading.pairing import ImageEntry, ImageIndex, LabelEntry
from spwood_data.structures.class_names import compute_class_key

_MAX_COPY_DISTANCE = 1  # pixels; an export may round coordinates
_MAX_CLICK_DISTANCE = 3  # pixels between two labels of one object


class _Contribution(NamedTuple):
    source: LabelSource
    labels: ProjectedLabels

    @property
    def subset(self) -> str | None:
        names = *self.source.directories, self.source.files[0].stem, self.labels.layer.name
        return infer_subset(names)


def pair_layers(
    inventory: Inventory,
    index: ImageIndex,
    sources: Sequence[LabelSource],
    layer_names: Sequence[str] = (),
    *,
    class_field: str | None = None,
    crs: str | None = None,
) -> None:
    """Attach the objects and areas in `sources` to their images, and record issues in `inventory`.

    Args:
        inventory: Receives a document for each source that is the first to label some image.
        index: The dataset's images.
        sources: Files of GIS layers.
        layer_names: The layers to read in a GeoPackage; by default all.
        class_field: The field that holds the class; by default it is inferred.
        crs: The CRS of a layer or a world file that states none.
    """
    if crs:
        parse_crs(crs)  # raises if it is unknown
    layers = [(s, layer) for s in sources for layer in _read_source(inventory, s, crs, layer_names)]
    map_index = MapIndex([image for image in index.images if image.path], crs)
    contributions: dict[ImageEntry, list[_Contribution]] = defaultdict(list)
    for source, layer in layers:
        stem, subset = source.files[0].stem, infer_subset(source.directories)
        named = [i for i in index.find_closest(stem, source.directories, subset) if i.path][:1]
        try:
            is_only_layer = bool(named) or len(layers) == 1
            field = select_class_field(layer, class_field, is_only_layer=is_only_layer)
            projection = LayerProjection(layer, field)
            for image, labels in _project_layer(projection, map_index, named, subset).items():
                contributions[image].append(_Contribution(source, labels))
            inventory.errors += projection.issues
        except SpwoodError as error:
            inventory.errors.append(ValidationIssue(str(error)))

    builders: dict[LabelSource, DatasetBuilder] = defaultdict(lambda: DatasetBuilder({}))
    for image, items in contributions.items():
        image.areas = tuple(dict.fromkeys(area for item in items for area in item.labels.areas))
        items = [item for item in items if len(item.labels.objects)] or (
            [] if image.labels else items[:1]
        )
        if items:
            _attach_objects(image, [*_drop_copies(inventory, image, items)], builders)
    for source, builder in builders.items():
        inventory.documents[source] = builder.build(list(builder.label_files))


def _read_source(
    inventory: Inventory, source: LabelSource, crs: str | None, names: Sequence[str]
) -> list[Layer]:
    """Return the layers that have a point or a polygon."""
    try:
        layers = read_layers(source.path, crs, names)
    except SpwoodError as error:
        inventory.errors.append(ValidationIssue(str(error)))
        return []
    layers = [x for x in layers if np.isin(shapely.get_dimensions(x.geometries), (0, 2)).any()]
    if not layers:
        inventory.unused[source.path] = "holds no points or polygons"
    return layers


def _project_layer(
    projection: LayerProjection, index: MapIndex, named: list[ImageEntry], subset: str | None
) -> dict[ImageEntry, ProjectedLabels]:
    """Project onto the image that the file is named after if that holds it, else onto all."""
    if named and not index.get_georeference(named[0]):
        labels, is_outside = projection.project_to_pixels(named[0])
        cause = f"{named[0].path} has no position on the map, so coordinates are its pixels."
        projection.report_outside(is_outside, cause)
        return labels
    if named:
        labels, is_outside = projection.project_to_map(index, named)
        if not is_outside.any():
            return labels
    images = [
        i for i in index.images if are_subsets_compatible(subset, infer_subset(i.directories))
    ]
    if not images:
        raise SpwoodError(f"{projection.layer} has no image to label. Add the images under it.")
    labels, is_outside = projection.project_to_map(index, images)
    if is_outside.any():
        cause = explain_outside_features(projection, is_outside, index)
        projection.report_outside(is_outside, cause)
    return labels


def _drop_copies(
    inventory: Inventory, image: ImageEntry, items: Sequence[_Contribution]
) -> Iterator[_Contribution]:
    """Yield the layers that add objects, and record an error for one that contradicts another."""
    for position, item in enumerate(items):
        for other in items[:position]:
            names = f"{other.labels.layer} and {item.labels.layer}"
            if item.subset != other.subset:
                message = f"{names} are named for different subsets, but both label '{image.stem}'."
            elif not len((pairs := _find_shared_objects(item.labels, other.labels))[0]):
                continue
            elif _is_copy(item.labels, other.labels, pairs):
                break
            else:
                message = f"{names} label the same objects differently."
            issue = ValidationIssue(f"{message} Choose one with `labels`, or remove the other.")
            inventory.errors += [] if issue in inventory.errors[-1:] else [issue]
            break
        else:
            yield item


def _find_shared_objects(first: ProjectedLabels, second: ProjectedLabels) -> np.ndarray:
    """Return (2, N) rows of one class, where the center of either is on the other object."""
    shapes: list[Any] = []
    centers: list[Any] = []
    keys = []
    for labels in (first, second):
        shapes.append(shapely.convex_hull(shapely.multipoints(labels.objects.corners)))
        centers.append(shapely.centroid(shapes[-1]))
        class_keys = np.array([*map(compute_class_key, labels.classes)], object)
        keys.append(class_keys[labels.objects.class_index])
    forward = shapely.STRtree(shapes[1]).query(centers[0], "dwithin", _MAX_CLICK_DISTANCE)
    backward = shapely.STRtree(centers[1]).query(shapes[0], "dwithin", _MAX_CLICK_DISTANCE)
    rows, other_rows = pairs = np.hstack([forward, backward])
    corners = first.objects.corners[rows], second.objects.corners[other_rows]
    is_relabeled = compute_corner_distance(*corners) < _MAX_COPY_DISTANCE
    return pairs[:, (keys[0][rows] == keys[1][other_rows]) | is_relabeled]


def _is_copy(first: ProjectedLabels, second: ProjectedLabels, pairs: np.ndarray) -> bool:
    objects, others = first.objects[pairs[0]], second.objects[pairs[1]]
    is_equal = compute_corner_distance(objects.corners, others.corners) < _MAX_COPY_DISTANCE
    is_equal &= objects.origin == others.origin
    names = np.take(first.classes, objects.class_index)
    is_equal &= names == np.take(second.classes, others.class_index)
    counts = [len(set(rows)) for rows in pairs[:, is_equal].tolist()]
    return counts == [len(first.objects), len(second.objects)]


def _attach_objects(
    image: ImageEntry, items: Sequence[_Contribution], builders: dict[LabelSource, DatasetBuilder]
) -> None:
    source, reference = items[0].source, str(image.path)
    builder = builders[source]
    builder.location_unit = "line" if source.files[0].suffix == ".csv" else "feature"
    builder.origin_evidence[source.path] = OriginEvidence.VERIFIED
    image_index = builder.add_image(reference, source.path)
    for _, (layer, objects, classes, rows, _) in items:
        objects = replace(objects, image_index=np.full(len(objects), image_index))
        builder.add_instances(objects, classes, layer.feature_ids[rows])
    image.labels.append(LabelEntry(source, source.files[0], reference, items[0].subset))
