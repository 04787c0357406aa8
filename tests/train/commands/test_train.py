import json
import shutil

import pytest
import torch

from spwood_data import SpwoodError, split, weaken
from spwood_train import Run, train
from spwood_train.checkpoint.run_directory import CHECKPOINT_FILE
from spwood_train.engine.teacher_student import TeacherStudent


def read_checkpoint(run):
    return {key: t.numpy().tobytes() for key, t in run.load_tensors(CHECKPOINT_FILE)[0].items()}


def test_train_reads_no_labels_outside_split(dataset_directory, train_kwargs):
    labels = weaken(split(dataset_directory, partial=50, sparse=50).folder, mix=(1, 1, 1)).folder

    def matches_expected():
        return read_checkpoint(train(labels, **train_kwargs).run) == expected

    train_kwargs["steps"] = 2  # one step before mining, and one after it
    # By default, the mere absence of a validation set changes the run.
    train_kwargs["settings"] = [*train_kwargs["settings"], "data.holdout=0"]
    expected = read_checkpoint(train(labels, **train_kwargs).run)
    for path in (dataset_directory / "train/labelTxt").iterdir():
        path.write_text("0 0 80 0 90 50 10 50 decoy 0\n")
    assert matches_expected()
    shutil.rmtree(dataset_directory / "train/labelTxt")
    shutil.rmtree(dataset_directory / "val")
    assert matches_expected()
    # The comparison can fail: the split's labels do affect the weights.
    max((labels / "labelTxt").iterdir(), key=lambda path: path.stat().st_size).write_text("")
    assert not matches_expected()


def test_train_resume_rejects_changed_settings_weights_or_labels(
    trained_run, train_kwargs, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(trained_run.parents[1], tmp_path / "data"))
    labels = Run.open("runs/run").resolve_path("data")
    assert train(labels, **train_kwargs, resume=True).steps == 6
    with pytest.raises(SpwoodError, match=r"loss\.omega=.*, not 0\.9"):
        train(labels, resume=True, settings=["loss.omega=0.9"])
    other_weights = shutil.copy(train_kwargs["weights"], "other.safetensors")
    with pytest.raises(SpwoodError, match=r"other\.safetensors.* no effect with `resume=True`"):
        train(labels, resume=True, weights=other_weights)
    with next((labels / "labelTxt").iterdir()).open("a") as file:
        file.write("5 5 ship\n")
    with pytest.raises(SpwoodError, match="labels differ"):
        train(labels, resume=True)


def test_train_stops_at_time_limit(dataset_directory, train_kwargs):
    result = train("val", **train_kwargs | {"steps": None}, minutes=0.005)
    assert result.seconds >= 0.3
    assert result.run.is_finished


def test_train_rejects_validations_without_validation_set(dataset_directory, train_kwargs):
    with pytest.raises(SpwoodError, match="to validate on"):
        train("train", **train_kwargs, validations=1)
    assert not list(dataset_directory.glob("runs/[!.]*"))


def test_train_rejects_second_writer_of_run(dataset_directory, train_kwargs):
    def start_other_trainers(plan):
        for option in ("resume", "force"):
            with pytest.raises(SpwoodError, match="Another process is writing"):
                train("val", **train_kwargs, out="run", **{option: True})
            rejected_options.append(option)

    rejected_options, train_kwargs["steps"] = [], 1
    assert train("val", **train_kwargs, out="run", on_plan=start_other_trainers).run.is_finished
    assert rejected_options == ["resume", "force"]


def test_train_suggests_working_settings_when_out_of_memory(
    dataset_directory, train_kwargs, monkeypatch
):
    compute_losses = TeacherStudent.compute_losses

    def allocate_too_much_for_large_batch(self, batch, weight):
        torch.empty(2**60 * (len(batch.labeled_images) > 2), dtype=torch.uint8)
        return compute_losses(self, batch, weight)

    monkeypatch.setattr(TeacherStudent, "compute_losses", allocate_too_much_for_large_batch)
    train_kwargs |= {"steps": 1, "settings": [*train_kwargs["settings"], "data.labelled_tiles=2"]}
    with pytest.raises(SpwoodError, match="Out of memory") as error:
        train("val", **train_kwargs)
    train_kwargs["settings"] += json.loads(str(error.value).split("settings=")[1].rstrip("`"))
    assert train("val", **train_kwargs).run.config.schedule.accumulation == 4


def test_train_defaults_to_small_and_records_downloaded_revisions(
    dataset_directory, train_kwargs, tmp_path, monkeypatch
):
    revisions = {"backbone": "a" * 40, "segmenter": "b" * 40}
    repositories = ["timm--resnet18.tv_in1k", "facebook--sam2.1-hiera-tiny"]
    for repository, revision in zip(repositories, revisions.values(), strict=True):
        directory = tmp_path / "hub" / f"models--{repository}"
        (snapshot := directory / "snapshots" / revision).mkdir(parents=True)
        (snapshot / "config.json").touch()
        shutil.copy(train_kwargs["weights"], snapshot / "model.safetensors")
        (directory / "refs").mkdir()
        (directory / "refs/main").write_text(revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("spwood_train.preprocessing.prepare.Segmenter", lambda *_: None)
    points = weaken(split(dataset_directory, partial=10).folder, to="point").folder
    settings = [*train_kwargs["settings"], "data.segmented_points=1"]
    manifest = train(points, settings=settings, steps=1, device="cpu").run.manifest
    assert (manifest["preset"], manifest["revisions"]) == ("small", revisions)
    assert train("val", **train_kwargs | {"steps": 1}).run.manifest["revisions"] == {}
