import shutil
import signal
from pathlib import Path

import pytest

from spwood_data import SpwoodError, split
from spwood_train import Run, train
from spwood_train.checkpoint.run_directory import CHECKPOINT_FILE, WEIGHTS_FILE
from spwood_train.inference.predictor import load_predictor


@pytest.fixture
def options(train_kwargs, monkeypatch):
    monkeypatch.setattr("spwood_train.engine.hooks._LOG_INTERVAL_SECONDS", 0)
    return train_kwargs | {
        "steps": 2,
        "settings": [*train_kwargs["settings"], "teacher.mine_at=[]"],
    }


def snapshot_visible_files(directory):
    paths = [*directory.glob("[!.]*"), *directory.glob("tensorboard/*")]
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def raise_sigterm(_):
    signal.raise_signal(signal.SIGTERM)


def raise_error(_):
    raise SpwoodError("failed")


def test_train_force_keeps_finished_run_until_replacement_finishes(dataset_directory, options):
    directory = train("val", **options).run.folder
    (directory / "notes.md").write_text("user content")
    earlier_files = snapshot_visible_files(directory)
    options |= {"steps": 3, "force": True}
    with pytest.raises(SpwoodError, match="failed"):
        train("val", **options, on_plan=raise_error)
    assert not Run.open_for_resume(directory).is_replacement
    with pytest.raises(KeyboardInterrupt):
        train("val", **options, on_progress=raise_sigterm)
    assert snapshot_visible_files(directory) == earlier_files
    assert load_predictor(Run.open(directory), "cpu")

    run = train("val", **options, resume=True).run
    assert run == Run.open(directory)
    assert run.load_tensors(CHECKPOINT_FILE)[1]["step"] == 3
    files = snapshot_visible_files(directory)
    assert files[WEIGHTS_FILE] != earlier_files[WEIGHTS_FILE]
    assert files["notes.md"] == b"user content"
    assert not any("tfevents" in name for name in files.keys() & earlier_files.keys())
    assert [path.name for path in directory.glob(".*")] == [".spwood-checksums"]

    (directory / "metrics.jsonl").write_text("user content")
    with pytest.raises(SpwoodError, match=r"edited.*metrics\.jsonl"):
        train("val", **options, on_plan=raise_error)


def test_train_force_keeps_default_named_run_on_other_data(dataset_directory, options):
    options["steps"] = 1
    first = train("val", **options).run.folder
    earlier_files = snapshot_visible_files(first)
    other_data = split(dataset_directory, sparse=50, out="other/val").folder
    for _ in range(2):
        assert train(other_data, **options, force=True).run.folder == Path("runs/val-2")
    assert snapshot_visible_files(first) == earlier_files


def test_train_force_replaces_killed_run(dataset_directory, options):
    """A copy taken during training equals what SIGKILL leaves: unfinalized checksums."""

    def copy_run(progress):
        if progress.step == 2:
            shutil.copytree("run", "killed")

    train("val", **options, out="run", on_progress=copy_run)
    assert train("val", **options, out="killed", force=True).run.is_finished
    assert len(list(Path("killed/tensorboard").iterdir())) == 1
