"""Counting detections by class, by image and by zone."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formats.layer_io import Layer, read_layers
from spwood_data.formats.map_objects import MapObjects
from spwood_data.formatting import format_list
from spwood_data.images.georeferencing import LONGITUDE_LATITUDE, Georeference, transform_points
from spwood_data.loading.layer_options import split_layer_names
from spwood_data.storage.files import write_csv_table

type ClassCounts = dict[str, int]

_NAME_FIELDS = ("name", "zone", "label")


@dataclass(frozen=True)
class Zones:
    """Named polygons to count in."""

    layer: Layer  # has a CRS, and only valid polygons
    names: list[str]  # distinct


@dataclass(frozen=True)
class ObjectCounts:
    """An object in two overlapping images counts in each of them, but once in the other fields."""

    total: ClassCounts
    by_image: dict[str, ClassCounts]
    by_zone: dict[str, ClassCounts]  # of the objects whose center is in the zone
    duplicate_count: int  # the sum of `by_image` less that of `total`


def read_zones(source: Path | str, name_field: str | None = None, crs: str | None = None) -> Zones:
    """Read a layer of polygons.

    Args:
        source: A GIS file, or `file.gpkg:layer`.
        name_field: The field that names the zones; by default `name`, `zone` or `label`, else the
            first text field, else the feature id. A repeated name gets the feature id appended.
        crs: The CRS of a layer that states none.
    """
    import shapely

    path, layer_names = split_layer_names(str(source))
    layers = read_layers(Path(path), crs, layer_names)
    layers = [layer for layer in layers if (shapely.get_dimensions(layer.geometries) == 2).any()]
    if not layers:
        raise SpwoodError(f"{source} has no polygons. Name a layer of polygons as `zones`.")
    if layers[1:]:
        raise SpwoodError(
            f"{path} has several layers of polygons: {', '.join(x.name for x in layers)}. Choose "
            f'one, as in `zones="{path}:{layers[0].name}"`.'
        )
    layer = layers[0]
    if not layer.crs:
        raise SpwoodError(f"{layer} does not state its coordinate reference system. Set `crs`.")
    if name_field and not layer.find_field(name_field):
        fields = ", ".join(layer.fields) or "none"
        raise SpwoodError(f"{layer} has no field '{name_field}'. Its fields are: {fields}.")
    text_fields = [name for name, values in layer.fields.items() if values.dtype == object]
    fields_by_rank = filter(layer.find_field, [*_NAME_FIELDS, *text_fields, "id"])
    rows = np.flatnonzero(shapely.get_dimensions(layer.geometries) == 2)
    texts = layer.get_text(name_field or next(fields_by_rank, ""))[rows].tolist()
    name_counts = Counter(texts)
    names = [
        text if text and name_counts[text] == 1 else f"{text} #{feature_id}".lstrip()
        for text, feature_id in zip(texts, layer.feature_ids[rows], strict=True)
    ]
    polygons = shapely.make_valid(layer.geometries[rows], method="structure")
    layer = replace(layer, geometries=polygons, fields={}, feature_ids=layer.feature_ids[rows])
    return Zones(layer, names)


def check_zone_coverage(zones: Zones, georeferences: Sequence[Georeference]) -> None:
    """Raise if no zone is under an image, and warn about the zones that images cover in part."""
    import shapely

    rings = (georeference.compute_footprint(zones.layer.crs) for georeference in georeferences)
    footprints = shapely.make_valid([shapely.Polygon(ring) for ring in rings if len(ring) > 2])
    polygons = zones.layer.geometries
    covered_areas = shapely.area(shapely.intersection(polygons, shapely.union_all(footprints)))
    if not (covered_areas > 0).any():
        raise SpwoodError(
            f"No zone of {zones.layer} lies under an image. Check the layer's coordinate reference "
            "system, and that its x is the longitude or easting."
        )
    if len(rows := np.flatnonzero(covered_areas < 0.99 * shapely.area(polygons))):
        logging.getLogger("spwood").warning(
            f"The images do not cover all of {format_list([zones.names[row] for row in rows])}. "
            "Only what they show is counted."
        )


def count_objects(located: MapObjects, zones: Zones | None = None) -> ObjectCounts:
    """Count the objects of a dataset."""
    dataset, objects = located.dataset, located.dataset.objects

    def count_groups(
        names: Sequence[str], groups: np.ndarray | int, rows: np.ndarray
    ) -> dict[str, ClassCounts]:
        table = np.zeros((len(names), len(dataset.classes)), int)
        np.add.at(table, (groups, objects.class_index[rows]), 1)
        counts = (dict(zip(dataset.classes, row, strict=True)) for row in table.tolist())
        return dict(zip(names, counts, strict=True))

    by_zone = count_groups(zones.names, *_find_zone_members(located, zones)) if zones else {}
    return ObjectCounts(
        count_groups([""], 0, np.flatnonzero(~located.is_duplicate))[""],
        count_groups(dataset.names, objects.image_index, np.arange(len(objects))),
        by_zone,
        int(located.is_duplicate.sum()),
    )


def write_counts(counts: ObjectCounts, path: Path) -> None:
    """Write a CSV table with a row for each class in the total, each zone and each image."""

    def iterate_rows() -> Iterator[tuple[str, str, str, int]]:
        scopes = {"total": {"": counts.total}, "zone": counts.by_zone, "image": counts.by_image}
        for scope, groups in scopes.items():
            for name, class_counts in groups.items():
                yield from ((scope, name, *item) for item in class_counts.items())

    write_csv_table(path, ("scope", "name", "class", "count"), iterate_rows())


def _find_zone_members(located: MapObjects, zones: Zones) -> tuple[np.ndarray, np.ndarray]:
    """Return the zone index and the object's row for each object in each zone."""
    import shapely

    rows = np.flatnonzero(located.is_on_map & ~located.is_duplicate)
    centers = transform_points(located.corners[rows].mean(1), LONGITUDE_LATITUDE, zones.layer.crs)
    tree = shapely.STRtree(np.asarray(shapely.points(np.nan_to_num(centers, nan=-1e12))))
    zone_indices, indices = tree.query(zones.layer.geometries, "intersects")
    return zone_indices, rows[indices]
