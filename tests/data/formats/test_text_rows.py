"""Label rows, YOLO rows, class lists and detection files."""

import numpy as np
import pytest

from spwood_data import AnnotationType, SpwoodError, read_dataset
from spwood_data.commands.evaluate import evaluate_files
from spwood_data.formats.dota_results import read_detections, write_detections
from spwood_data.formats.yolo_classes import read_class_names
from spwood_data.images.codecs import encode_image
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Instances, Origin

BOAT = "20 10 60 40 54 48 14 18"
YOLO_BOAT = "0.1 0.1 0.3 0.4 0.27 0.48 0.07 0.18"
IMAGE = encode_image(np.zeros((100, 200, 3), np.uint8), ".png")


@pytest.fixture
def read_label_rows(write_files):
    return lambda text, **files: read_dataset(write_files({"labelTxt/a.txt": text, **files}))


@pytest.fixture
def read_yolo_rows(write_files):
    return lambda text, **files: read_dataset(
        write_files({"images/a.png": IMAGE, "labels/a.txt": text, **files})
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("10,5;20,25;40,5;30,75;ship", "line 1: .*decimal comma"),
        ('"41,5","96,7","boat"', "line 1: .*decimal comma"),
        ('1,2,a\n41,"96,7",boat', "line 2: .*decimal comma"),
        ("10\t20\t40,5\t30,75\t50\t60\tship", "line 1: .*decimal comma"),
        ("1,024.5 2,048.5 ship", "line 1: .*thousands separator"),
        ("1 2 ship\n#REF! 20 ship", "line 2: #REF! is a spreadsheet's error"),
        ("1 2 ship\n#N/A;#N/A;ship", "line 2: #N/A is a spreadsheet's error"),
        ("10 20 #¡VALOR! #¡VALOR! ship", "line 1: .*spreadsheet's error"),
        ("0.25 0.25 ship\n0.5 0.75 ship", "line 1: .*normalised"),
        (f"{YOLO_BOAT} ship 0", "line 1: .*normalised"),
        ("40 40 Zone 1\n90 90 Zone 2", r"line 1: 'Zone 1' is ambiguous.*classes\.txt"),
        (f"{BOAT} Zone 1\n{BOAT} Zone 2", "line 1: 'Zone 1' is ambiguous"),
        (f"{BOAT} 143.13 14 10 46 38", "line 1: the row has 13 numbers and no class. Keep"),
        (f"0 {BOAT}", "line 1: the class index seems to come first"),
    ],
)
def test_read_dota_names_the_line_and_cause(read_label_rows, text, message):
    with pytest.raises(SpwoodError, match=rf"a\.txt, {message}"):
        read_label_rows(text + "\n")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("10,20,40,30 ship", [0]),
        ("10.5,20.5 40.5,30.5 ship", [0]),
        ("# 1 2 ship #REF!\n#1 2 ship\n0.5 0.5 ship\n30 40 ship", [0, 0]),
        ("1 2 car 0\n3 4 ship 1", [0, 1]),
        ("1 2 ship\n3 4 ship 1", [0, 1]),
        (f"{BOAT} ship 1", [1]),
        (f"{BOAT} 3", [0]),
    ],
)
def test_read_dota_accepts_unambiguous_rows(read_label_rows, text, expected):
    assert read_label_rows(text + "\n").objects.difficult.tolist() == expected


@pytest.mark.parametrize(
    "row",
    [
        "10,20,,,ship",
        "10;20;;;ship;0",
        "10, , 20, , ship",
        '"10","20","","","ship"',
        ",,30,40,ship",
        "10\t20\t\t\tship",
        "1,2,3,4,,,,,ship,0",
    ],
)
def test_read_dota_rejects_empty_cells(read_label_rows, row):
    with pytest.raises(SpwoodError, match=r"a\.txt, line 2: a cell is empty"):
        read_label_rows(f"1,2,30,40,ship\n{row}\n")


