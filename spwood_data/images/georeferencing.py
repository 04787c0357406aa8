"""An image's position on the map: coordinate transforms, footprint and ground resolution.

Map coordinates are x then y in every coordinate reference system (CRS): easting and northing, or
longitude and latitude. A `crs` parameter takes anything that rasterio does, such as "EPSG:4326" or
WKT, and defaults to the image's own.
"""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.geometry.boxes import compute_corners
from spwood_data.images.image_files import find_sidecar_files, is_gdal_raster, open_gdal_raster
from spwood_data.images.reader import read_exif_orientation

LONGITUDE_LATITUDE = "OGC:CRS84"

_EQUATORIAL_RADIUS, _SQUARED_ECCENTRICITY = 6_378_137.0, 6.694_379_990_14e-3  # WGS 84
_FOOTPRINT_POINTS_PER_SIDE = 16
_MAX_SQUARE_ASPECT_RATIO = 1.0001


@dataclass(frozen=True)
class Georeference:
    """The mapping between an image's pixels and the map. See `read_georeference`."""

    mapping: Any  # an affine transform, or a list of ground control points
    crs: Any  # a geographic or projected `rasterio.crs.CRS`
    size: tuple[int, int]  # width and height

    def to_map(self, points: np.ndarray, crs: Any = None) -> np.ndarray:
        """Transform (..., 2) pixel coordinates to `crs`. NaN outside a projection's domain."""
        from rasterio import transform

        columns, rows = points.reshape(-1, 2).T
        projected = np.column_stack(transform.xy(self.mapping, rows, columns, offset="ul"))
        return transform_points(projected, self.crs, crs or self.crs).reshape(points.shape)

    def to_pixels(self, points: np.ndarray, crs: Any = None) -> np.ndarray:
        """Transform (..., 2) coordinates in `crs` to pixels, which may lie outside the image."""
        from rasterio import transform

        x, y = transform_points(points, crs or self.crs, self.crs).reshape(-1, 2).T
        if self.crs.is_geographic:  # a raster may use longitudes from 0 to 360
            center = self.to_map(np.divide(self.size, 2))[0]
            x = x - 360 * np.round((x - center) / 360)
        rows, columns = transform.rowcol(self.mapping, x, y, op=np.positive)
        return np.column_stack([columns, rows]).reshape(points.shape)

    def compute_footprint(self, crs: Any = None) -> np.ndarray:
        """Return the image's outline in `crs` as an open (N, 2) ring, with densified sides."""
        corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * self.size
        sides = np.linspace(corners, np.roll(corners, -1, 0), _FOOTPRINT_POINTS_PER_SIDE, False)
        ring = self.to_map(sides.swapaxes(0, 1).reshape(-1, 2), crs)
        return ring[np.isfinite(ring).all(1)]

    def compute_ground_matrices(self, points: np.ndarray) -> np.ndarray:
        """Return the (N, 2, 2) matrices that map a pixel offset at (N, 2) `points` to metres.

        `matrix @ (dx, dy)` is the offset to the east and to the true north on the WGS 84 ellipsoid,
        whatever the unit and the distortion of the CRS.
        """
        offsets = np.array([[(-0.5, 0), (0.5, 0)], [(0, -0.5), (0, 0.5)]])
        degrees = self.to_map(points[:, None, None] + offsets, LONGITUDE_LATITUDE)
        differences = degrees[:, :, 1] - degrees[:, :, 0]
        differences -= 360 * np.round(differences / 360)  # across the antimeridian
        latitudes = np.radians(degrees[..., 1].mean((1, 2)))
        factors = 1 - _SQUARED_ECCENTRICITY * np.sin(latitudes) ** 2
        normal_radii = _EQUATORIAL_RADIUS / np.sqrt(factors)
        meridian_radii = normal_radii * (1 - _SQUARED_ECCENTRICITY) / factors
        radii = np.column_stack([normal_radii * np.cos(latitudes), meridian_radii])
        return np.radians(differences).swapaxes(1, 2) * radii[:, :, None]

    @property
    def resolution(self) -> tuple[float, float] | None:
        """Metres on the ground per pixel along x and y, at the center; None if undefined."""
        x, y = np.linalg.norm(self._center_matrix, axis=0).tolist()
        return (x, y) if x > 0 and y > 0 else None

    @property
    def has_square_pixels(self) -> bool:
        """Whether a rectangle in pixels is one on the ground too, as in a conformal projection."""
        if not self.resolution:
            return True
        return bool(np.linalg.cond(self._center_matrix) < _MAX_SQUARE_ASPECT_RATIO)

    @functools.cached_property
    def _center_matrix(self) -> np.ndarray:
        return self.compute_ground_matrices(np.divide([self.size], 2))[0]

    def compute_ground_boxes(self, corners: np.ndarray) -> np.ndarray:
        """Fit a rectangle on the ground to each of (N, 4, 2) pixel corners.

        It keeps the center, the longer axis and the area of a parallelogram.

        Returns:
            (N, 3) length and width in metres, and the bearing of the length in degrees clockwise
            from true north, in [0, 180).
        """
        matrices = self.compute_ground_matrices(corners.mean(1))
        _, _, length, width, angle = _fit_rectangles(corners, matrices).T
        return np.column_stack([length, width, (90 - np.degrees(angle)) % 180])

    def rectify_corners(self, corners: np.ndarray) -> np.ndarray:
        """Return the (N, 4, 2) pixel corners of the rectangles of `compute_ground_boxes`.

        A rectangle on the ground keeps its corners, in their order, and so does a box outside the
        projection's domain.
        """
        centers = corners.mean(1, keepdims=True)
        matrices = self.compute_ground_matrices(centers[:, 0])
        is_valid = np.isfinite(matrices).all((1, 2))
        matrices[~is_valid] = np.eye(2)
        offsets = compute_corners(_fit_rectangles(corners, matrices))
        rectified = centers + offsets @ np.linalg.pinv(matrices).swapaxes(1, 2)
        orders = np.array([np.roll(np.arange(4)[::s], k) for s in (1, -1) for k in range(4)])
        errors = np.square(rectified[:, orders] - corners[:, None]).sum((2, 3))
        ordered = np.take_along_axis(rectified, orders[errors.argmin(1), :, None], 1)
        return np.where(is_valid[:, None, None], ordered, corners)


