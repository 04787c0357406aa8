import json

import numpy as np
import pytest
import shapely
from layer_helpers import ROTATED_BOX, UTM, transform_to_map, write_layer, write_raster
from shapely import Point, box

import spwood_data
from spwood_data import SpwoodError, read_dataset
from spwood_data.images.codecs import write_image
from spwood_data.loading.reader import read_training_dataset


@pytest.fixture
def survey(tmp_path):
    """Two rasters of 200 x 100 pixels that overlap by 50."""
    write_raster(tmp_path / "survey/a.tif")
    write_raster(tmp_path / "survey/b.tif", left=150)
    return tmp_path / "survey"


def list_objects(dataset):
    objects = dataset.objects
    rows = zip(objects.image_index, objects.class_index, objects.corners.mean(1), strict=True)
    return sorted(
        (dataset.names[i], dataset.classes[c], *xy.round(2).tolist()) for i, c, xy in rows
    )


@pytest.mark.parametrize(
    ("name", "crs"),
    [
        ("clicks.gpkg", "EPSG:3857"),
        ("clicks.gpkg", "EPSG:3035"),  # whose definition puts the northing first
        ("clicks.shp", "EPSG:32632"),
        ("clicks.geojson", "EPSG:4326"),
        ("clicks.json", UTM),
    ],
)
def test_read_dataset_gives_same_digest_for_layer_and_pixel_rows(survey, name, crs):
    points = np.random.default_rng(0).uniform(0, (350, 100), (40, 2)).round(2)
    classes = ["ship", "Straße"] * 20
    write_layer(survey / name, shapely.points(points), classes, crs)
    from_layer = read_dataset(survey)
    (survey / "rows").mkdir()
    for image, left in (("a", 0), ("b", 150)):
        rows = zip(points - (left, 0), classes, strict=True)
        lines = [f"{x:.2f} {y:.2f} {name}\n" for (x, y), name in rows if 0 <= x <= 200]
        (survey / f"rows/{image}.txt").write_text("".join(lines), "utf-8")
    assert len(from_layer.objects) > 40
    assert from_layer.compute_digest() == read_dataset(survey, labels="rows").compute_digest()


@pytest.mark.parametrize(
    ("template", "map_crs", "crs"),
    [
        ("Survey 1\r\rlat,lon,class\r{y},{x},007\r", "EPSG:4326", None),
        ("\ufeffX;Y;Label\r\n{comma_x};{comma_y};007\r\n;;\r\n", UTM, UTM),
        ('id,WKT,class\n1,"POINT Z ({x} {y} 3)",007\n', "EPSG:3857", "EPSG:3857"),
    ],
)
def test_read_dataset_reads_csv_table(survey, template, map_crs, crs):
    x, y = transform_to_map(Point(30, 40), map_crs).coords[0]
    commas = {"comma_x": str(x).replace(".", ","), "comma_y": str(y).replace(".", ",")}
    (survey / "clicks.csv").write_bytes(template.format(x=x, y=y, **commas).encode())
    assert list_objects(read_dataset(survey, crs=crs)) == [("a", "007", 30, 40)]


def test_read_dataset_converts_each_geometry_type(survey):
    hexagon = shapely.Polygon([(70, 50), (80, 45), (100, 45), (110, 50), (100, 55), (80, 55)])
    geometries = [
        ROTATED_BOX,
        shapely.MultiPoint([(5, 5), (300, 6)]),
        shapely.MultiPolygon([hexagon, box(-30, 60, 4, 70)]),
        shapely.LineString([(0, 0), (9, 9)]),
        None,
    ]
    write_layer(survey / "labels.gpkg", geometries, [3, 1, 2, 2, 2], "EPSG:4326")
    dataset = read_dataset(survey)
    assert dataset.objects.corners[0].tolist() == [[20, 10], [60, 40], [54, 48], [14, 18]]
    assert dataset.objects.annotation_type.tolist() == [0, 2, 0, 0, 2]
    assert list_objects(dataset) == [
        *[("a", "1", 5, 5), ("a", "2", -13, 65), ("a", "2", 90, 50), ("a", "3", 37, 29)],
        ("b", "1", 150, 6),
    ]
    assert [issue.location for issue in spwood_data.check(survey).issues].count("feature 4") == 1


