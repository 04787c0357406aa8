import json

import pytest
import torch

from spwood_data import SpwoodError
from spwood_train import Run, evaluate_run, train
from spwood_train.checkpoint.fine_tuning import ParentRun
from spwood_train.config.loader import apply_overrides
from spwood_train.inference.predictor import load_predictor
from spwood_train.modeling.detector import Detector


@pytest.mark.usefixtures("float32_layers")
def test_load_weights_maps_classes_by_name(trained_run):
    parent = ParentRun.open(trained_run)
    teacher, known = load_predictor(parent.run, "cpu").model, parent.run.manifest["classes"]
    classes = ["crane", known[2].upper(), known[0]]
    model = Detector(parent.run.config.model, len(classes)).eval()
    parent.load_weights(model, classes)
    pixels = torch.rand(1, 64, 64, 3) * 255
    for detector in (model, teacher):  # which locations are refined depends on all the classes
        detector.refiner, detector.unused_refiner = None, detector.refiner
    actual, expected = model(pixels), teacher(pixels)
    torch.testing.assert_close(actual.logits[..., 1:], expected.logits[..., [2, 0]])
    assert actual.logits[..., 0].sigmoid().mean() < 0.05
    weights = [detector.unused_refiner.output.weight for detector in (model, teacher)]
    assert torch.equal(weights[0][[*range(6), 7, 8]], weights[1][[*range(6), 8, 6]])


def test_train_continues_from_parent_without_download(trained_run, tmp_path, monkeypatch):
    monkeypatch.setattr("spwood_train.modeling.pretrained.fetch_snapshot", None)
    parent = Run.open(trained_run)
    source = parent.resolve_path("source")
    result = train(source / "val", init=trained_run, device="cpu", out=tmp_path / "run")
    run = result.run
    assert (result.steps, run.resolve_path("init")) == (2, trained_run.resolve())
    assert run.config.model == parent.config.model
    assert run.config.data.scale == parent.config.data.scale
    assert {*parent.manifest["trained_on"]} < {*run.manifest["trained_on"]}
    with pytest.raises(SpwoodError, match="was trained on every labelled image"):
        evaluate_run(run.folder, source / "train")
    assert train(source / "val", resume=True, device="cpu", out=run.folder).steps == 2


def test_train_mines_at_once_from_parent(trained_run, tmp_path):
    data = Run.open(trained_run).resolve_path("data")
    run = train(data, init=trained_run, steps=2, device="cpu", out=tmp_path / "run").run
    rows = map(json.loads, (run.folder / "metrics.jsonl").read_text().splitlines())
    assert any(row.get("mined") for row in rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"settings": ["model.channels=64"]}, "model.channels must stay"),
        ({"bands": [1, 2, 3, 1]}, "number of `bands` must stay"),
        ({"preset": "paper"}, "`preset` has no effect"),
        ({"weights": "a.safetensors"}, "`weights` has no effect"),
    ],
)
def test_train_refuses_settings_that_contradict_parent(trained_run, tmp_path, arguments, message):
    data = Run.open(trained_run).resolve_path("data")
    with pytest.raises(SpwoodError, match=message):
        train(data, init=trained_run, out=tmp_path / "run", **arguments)


def test_check_config_accepts_min_probability_and_refuses_architecture(trained_run):
    parent = ParentRun.open(trained_run)
    config = parent.inherit_config(parent.run.manifest["classes"])
    parent.check_config(apply_overrides(config, {"model": {"min_probability": 0.2}}))
    with pytest.raises(SpwoodError, match=r"model\.channels must stay"):
        parent.check_config(apply_overrides(config, {"model": {"channels": 96}}))
