"""Projecting a layer's features into the pixels of the images under them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
import shapely

from spwood_data.errors import SpwoodError
from spwood_data.formats.builder import ValidationIssue
from spwood_data.formats.layer_fields import FeatureAttributes, parse_attributes
from spwood_data.formats.layer_io import Layer
from spwood_data.formats.origin_record import MAX_UNEDITED_DISTANCE, compute_corner_distance
from spwood_data.geometry.boxes import compute_hbox_corners, compute_hboxes
from spwood_data.images.georeferencing import (
    LONGITUDE_LATITUDE,
    Georeference,
    parse_crs,
    read_georeference,
)
from spwood_data.images.image_files import is_gdal_raster, open_gdal_raster
from spwood_data.images.reader import read_image_size
from spwood_data.loading.pairing import ImageEntry
from spwood_data.structures.areas import Area, AreaKind, crop_areas
from spwood_data.structures.instances import AnnotationType, Instances, Origin, encode_weak_labels

_MIN_VISIBLE_FRACTION = 0.3  # of a box, for it to label more than the image that shows most of it
_POINT_AREA_RADIUS = 8  # pixels of background around a rejected point
_PIXEL_DIGITS = 3  # rounding removes the noise of a transform, which would change the digest
_AXIS_TOLERANCE = 0.1  # pixels by which a rectangle's corners may miss its hbox after a transform


class ProjectedLabels(NamedTuple):
    """The labels that one layer holds for one image, in its pixels."""

    layer: Layer
    objects: Instances  # their class indices refer to `classes`
    classes: list[str]
    rows: np.ndarray  # for each object, its feature's index in `layer`
    areas: tuple[Area, ...]


@dataclass
class MapIndex:
    """Reads the georeferencing of images, each once, and finds those under geometries."""

    images: Sequence[ImageEntry]
    default_crs: str | None
    _georeferences: dict[ImageEntry, Georeference | None] = field(default_factory=dict)
    _extents: dict[tuple[ImageEntry, str], Any] = field(default_factory=dict)

    def get_georeference(self, image: ImageEntry) -> Georeference | None:
        if image not in self._georeferences:
            assert image.path
            self._georeferences[image] = read_georeference(image.path, self.default_crs)
        return self._georeferences[image]

    def get_extent(self, image: ImageEntry, crs: str) -> shapely.Polygon | None:
        """Return a rectangle in `crs` that contains the image, or None if it is not on the map."""
        if (image, crs) not in self._extents:
            georeference = self.get_georeference(image)
            ring = georeference.compute_footprint(crs) if georeference else np.zeros((0, 2))
            self._extents[image, crs] = _compute_extent(ring, crs) if len(ring) else None
        return self._extents[image, crs]


class LayerProjection:
    """The points and polygons of a layer, one row for each part of a multi-part feature.

    Args:
        layer: A layer of labels.
        class_field: The result of `select_class_field`.
    """

    def __init__(self, layer: Layer, class_field: str) -> None:
        self.layer, self.issues = layer, list[ValidationIssue]()
        parts, rows = shapely.get_parts(layer.geometries, return_index=True)
        parts, part_rows = shapely.get_parts(parts, return_index=True)  # of geometry collections
        rows, attributes = rows[part_rows], parse_attributes(layer, class_field)
        is_kept = ~shapely.is_empty(parts) & (shapely.get_dimensions(parts) != 1)
        for row in np.setdiff1d(np.arange(len(attributes)), rows[is_kept]).tolist():
            self._add_issue(row, "skipped a feature that is no point or polygon.", is_error=False)
        for index in np.flatnonzero(is_kept).tolist():
            if isinstance(message := attributes[rows[index]], str):
                self._add_issue(int(rows[index]), message)
                is_kept[index] = False
        self.geometries, self.rows = parts[is_kept], rows[is_kept]
        self.attributes = cast(list[FeatureAttributes], [attributes[row] for row in self.rows])
        self.is_area = np.array([bool(item.area_kind) for item in self.attributes], bool)
        self.classes = sorted({item.class_name for item in self.attributes} - {""})

    def project_to_map(
        self, index: MapIndex, images: Sequence[ImageEntry]
    ) -> tuple[dict[ImageEntry, ProjectedLabels], np.ndarray]:
        """Return the labels of each of `images`, and the mask of the rows under none of them."""
        if not (crs := self.layer.crs):
            raise SpwoodError(
                f"{self.layer} does not state its coordinate reference system. Name it, as in "
                '`crs="EPSG:32633"`. Pixel coordinates belong in a file named after their image.'
            )
        extents = [index.get_extent(image, crs) for image in images]
        image_indices, rows = shapely.STRtree(self.geometries).query(np.array(extents, object))
        frames = {}
        for image_index in np.unique(image_indices).tolist():
            image, extent = images[image_index], extents[image_index]
            candidates = np.sort(rows[image_indices == image_index])
            geometries = self.geometries[candidates]
            # The far vertices of an area may be outside the domain of the image's projection.
            is_area = self.is_area[candidates]
            geometries[is_area] = shapely.intersection(_repair(geometries[is_area]), extent)
            georeference = cast(Georeference, index.get_georeference(image))
            to_pixels = functools.partial(georeference.to_pixels, crs=crs)
            frames[image] = _Frame(candidates, _transform(geometries, to_pixels), georeference)
        return self._assign_features(frames)

    def project_to_pixels(
        self, image: ImageEntry
    ) -> tuple[dict[ImageEntry, ProjectedLabels], np.ndarray]:
        """As `project_to_map`, for a layer in the pixel coordinates of one image."""
        geometries = self.geometries
        if (shapely.get_coordinates(shapely.centroid(geometries))[:, 1] < 0).all():
            # QGIS shows an image without georeferencing below the x axis.
            geometries = _transform(geometries, lambda points: points * (1, -1))
        return self._assign_features({image: _Frame(np.arange(len(geometries)), geometries, None)})

    def report_outside(self, is_outside: np.ndarray, cause: str) -> None:
        """Record an error for each row under the mask `is_outside`."""
        count = f"{is_outside.sum():,} of {len(is_outside):,}"
        for row in np.unique(self.rows[is_outside]).tolist():
            self._add_issue(row, f"the feature lies under no image ({count} do). {cause}")

    def _assign_features(
        self, frames: dict[ImageEntry, _Frame]
    ) -> tuple[dict[ImageEntry, ProjectedLabels], np.ndarray]:
        fractions = {image: _measure_visibility(image, frame) for image, frame in frames.items()}
        rows = [frame.rows[fractions[image] > 0] for image, frame in frames.items()]
        image_counts = np.bincount(np.concatenate([[], *rows]).astype(int), None, len(self.rows))
        best = np.zeros(len(self.rows))
        for image, frame in frames.items():
            is_shared = (image_counts[frame.rows] > 1) & ~self.is_area[frame.rows]
            is_shared &= fractions[image] > 0
            # Rotated scenes overlap in the no-data corners of their rasters.
            fractions[image][is_shared] *= _weigh_by_validity(image, frame.geometries[is_shared])
            np.maximum.at(best, frame.rows, fractions[image])
        labels = {}
        for image, frame in frames.items():
            is_visible = fractions[image] >= best[frame.rows].clip(1e-12, _MIN_VISIBLE_FRACTION)
            is_area = self.is_area[frame.rows]
            areas = self._create_areas(image, frame.select(is_area & (fractions[image] > 0)))
            frame = frame.select(is_visible & ~is_area)
            if areas or len(frame.rows):
                objects, rows_in_layer = self._create_objects(frame), self.rows[frame.rows]
                labels[image] = ProjectedLabels(
                    self.layer, objects, self.classes, rows_in_layer, areas
                )
        return self._align_rectangles(labels), best == 0

    def _create_areas(self, image: ImageEntry, frame: _Frame) -> tuple[Area, ...]:
        areas = []
        for row, geometry in zip(frame.rows.tolist(), frame.geometries, strict=True):
            kind = cast(AreaKind, self.attributes[row].area_kind)
            if geometry.geom_type != "Point":
                areas.append(Area(kind, geometry))
            elif kind == "complete":
                self._add_issue(int(self.rows[row]), "a point cannot mark an area. Draw a polygon.")
            else:
                areas.append(Area("rejected", geometry.buffer(_POINT_AREA_RADIUS, quad_segs=2)))
        return crop_areas(areas, (0, 0, *frame.get_size(image))) if areas else ()

    def _create_objects(self, frame: _Frame) -> Instances:
        attributes = [self.attributes[row] for row in frame.rows.tolist()]
        corners = _compute_corners(frame.geometries, frame.georeference).round(_PIXEL_DIGITS)
        is_hbox = np.array([item.is_hbox for item in attributes], bool)
        is_hbox &= _measure_misalignment(corners) < MAX_UNEDITED_DISTANCE
        corners[is_hbox] = _convert_to_hboxes(corners[is_hbox])
        types = np.where(is_hbox, AnnotationType.HBOX, AnnotationType.RBOX)
        types[shapely.get_dimensions(frame.geometries) == 0] = AnnotationType.POINT
        records = np.reshape([item.record for item in attributes], (-1, 6, 2))
        is_recorded = np.isfinite(records[..., 0])
        if frame.georeference and is_recorded.any():
            degrees = records[is_recorded]
            records[is_recorded] = frame.georeference.to_pixels(degrees, LONGITUDE_LATITUDE)
        weak_bounds = np.sort(records[:, 4:].round(_PIXEL_DIGITS), 1).reshape(-1, 4)
        class_indices = {name: index for index, name in enumerate(self.classes)}
        objects = Instances.from_arrays(
            0,
            [class_indices[item.class_name] for item in attributes],
            corners,
            types,
            [item.difficult for item in attributes],
            [item.score for item in attributes],
            [item.origin for item in attributes],
            encode_weak_labels(weak_bounds, corners),
        )
        is_moved = compute_corner_distance(corners, records[:, :4]) >= MAX_UNEDITED_DISTANCE
        return objects.confirm_labels(is_moved | (types == AnnotationType.POINT))

    def _align_rectangles(
        self, labels: dict[ImageEntry, ProjectedLabels]
    ) -> dict[ImageEntry, ProjectedLabels]:
        """Make the boxes exactly axis-aligned if all are so in pixels, or all in the layer's CRS.

        Otherwise rounding, or the angle between two grids, would make them pass for rotated boxes.
        """
        polygons = self.geometries[~self.is_area & (shapely.get_dimensions(self.geometries) == 2)]
        objects = Instances.concatenate([item.objects for item in labels.values()])
        hbox_areas = shapely.area(shapely.envelope(polygons))
        is_aligned_on_map = (shapely.area(polygons) >= (1 - 1e-6) * hbox_areas).all()
        is_aligned = (_measure_misalignment(objects.corners) < _AXIS_TOLERANCE).all()
        if not (is_aligned_on_map or is_aligned) or (objects.origin != Origin.GIVEN).any():
            return labels
        return {
            image: item._replace(
                objects=replace(item.objects, corners=_convert_to_hboxes(item.objects.corners))
            )
            for image, item in labels.items()
        }

    def _add_issue(self, row: int, message: str, is_error: bool = True) -> None:
        location = self.layer.describe_feature(row)
        self.issues.append(ValidationIssue(message, self.layer.path, location, is_error))


class _Frame(NamedTuple):
    """The rows of a `LayerProjection` that may lie in one image, with their geometry in pixels."""

    rows: np.ndarray
    geometries: np.ndarray
    georeference: Georeference | None

    def select(self, mask: np.ndarray) -> _Frame:
        return _Frame(self.rows[mask], self.geometries[mask], self.georeference)

    def get_size(self, image: ImageEntry) -> tuple[int, int]:
        assert image.path
        return self.georeference.size if self.georeference else read_image_size(image.path)


def explain_outside_features(
    projection: LayerProjection, is_outside: np.ndarray, index: MapIndex
) -> str:
    """Return the likely cause and remedy for the features that lie under no image."""
    crs = str(projection.layer.crs)
    unmapped = [image for image in index.images if not index.get_georeference(image)]
    extents = list(filter(None, (index.get_extent(image, crs) for image in index.images)))
    geometries = projection.geometries[is_outside]
    swapped = _transform(geometries, lambda points: points[:, ::-1])
    if 2 * len(set(shapely.STRtree(extents).query(swapped)[0].tolist())) > len(geometries):
        return "Its x and y are swapped: x is the longitude or easting. Swap them."
    if unmapped:
        return (
            f"{unmapped[0].path} has no position on the map. Georeference it; name its world "
            "file's CRS with `crs`; or give its labels in pixels, in a file named after it."
        )
    if not is_outside.all():
        return "Add the image that it was drawn on, or delete the feature."
    x, y = shapely.get_coordinates(geometries)[0]
    cause = f"The first is at x={x:.8g}, y={y:.8g} in {parse_crs(crs).to_string()[:40]}"
    if extents:
        cause += f", but the images are near x={extents[0].centroid.x:.8g}, "
        cause += f"y={extents[0].centroid.y:.8g}"
    return f"{cause}. The CRS is probably wrong: correct the layer's, or `crs` if it states none."


def _compute_extent(ring: np.ndarray, crs: str) -> shapely.Polygon:
    margin = 0.05 * np.ptp(ring, axis=0)
    (x0, y0), (x1, y1) = ring.min(0) - margin, ring.max(0) + margin
    if (x1 > 180 or x0 < -180 or x1 - x0 > 180) and parse_crs(crs).is_geographic:
        x0, x1 = -540, 540  # longitudes wrap around
    return shapely.box(x0, y0, x1, y1)


def _transform(geometries: np.ndarray, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Apply `function` to all coordinates. Those outside a projection's domain go far away."""
    return shapely.transform(geometries, lambda xy: np.nan_to_num(function(xy), nan=-1e9))