def test_read_dataset_takes_north_aligned_rectangles_in_other_crs_as_ambiguous(survey):
    rectangle = transform_to_map(box(20, 20, 60, 40), "EPSG:4326").envelope
    feature = {"type": "Feature", "properties": {"class": "ship"}}
    feature["geometry"] = shapely.geometry.mapping(rectangle)
    (survey / "boxes.geojson").write_text(json.dumps(feature))
    assert read_dataset(survey).is_box_type_ambiguous
    corners = read_dataset(survey, kind="hbox").objects.corners[0]
    assert corners[[0, 2]].ravel() == pytest.approx([20, 20, 60, 40], abs=1)


@pytest.mark.parametrize("y_sign", [1, -1])
def test_read_dataset_takes_pixel_coordinates_for_image_without_crs(tmp_path, y_sign):
    write_image(tmp_path / "a.png", np.zeros((100, 200, 3), np.uint8))
    geometry = shapely.geometry.mapping(shapely.transform(ROTATED_BOX, lambda p: p * (1, y_sign)))
    feature = {"type": "Feature", "properties": {"name": "boat"}, "geometry": geometry}
    collection = {"type": "FeatureCollection", "features": [feature]}
    (tmp_path / "a.geojson").write_text(json.dumps(collection))
    assert list_objects(read_dataset(tmp_path)) == [("a", "boat", 37, 29)]


def test_read_dataset_omits_feature_from_overlapping_raster_without_data_there(survey):
    write_raster(survey / "b.tif", 150, bands=np.zeros((3, 100, 200), "u1"), nodata=0)
    write_layer(survey / "clicks.gpkg", [Point(170, 9)], ["ship"])
    assert list_objects(read_dataset(survey)) == [("a", "ship", 170, 9)]


def test_read_dataset_adds_up_layers_and_ignores_copies(survey):
    write_layer(survey / "project.gpkg", [Point(9, 9)], ["ship"], layer="ships")
    write_layer(survey / "project.gpkg", [ROTATED_BOX], ["car"], "EPSG:4326", layer="cars")
    write_layer(survey / "project.gpkg", [box(80, 0, 99, 9)], {}, layer="Background")
    write_layer(survey / "export.geojson", [Point(9, 9)], ["ship"], "EPSG:4326")
    dataset = read_dataset(survey)
    assert list_objects(dataset) == [("a", "car", 37, 29), ("a", "ship", 9, 9)]
    assert [area.kind for area in dataset.areas["a"]] == ["background"]
    chosen = read_dataset(survey, labels="project.gpkg:cars", class_field="@layer_name")
    assert list_objects(chosen) == [("a", "cars", 37, 29)]
    write_layer(survey / "old.gpkg", [Point(37, 29)], ["car"])
    with pytest.raises(SpwoodError, match=r"old\.gpkg and .*cars\) label the same objects diff"):
        read_dataset(survey)


def test_read_dataset_finds_layer_from_working_directory(survey, monkeypatch):
    directory = survey.parent / "a!b;c"
    directory.mkdir()
    write_layer(survey.parent / "c.gpkg", [Point(9, 9)], ["ship"]).rename(directory / "c.gpkg")
    monkeypatch.chdir(directory)
    assert list_objects(read_dataset(survey, labels="c.gpkg")) == [("a", "ship", 9, 9)]


@pytest.mark.parametrize(
    ("fields", "options", "cause"),
    [
        ({"class": ["a", None]}, {}, "feature 2: the class is empty"),
        ({"class": [1, np.nan]}, {}, "feature 2: the class is empty"),
        ({"class": ["a", "b"], "label": ["c", "d"]}, {}, "Its fields are: class, label"),
        ({"name": ["a", "b"], "note": ["c", "d"]}, {}, "no clear class field"),
        ({"class": ["a", "b"]}, {"class_field": "art"}, "no field 'art'. Its fields are: class"),
        ({"class": ["a", "complete"]}, {}, "a point cannot mark an area"),
        ({"class": ["a", "b"]}, {"labels": "clicks.gpkg:x"}, "no layer 'x'. It has: clicks"),
        ({"class": ["a", "b"]}, {"crs": "EPSG:0"}, "not a known coordinate reference system"),
    ],
)
def test_read_dataset_names_invalid_field(survey, fields, options, cause):
    write_layer(survey / "clicks.gpkg", [Point(9, 9), Point(20, 20)], fields)
    with pytest.raises(SpwoodError, match=cause):
        read_dataset(survey, **options)


