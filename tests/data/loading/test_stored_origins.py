import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from lxml import etree

from spwood_data import (
    AnnotationType,
    Dataset,
    Instances,
    SpwoodError,
    convert,
    read_dataset,
    split,
    tile,
    weaken,
)
from spwood_data.completion.completion_io import write_completion
from spwood_data.completion.label_completion import complete_labels
from spwood_data.geometry.boxes import compute_corners, compute_hbox_corners, compute_hboxes
from spwood_data.images.codecs import write_image
from spwood_data.structures.instances import Origin

GIVEN, REFINED, MODEL = Origin
BOXES = compute_corners(np.array([(30 + 60 * k, 50, 40, 12, 0.3 * k) for k in range(6)], float))
GIVEN_BOX = BOXES[0] + [[0.6, 0], [0, 0], [0, 0], [0, 0]]  # not quite a rectangle
CLICK = [152.5, 48.25]
LABELS = Instances.from_arrays(
    0,
    0,
    [GIVEN_BOX, compute_hbox_corners(compute_hboxes(BOXES))[1], [CLICK] * 4],
    list(AnnotationType),
)
DETECTIONS = Instances.from_arrays(0, 0, BOXES, score=[0.6, 0.6, 0.6, 0.5, 0.7, 0.8])
ORIGINS = [GIVEN, REFINED, REFINED, MODEL, MODEL, MODEL]


