import json
import resource
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from spwood_data import SpwoodError, split, weaken
from spwood_train import Run, evaluate_run, train
from spwood_train.checkpoint.run_directory import CHECKPOINT_FILE
from spwood_train.data.training_set import MinedLabels
from spwood_train.engine import hooks, trainer
from spwood_train.engine.teacher_student import TeacherStudent


@pytest.fixture
def mixed_split(dataset_directory):
    return weaken(split(dataset_directory, partial=50, sparse=50).folder, mix=(1, 1, 1)).folder


@pytest.fixture(autouse=True)
def log_every_step(monkeypatch):
    monkeypatch.setattr(hooks, "_LOG_INTERVAL_SECONDS", 0)


@pytest.fixture
def low_score_threshold(train_kwargs):
    """Let an almost untrained model, whose scores are near 0.01, detect something."""
    train_kwargs["settings"] = [*train_kwargs["settings"], "model.min_probability=0.0102"]


def read_metrics(run):
    return [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]


def assert_checkpoints_equal(*runs):
    actual, expected = (run.load_tensors(CHECKPOINT_FILE)[0] for run in runs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_signal_hook_saves_checkpoint_that_resumes_bit_identically(
    mixed_split, train_kwargs, low_score_threshold
):
    train_kwargs["settings"] = [*train_kwargs["settings"], "teacher.mine_at=[0.5]"]
    reports = []
    expected = train(mixed_split, **train_kwargs, on_progress=reports.append).run
    assert len(expected.load_tensors(CHECKPOINT_FILE)[0]["mined.objects"])
    fractions = [report.stage_fraction for report in reports if report.stage == "mining"]
    assert (fractions[0], fractions[-1], fractions) == (0, 1, sorted(fractions))

    options = train_kwargs
    for signal_number, trigger, saved_step in [
        (signal.SIGINT, ("burn-in", 1, None), 2),
        (signal.SIGTERM, ("mining", 3, fractions[1]), 3),
        (signal.SIGTERM, ("self-training", 4, None), 5),
    ]:

        def send_signal(report, signal_number=signal_number, trigger=trigger):
            if (report.stage, report.step, report.stage_fraction) == trigger:
                signal.raise_signal(signal_number)

        with pytest.raises(KeyboardInterrupt, match=f"at step {saved_step}"):
            train(mixed_split, **options, out="stopped", on_progress=send_signal)
        options = {"resume": True, "device": "cpu"}
    with pytest.raises(SpwoodError, match="has not finished"):
        evaluate_run("stopped")
    resumed = train(mixed_split, **options, out="stopped").run
    assert_checkpoints_equal(resumed, expected)
    assert [line["step"] for line in read_metrics(resumed)] == [1, 2, 3, 4, 5, 6]
    assert ["pseudo_labels" in line for line in read_metrics(resumed)[2::3]] == [False, True]


@pytest.mark.parametrize(
    ("minutes", "during_mining", "after_mining"),
    [
        (None, [10, 310, 210, 110, 10], [9, 8, 7, 6, 5, 4, 3, 2, 1, 0]),
        (415 / 60, [10, 305, 205, 105, 5], [4, 3, 2, 1, 0]),
    ],
)
def test_mining_hook_keeps_time_left_accurate(
    dataset_directory, train_kwargs, monkeypatch, minutes, during_mining, after_mining
):
    """On a simulated clock, a step takes 1 s, and mining takes 400 s after step 10 of 20."""
    clock = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)

    def simulate_step(*arguments):
        clock.seconds += 1
        return {"skipped": torch.zeros(())}

    def simulate_mining(teacher, training_set, pixel_budget, seed, on_progress, *options):
        for window_count in range(5):
            clock.seconds += 100 if window_count else 0
            on_progress(window_count, 4)
        return MinedLabels.from_arrays(), {}

    monkeypatch.setattr(trainer, "time", clock)
    monkeypatch.setattr(hooks, "time", clock)
    monkeypatch.setattr(TeacherStudent, "train_step", simulate_step)
    monkeypatch.setattr(hooks, "mine_pseudo_labels", simulate_mining)
    reports, labels = [], split("val", sparse=50).folder
    train_kwargs["settings"] = [
        *train_kwargs["settings"],
        "teacher.mine_at=[0.5]",
        "data.holdout=0",
    ]
    train(labels, **train_kwargs | {"steps": 20}, minutes=minutes, on_progress=reports.append)
    expected = [*range(19, 9, -1), *during_mining, *after_mining]
    assert [report.seconds_left for report in reports] == pytest.approx(expected)
    assert {report.steps_per_second for report in reports} == {1}