@pytest.mark.parametrize(
    "text",
    [
        "10,20,ship,,,",
        "10;20;ship;0;;\n;;;",
        ",10,20,ship",
        "10\t20\t\tship\t\t",
        "10,\t20,\tship",
        "# a,,b\n10,20,ship",
    ],
)
def test_read_dota_ignores_harmless_empty_cells(read_label_rows, text):
    assert read_label_rows(text + "\n").objects.corners.tolist() == [[[10, 20]] * 4]


def test_read_yolo_rejects_empty_cells(read_yolo_rows):
    with pytest.raises(SpwoodError, match=r"a\.txt, line 1: a cell is empty"):
        read_yolo_rows("0,0.1,0.1,0.3,0.4,,,,,0.5\n")


@pytest.mark.parametrize(("classes", "expected"), [("Zone 1\nZone 2", [0, 0]), ("Zone", [1, 2])])
def test_read_dota_resolves_a_final_number_by_classes_txt(read_label_rows, classes, expected):
    dataset = read_label_rows("40 40 Zone 1\n90 90 Zone 2\n", **{"classes.txt": classes})
    assert dataset.classes == tuple(classes.split("\n"))
    assert dataset.objects.difficult.tolist() == expected


@pytest.mark.parametrize("values", [[0.5], [0.9, 0.6, 0.3], [0.5] * 20])
def test_read_yolo_reports_ambiguous_score_or_angle(read_yolo_rows, values):
    with pytest.raises(SpwoodError, match=r"a\.txt, line 1: .*may be a score or an angle"):
        read_yolo_rows("".join(f"0 0.5 0.5 0.1 0.2 {value}\n" for value in values))


def test_read_yolo_accepts_scores_that_are_sorted_in_many_files(write_files):
    text = "".join(f"0 0.5 0.5 0.1 0.2 {score}\n" for score in (0.9, 0.7, 0.5, 0.3))
    files = {f"labels/{n}.txt": text for n in "abc"} | {f"images/{n}.png": IMAGE for n in "abc"}
    assert read_dataset(write_files(files)).objects.score.tolist() == [0.9, 0.7, 0.5, 0.3] * 3


def test_read_yolo_keeps_a_trailing_score(read_yolo_rows):
    objects = read_yolo_rows(f"0 {YOLO_BOAT} 0.91\n0 0.5 0.5 0.1 0.2 0.4\n").objects
    assert objects.corners[0].ravel().tolist() == list(map(float, BOAT.split()))
    assert objects.annotation_type.tolist() == [AnnotationType.RBOX, AnnotationType.HBOX]
    assert objects.score.tolist() == [0.91, 0.4]
    assert objects.origin.tolist() == [Origin.MODEL_LABELED] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 0.5 0.5 0.2 0.2 0.45 0.45 2 0.55 0.55 2", "line 1: .*pose"),
        ("0 0.5 0.5 0.2 0.2 0.45 0.45 1 0.55 0.55 1", "line 1: .*pose"),
        ("0 0.5 0.5 0.2 0.2 0.45 0.45 1", "line 1: .*pose"),
        ("0 0.5 0.5 0.2 0.2 0.45 0.45 0.55 0.55", "line 1: .*pose"),
        (f"0 {YOLO_BOAT}\n0 0.1 0.1 0.3 0.4 0.27", "line 2: .*unpaired"),
        ("\n".join(f"0 0.5 0.5 0.1 0.1 {angle}" for angle in (0.3, 0.9, 0.1)), "line 1: .*angle"),
        (f"0 {YOLO_BOAT}\n0 0,1 0,2 0,1 0,2", "line 2: .*decimal comma"),
        (f"0 {YOLO_BOAT}\n#REF! {YOLO_BOAT}", "line 2: cannot read '#REF!"),
    ],
)
def test_read_yolo_names_the_line_and_cause(read_yolo_rows, text, message):
    with pytest.raises(SpwoodError, match=rf"a\.txt, {message}"):
        read_yolo_rows(text + "\n")


