"""Runs the code blocks and commands of docs/extending.md."""

import functools
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file

import spwood_train
from spwood_data import SpwoodError, split
from spwood_train import Run, train
from spwood_train.config.extensions import describe_objects
from spwood_train.inference.predictor import load_predictor

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text("utf-8")
MODULES = dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", PAGE, re.DOTALL))


def get_settings(module):
    """Return the settings of the page's `spwood train` command that names `module`."""
    return shlex.split(re.search(rf"^spwood train (.*={module}:.*)$", PAGE, re.MULTILINE)[1])[1::2]


def unload_modules():
    for name in MODULES:
        sys.modules.pop(name, None)
    timm.models._registry._model_entrypoints.pop("plain_net", None)


@pytest.fixture
def train_weights(dataset_directory, train_kwargs, monkeypatch):
    """Train in a directory that holds the page's modules, and return the run's weights."""
    for name, code in MODULES.items():
        Path(f"{name}.py").write_text(code, "utf-8")
    data = split(".", partial=20, sparse=50, out="splits/single-30-20").folder
    monkeypatch.delenv("SPWOOD_IMPORT", raising=False)

    def train_run(out, settings=(), **options):
        settings = [*train_kwargs["settings"], "teacher.mine_at=[]", *settings]
        settings = [setting for setting in settings if "min_peak" not in setting]
        run = train(data, **train_kwargs | {"settings": settings, "out": out} | options).run
        return load_file(run.folder / "weights.safetensors")

    yield train_run
    unload_modules()


def are_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def test_page_examples_have_under_20_lines():
    assert MODULES.keys() == {"my_filter", "my_loss", "my_backbone", "my_experiment"}
    assert all(len(code.splitlines()) < 20 for code in MODULES.values())


def test_train_with_filter_or_loss_changes_weights_and_loads_without_them(train_weights):
    baseline = train_weights("baseline")
    assert are_equal(baseline, train_weights("again"))
    assert not are_equal(baseline, train_weights("filter", get_settings("my_filter")))
    assert not are_equal(baseline, train_weights("loss", get_settings("my_loss")))
    assert Run.open("filter").config.teacher.filter == "my_filter:TopFraction"
    assert "loss.extra@source" in Run.open("loss").manifest["requested"]
    assert "loss/extra" in Path("loss/metrics.jsonl").read_text("utf-8")
    unload_modules()
    for name in ("filter", "loss"):
        load_predictor(Run.open(name), "cpu")
    assert not MODULES.keys() & sys.modules.keys()


def test_train_with_python_objects_records_them(train_weights, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(spwood_train, "train", lambda _, **options: train_weights("run", **options))
    runpy.run_path("my_experiment.py")
    config = Run.open("run").config
    assert config.teacher.filter == "<my_filter.TopFraction(fraction=0.05)>"
    assert config.loss.extra == "<my_loss.elongation_loss>"
    with pytest.raises(SpwoodError, match="as `pseudo_label_filter`"):
        train("splits/single-30-20", resume=True, out="run")


def test_train_with_backbone_changes_weights_and_loads_only_if_registered(
    train_weights, monkeypatch
):
    settings = get_settings("my_backbone")
    with pytest.raises(SpwoodError, match=r"no pretrained weights.*model\.frozen_stages=0"):
        train_weights("frozen", settings[:1], weights=None)
    weights = train_weights("run", settings, weights=None, steps=9)  # past Muon's interval
    initial = train_weights(
        "initial", [*settings, "schedule.backbone_rate=0"], weights=None, steps=1
    )
    key = "backbone.network.0.conv.weight"
    assert not torch.equal(weights[key], initial[key])
    unload_modules()
    with pytest.raises(SpwoodError, match="SPWOOD_IMPORT=my_backbone"):
        load_predictor(Run.open("run"), "cpu")
    assert "my_backbone" not in sys.modules
    monkeypatch.setenv("SPWOOD_IMPORT", "my_backbone")
    assert are_equal(load_predictor(Run.open("run"), "cpu").model.state_dict(), weights)


def test_train_resumes_only_requested_and_unchanged_code(train_weights):
    def interrupt(plan):
        raise KeyboardInterrupt

    settings = get_settings("my_loss")
    with pytest.raises(KeyboardInterrupt):
        train_weights("run", settings, on_plan=interrupt)
    unload_modules()
    with pytest.raises(SpwoodError, match="never imports code by itself"):
        train("splits/single-30-20", resume=True, out="run")
    assert "my_loss" not in sys.modules
    train_weights("run", settings, resume=True)
    unload_modules()
    Path("my_loss.py").write_text(MODULES["my_loss"].replace("0.1", "0.25"), "utf-8")
    with pytest.raises(SpwoodError, match=r"source code of loss\.extra has changed"):
        train_weights("run", settings, resume=True)


@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        (["teacher.filter=my_filter:TopFraction", "data.unlabelled_tiles=0"], {}, "tiles=1"),
        (["data.unlabelled_tiles=0"], {"pseudo_label_filter": print}, "tiles=1"),
        (["teacher.filter=my_filter:TopFraction", "teacher.em_rounds=2"], {}, "filter=mpf"),
        (["teacher.filter=my_filter:Top"], {}, "my_filter has no class or function Top"),
        (["teacher.filter=my_filters:Top"], {}, "Cannot import"),
        (["teacher.filter=my_filter.Top"], {}, "must be mpf, cpf or module:Class"),
        ([], {"pseudo_label_filter": lambda p: p.quality > 0}, "must return a boolean mask"),
        ([], {"extra_loss": lambda p, *_: p.quality}, "must return a scalar"),
        ([], {"extra_loss": lambda p, *_: p.quality.sum().detach()}, "without a gradient"),
    ],
)
def test_train_refuses_extension_that_cannot_act(train_weights, settings, options, expected):
    with pytest.raises(SpwoodError, match=expected):
        train_weights("run", settings, **options)


def test_describe_objects_tells_arguments_apart():
    def create_loss(weight):
        return lambda predictions: weight

    settings = describe_objects(functools.partial(round, ndigits=2), create_loss(0.5))
    assert settings["teacher.filter"] == "<builtins.round(ndigits=2)>"
    assert settings["loss.extra"].endswith("create_loss.<locals>.<lambda>(weight=0.5)>")
