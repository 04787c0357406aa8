import signal
from pathlib import Path

import pytest
import torch

from spwood_data import SpwoodError, split
from spwood_train import Run, train, train_grid


@pytest.fixture
def options(train_kwargs, monkeypatch):
    monkeypatch.setattr("spwood_train.engine.hooks._LOG_INTERVAL_SECONDS", 0)
    settings = [*train_kwargs["settings"], "teacher.mine_at=[]"]
    return train_kwargs | {"steps": 3, "settings": settings}


def list_actions(runs):
    return [(run.folder.name, run.action) for run in runs]


def test_train_grid_skips_finished_runs_and_resumes_stopped_one(dataset_directory, options):
    splits = [split("val", sparse=50, out=name).folder for name in ("a", "b")]
    single = train("a", **options, seed=1).run
    with pytest.raises(KeyboardInterrupt):
        train_grid(
            splits, [1], **options, on_progress=lambda _: signal.raise_signal(signal.SIGTERM)
        )
    runs = train_grid(splits, [1, 0, 1], **options)
    assert list_actions(runs) == [
        ("a", "skip"),
        ("a-seed0", "train"),
        ("b-seed1", "resume"),
        ("b-seed0", "train"),
    ]
    expected, resumed, other_seed = (
        run.load_tensors("weights.safetensors")[0]
        for run in (single, Run.open("runs/b-seed1"), Run.open("runs/b-seed0"))
    )
    assert all(torch.equal(resumed[key], value) for key, value in expected.items())
    assert not all(torch.equal(other_seed[key], value) for key, value in expected.items())
    assert {run.action for run in train_grid(splits, [0, 1], **options)} == {"skip"}


def test_train_grid_does_not_skip_run_with_other_settings_or_labels(dataset_directory, options):
    options["steps"] = 1
    labels = split("val", sparse=50, out="a").folder
    first = Run.open(train_grid(labels, **options)[0].folder)
    # The value that the first run inferred, which another split might not infer.
    fixed = options | {"settings": [*options["settings"], f"data.scale={first.config.data.scale}"]}
    assert list_actions(train_grid(labels, **fixed)) == [("a-seed0-2", "train")]
    assert list_actions(train_grid(labels, **fixed)) == [("a-seed0-2", "skip")]
    assert list_actions(train_grid(labels, **options, force=True)) == [("a-seed0", "train")]
    split("val", sparse=50, seed=1, out="a", force=True)
    assert list_actions(train_grid(labels, **options)) == [("a-seed0-3", "train")]


def test_train_grid_stops_after_signal_in_last_step(dataset_directory, options):
    options |= {"steps": 1, "on_progress": lambda _: signal.raise_signal(signal.SIGTERM)}
    with pytest.raises(KeyboardInterrupt):
        train_grid("val", [0, 1], **options)
    assert [Run.open(path).is_finished for path in Path("runs").iterdir()] == [True]


def test_train_grid_validates_every_split_before_training(dataset_directory, options):
    with pytest.raises(SpwoodError, match="missing does not exist"):
        train_grid(["val", "missing"], **options)
    assert not Path("runs").exists()