def _repair(geometries: np.ndarray) -> np.ndarray:
    is_invalid, repaired = ~shapely.is_valid(geometries), geometries.copy()
    repaired[is_invalid] = shapely.make_valid(geometries[is_invalid], method="structure")
    return repaired


def _measure_visibility(image: ImageEntry, frame: _Frame) -> np.ndarray:
    """Return the fraction of each geometry that is inside the image."""
    outline = shapely.box(0, 0, *frame.get_size(image))
    hulls = shapely.convex_hull(frame.geometries)
    shapely.prepare(outline)
    fractions = shapely.intersects(outline, hulls).astype(float)
    is_partial = (fractions > 0) & ~shapely.covers(outline, hulls) & (shapely.area(hulls) > 0)
    visible_areas = shapely.area(shapely.intersection(hulls[is_partial], outline))
    fractions[is_partial] = visible_areas / shapely.area(hulls[is_partial])
    return fractions


def _weigh_by_validity(image: ImageEntry, geometries: np.ndarray) -> np.ndarray:
    """Return 1 for each geometry whose center is on data, and nearly 0 for one on no-data."""
    weights = np.ones(len(geometries))
    if not (len(geometries) and image.path and is_gdal_raster(image.path)):
        return weights
    with open_gdal_raster(image.path) as dataset:
        if all(flags[0].name == "all_valid" for flags in dataset.mask_flag_enums):
            return weights
        centers = shapely.get_coordinates(shapely.centroid(geometries))
        centers = centers.clip(0, (dataset.width - 1, dataset.height - 1)).astype(int)
        for index, (x, y) in enumerate(centers.tolist()):
            if not dataset.dataset_mask(window=((y, y + 1), (x, x + 1))).any():
                weights[index] = 1e-6
    return weights