def read_georeference(path: Path, default_crs: Any = None) -> Georeference | None:
    """Read an image's georeferencing from its tags, `.aux.xml` file, or world and `.prj` files.

    Args:
        path: An image of any supported format.
        default_crs: Used if the image has a transform but names no CRS.

    Returns:
        None if the image lacks a geographic or projected CRS, or has neither a transform nor
        usable ground control points.
    """
    sidecars = find_sidecar_files(path)
    if not (sidecars or is_gdal_raster(path)):
        return None
    from rasterio._err import CPLE_BaseError  # GDAL's errors have no public base class

    with open_gdal_raster(path) as dataset:
        size, (control_points, control_crs) = (dataset.width, dataset.height), dataset.gcps
        # GDAL reports a missing transform as the identity.
        has_transform = not (dataset.transform.is_identity or dataset.transform.is_degenerate)
        if has_transform and (dataset.crs or not control_crs):
            mapping, crs = dataset.transform, dataset.crs
        else:
            mapping, crs = control_points, control_crs
    if not mapping:
        return None
    crs = crs or _read_projection_file(sidecars) or (default_crs and parse_crs(default_crs))
    if not crs or not (crs.is_geographic or crs.is_projected):
        return None
    if not isinstance(mapping, list):
        mapping, size = _apply_exif_orientation(mapping, size, read_exif_orientation(path))
    georeference = Georeference(mapping, crs, size)
    try:
        georeference.to_map(np.zeros(2))
    except CPLE_BaseError:  # too few ground control points, or collinear ones
        return None
    return georeference


