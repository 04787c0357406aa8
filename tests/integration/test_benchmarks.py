"""Smoke tests of the benchmarks. No test asserts a duration."""

import runpy
from functools import partial
from pathlib import Path

import torch

from spwood_data import read_dataset
from spwood_data.synthetic import generate_dataset
from spwood_train import Run
from spwood_train.config import loader
from spwood_train.modeling.base_backbone import Backbone
from spwood_train.preprocessing.prepare import prepare_training_set

from conftest import TINY_SETTINGS

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_step_benchmark_reports_ratio_to_network_passes(capsys, monkeypatch):
    config = loader.apply_user_settings(loader.load_preset("small"), None, TINY_SETTINGS)
    monkeypatch.setattr(loader, "load_preset", lambda name: config)
    runpy.run_path(BENCHMARKS / "step.py")["main"](["small"], ["mix"], [20], 1, torch.device("cpu"))
    assert "times the network passes'" in capsys.readouterr().out


def test_suggestions_benchmark_gives_both_arms_equal_labels_and_steps(train_kwargs, tmp_path):
    generate_dataset(tmp_path / "data", train=3, val=1, size=128)
    compare_arms = runpy.run_path(BENCHMARKS / "suggestions.py")["compare_arms"]
    options = train_kwargs | {"steps": 4, "initial": 3, "count": 6, "init": True}
    metrics = compare_arms(tmp_path / "data", tmp_path / "out", 0, **options)
    answered = read_dataset(tmp_path / "out/suggested")
    assert sum(map(len, answered.areas.values())) == metrics["rejected"] > 0
    assert 3 < len(answered.objects) <= 3 + 6 - metrics["rejected"]
    assert len(read_dataset(tmp_path / "out/random").objects) == 9
    names = ("initial", "answered", "retrained", "random", "continued")
    runs = [Run.open(tmp_path / "out/runs" / name) for name in names]
    assert [run.config.schedule.steps for run in runs] == [3, 1, 4, 4, 1]


def test_self_training_benchmark_continues_burn_in_exactly(synthetic_dataset, monkeypatch):
    monkeypatch.setattr(Backbone, "load_pretrained", lambda *_: None)
    benchmark = runpy.run_path(BENCHMARKS / "self_training.py")
    settings = [*benchmark["CUT_DOWN"], "data.tile=64", "model.channels=32", "teacher.burn_in=0"]
    config = loader.apply_user_settings(loader.load_preset("paper"), None, settings)
    dataset = benchmark["create_labels"](synthetic_dataset, "hbox", 0)
    train_models = partial(
        benchmark["train_models"], prepare_training_set(dataset, config.data), config
    )
    actual = train_models(train_models(None, range(1)).state_dict(), range(1, 2)).state_dict()
    torch.testing.assert_close(actual, train_models(None, range(2)).state_dict())
