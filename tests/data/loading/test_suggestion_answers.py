import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
from layer_helpers import edit_layer, read_layer, transform_to_map, write_layer, write_raster

from spwood_data import SpwoodError, check, convert, read_dataset, stats
from spwood_data.completion import suggestion_io
from spwood_data.formats.suggestion_record import find_unused_answers
from spwood_data.geometry.boxes import compute_corners
from spwood_data.images.raster import open_raster
from spwood_data.images.reader import read_image
from spwood_data.showing import show
from spwood_data.storage.manifest import to_stored_path
from spwood_data.storage.output_directory import write_output
from spwood_data.structures.instances import Instances
from spwood_data.visualization.suggestion_pictures import write_suggestion_pictures

BOXES = compute_corners(np.array([(250, 50, 30, 10, 0.4), (330, 60, 30, 10, 1.0)])).round(2)
CLICK = (290, 20)
LAYER = Path("round1/suggestions.gpkg")


def write_suggestions(data, directory):
    dataset, boxes = read_dataset(data), Instances.from_arrays(0, 0, BOXES, score=0.3)
    suggestions = suggestion_io.create_suggestions(dataset, boxes, ["rare class"] * len(boxes))
    with write_output(directory, "suggestions", False) as (staging, manifest):
        raster = open_raster(dataset.paths[0])
        write_suggestion_pictures(suggestions, dataset, lambda _: raster, staging)
        suggestion_io.write_suggestion_shapes(suggestions, staging)
        suggestion_io.write_suggestion_layer(suggestions, dataset, staging)
        manifest |= {
            "data": to_stored_path(data, directory),
            "options": {"labels": None, "kind": None, "complete_labels": False},
            "suggestions": [suggestion.to_json() for suggestion in suggestions],
            "complete": False,
            "sparse_or_weak": True,
        }
    return suggestions


@pytest.fixture(autouse=True)
def suggestions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_raster(Path("survey/a.tif"), size=(400, 100), bands=np.full((3, 100, 400), 50, np.uint8))
    write_layer(Path("survey/clicks.gpkg"), [shapely.Point(CLICK)], ["båt"])
    return write_suggestions(Path("survey"), Path("round1"))


def edit_picture(number, *, directory="round1", shape=None, **changes):
    path = Path(directory, f"review/{number}-rare-class.json")
    content = json.loads(path.read_text())
    content["shapes"][0] |= shape or {}
    path.write_text(json.dumps(content | changes))


def set_field(name, *values):
    edit_layer(LAYER, lambda _, fields: fields[name].put(range(len(values)), values))


def list_labels(directory="round1"):
    """Return the class, the type and the rounded center of each label, which must be given."""
    dataset = read_dataset(directory)
    objects = dataset.objects
    assert not objects.origin.any()
    columns = objects.class_index, objects.annotation_type, objects.corners.mean(1).round()
    return [(dataset.classes[c], int(t), *xy) for c, t, xy in zip(*columns, strict=True)]


def list_rejections(directory="round1"):
    areas = read_dataset(directory).areas.get("a", ())
    return [(kind, *np.round(polygon.centroid.coords[0])) for kind, polygon in areas]


def test_unanswered_suggestions_leave_the_dataset_unchanged():
    edit_picture(1)
    edit_picture(2, shape={"description": "", "score": None})
    set_field("reason", "saved again")
    assert read_dataset("round1").compute_digest() == read_dataset("survey").compute_digest()


def test_suggestion_stays_unanswered_if_a_tool_drops_its_origin(suggestions):
    points = suggestions[0].to_picture(BOXES[0]).tolist()
    edit_picture(1, shapes=[{"label": "båt", "shape_type": "polygon", "points": points}])
    assert list_labels() == [("båt", 2, *CLICK)]
    assert not list_rejections()


def test_layer_and_pictures_show_the_suggested_boxes(suggestions):
    geometries, fields = read_layer(LAYER)
    assert (
        shapely.hausdorff_distance(geometries, transform_to_map(shapely.polygons(BOXES))).max()
        < 0.01
    )
    assert fields["id"].tolist() == [1, 2]
    assert set(fields["reason"]) == {"rare class"} and set(fields["origin"]) == {"model-labelled"}
    pixels = read_image(Path("round1/review/1-rare-class.jpg"))
    assert pixels.shape == (400, 640, 3)  # 160 x 100 pixels from x = 170, enlarged four times
    rows, columns = np.nonzero(pixels[..., 0] > 128)
    assert (columns.mean(), rows.mean()) == pytest.approx((480, 80), abs=1)  # the click