def test_mining_hook_takes_hard_negatives_from_complete_labels(
    dataset_directory, train_kwargs, low_score_threshold
):
    reports, labels = [], split(dataset_directory, partial=100, sparse=100).folder
    train_kwargs["settings"] += ["data.unlabelled_tiles=0"]
    train_kwargs["settings"].remove("teacher.min_peak=0")
    run = train(labels, **train_kwargs, on_progress=reports.append).run
    rounds = [line for line in read_metrics(run) if "mined" in line]
    assert [line["mined"] for line in rounds] == [0, 0]
    assert rounds[-1]["false_alarms"] > 0
    assert {report.stage for report in reports} & {"burn-in", "self-training"} == set()


def test_checkpoint_hook_keeps_last_checkpoint_when_disk_is_full(
    mixed_split, train_kwargs, monkeypatch
):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size(report):
        if report.step == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))

    monkeypatch.setattr(hooks, "_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(hooks, "_MAX_CHECKPOINT_TIME_FRACTION", 1e9)
    try:
        with pytest.raises(SpwoodError, match="Could not save"):
            train(
                mixed_split, **train_kwargs | {"steps": 3}, out="run", on_progress=limit_file_size
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Run.open("run").load_tensors(CHECKPOINT_FILE)[1]["step"] == 1
    assert train(mixed_split, resume=True, out="run", device="cpu").steps == 3


def test_logging_hook_raises_and_names_images_if_loss_stays_non_finite(mixed_split, train_kwargs):
    train_kwargs["settings"] = [*train_kwargs["settings"], "loss.axis=1e38"]
    with pytest.raises(SpwoodError, match=r"not finite .* on train-\d+, "):
        train(mixed_split, **train_kwargs, out="run")
    tensors, _ = Run.open("run").load_tensors(CHECKPOINT_FILE)
    assert all(tensor.isfinite().all() for tensor in tensors.values())


@pytest.mark.usefixtures("float32_layers")
def test_validation_hook_logs_both_models_and_changes_neither(
    mixed_split, train_kwargs, low_score_threshold
):
    train_kwargs["settings"] = [*train_kwargs["settings"], "teacher.ema_horizon=1"]
    unvalidated = train(mixed_split, **train_kwargs).run
    # The final teacher's top detections become the ground truth, so that its AP is not zero.
    detections = evaluate_run(unvalidated.folder).detections
    for index, name in enumerate(detections.names):
        objects = detections.objects[detections.objects.image_index == index]
        objects = objects[((objects.corners > 0) & (objects.corners < 160)).all((1, 2))][:20]
        rows = [
            f"{' '.join(map(str, corners.ravel()))} {detections.classes[class_index]} 0\n"
            for corners, class_index in zip(objects.corners, objects.class_index, strict=True)
        ]
        Path(f"val/labelTxt/{name}.txt").write_text("".join(rows))

    validated = train(mixed_split, **train_kwargs, validations=2).run
    assert_checkpoints_equal(validated, unvalidated)
    lines = [line for line in read_metrics(validated) if "val_AP50/teacher" in line]
    assert [line["step"] for line in lines] == [3, 6]
    expected = evaluate_run(validated.folder).evaluation.mean_ap
    assert expected > 0.1
    assert lines[-1]["val_AP50/teacher"] == pytest.approx(expected)
    assert lines[-1]["val_AP50/student"] != pytest.approx(expected)
    events = EventAccumulator(str(validated.folder / "tensorboard")).Reload()
    assert set(events.Tags()["images"]) == {"point regions", "pseudo-labels"}
