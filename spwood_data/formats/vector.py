"""Labels and detections as GIS layers, with their size in metres and their bearing."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formats.builder import ImageDirectories, Subsets
from spwood_data.formats.layer_fields import REVIEW_FIELD, format_record
from spwood_data.formats.layer_io import DEGREE_DIGITS, Layer, write_layers
from spwood_data.formats.map_objects import MapObjects
from spwood_data.formats.origin_record import RECORD_KEY
from spwood_data.images.georeferencing import LONGITUDE_LATITUDE, transform_points
from spwood_data.structures.areas import Area
from spwood_data.structures.dataset import DEFAULT_SUBSET, Dataset
from spwood_data.structures.instances import AnnotationType, Origin

_GEOJSON_CRS = "EPSG:4326"  # which GDAL writes as longitude and latitude


def write_layer_detections(suffix: str, detections: Dataset, directory: Path) -> None:
    """Write `detections<suffix>`, in which every object is model-labelled."""
    objects = detections.objects
    objects = replace(objects, origin=np.full_like(objects.origin, Origin.MODEL_LABELED))
    located = MapObjects.from_dataset(replace(detections, objects=objects))
    write_label_layer(located, directory / f"detections{suffix}")


def write_layer_dataset(suffix: str, subsets: Subsets, directory: Path) -> ImageDirectories:
    """Write `labels<suffix>` for each subset, and return where its images belong."""
    directories = {}
    for name, dataset in subsets.items():
        located = MapObjects.from_dataset(dataset)
        is_mapped = np.array(list(map(bool, located.georeferences)), bool)
        for index in np.flatnonzero(dataset.has_objects & ~is_mapped)[:1]:
            raise SpwoodError(
                f"{dataset.paths[index] or dataset.names[index]} has labels but no position on the "
                "map, which a GIS layer needs. Georeference the image, or choose another format."
            )
        subdirectory = directory if name == DEFAULT_SUBSET else directory / name
        subdirectory.mkdir(exist_ok=True)
        write_label_layer(located, subdirectory / f"labels{suffix}")
        directories[name] = [subdirectory / "images"] * len(dataset.names)
    return directories


def write_label_layer(
    located: MapObjects, path: Path, extra_fields: dict[str, np.ndarray] | None = None
) -> None:
    """Write one feature for each object that is no duplicate, and one for each area.

    Args:
        located: The objects. One that is off the map gets a null geometry.
        path: A `.gpkg` file, which is in the images' CRS if they share one and has a second layer
            for areas; or a `.geojson` or `.csv` file, in longitude and latitude.
        extra_fields: More fields, each with a value for every object of `located`.
    """
    import shapely

    crs_counts = Counter(item.crs for item in located.georeferences if item)
    has_native_crs = path.suffix == ".gpkg" and len(crs_counts) == 1
    crs = next(iter(crs_counts)).to_wkt() if has_native_crs else _GEOJSON_CRS
    rows = np.flatnonzero(~located.is_duplicate)
    fields = _create_fields(located) | (extra_fields or {})
    fields = {"id": np.arange(len(rows)) + 1} | {k: values[rows] for k, values in fields.items()}
    corners, is_on_map = located.corners[rows], located.is_on_map[rows]
    corners = corners[is_on_map]
    if has_native_crs:
        corners = transform_points(corners, LONGITUDE_LATITUDE, crs)
    is_point = located.dataset.objects.annotation_type[rows][is_on_map] == AnnotationType.POINT
    shapes = np.array(shapely.orient_polygons(shapely.polygons(corners)))  # as RFC 7946 requires
    shapes[is_point] = shapely.points(corners[is_point, 0])
    geometries = np.full(len(rows), None, object)
    geometries[is_on_map] = shapes
    layers = [Layer(path, path.stem, crs, geometries, fields, fields["id"])]
    if (areas := _create_area_layer(located, path, crs)).geometries.size:
        layers = [*layers, areas] if path.suffix == ".gpkg" else [_append_layer(layers[0], areas)]
    write_layers(layers)


def _create_fields(located: MapObjects) -> dict[str, np.ndarray]:
    dataset, objects = located.dataset, located.dataset.objects
    sizes, projected = np.full((len(objects), 3), np.nan), np.full(objects.corners.shape, np.nan)
    crs_names = np.full(len(objects), None, object)
    for georeference, rows in zip(
        located.georeferences, dataset.group_rows_by_image(), strict=True
    ):
        if georeference and len(rows):
            projected[rows] = georeference.to_map(objects.corners[rows])
            crs_names[rows] = georeference.crs.to_string()
            sizes[rows] = georeference.compute_ground_boxes(objects.corners[rows])
    sizes[objects.annotation_type == AnnotationType.POINT] = np.nan
    length, width, bearing = sizes.T
    classes = np.array(dataset.classes, object)[objects.class_index]
    records = np.full(len(objects), None, object)
    points = np.concatenate([located.corners, located.weak_corners], 1)
    for row in np.flatnonzero(located.is_on_map & (objects.origin != Origin.GIVEN)).tolist():
        point_count = 6 if objects.origin[row] == Origin.REFINED else 4
        records[row] = format_record(classes[row], points[row, :point_count])
    type_names = np.array([member.name.lower() for member in AnnotationType], object)
    return {
        "class": classes,
        "score": objects.score.round(4),
        "origin": np.array([origin.text for origin in Origin], object)[objects.origin],
        REVIEW_FIELD: np.full(len(objects), None, object),
        "length_m": length.round(3),
        "width_m": width.round(3),
        "area_m2": (length * width).round(4),
        "bearing": bearing.round(2) % 180,
        "image": np.array(dataset.names, object)[objects.image_index],
        "kind": type_names[objects.annotation_type],
        "difficult": objects.difficult.astype(np.int32),
        "pixel_corners": _format_corners(objects.corners.round(2)),
        "crs": crs_names,
        "crs_corners": _format_corners(projected.round(DEGREE_DIGITS)),
        RECORD_KEY: records,
    }


def _format_corners(corners: np.ndarray) -> np.ndarray:
    """Return (N, 4, 2) corners as JSON text, which GDAL writes to GeoJSON as arrays."""
    texts = np.array([json.dumps(box) for box in corners.tolist()], object)
    texts[~np.isfinite(corners).all((1, 2))] = None
    return texts


def _create_area_layer(located: MapObjects, path: Path, crs: str) -> Layer:
    """Return the areas, and the outline of each image that is pure background."""
    import shapely

    dataset, kinds, polygons = located.dataset, [], []
    is_background = dataset.is_complete & ~dataset.has_objects
    for index, georeference in enumerate(located.georeferences):
        if georeference is None:
            continue
        areas = dataset.areas.get(dataset.names[index], ())
        if is_background[index]:
            areas = (Area("background", shapely.box(0, 0, *georeference.size)),)
        for kind, polygon in areas:
            points = georeference.to_map(shapely.get_coordinates(polygon), crs)
            if np.isfinite(points).all():
                kinds.append(kind)
                polygons.append(shapely.set_coordinates(polygon, points))
    fields = {
        "class": np.array(["background" if k == "rejected" else k for k in kinds], object),
        REVIEW_FIELD: np.array([kind if kind == "rejected" else None for kind in kinds], object),
    }
    geometries = shapely.orient_polygons(np.array(polygons, object))
    return Layer(path, "areas", crs, geometries, fields, np.arange(len(kinds)) + 1)


def _append_layer(layer: Layer, areas: Layer) -> Layer:
    ids = np.concatenate([layer.feature_ids, areas.feature_ids + len(layer.feature_ids)])
    fields = {}
    for name, values in layer.fields.items():
        null = {"O": None, "f": np.nan, "i": 0}[values.dtype.kind]
        appended = areas.fields.get(name, np.full(len(areas.geometries), null, values.dtype))
        fields[name] = np.concatenate([values, appended])
    geometries = np.concatenate([layer.geometries, areas.geometries])
    return replace(layer, geometries=geometries, fields=fields | {"id": ids}, feature_ids=ids)
