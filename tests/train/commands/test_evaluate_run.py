import shutil
from pathlib import Path

import pytest

from spwood_data import SpwoodError, split, weaken
from spwood_data.synthetic import generate_dataset
from spwood_train import evaluate_run, train


def test_evaluate_run_excludes_training_images(dataset_directory, train_kwargs):
    run = train(dataset_directory, **train_kwargs | {"steps": 1}).run
    shutil.copy("train/images/train-000.jpg", "val/images")
    shutil.copy("train/labelTxt/train-000.txt", "val/labelTxt")
    # The name of a training image, but different content.
    for directory, suffix in (("images", "jpg"), ("labelTxt", "txt")):
        Path(f"val/{directory}/val-000.{suffix}").rename(f"val/{directory}/train-001.{suffix}")
    result = evaluate_run(run.folder)
    assert (result.subset, result.training_image_count) == ("val", 1)
    assert result.evaluation.image_count == 6


def test_evaluate_run_needs_test_subset_after_training_on_val(dataset_directory, train_kwargs):
    run = train(
        split(dataset_directory, subset=["train", "val"], sparse=50).folder,
        **train_kwargs | {"steps": 1},
    ).run
    with pytest.raises(SpwoodError, match="no labelled val or test scene"):
        evaluate_run(run.folder)
    generate_dataset(dataset_directory / "more", train=1, val=2, size=96, seed=1)
    (dataset_directory / "more/val").rename(dataset_directory / "test")
    assert evaluate_run(run.folder).subset == "test"


def test_evaluate_run_uses_scenes_that_split_held_out(dataset_directory, train_kwargs):
    labels = weaken(split(dataset_directory / "train", val=20, sparse=50).folder, to="hbox")
    result = evaluate_run(train(labels.folder, **train_kwargs | {"steps": 1}).run.folder)
    assert list(result.detections.names) == labels.manifest["held_out"]
    assert len(result.detections.names) == 6


def test_evaluate_run_rejects_incomplete_held_out_labels_of_deleted_split(
    dataset_directory, train_kwargs
):
    Path("val/labelTxt/val-000.txt").unlink()  # so that the source is no dataset release
    labels = split("val", val=40).folder
    run = train(labels, **train_kwargs | {"steps": 1}).run.folder
    shutil.rmtree(labels)
    with pytest.raises(SpwoodError, match="may have objects without a label"):
        evaluate_run(run)
    split("val", val=40, complete_labels=True)
    assert evaluate_run(run).evaluation.image_count == 2
