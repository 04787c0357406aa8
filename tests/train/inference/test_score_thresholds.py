import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from layer_helpers import read_layer, write_layer, write_raster
from shapely import Point, box

from spwood_data import Instances
from spwood_data.completion.label_matching import match_detections_to_labels
from spwood_data.geometry.boxes import compute_hbox_corners
from spwood_train import Run, complete, show_run, train
from spwood_train.commands import show
from spwood_train.inference import score_thresholds, torch_network
from spwood_train.inference.predictor import load_predictor

from train_helpers import build_blob_predictor, create_box_dataset


def test_estimate_score_thresholds_searches_only_labeled_windows(tmp_path):
    dataset = create_box_dataset(tmp_path, [(4000, 100, 40, 20, 0)], (200, 9000))
    predictor, inputs = build_blob_predictor(), []

    class RecordingDetector(type(predictor.model)):
        def __call__(self, pixels):
            inputs.append(pixels)
            return super().__call__(pixels)

    recording = replace(predictor, model=RecordingDetector())
    detections = predictor.detect_dataset(dataset).objects
    expected = 0.9 * match_detections_to_labels(detections, dataset.objects, 1).score_thresholds
    assert score_thresholds.estimate_score_thresholds(recording, dataset) == pytest.approx(expected)
    assert len(inputs) == 1  # of 11


def test_load_score_thresholds_outlives_data_of_older_run(
    trained_run, tmp_path, monkeypatch, caplog
):
    run = Run.open(trained_run)
    predictor = load_predictor(run)
    expected = score_thresholds.load_score_thresholds(run, predictor)
    moved = Run.open(shutil.copytree(trained_run, tmp_path / "runs/moved"))
    assert score_thresholds.load_score_thresholds(moved, predictor).tolist() == expected.tolist()
    monkeypatch.setenv("SPWOOD_CACHE", str(tmp_path / "empty"))
    logged = {f"threshold/{name}": 0.125 for name in predictor.classes}
    (moved.folder / "metrics.jsonl").write_text(f"{json.dumps(logged)}\n{{}}\n")
    assert set(score_thresholds.load_score_thresholds(moved, predictor)) == {0.125}
    assert "stores no score thresholds" in caplog.text


def test_commands_share_stored_thresholds_on_the_map(tmp_path, train_kwargs, run_cli, monkeypatch):
    monkeypatch.setattr(torch_network, "CANDIDATES_PER_LEVEL", 10)
    monkeypatch.chdir(tmp_path)
    write_raster(tmp_path / "data/a.tif")
    points = [Point(30, 30), Point(90, 60)]
    write_layer(tmp_path / "data/clicks.gpkg", points, {"art": ["a", "b"]}, "EPSG:3857")
    write_layer(tmp_path / "zones.gpkg", [box(0, 0, 200, 100)], {"name": ["all"]})
    run = train("data", class_field="art", **train_kwargs | {"steps": 1}).run
    tensors, metadata = run.load_tensors("weights.safetensors")
    assert metadata["score_thresholds"].keys() == {"a", "b"}
    tensors["class_tower.output.bias"] += 3
    metadata["score_thresholds"] = thresholds = {"a": 0.01, "b": 0.99}
    run.save_tensors("weights.safetensors", tensors, **metadata)

    result = complete(run.folder)
    assert result.completion.score_thresholds == thresholds
    assert len(read_layer(result.folder / "labels.gpkg")[0]) == len(result.completion.origins)
    drawn = []
    monkeypatch.setattr(show, "write_annotated_images", lambda *args, **_: drawn.append(args[1]))
    show_run(run.folder)
    (tmp_path / "data/clicks.gpkg").unlink()
    options = "--format=gpkg,dota", "--zones=zones.gpkg", "--json"
    output = run_cli("predict", run.folder, "data", *options).json
    classes = read_layer("predictions/data/detections.gpkg")[1]["class"]
    assert output["counts"] == drawn[0].count_classes() == {"a": len(classes), "b": 0}
    assert 0 < output["counts_by_zone"]["all"]["a"] <= len(classes)
    table = np.loadtxt("predictions/data/counts.csv", str, delimiter=",", encoding="utf-8-sig")
    assert table[:2].tolist() == [
        ["scope", "name", "class", "count"],
        ["total", "", "a", f"{len(classes)}"],
    ]


def test_select_reliable_detections_keeps_one_class_for_each_object():
    hboxes = np.array([(0, 0, 40, 10), (1, 0, 41, 10), (0, 0, 99, 99), (0, 50, 40, 60)], float)
    scores = [0.5, 0.4, 0.4, 0.4]
    detections = Instances.from_arrays(0, [0, 1, 1, 0], compute_hbox_corners(hboxes), score=scores)
    kept = score_thresholds.select_reliable_detections(detections, np.array([0.45, 0.3]))
    assert kept.corners[:, 2].tolist() == [[40, 10], [99, 99]]