@pytest.fixture
def completion(tmp_path, monkeypatch):
    """A completion of one image, in the working directory's completed/."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    write_image(tmp_path / "0001.png", np.zeros((100, 400, 3), np.uint8))
    dataset = Dataset.from_instances(["0001"], ["motor boat", "pier"], LABELS)
    dataset = replace(dataset, paths=(tmp_path / "0001.png",))
    write_completion(complete_labels(dataset, DETECTIONS), Path("completed/first"))
    return Path("completed/first").resolve()


def edit_review(directory, edit):
    (path,) = directory.glob("*.json")
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content, indent=2))


def correct_shapes(content):
    shapes = content["shapes"]
    shapes[2]["points"] = np.add(shapes[2]["points"], [1, 0]).tolist()
    shapes[3]["label"] = "pier"
    shapes[4]["points"] = shapes[4]["points"][1:] + shapes[4]["points"][:1]  # the same box
    del shapes[5]
    shapes.append({"label": "pier", "shape_type": "point", "points": [[5, 5]]})


CORRECTED_ORIGINS = [GIVEN, REFINED, GIVEN, GIVEN, MODEL, GIVEN]


def export_from_cvat(completion, directory, attribute_names):
    """Export as CVAT does: two decimals, no rotation of 0, and only the declared attributes."""
    shutil.copytree(
        completion / "review", directory / "images", ignore=lambda *_: ["rank1_0001.json"]
    )
    tree = etree.parse(completion / "cvat.xml")
    for box in tree.iter("box"):
        box.set("source", "file")
        for key in ("xtl", "ytl", "xbr", "ybr", "rotation"):
            box.set(key, f"{float(box.get(key)):.2f}")
        if box.get("rotation") == "0.00":
            del box.attrib["rotation"]
        box[:] = [child for child in box if child.get("name") in attribute_names]
    moved = list(tree.iter("box"))[-1]
    moved.attrib.update({"xtl": str(float(moved.get("xtl")) - 2), "source": "manual"})
    tree.write(directory / "annotations.xml")
    return directory


def convert_to_version_0_3(completion):
    """Remove the records and coordinates, which spwood 0.3.0 did not write."""
    edit_review(completion / "review", lambda c: [s.pop("spwood", None) for s in c["shapes"]])
    tree = etree.parse(completion / "cvat.xml")
    for box in tree.iter("box"):
        del box.attrib["source"]
        box[:] = [child for child in box if child.get("name") != "spwood"]
    tree.write(completion / "cvat.xml")
    rows = [row[:5] for row in csv.reader((completion / "objects.csv").read_text().splitlines())]
    (completion / "objects.csv").write_text("".join(",".join(row) + "\n" for row in rows))


def read_origins(path):
    return read_dataset(path).objects.origin.tolist()


def assert_weak_labels_restored(dataset):
    objects = dataset.select_given_labels().objects[:3]
    assert objects.annotation_type.tolist() == list(AnnotationType) and objects.score.tolist() == [
        1,
        1,
        1,
    ]
    assert objects.corners[1:] == pytest.approx(LABELS.corners[1:], abs=1e-5)


@pytest.mark.parametrize("source", ["", "review"])
def test_read_dataset_restores_origins_scores_and_weak_labels(completion, source):
    dataset = read_dataset(completion / source)
    assert dataset.objects.origin.tolist() == ORIGINS
    assert dataset.objects.score.tolist() == [1, 0.6, 0.6, 0.5, 0.7, 0.8]
    assert_weak_labels_restored(dataset)
    assert dataset.confirm_labels().count_origins()["given"] == 6


def test_read_dataset_detects_edits_in_a_copy_of_review(completion, tmp_path):
    review = shutil.copytree(completion / "review", tmp_path / "copy")
    shutil.rmtree(completion)
    edit_review(review, correct_shapes)
    assert read_origins(review) == CORRECTED_ORIGINS
    edit_review(review, lambda content: content["shapes"][4].update(description="given"))
    assert read_origins(review) == [GIVEN, REFINED, *[GIVEN] * 4]
    edit_review(review, lambda content: content.update(checked=True))
    assert read_origins(review) == [GIVEN] * 6


@pytest.mark.parametrize("is_legacy", [False, True])
def test_select_completion_source_follows_the_edited_labels(completion, is_legacy):
    if is_legacy:
        convert_to_version_0_3(completion)
    assert read_origins(completion) == read_origins(completion / "review") == ORIGINS
    rows = completion / "labelTxt/0001.txt"
    original = rows.read_text()
    rows.write_text(original.split("\n", 1)[1])
    assert read_origins(completion) == ORIGINS[1:]
    edit_review(completion / "review", correct_shapes)
    with pytest.raises(SpwoodError, match=r"labelTxt and .*review have been edited"):
        read_dataset(completion)
    rows.write_text(original)
    assert read_origins(completion) == read_origins(completion / "review") == CORRECTED_ORIGINS


def test_apply_stored_origins_reads_a_legacy_table_without_cvat_xml(completion):
    convert_to_version_0_3(completion)
    (completion / "cvat.xml").unlink()
    assert read_origins(completion) == ORIGINS


def test_apply_stored_origins_warns_about_a_detached_legacy_review(completion, tmp_path, caplog):
    convert_to_version_0_3(completion)
    review = shutil.copytree(completion / "review", tmp_path / "copy")
    shutil.rmtree(completion)
    edit_review(review, lambda c: c["shapes"][5].update(points=(BOXES[5] + 1 / 3).tolist()))
    assert read_origins(review) == [*ORIGINS[:5], GIVEN]
    assert "was not found" in caplog.text


@pytest.mark.parametrize("attributes", [(), ("origin", "score"), ("origin", "score", "spwood")])
def test_apply_stored_origins_matches_a_cvat_export(completion, tmp_path, attributes):
    dataset = read_dataset(export_from_cvat(completion, tmp_path / "export", attributes))
    assert dataset.objects.origin.tolist() == [*ORIGINS[:5], GIVEN]
    assert_weak_labels_restored(dataset)


def test_apply_stored_origins_rejects_an_export_without_any_record(completion, tmp_path):
    export = export_from_cvat(completion, tmp_path / "export", ())
    moved = completion.rename(tmp_path / "moved")
    with pytest.raises(SpwoodError, match=r"copy the completion's objects\.csv"):
        read_dataset(export)
    shutil.copy(moved / "objects.csv", export)
    assert read_origins(export) == [*ORIGINS[:5], GIVEN]
    (export / "objects.csv").write_text("")
    assert read_origins(export) == [GIVEN] * 6


@pytest.mark.parametrize("target", ["dota", "dior", "yolo-obb", "coco"])
def test_convert_keeps_origins(completion, tmp_path, target):
    dataset = read_dataset(convert(completion / "review", target, out=tmp_path / "out").folder)
    assert dataset.objects.origin.tolist() == ORIGINS
    assert_weak_labels_restored(dataset)


def test_tile_keeps_origins_and_shifts_weak_labels(completion, tmp_path):
    dataset = read_dataset(tile(completion, size=120, gap=0, out=tmp_path / "out").folder)
    assert set(dataset.objects.origin[dataset.objects.score != 1]) == {REFINED, MODEL}
    assert dataset.count_origins()["given"] == 1
    objects = dataset.select_given_labels().objects
    assert objects.corners[objects.annotation_type == AnnotationType.POINT, 0].tolist() == [
        [CLICK[0] - 120, CLICK[1]]
    ]


def test_split_and_weaken_keep_origins(completion, tmp_path):
    directory = split(completion, out=tmp_path / "split").folder
    assert_weak_labels_restored(read_dataset(directory))
    assert read_origins(directory) == read_origins(weaken(directory, to="point").folder) == ORIGINS


def test_complete_labels_keeps_origins_in_the_second_round(completion):
    first = read_dataset(completion / "review")
    second = complete_labels(first, DETECTIONS[np.array([0, 1, 4])]).dataset
    assert second.objects.origin.tolist() == [GIVEN, REFINED, REFINED, MODEL]
    assert np.array_equal(second.objects.corners[2], first.objects.corners[2])  # not detected again
    assert_weak_labels_restored(second)


def test_split_with_complete_labels_confirms_every_box(completion):
    directory = split(completion / "review", complete_labels=True, out=completion / "split").folder
    assert read_origins(directory) == [GIVEN] * 6


def test_read_dataset_keeps_background_and_reports_deleted_files_in_review(completion, caplog):
    first = read_dataset(completion)
    names, paths = ("0001", "0002", "0003"), first.paths * 3
    objects = Instances.concatenate([LABELS, replace(LABELS, image_index=LABELS.image_index + 1)])
    dataset = Dataset.from_instances(names, first.classes, objects)
    dataset = replace(dataset, paths=paths, is_complete=np.array([False, False, True]))
    write_completion(complete_labels(dataset, DETECTIONS), Path("second"))
    next(Path("second/review").glob("*0001.json")).unlink()
    review = read_dataset("second/review")
    assert [name[-4:] for name in np.array(review.names)[review.is_complete]] == ["0003"]
    assert "3 of your own labels are left out" in caplog.text