@pytest.mark.parametrize(
    "confirm",
    [
        lambda: edit_picture(1, checked=True),
        lambda: edit_picture(1, shape={"description": "given"}),
        lambda: set_field("review", "confirmed"),
    ],
)
def test_confirmed_suggestion_is_a_given_label(confirm):
    confirm()
    assert list_labels() == [("båt", 2, *CLICK), ("båt", 0, 250, 50)]
    corners = read_dataset("round1").objects.corners[1]
    assert np.sort(corners, 0) == pytest.approx(np.sort(BOXES[0], 0), abs=0.011)


@pytest.mark.parametrize(
    "reject",
    [
        lambda: edit_picture(1, shapes=[]),
        lambda: edit_picture(1, shape={"label": "background"}),
        lambda: set_field("review", "rejected"),
    ],
)
def test_rejected_suggestion_is_an_area(reject):
    reject()
    assert list_rejections() == [("rejected", 250, 50)]
    assert read_dataset("round1").classes == ("båt",)


def test_corrections_in_pictures_are_in_image_pixels():
    edit_picture(1, shapes=[{"label": "=raft", "shape_type": "point", "points": [[324, 200]]}])
    edit_picture(2, shape={"label": "=raft"})
    assert list_labels() == [("båt", 2, *CLICK), ("=raft", 2, 251, 50), ("=raft", 0, 330, 60)]
    assert not list_rejections()


def test_object_with_two_labels_keeps_the_better_one(suggestions):
    set_field("review", "confirmed")
    moved, on_click = (suggestions[0].to_picture(BOXES[0] + d).tolist() for d in (2, (40, -30)))
    shapes = [{"label": "båt", "shape_type": "rotation", "points": p} for p in (moved, on_click)]
    edit_picture(1, shapes=shapes)
    assert list_labels() == [("båt", 0, 252, 52), ("båt", 0, *CLICK)]


def test_rounds_add_up_with_later_clicks():
    edit_picture(1, checked=True)
    write_suggestions(Path("round1"), Path("round2"))
    edit_picture(2, directory="round2", shapes=[])
    write_layer(Path("survey/more.gpkg"), [shapely.Point(20, 20)], ["car"])
    assert list_labels("round2") == [("båt", 2, *CLICK), ("car", 2, 20, 20), ("båt", 0, 250, 50)]
    assert list_rejections("round2") == [("rejected", 330, 60)]
    assert find_unused_answers(Path(), Path("round1")) == [Path("round2")]
    assert not find_unused_answers(Path(), Path("round2"))
    shutil.rmtree("round1")
    with pytest.raises(SpwoodError, match="round1, which has been moved"):
        read_dataset("round2")


def test_data_commands_read_the_answers():
    set_field("review", "confirmed", "rejected")
    assert (check("round1").error_count, show("round1").image_count) == (0, 1)
    assert stats("round1")[0].total.source == 2
    convert("round1", to="gpkg", out="merged")
    assert list_labels("merged") == list_labels()
    assert list_rejections("merged") == [("rejected", 330, 60)]


def draw_complete_area(geometries, fields):
    geometries[1], fields["class"][1] = transform_to_map(shapely.box(0, 0, 280, 100)), "complete"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda: (set_field("review", "rejected"), edit_picture(1, checked=True)),
            "rejected in sugg",
        ),
        (lambda: set_field("review", "yes please"), "feature 1: review is 'yes please'"),
        (
            lambda: edit_layer(LAYER, draw_complete_area),
            "feature 1: the suggestion is in a complete",
        ),
        (lambda: edit_picture(1, checked=True, imageWidth=320), "resized or cropped"),
        (lambda: Path("round1/review/1-rare-class.json").write_text("{"), "1-rare-class.json"),
    ],
)
def test_invalid_answer_is_an_error(edit, message):
    edit()
    with pytest.raises(SpwoodError, match=message):
        read_dataset("round1")


def test_pictures_are_no_dataset():
    with pytest.raises(SpwoodError, match="only pictures of suggestions"):
        read_dataset("round1/review")