@pytest.mark.parametrize(
    "files",
    [
        {"classes.txt": "car\r\ncar\r\nbus\r\ntruck\r\n\r\n"},
        {"obj.names": "car\ncar\nbus\ntruck", "compose.yml": "services: [", "a.yaml": b"\xff"},
        {"data.yaml": "names: [car, car, bus, truck]", "classes.txt": "car\ncar\nBus\ntruck"},
    ],
)
def test_read_class_names_keeps_the_index_of_every_name(read_yolo_rows, files):
    dataset = read_yolo_rows(f"2 {YOLO_BOAT}\n", **files)
    assert [count for _, count in dataset.count_classes().items()] == [0, 1, 0]
    assert dataset.classes[1].lower() == "bus"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"obj.names": "car\nbus", "classes.txt": "bus\ncar"}, "name different classes"),
        ({"classes.txt": "car\n\nbus"}, "line 2: a blank line"),
        ({"data.yaml": "names:\n  0: car\n  0: bus"}, "line 3: the key '0' is repeated"),
        ({"data.yaml": "names: [car"}, "not valid YAML"),
    ],
)
def test_read_class_names_refuses_ambiguous_sources(write_files, files, message):
    with pytest.raises(SpwoodError, match=message):
        read_class_names([write_files(files)])


def test_evaluate_files_reads_yolo_rows_with_scores(write_files):
    files = {"truth/images/a.png": IMAGE, "truth/labelTxt/a.txt": f"{BOAT} boat\n"}
    root = write_files(files | {"predict/labels/a.txt": f"1 {YOLO_BOAT} 0.9\n"})
    with pytest.raises(SpwoodError, match="class indices without names"):
        evaluate_files(root / "predict", root / "truth")
    write_files({"predict/data.yaml": "names: [car, boat]"})
    assert evaluate_files(root / "predict", root / "truth").compute_mean(
        "ap50_95"
    ) == pytest.approx(1)
    write_files({"predict/labels/a.txt": f"1 {YOLO_BOAT}\n"})
    with pytest.raises(SpwoodError, match="line 1: a detection needs a score"):
        evaluate_files(root / "predict", root / "truth")


def test_evaluate_files_pairs_names_that_end_in_an_image_suffix(write_files):
    names = "scene.tif", "scene"
    files = {f"truth/images/{name}.png": IMAGE for name in names}
    files |= {f"truth/labelTxt/{name}.txt": f"{BOAT} boat\n" for name in names}
    root = write_files(
        files | {"Task1_boat.txt": "".join(f"{name} 0.9 {BOAT}\n" for name in names)}
    )
    assert evaluate_files(root, root / "truth").mean_ap == pytest.approx(1)


@pytest.mark.parametrize(
    "row", [f"a 0.9 {BOAT} 0", f"a 1 {BOAT} 0", f"a ship 0.9 {BOAT}", "a 1 0 0 9 0 9 9 0 9 1"]
)
def test_read_detections_names_a_row_with_an_extra_column(write_files, row):
    directory = write_files({"Task1_ship.txt": f"a 0.5 {BOAT}\n{row}\n"})
    with pytest.raises(SpwoodError, match=r"Task1_ship\.txt, line 2: the row has an extra column"):
        read_detections(directory, image_names=["a"])


def test_read_detections_prefers_exact_image_names(write_files):
    names = "scene.tif", "other.png", "scene 1", "site 12", "day1/a.jpg"
    directory = write_files({"Task1_ship.txt": "".join(f"{name} 0.9 {BOAT}\n" for name in names)})
    detections = read_detections(directory, image_names=["scene", "scene.tif", "scene 1", "day1_a"])
    assert detections.names == ("scene.tif", "other", "scene 1", "site 12", "day1_a")


def test_write_detections_puts_hyphens_for_spaces_in_file_names(tmp_path):
    write_detections(
        Dataset.from_instances(["a"], ["storage tank"], Instances.from_arrays(0, 0, np.ones(8))),
        tmp_path,
    )
    assert [path.name for path in tmp_path.iterdir()] == ["Task1_storage-tank.txt"]
    assert read_detections(tmp_path).align_classes(["storage tank"]).classes == ("storage tank",)


def test_read_detections_accepts_quoted_cells(write_files):
    row = "\t".join(f'"{cell}"' for cell in ["a b", 0.9, *BOAT.split()])
    detections = read_detections(write_files({"Task1_ship.txt": row}))
    assert (detections.names, detections.objects.score.tolist()) == (("a b",), [0.9])
