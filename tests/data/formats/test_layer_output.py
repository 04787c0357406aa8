import csv
import math
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import rasterio.warp
import shapely
from layer_helpers import ROTATED_BOX, UTM, read_layer, write_layer, write_raster
from shapely import Point, box

from spwood_data import Dataset, Instances, SpwoodError, convert, read_dataset, split, weaken
from spwood_data.completion.completion_io import write_completion
from spwood_data.completion.label_completion import complete_labels
from spwood_data.formats.registry import DETECTION_FORMATS
from spwood_data.geometry.boxes import compute_corners


def create_detections(paths, image_index, corners, classes=("ship",)):
    objects = Instances.from_arrays(image_index, 0, corners, score=0.5)
    dataset = Dataset.from_instances([path.stem for path in paths], classes, objects)
    return replace(dataset, paths=tuple(paths))


@pytest.mark.parametrize(("crs", "step"), [(UTM, 0.5), ("EPSG:3857", 1), ("EPSG:4326", 5e-6)])
@pytest.mark.parametrize("name", ["gpkg", "geojson"])
def test_write_detections_measures_box_on_the_ground(tmp_path, crs, step, name):
    # An azimuthal equidistant projection keeps distances and bearings from its center.
    local, angle = "+proj=aeqd +lon_0=17.5 +lat_0=60 +ellps=WGS84", math.radians(90 - 30)
    metres = compute_corners(np.array([[0, 0, 40, 10, angle]]))[0]
    x, y = np.array(rasterio.warp.transform(local, crs, *metres.T))
    left, top = x.mean() - 100 * step, y.mean() + 50 * step
    transform = rasterio.Affine(step, 0, left, 0, -step, top)
    path = write_raster(tmp_path / "a.tif", crs=crs, transform=transform)
    corners = np.column_stack([x - left, top - y]) / step
    DETECTION_FORMATS[name].write_detections(create_detections([path], 0, corners), tmp_path)
    _, fields = read_layer(tmp_path / f"detections.{name}")
    measured = [fields[key][0] for key in ("length_m", "width_m", "area_m2", "bearing")]
    assert measured == pytest.approx([40, 10, 400, 30], abs=0.02)
    assert [fields[key][0] for key in ("id", "score", "origin")] == [1, 0.5, "model-labelled"]


def test_write_detections_keeps_class_as_text_in_csv(tmp_path):
    corners = shapely.get_coordinates(ROTATED_BOX)[:4]
    detections = create_detections([write_raster(tmp_path / "a.tif")], 0, corners, ["=1+1"])
    DETECTION_FORMATS["csv"].write_detections(detections, tmp_path)
    (row,) = csv.DictReader((tmp_path / "detections.csv").read_text("utf-8-sig").splitlines())
    assert row["class"] == "'=1+1"
    dataset = read_dataset(tmp_path)
    assert (dataset.classes, dataset.count_origins()["model-labelled"]) == (("=1+1",), 1)


@pytest.mark.parametrize("to", ["gpkg", "geojson"])
def test_convert_keeps_types_and_areas_and_writes_shared_object_once(tmp_path, to):
    write_raster(tmp_path / "data/a.tif")
    write_raster(tmp_path / "data/b.tif", left=150)
    geometries = [ROTATED_BOX, Point(170, 9), box(160, 50, 190, 60), box(0, 60, 50, 90)]
    fields = {"class": ["a", "b", "b", "complete"], "kind": [None, None, "hbox", None]}
    write_layer(tmp_path / "data/labels.gpkg", geometries, fields | {"difficult": [1, 0, 0, 0]})
    result = convert(tmp_path / "data", to, out=tmp_path / "out")
    assert list(read_layer(result.folder / f"labels.{to}")[1]["class"]).count("b") == 2
    source, copy = read_dataset(tmp_path / "data"), read_dataset(result.folder)
    assert copy.count_annotation_types() == {"rbox": 1, "hbox": 2, "point": 2}
    assert copy.objects.difficult.tolist() == source.objects.difficult.tolist()
    assert np.sort(copy.objects.corners, 1) == pytest.approx(np.sort(source.objects.corners, 1))
    assert copy.areas["a"][0].polygon.equals(box(0, 60, 50, 90))
    losses = convert(tmp_path / "data", "coco", out=tmp_path / "coco").information_losses
    assert "1 area left out: only GIS layers hold them" in losses


