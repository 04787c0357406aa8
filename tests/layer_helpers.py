"""Rasters and GIS layers for tests, written with rasterio and pyogrio alone."""

import numpy as np
import pyogrio.raw
import rasterio
import rasterio.warp
import shapely

from data_helpers import write_geotiff

UTM = "EPSG:32633"
# 150 km from the zone's meridian, where grid north is 1.8 degrees from true north.
ORIGIN = np.array([650_000, 5_800_000])
ROTATED_BOX = shapely.Polygon([(20, 10), (60, 40), (54, 48), (14, 18)])


def write_raster(path, left=0, size=(200, 100), **options):
    """Write noise at 0.5 m, `left` pixels east of `ORIGIN`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    transform = rasterio.Affine(0.5, 0, ORIGIN[0] + left / 2, 0, -0.5, ORIGIN[1])
    bands = np.random.default_rng(left).integers(1, 255, (3, *size[::-1]), np.uint8)
    return write_geotiff(path, options.pop("bands", bands), **{"transform": transform} | options)


def transform_to_map(geometry, crs=UTM):
    """Transform from the pixels of a raster at `ORIGIN`."""

    def transform_points(points):
        return np.transpose(rasterio.warp.transform(UTM, crs, *(ORIGIN + points * (0.5, -0.5)).T))

    return shapely.transform(geometry, transform_points)


def write_layer(path, geometries, fields, crs=UTM, layer=None, map_crs=None):
    """Write pixel `geometries`. `fields` is a dict of lists, or the list for the field `class`."""
    fields = fields if isinstance(fields, dict) else {"class": fields}
    is_text = {name: any(isinstance(v, str) for v in values) for name, values in fields.items()}
    pyogrio.raw.write(
        path,
        shapely.to_wkb(transform_to_map(np.array(geometries, object), map_crs or crs)),
        [np.array(values, object if is_text[name] else None) for name, values in fields.items()],
        list(fields),
        crs=crs,
        layer=layer,
        geometry_type="Unknown",
        driver="GeoJSON" if path.suffix == ".json" else None,
    )
    return path


def read_layer(path, layer=0):
    """Return the geometries and the fields."""
    metadata, _, wkb, columns = pyogrio.raw.read(path, layer=layer)
    return shapely.from_wkb(wkb), dict(zip(metadata["fields"], columns, strict=True))


def edit_layer(path, edit):
    """Call `edit` on a layer's geometries and fields, and save what it changes in place."""
    crs, (geometries, fields) = pyogrio.read_info(path)["crs"], read_layer(path)
    edit(geometries, fields)
    path.unlink()
    columns, names = list(fields.values()), list(fields)
    options = {"crs": crs, "geometry_type": "Unknown"}
    pyogrio.raw.write(path, shapely.to_wkb(geometries), columns, names, **options)