def parse_crs(crs: Any) -> Any:
    """Return the `rasterio.crs.CRS` for an authority code, WKT or a PROJ string."""
    import rasterio

    try:
        with rasterio.Env():  # sends PROJ's messages to the log instead of stderr
            return rasterio.CRS.from_user_input(crs)
    except ValueError as error:
        raise SpwoodError(
            f"'{crs}' is not a known coordinate reference system. Use a code such as EPSG:4326."
        ) from error


def transform_points(points: np.ndarray, source_crs: Any, target_crs: Any) -> np.ndarray:
    """Transform (..., 2) map coordinates between two CRSs. NaN outside a projection's domain."""
    source, target = parse_crs(source_crs), parse_crs(target_crs)
    result = np.array(points, np.float64).reshape(-1, 2)
    if source != target and len(result):
        result = _transform_by_bisection(result, source, target)
    is_valid = np.isfinite(result).all(1)
    if target.is_geographic:
        is_valid &= np.abs(result[:, 1]) <= 90
    result[~is_valid] = np.nan
    return result.reshape(points.shape)


def _transform_by_bisection(points: np.ndarray, source: Any, target: Any) -> np.ndarray:
    """Transform (N, 2) points, bisecting on failure: one outside the domain fails all in GDAL."""
    from rasterio import warp
    from rasterio._err import CPLE_BaseError, CPLE_NotSupportedError

    try:
        return np.column_stack(warp.transform(source, target, *points.T))
    except CPLE_BaseError as error:
        if len(points) == 1 or isinstance(error, CPLE_NotSupportedError):  # no such transform
            return np.full(points.shape, np.nan)
        halves = np.array_split(points, 2)
        return np.vstack([_transform_by_bisection(half, source, target) for half in halves])


def _fit_rectangles(corners: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Return (N, 5) boxes at the origin, in metres, for corners and their ground matrices."""
    a, b, c, d = (corners @ matrices.swapaxes(1, 2)).swapaxes(0, 1)
    axes = np.stack([b - a + c - d, d - a + c - b], 1) / 2
    lengths = np.linalg.norm(axes, axis=2)
    longer = np.arange(len(axes)), lengths.argmax(1)
    areas = np.abs(axes[:, 0, 0] * axes[:, 1, 1] - axes[:, 0, 1] * axes[:, 1, 0])
    boxes = np.zeros((len(axes), 5))
    boxes[:, 2] = lengths[longer]
    boxes[:, 3] = areas / np.maximum(lengths[longer], 1e-12)
    boxes[:, 4] = np.arctan2(axes[longer][:, 1], axes[longer][:, 0])
    return boxes


def _read_projection_file(sidecars: list[Path]) -> Any:
    """Return the CRS in a `.prj` file, which GDAL's image drivers do not read, or None."""
    import rasterio

    for path in sidecars:
        if path.suffix.lower() == ".prj":
            try:
                with rasterio.Env():
                    return rasterio.CRS.from_wkt(path.read_text("utf-8-sig", "replace").strip())
            except ValueError as error:
                raise SpwoodError(
                    f"{path} does not hold a coordinate reference system in WKT. Correct it or "
                    "remove it."
                ) from error
    return None


def _apply_exif_orientation(
    transform: Any, size: tuple[int, int], orientation: int
) -> tuple[Any, tuple[int, int]]:
    """Convert a transform and size from the stored pixels, which GIS tools use, to rotated ones."""
    from rasterio import Affine

    width, height = size
    if orientation in (2, 3, 7, 8):
        transform @= Affine(-1, 0, width, 0, 1, 0)
    if orientation in (3, 4, 6, 7):
        transform @= Affine(1, 0, 0, 0, -1, height)
    if orientation >= 5:
        return transform @ Affine(0, 1, 0, 1, 0, 0), (height, width)
    return transform, size
