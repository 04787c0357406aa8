import json
import typing

import pytest

from spwood_cli.commands import convert
from spwood_data import SpwoodError
from spwood_data.formats.registry import DATASET_FORMATS
from spwood_data.formats.unsupported import describe_unsupported_labels, detect_format
from spwood_data.storage.parsers import parse_yaml, read_json

ROW = "20 10 60 40 54 48 14 18 ship 0\n"
MANY_IMAGES = [{"id": index, "file_name": f"{index}.png"} for index in range(500)]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "imagesource:GoogleEarth\ngsd:0.1\n", "DOTA"),
        ("a.txt", "# clicks\n\n10 20 small fishing boat\n", "DOTA"),
        ("a.txt", "x,y,class\n10,20,ship\n", "DOTA"),
        ("a.txt", "#REF! 20 ship\n", "DOTA"),
        ("a.txt", ROW.encode("utf-16"), "DOTA"),
        ("a.txt", "(563,478),(630,573),1\n", "DOTA"),
        ("a.txt", "0 0.5 0.5 0.1 0.2 0.9\n", "YOLO"),
        ("a.txt", "", None),
        ("a.txt", "Flown on 3 May at 120 m.\nCheck images 4 and 5.\n", None),
        ("a.txt", "2024-05-03 12:00:01 INFO saved 12 images\n", None),
        ("a.txt", "000005 -1\n000007 1\n", None),
        ("Task1_ship.txt", f"a 0.9 {ROW[:23]}\n", None),
        ("a.xml", '<?xml version="1.0"?>\n<!-- <b> -->\n<annotation/>', "VOC"),
        ("a.xml", "<HRSC_Image>", "VOC"),
        ("a.xml", "<annotations><version/>", "CVAT"),
        ("a.xml", "<schema><annotation/></schema>", None),
        ("a.json", json.dumps({"images": MANY_IMAGES, "annotations": []}), "COCO"),
        ("a.json", json.dumps({"images": MANY_IMAGES})[:-9], "COCO"),
        ("a.json", json.dumps({"images": MANY_IMAGES}), None),
        ("a.json", '{"images": {"id": 1}, "annotations": []}', "SODA-A"),
        ("a.json", '[{"annotations": [], "data": {}}]', "Label Studio"),
        ("a.json", '{"info": "flight 3", "altitude": 120}', None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_detect_format_recognizes_labels_by_content(write_files, name, content, expected):
    path = write_files({name: content}) / name
    assert getattr(detect_format(path), "name", None) == expected
    assert describe_unsupported_labels(path) is None


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.kml", "", "KML"),
        ("a.json", '{"geometryType": "", "spatialReference": {}}', "Esri JSON"),
        ("a.json", '{"a.png": {"regions": [{"shape_attributes": {}}]}}', "VIA JSON"),
        ("a.json", '[{"annotations": [{"label": "a", "coordinates": {}}]}]', "CreateML JSON"),
        ("a.json", '{"objects": [{"class": "ship", "bbox": [1, 2, 3, 4]}]}', "unknown JSON"),
        ("a.jsonl", '{"label": "ship", "points": []}\n', "JSON Lines"),
        ("a.xml", '<scene><ship label="a" xmin="1"/></scene>', "unknown XML"),
        ("a.csv", "filename,class,xmin,ymin,xmax,ymax\n", "CSV table"),
        ("a.csv", "a.png,1,2,30,40,ship\n", "CSV table"),
        ("a.csv", "filename,latitude,longitude,altitude\na.png,51.2,4.4,120\n", None),
        ("a.tif.aux.xml", "<PAMDataset><Category/><x>1</x></PAMDataset>", None),
    ],
)
def test_describe_unsupported_labels_names_the_format(write_files, name, content, expected):
    path = write_files({name: content}) / name
    assert (detect_format(path), describe_unsupported_labels(path)) == (None, expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("loss:\n  a: 1\nloss:\n  b: 2\n", "line 3: the key 'loss' is repeated"),
        ("seed: 0x_", "malformed"),
        ("seed: [1", "line 1"),
    ],
)
def test_parse_yaml_reports_an_error_in_one_line(text, message):
    with pytest.raises(SpwoodError, match=rf"^config is not valid YAML.*{message}.*\Z"):
        parse_yaml(text, "config")


def test_parse_yaml_keeps_dates_as_text_and_merges_anchors():
    content = parse_yaml("a: &a {x: 2020-13-45, y: 1}\nb: {<<: *a, y: 2}", "config")
    assert content["b"] == {"x": "2020-13-45", "y": 2}


def test_read_json_refuses_a_repeated_key(write_files):
    with pytest.raises(SpwoodError, match="the key 'annotations' is repeated"):
        read_json(write_files({"a.json": '{"annotations": [1], "annotations": []}'}) / "a.json")


def test_convert_command_offers_every_dataset_format():
    """The CLI repeats the keys, because importing the registry would slow down --help."""
    choices = typing.get_args(typing.get_type_hints(convert.run_convert)["to"])
    assert choices == tuple(DATASET_FORMATS)
