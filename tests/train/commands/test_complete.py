import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from spwood_data import AnnotationType, SpwoodError, read_dataset
from spwood_data.geometry.iou import compute_iou
from spwood_train import Run, complete, train
from spwood_train.inference import torch_network


@pytest.fixture(autouse=True)
def few_detections(monkeypatch):
    """`trained_run` detects an object at every location, which makes completion slow."""
    monkeypatch.setattr(torch_network, "CANDIDATES_PER_LEVEL", 10)


def test_complete_writes_same_boxes_in_every_format(trained_run, tmp_path, run_cli):
    result = run_cli("complete", trained_run, "--out", tmp_path / "out", "--json")
    given = read_dataset(Run.open(trained_run).resolve_path("data"))
    completed = read_dataset(tmp_path / "out")
    counts = given.count_annotation_types()
    assert result.json["objects"]["given"] == counts["rbox"]
    assert result.json["objects"]["refined"] == counts["hbox"] + counts["point"]
    assert (
        completed.is_labeled.all() and completed.has_file.all() and completed.names == given.names
    )
    with (tmp_path / "out/objects.csv").open(encoding="utf-8-sig") as file:
        origins = np.array([row["origin"] for row in csv.DictReader(file)])
    rotated = given.objects.corners[given.objects.annotation_type == AnnotationType.RBOX]
    assert np.array_equal(completed.objects.corners[origins == "given"], rotated)

    (tmp_path / "cvat").mkdir()
    (tmp_path / "out/cvat.xml").rename(tmp_path / "cvat/annotations.xml")
    for copy in map(read_dataset, (tmp_path / "out/review", tmp_path / "cvat")):
        renamed = replace(copy, names=tuple(name.split("_", 1)[1] for name in copy.names))
        objects = renamed.align_classes(completed.classes).align_images(completed).objects
        objects = objects[np.argsort(objects.image_index, kind="stable")]
        assert np.array_equal(objects.class_index, completed.objects.class_index)
        assert compute_iou(objects.corners, completed.objects.corners).min() > 0.98


def test_complete_keeps_corrections_and_next_round_trains_on_them(
    trained_run, tmp_path, train_kwargs, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    complete(trained_run, score=1)
    review = complete(trained_run, score=1, force=True).folder / "review"
    edited = max(review.glob("*.json"), key=lambda path: path.stat().st_size)
    content = json.loads(edited.read_text())
    content["shapes"][0]["label"] = "canoe"
    edited.write_text(json.dumps(content))
    with pytest.raises(SpwoodError, match="has been edited"):
        complete(trained_run, force=True)
    second = complete(train(review, **train_kwargs | {"steps": 1}).run.folder, score=1)
    assert "canoe" in second.completion.dataset.classes
    assert second.completion.origin_counts() == read_dataset(review).count_origins()
    assert second.completion.origin_counts()["refined"] > 0
    assert {path.name.count("rank") for path in Path(second.folder, "review").iterdir()} == {1}
    names = [
        {path.name for path in (d / "labelTxt").iterdir()} for d in (review.parent, second.folder)
    ]
    assert names[0] == names[1]
    assert read_dataset(second.folder).count_origins() == second.completion.origin_counts()


def test_complete_warns_only_if_data_changed_since_training(
    dataset_directory, train_kwargs, run_cli
):
    run = train("val", **train_kwargs | {"steps": 1}).run.folder
    assert "has changed since" not in run_cli("complete", run).stdout
    Path("val/labelTxt/val-000.txt").write_text("")
    assert "has changed since" in run_cli("complete", run, "--force").stdout