def test_convert_refuses_layer_for_images_off_the_map(synthetic_dataset, tmp_path):
    with pytest.raises(SpwoodError, match="no position on the map"):
        convert(synthetic_dataset, "gpkg", out=tmp_path / "out")


@pytest.fixture
def survey(tmp_path):
    """Two clicks, a complete area at the bottom left, and background at the bottom right."""
    write_raster(tmp_path / "data/a.tif")
    geometries = [Point(21, 20), Point(51, 20), box(0, 60, 50, 100), box(150, 60, 200, 100)]
    classes = ["ship", "ship", "complete", "background"]
    write_layer(tmp_path / "data/clicks.gpkg", geometries, {"art": classes}, "EPSG:3857")
    return tmp_path / "data"


@pytest.mark.parametrize(("sparse", "kinds"), [(100, 2), (50, 1)])
def test_split_keeps_only_areas_that_stay_true(survey, sparse, kinds):
    directory = weaken(split(survey, sparse=sparse, class_field="art").folder, to="point").folder
    assert (
        read_dataset(directory).areas["a"]
        == read_dataset(survey, class_field="art").areas["a"][-kinds:]
    )


def test_write_completion_layer_keeps_every_edit_and_origin(survey, tmp_path):
    centers = [*((x, 20) for x in range(20, 200, 30)), (80, 45), (20, 80), (180, 80)]
    corners = compute_corners(np.array([(*center, 20, 8, 0.5) for center in centers]))
    detections = Instances.from_arrays(0, 0, corners, score=0.75)
    completion = complete_labels(read_dataset(survey, class_field="art"), detections, 0.5)
    assert completion.origin_counts() == {"given": 0, "refined": 2, "model-labelled": 5}
    write_completion(completion, out := tmp_path / "out")
    assert (
        len(read_dataset(out).areas["a"]) == len(read_dataset(out / "review").areas["rank1_a"]) == 2
    )

    layer = out / "labels.gpkg"
    geometries, fields = read_layer(layer)
    geometries[1] = shapely.transform(geometries[1], lambda points: points + np.array([1, 0]))
    fields["class"][2], fields["review"][3:5] = "barge", ["confirmed", "rejected"]
    options = {"layer": "labels", "crs": UTM, "geometry_type": "Polygon"}
    pyogrio.raw.write(layer, shapely.to_wkb(geometries), [*fields.values()], [*fields], **options)
    added = shapely.to_wkb([shapely.transform(geometries[0], lambda p: p + np.array([50, -12]))])
    pyogrio.raw.write(layer, added, [np.array(["ship"], object)], ["class"], append=True, **options)
    with closing(sqlite3.connect(layer)) as database, database:
        database.execute("DELETE FROM labels WHERE id = 6")

    edited = read_dataset(out)
    objects = edited.objects
    assert objects.corners.mean(1) == pytest.approx(
        np.array([(20.5, 20), (52.5, 20), (80, 20), (110, 20), (80, 45), (120.5, 44)]), abs=0.01
    )
    assert objects.origin.tolist() == [1, 0, 0, 0, 2, 0]
    assert objects.score.tolist() == [0.75, 1, 1, 1, 0.75, 1]
    assert edited.count_classes() == {"ship": 5, "barge": 1}
    assert objects.weak_bounds[0] == pytest.approx([21, 20, 21, 20], abs=0.002)
    assert sorted(area.kind for area in edited.areas["a"]) == ["background", "complete", "rejected"]
    (out / "labelTxt/a.txt").write_text("")
    with pytest.raises(SpwoodError, match="edited separately"):
        read_dataset(out)