def _compute_corners(geometries: np.ndarray, georeference: Georeference | None) -> np.ndarray:
    """Return (N, 4, 2): a point four times, a quadrilateral, or the enclosing ground rectangle."""
    outlines = geometries.copy()
    is_other = ~np.isin(shapely.get_num_coordinates(geometries), (1, 5))
    if is_other.any():
        resolution = np.array((georeference and georeference.resolution) or (1, 1))
        on_ground = _transform(geometries[is_other], lambda points: points * resolution)
        envelopes = shapely.oriented_envelope(on_ground)
        outlines[is_other] = _transform(envelopes, lambda points: points / resolution)
    counts = shapely.get_num_coordinates(outlines)
    starts = np.cumsum(counts) - counts
    rows = starts[:, None] + np.arange(4) % counts[:, None]
    return shapely.get_coordinates(outlines)[rows]


def _measure_misalignment(corners: np.ndarray) -> np.ndarray:
    """Return the (N,) distance between each quadrilateral and its hbox."""
    return compute_corner_distance(corners, compute_hbox_corners(compute_hboxes(corners)))


def _convert_to_hboxes(corners: np.ndarray) -> np.ndarray:
    """Return hboxes of about the same size, between those of the corners and the midpoints."""
    side_centers = (corners + np.roll(corners, 1, 1)) / 2
    hboxes = (compute_hboxes(corners) + compute_hboxes(side_centers)) / 2
    return compute_hbox_corners(hboxes.round(_PIXEL_DIGITS))
