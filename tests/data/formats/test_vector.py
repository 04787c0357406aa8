import json

import numpy as np
import pytest
import rasterio
import shapely

from spwood_data import Dataset, Instances
from spwood_data.formats.registry import GEOJSON

from data_helpers import write_geotiff


def test_write_geojson_transforms_pixels_to_map_coordinates(tmp_path):
    paths = write_geotiff(tmp_path / "a.tif", np.zeros((1, 8, 8), "u1")), tmp_path / "b.png"
    square = [(100, 200), (120, 200), (120, 210), (100, 210)]
    detections = Dataset.from_instances(
        ["a", "b"], ["ship"], Instances.from_arrays([0, 1], 0, [square] * 2)
    )
    GEOJSON.write_detections(Dataset(**vars(detections) | {"paths": paths}), tmp_path)
    georeferenced, plain = json.loads((tmp_path / "detections.geojson").read_text())["features"]
    assert georeferenced["properties"]["crs_corners"][0] == [500_050, 3_999_900]
    # Zone 33's meridian is 15 degrees east, and a northing of 4,000 km is 36.14472 north on it.
    expected = [15 + 50 / 89_960, 36.144718 - 100 / 110_915]
    assert georeferenced["geometry"]["coordinates"][0][0] == pytest.approx(expected, abs=2e-6)
    assert shapely.geometry.shape(georeferenced["geometry"]).exterior.is_ccw
    assert plain["geometry"] is None


def test_write_geojson_unwraps_box_across_the_antimeridian(tmp_path):
    # On the equator, zone 60 meets 180 degrees at an easting of 833,979 m.
    georeferencing = {"crs": "EPSG:32660", "transform": rasterio.Affine(1, 0, 833_900, 0, -1, 100)}
    path = write_geotiff(tmp_path / "a.tif", np.zeros((1, 8, 8), "u1"), **georeferencing)
    detections = Dataset.from_instances(
        ["a"], ["ship"], Instances.from_arrays(0, 0, [[(0, 0), (200, 0), (200, 9), (0, 9)]])
    )
    GEOJSON.write_detections(Dataset(**vars(detections) | {"paths": (path,)}), tmp_path)
    (box,) = json.loads((tmp_path / "detections.geojson").read_text())["features"]
    west, _, east, _ = shapely.geometry.shape(box["geometry"]).bounds
    assert (west, east) == pytest.approx((180 - 79 / 111_430, 180 + 121 / 111_430), abs=1e-5)