@pytest.mark.parametrize(
    ("name", "text", "crs", "cause"),
    [
        ("c.csv", "x,y,class\n650010,5799990,a", None, "does not state its coordinate"),
        ("c.csv", "y,x,class\n650010,5799990,a", UTM, "x and y are swapped"),
        ("c.csv", "x,y,class\n650010,5799990,a", "EPSG:32632", "CRS is probably wrong"),
        ("c.csv", "x,y,class\n650010,5799990,a\n9,9,a", UTM, r"line 3: .*\(1 of 2 do\). Add"),
        ("c.csv", "x,y,class\n650010,,a", UTM, "line 2: x is '650010' and y is ''"),
        ("c.csv", "x,y,class\n650010,5,5799990,5,a", UTM, "5 values for 3 columns"),
        ("c.geojson", '{"type": "FeatureCollection", "features": [{', None, "c.geojson"),
        (
            "c.geojson",
            '{"type": "Feature", "geometry": {"type": "Point", "coordinates": ["1", "2"]}}',
            None,
            "1 of 1 features have an invalid",
        ),
        ("c.geojson", '{"crs": {"type": "link", "properties": {"href": "a"}}}', None, "links to"),
        ("c.gpkg", "", None, "is empty or is not a .gpkg file"),
    ],
)
def test_read_dataset_names_cause_of_unusable_layer(survey, name, text, crs, cause):
    (survey / name).write_text(text)
    with pytest.raises(SpwoodError, match=cause):
        read_dataset(survey, crs=crs)


def test_read_dataset_clips_areas_and_reconciles_labels(survey):
    geometries = [box(100, -900, 900, 50), box(0, 60, 90, 90), box(110, 10, 120, 20)]
    geometries += [box(10, 70, 20, 80), ROTATED_BOX]
    fields = {
        "class": ["complete", "background", "ship", "ship", "ship"],
        "origin": [None, None, *["model-labelled"] * 3],
        "review": [None] * 4 + ["Rejected"],
    }
    write_layer(survey / "labels.gpkg", geometries, fields)
    dataset = read_dataset(survey)
    assert list_objects(dataset) == [("a", "ship", 115, 15)]
    assert dataset.count_origins()["given"] == 1
    assert dataset.is_labeled.all()
    assert [(area.kind, area.polygon.bounds) for area in dataset.areas["a"]] == [
        ("complete", (100, 0, 200, 50)),
        ("background", (0, 60, 90, 90)),
        ("rejected", (14, 10, 60, 48)),
    ]
    write_layer(survey / "clicks.gpkg", [Point(50, 80)], ["ship"])
    with pytest.raises(SpwoodError, match="inside a background area"):
        read_dataset(survey)


@pytest.mark.parametrize(("left", "is_leak"), [(190, True), (199, False)])
def test_read_training_dataset_rejects_ground_overlap_with_val(tmp_path, left, is_leak):
    write_raster(tmp_path / "train/a.tif")
    write_raster(tmp_path / "val/b.tif", left)
    write_layer(tmp_path / "clicks.gpkg", [Point(9, 9), Point(300, 9)], ["ship", "car"])
    if is_leak:
        with pytest.raises(SpwoodError, match=r"overlaps '[ab]' of \w+ on the ground"):
            read_training_dataset(tmp_path)
    else:
        assert list_objects(read_training_dataset(tmp_path)) == [("a", "ship", 9, 9)]


def test_read_dataset_holds_out_images_under_layer_named_val(tmp_path):
    for name, left in (("train", 0), ("val", 500)):
        write_raster(tmp_path / f"images/{left}.tif", left)
        write_layer(tmp_path / f"{name}.gpkg", [Point(left + 9, 9)], ["ship"])
    assert read_dataset(tmp_path).names == read_dataset(tmp_path, labels="train").names == ("0",)
