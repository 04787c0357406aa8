import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest

from spwood_data import Dataset, Instances, SpwoodError, split
from spwood_train import train
from spwood_train.checkpoint.run_directory import CHECKPOINT_FILE
from spwood_train.data.holdout import select_held_out_labels
from spwood_train.engine import hooks, trainer


def test_select_held_out_labels_spares_rare_classes_and_complete_images():
    class_index = np.repeat([0, 1, 2, 3], [9, 20, 1000, 50])
    objects = Instances.from_arrays(class_index == 3, class_index, np.zeros((1079, 4, 2)))
    dataset = Dataset.from_instances(["sparse", "complete"], list("abcd"), objects)
    dataset = replace(dataset, is_complete=np.array([False, True]))
    is_held_out = select_held_out_labels(dataset, 0.3, seed=0)
    assert np.bincount(class_index, is_held_out).tolist() == [0, 6, 60, 0]


def test_train_withholds_labels_only_without_validation_set_and_resumes_identically(
    dataset_directory, train_kwargs, train_options, run_cli, monkeypatch
):
    label_counts, batch_dataset_type = [], trainer.BatchDataset

    def record_label_count(training_set, config):
        label_counts.append(len(training_set.dataset.objects))
        return batch_dataset_type(training_set, config)

    monkeypatch.setattr(trainer, "BatchDataset", record_label_count)
    monkeypatch.setattr(hooks, "_LOG_INTERVAL_SECONDS", 0)
    train_kwargs["settings"] = [*train_kwargs["settings"], "teacher.mine_at=[]"]
    labels = split(dataset_directory, sparse=50).folder
    assert train(labels, **train_kwargs, out="validated").estimates == {}
    total_count = label_counts.pop()

    shutil.rmtree("val")
    result = run_cli("train", labels, *train_options, "--set=teacher.mine_at=[]", "--json")
    estimates = result.json["estimates"]
    assert label_counts == [pytest.approx(0.7 * total_count, abs=3), total_count]
    assert sum(estimate["label_count"] for estimate in estimates.values()) == total_count
    assert "Label more of" in result.stderr  # six steps detect nothing

    def send_signal(report):
        if report.step in (1, 4) and report.metrics:  # before and after the release
            signal.raise_signal(signal.SIGINT)

    for options in (train_kwargs, {"resume": True, "device": "cpu"}):
        with pytest.raises(KeyboardInterrupt):
            train(labels, **options, out="stopped", on_progress=send_signal)
    resumed = train(labels, resume=True, device="cpu", out="stopped")
    assert {name: value.to_json() for name, value in resumed.estimates.items()} == estimates
    actual = resumed.run.load_tensors(CHECKPOINT_FILE)[0]
    expected = resumed.run.open(result.json["path"]).load_tensors(CHECKPOINT_FILE)[0]
    assert all(actual[key].equal(expected[key]) for key in expected)

    with pytest.raises(SpwoodError, match="holdout must be 0"):
        train(labels, init="stopped", settings=["data.holdout=0.2"], out="continued")
