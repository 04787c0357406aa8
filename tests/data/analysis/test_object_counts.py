from dataclasses import replace

import numpy as np
import pytest
from layer_helpers import write_layer, write_raster
from shapely import box

from spwood_data import Dataset, Instances, SpwoodError
from spwood_data.analysis.counts import check_zone_coverage, count_objects, read_zones
from spwood_data.formats.map_objects import MapObjects
from spwood_data.geometry.boxes import compute_hbox_corners


@pytest.fixture
def located(tmp_path):
    """Detections in two rasters, of which the second starts at x = 150 of the first."""
    rows = [  # image, class, score, hbox
        (0, 0, 0.9, 190, 10, 200, 20),  # truncated by the edge of the image
        (1, 0, 0.5, 40, 10, 90, 20),
        (0, 0, 0.9, 160, 30, 180, 40),
        (1, 1, 0.4, 11, 30, 31, 40),  # the same object as another class
        (1, 0, 0.8, 10, 41, 30, 51),  # its neighbor
        (0, 1, 0.9, 155, 25, 198, 90),  # a harbor around both
        (0, 0, 0.9, 10, 10, 30, 20),
    ]
    image_index, class_index, score, *hboxes = np.array(rows).T
    corners = compute_hbox_corners(np.transpose(hboxes))
    objects = Instances.from_arrays(image_index, class_index, corners, score=score, origin=2)
    paths = write_raster(tmp_path / "a.tif"), write_raster(tmp_path / "b.tif", left=150)
    dataset = Dataset.from_instances(["a", "b"], ["ship", "harbor"], objects)
    return MapObjects.from_dataset(replace(dataset, paths=paths))


def test_count_objects_counts_shared_object_once(located, tmp_path):
    polygons = [box(0, 0, 100, 100), box(100, 0, 350, 100), box(205, 0, 350, 100)]
    path = write_layer(tmp_path / "z.geojson", polygons, {"name": ["w", "e", "e"]}, "EPSG:4326")
    counts = count_objects(located, read_zones(path))
    assert np.flatnonzero(located.is_duplicate).tolist() == [0, 3]
    assert counts.total == {"ship": 4, "harbor": 1}
    assert counts.by_image == {"a": {"ship": 3, "harbor": 1}, "b": {"ship": 2, "harbor": 1}}
    ships = {name: zone["ship"] for name, zone in counts.by_zone.items()}
    assert ships == {"w": 1, "e #1": 3, "e #2": 1}


def test_check_zone_coverage_reports_zones_without_images(located, tmp_path, caplog):
    polygons = [box(0, 0, 350, 100), box(300, 0, 400, 100), box(900, 0, 999, 9)]
    path = write_layer(tmp_path / "z.gpkg", polygons[:2], {"name": ["in", "partly"]}, layer="near")
    write_layer(path, polygons[2:], {}, layer="far")
    check_zone_coverage(read_zones(f"{path}:near"), located.georeferences)
    assert "do not cover all of partly." in caplog.text
    with pytest.raises(SpwoodError, match="No zone of"):
        check_zone_coverage(read_zones(f"{path}:far"), located.georeferences)
    with pytest.raises(SpwoodError, match="several layers of polygons: near, far"):
        read_zones(path)
