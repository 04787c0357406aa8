import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask
from pycocotools.coco import COCO

from spwood_data import SpwoodError, convert, read_dataset, split, weaken
from spwood_data.geometry.boxes import compute_area

from data_helpers import WIDE_PNG


def count_objects(dataset):
    objects = dataset.objects
    rows = zip(
        objects.image_index, objects.class_index, objects.corners.round(5) + 0.0, strict=True
    )
    return Counter(
        (dataset.names[i], dataset.classes[c], corners.tobytes()) for i, c, corners in rows
    )


@pytest.mark.parametrize("to", ["dota", "dior", "yolo-obb", "coco"])
@pytest.mark.parametrize("source", [".", "train"])
def test_convert_round_trip_keeps_every_object(dataset_directory, to, source):
    Path("train/labelTxt/train-000.txt").write_text("-5 10 35 12 34 32 -6 30 <船&> 0\n")
    Path("train/labelTxt/train-001.txt").write_text("")
    result = convert(source, to)
    assert result.information_losses == []
    for subset in (["train"], ["val"]) if source == "." else (None,):
        before, after = (
            read_dataset(directory, subset=subset) for directory in (source, result.folder)
        )
        assert count_objects(after) == count_objects(before)
        assert (after.names, after.is_labeled.all()) == (before.names, True)
        assert after.paths[0].read_bytes() == before.paths[0].read_bytes()


@pytest.mark.parametrize(
    ("to", "annotation_types", "expected_losses"),
    [
        ("coco", [0, 1, 2], ["1 unlabelled"]),
        (
            "dota",
            [0, 0, 2],
            ["1 point written as", "1 horizontal", "spaces became hyphens in: oil tank"],
        ),
        ("dior", [0, 1], ["1 point left out", "1 object changed from difficulty 2"]),
        (
            "yolo-obb",
            [0, 0],
            [
                "1 point left out",
                "1 horizontal",
                "1 object written without",
                "1 unlabelled",
                "1 box so far",
            ],
        ),
    ],
)
def test_convert_reports_information_losses(write_files, to, annotation_types, expected_losses):
    rows = "10 20 50 22 49 42 9 40 ship 2\n-90 2 10 40 oil tank\n7 8 ship\n"
    directory = write_files(
        {"d/labelTxt/a.txt": rows, "d/images/a.png": WIDE_PNG, "d/images/b.png": WIDE_PNG}
    )
    result = convert(directory / "d", to, out=directory / "out")
    assert [
        loss[: len(prefix)]
        for loss, prefix in zip(result.information_losses, expected_losses, strict=True)
    ] == expected_losses
    assert read_dataset(result.folder).objects.annotation_type.tolist() == annotation_types


def test_convert_to_coco_is_readable_by_pycocotools(dataset_directory):
    loaded = COCO(convert(dataset_directory, "coco").folder / "annotations/instances_val.json")
    objects = read_dataset(dataset_directory, subset=["val"]).objects
    areas = [mask.area(loaded.annToRLE(entry)) for entry in loaded.anns.values()]
    assert areas == pytest.approx(compute_area(objects.corners), rel=0.1)
    assert loaded.imgs[1] == {"id": 1, "file_name": "val-000.jpg", "width": 160, "height": 160}


ULTRALYTICS_SCRIPT = """
import json, sys
from ultralytics.data import YOLODataset, utils
utils.check_font = lambda *_: None  # it would download one
data = utils.check_det_dataset(sys.argv[1])
labels = YOLODataset(data["val"], data=data, task="obb", augment=False).labels
corners = [quad.tolist() for image in labels for quad in image["segments"]]
print(json.dumps([list(data["names"].values()), corners]))
"""


@pytest.mark.skipif(not find_spec("ultralytics"), reason="needs ultralytics")
def test_convert_to_yolo_is_readable_by_ultralytics(dataset_directory, tmp_path):
    # In its own process, because importing it patches Pillow and OpenCV.
    yaml_path = convert(dataset_directory, "yolo-obb").folder.resolve() / "data.yaml"
    settings = {
        "YOLO_CONFIG_DIR": str(tmp_path),
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
    }
    command = [sys.executable, "-c", ULTRALYTICS_SCRIPT, yaml_path]
    stdout = subprocess.check_output(command, env=os.environ | settings, text=True)
    classes, corners = json.loads(stdout.splitlines()[-1])
    truth = read_dataset(dataset_directory, subset=["val"])
    assert tuple(classes) == truth.classes
    assert np.array(corners) * 160 == pytest.approx(truth.objects.corners, abs=1e-3)


def test_convert_to_dota_is_readable_by_dotadevkit(dataset_directory):
    devkit = pytest.importorskip("dotadevkit.evaluate.task1")
    directory = convert(convert(dataset_directory, "coco").folder, "dota").folder
    parsed = [
        o for p in sorted(directory.glob("val/labelTxt/*")) for o in devkit.parse_gt(p, "1.0")
    ]
    truth = read_dataset(dataset_directory, subset=["val"])
    assert [o["bbox"] for o in parsed] == truth.objects.corners.reshape(-1, 8).tolist()
    assert [o["name"] for o in parsed] == [
        truth.classes[index] for index in truth.objects.class_index
    ]


def test_convert_to_mmrotate_writes_only_kept_labels_and_no_false_background(dataset_directory):
    labels = split(dataset_directory, method="overall", partial=50, sparse=10).folder
    shutil.rmtree(dataset_directory / "train/labelTxt")
    directory = convert(labels, "mmrotate", size=96, gap=32).folder
    names = {
        path.name: {file.stem for file in path.iterdir()} for path in directory.glob("*label_*")
    }
    assert names["label_image"] == names["label_annotation"]
    assert names["unlabel_image"] == names["unlabel_annotation"]
    assert len(names["label_image"] ^ names["unlabel_image"]) == 30 * 4
    assert all(path.read_text() for path in directory.glob("label_annotation/*"))
    assert not any(path.read_text() for path in directory.glob("unlabel_annotation/*"))
    with pytest.raises(SpwoodError, match="derives its points from boxes"):
        convert(weaken(labels, to="point").folder, "mmrotate")
