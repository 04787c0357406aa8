"""Score a cut-down `paper` at the end of burn-in, and after more steps with and without eq. 8.

    python benchmarks/self_training.py DATASET [--labels rbox hbox point] [--set KEY=VALUE]

Both continuations start from the same weights and see the same labeled batches, so their
difference is the effect of self-training. DATASET has `train` and `val` in DOTA's layout.
"""

import argparse
import contextlib
import copy
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from spwood_data import read_dataset, split, weaken
from spwood_data.evaluation.evaluator import evaluate
from spwood_train.commands.train import build_model
from spwood_train.config.loader import apply_user_settings, load_preset, override_setting
from spwood_train.data.batch_dataset import BatchDataset
from spwood_train.data.loader import load_batches
from spwood_train.engine.teacher_student import TeacherStudent
from spwood_train.inference.predictor import Predictor
from spwood_train.preprocessing.prepare import prepare_training_set
from spwood_train.runtime.device import retain_freed_memory
from spwood_train.runtime.torch_device import prepare_device

BURN_IN_STEPS, FINAL_STEPS, SCHEDULE_STEPS = 1500, 2250, 3000
MAX_SCENE_PIXELS = 5e6  # larger validation scenes would take longer than training
CUT_DOWN = [
    "seed=1",
    "model.backbone=resnet18",
    "model.stages=3",
    "model.channels=64",
    "model.level_limits=[64]",
    "data.tile=128",
    "loss.axis=1",  # in so few steps, eq. 2 alone teaches no angle
    "schedule.accumulation=1",
    "schedule.learning_rate=4e-4",
    "schedule.backbone_rate=0.15",
    "schedule.warm_up=0.02",
    "schedule.decay_at=[]",
    f"teacher.burn_in={BURN_IN_STEPS / SCHEDULE_STEPS}",
    "teacher.ema_horizon=0.04",
]


def create_labels(dataset_directory, label_type, seed):
    with tempfile.TemporaryDirectory() as directory:
        result = split(dataset_directory, sparse=10, seed=seed, out=Path(directory, "split"))
        if label_type != "rbox":
            result = weaken(result.folder, to=label_type, out=Path(directory, "weak"))
        dataset = read_dataset(result.folder)
        return replace(dataset, paths=tuple(path.resolve() for path in dataset.paths))


def train_models(training_set, config, state, steps):
    """Return a `TeacherStudent` after `steps`, from `state` or else the pretrained backbone."""
    device, student = prepare_device(), build_model(config, len(training_set.dataset.classes))
    student.backbone.load_pretrained(None)
    models = TeacherStudent(student.to_device(device), config)
    if state:
        models.load_state_dict(state)
    batches = load_batches(BatchDataset(training_set, config), steps.start, device)
    with contextlib.closing(batches):
        for step in steps:
            models.train_step([next(batches)], step, step / SCHEDULE_STEPS)
    return models


def compare_continuations(dataset, validation_set, config):
    """Yield the name and the AP50 of each of the three teachers."""
    training_set = prepare_training_set(dataset, config.data)
    config = replace(config, data=training_set.resolve_config(config.data))
    supervised, state = override_setting(config, "teacher.weight", 0), None
    for name, stage_config, steps in (
        ("burn-in", config, range(BURN_IN_STEPS)),
        ("with eq. 8", config, range(BURN_IN_STEPS, FINAL_STEPS)),
        ("without", supervised, range(BURN_IN_STEPS, FINAL_STEPS)),
    ):
        models = train_models(training_set, stage_config, state, steps)
        state = state or copy.deepcopy(models.state_dict())
        predictor = Predictor.from_config(models.teacher, dataset.classes, config)
        evaluation = evaluate(predictor.detect_dataset(validation_set), validation_set)
        yield name, 100 * evaluation.to_json()["mAP"]


def main(dataset_directory, label_types, settings):
    config = apply_user_settings(load_preset("paper"), None, [*CUT_DOWN, *settings])
    scenes = read_dataset(dataset_directory / "val")
    areas = np.prod([scenes.require_image_size(index) for index in range(len(scenes.names))], 1)
    validation_set = scenes.select_images(areas < MAX_SCENE_PIXELS)
    for label_type in label_types:
        dataset = create_labels(dataset_directory, label_type, config.seed)
        for name, score in compare_continuations(dataset, validation_set, config):
            print(f"{label_type}, {name}: AP50 {score:.1f}", flush=True)


if __name__ == "__main__":
    retain_freed_memory()  # as the CLI does
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--labels", nargs="+", default=["rbox", "hbox", "point"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    main(arguments.dataset, arguments.labels, arguments.set)
