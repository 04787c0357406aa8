import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import shapely
from layer_helpers import ROTATED_BOX, edit_layer, transform_to_map, write_layer, write_raster

from spwood_data import SpwoodError, read_dataset, split
from spwood_data.geometry.boxes import compute_hboxes
from spwood_train import Run, suggest, train
from spwood_train.engine.validation import select_held_out_set
from spwood_train.inference import torch_network
from spwood_train.inference.candidate_search import search_candidates

from train_helpers import BlobDetector, build_blob_predictor, create_box_dataset


@pytest.fixture(autouse=True)
def few_detections(monkeypatch, tmp_path):
    """`trained_run` detects an object at every location, which is slow."""
    monkeypatch.setattr(torch_network, "CANDIDATES_PER_LEVEL", 10)
    monkeypatch.chdir(tmp_path)


def test_suggest_avoids_labels_and_answers_and_keeps_the_answers(trained_run, run_cli):
    records = run_cli("suggest", trained_run, "--count", 12, "--json").json["suggestions"]
    labels = read_dataset(Run.open(trained_run).resolve_path("data"))
    assert len(records) == 12 and len({record["image"] for record in records}) > 6
    for record in records:
        in_image = labels.objects.image_index == labels.names.index(record["image"])
        centers = labels.objects.corners[in_image].mean(1)
        assert not shapely.contains_xy(shapely.Polygon(record["corners"]), centers).any()
        assert record["class"] in labels.classes
    manifest = json.loads(Path("suggested/run/spwood.json").read_text())
    assert " ".join(manifest) == "data options complete sparse_or_weak suggestions format type"
    assert " ".join(manifest["options"]) == "kind complete_labels labels"
    assert " ".join(records[0]) == "image class corners reason score picture window scale"
    assert manifest["suggestions"] == records
    assert not Path("suggested/run/suggestions.gpkg").exists()  # the images are not on the map

    for index, path in enumerate(sorted(Path("suggested/run/review").glob("*.json"))):
        change = {"checked": True} if index % 2 else {"shapes": []}
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SpwoodError, match="has been edited"):
        suggest(trained_run, force=True)
    second = suggest(trained_run, count=12, out="more")
    assert len(read_dataset("more").objects) == len(labels.objects) + 6
    for item in second.suggestions:
        answered = [shapely.Polygon(r["corners"]) for r in records if r["image"] == item.image]
        assert not shapely.contains_xy(answered, *item.corners.mean(0)).any()

    result = run_cli("train", Run.open(trained_run).resolve_path("data"), "--steps", 0)
    assert "The answers in suggested" in result.stdout
    with pytest.raises(SpwoodError, match="would declare an image complete"):
        train("more", complete_labels=True)


def test_suggest_keeps_blocks_held_out_in_the_next_round(train_kwargs):
    write_raster(Path("survey/ortho.tif"), size=(512, 256))
    boxes = [shapely.affinity.translate(ROTATED_BOX, x) for x in (0, 300)]
    write_layer(Path("survey/boxes.gpkg"), boxes, {"art": ["ship", "ship"]})
    labels = split("survey", val=50, complete_labels=True, sparse=99, class_field="art").folder
    first = train(labels, **train_kwargs | {"steps": 1}).run
    ((left, _, right, _),) = blocks = first.manifest["held_out_blocks"]["ortho"]
    result = suggest(first.folder, count=8)
    xs = np.array([suggestion.corners[:, 0] for suggestion in result.suggestions])
    assert len(xs) == 8 and np.all((xs.max(1) <= left) | (xs.min(1) >= right))

    def answer(geometries, fields):
        geometries[0] = transform_to_map(shapely.affinity.translate(ROTATED_BOX, left + 50, 99))
        fields["review"][1] = "confirmed"

    edit_layer(result.folder / "suggestions.gpkg", answer)
    second = train(result.folder, init=first.folder, steps=1, device="cpu").run
    assert second.manifest["held_out_blocks"] == {"ortho": blocks}
    assert second.manifest["training_labels"]["kinds"]["rbox"] == 2
    assert len(select_held_out_set(second, None).ground_truth.objects) == 1


@pytest.mark.parametrize("count", [0, 2001, 2.5])
def test_suggest_refuses_invalid_count(count):
    with pytest.raises(SpwoodError, match="must be an integer from 1"):
        suggest("run", count=count)


def test_search_candidates_keeps_to_its_budget_and_to_open_ground(tmp_path, monkeypatch):
    dataset = create_box_dataset(tmp_path, [(60, 60, 100, 20, 0.5)], (128, 9000))
    dataset = replace(dataset, excluded_blocks={"a": ((0, 0, 5000, 128),)})
    pixel_counts, detect = [], BlobDetector.__call__

    def count_pixels(self, pixels):
        pixel_counts.append(pixels[..., 0].numel())
        return detect(self, pixels)

    monkeypatch.setattr(BlobDetector, "__call__", count_pixels)
    boxes, _ = search_candidates(build_blob_predictor(), dataset, 1, 20)
    assert 0 < len(pixel_counts) <= 4  # a narrow window costs a quarter
    assert len(boxes) == 20 and np.all(compute_hboxes(boxes.corners)[:, 0] > 4000)
