import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from spwood_data import SpwoodError, read_dataset
from spwood_data.sampling.weak_labels import weaken_labels
from spwood_train import train
from spwood_train.commands.config_resolution import resolve_config
from spwood_train.config.loader import apply_user_settings, flatten_config, load_preset
from spwood_train.config.schema import Config
from spwood_train.config.setting_conditions import CONDITIONS, check_settings_have_effect
from spwood_train.data.batch_dataset import BatchDataset
from spwood_train.engine.teacher_student import TeacherStudent
from spwood_train.modeling.detector import Detector
from spwood_train.preprocessing.prepare import prepare_training_set

ROOT = Path(__file__).parents[3]
SMALL_PRESET = load_preset("small")
BASE_SETTINGS = "model.stages=2 model.channels=32 model.tower_depth=1 model.refine=false"
BASE_SETTINGS += " data.tile=64 data.segmented_points=0 data.round_classes=[] teacher.mine_at=[]"
# Without these random draws, the one batch does not change with the augmentations.
BASE_SETTINGS += " data.crop_colour=0 data.crop_candidates=1 detection.pyramid_blur=0"
DENSE = "data.unlabelled_tiles=1 teacher.min_score=0"

# A setting, and the labels and settings under which it has no effect, then an effect.
CASES = [
    ("data.unlabelled_tiles=1", "complete", "boxes"),
    ("data.object_size=4", "boxes data.scale=1", "boxes"),
    ("data.class_balance=0", "one-class", "boxes"),
    ("data.background=1", "boxes", "complete"),
    ("data.random_crops=1", "complete", "boxes"),
    ("data.crop_candidates=9", "boxes data.random_crops=0", "boxes data.random_crops=1"),
    ("data.shrunk_to=4", "complete", "boxes"),
    ("loss.thr=0.9", "complete", "boxes"),
    ("loss.thr=0.9", "boxes loss.omega=1", "boxes"),
    ("loss.omega=1", "complete", "boxes"),
    ("loss.omega=1", "boxes loss.thr=1", "boxes"),
    ("loss.angle=0", "boxes", "boxes data.two_views=true"),
    ("loss.overlap=0", "boxes", "points data.scale=0.5 data.random_crops=0"),
    ("loss.watershed=5", "boxes", "points"),
    ("loss.region=0", "boxes", "points"),
    ("loss.point_centre=1", "boxes", "points"),
    ("loss.point_views=1", "points", "points data.two_views=true"),
    ("loss.point_size=prediction", "boxes", "points"),
    ("loss.axis=0", "points loss.region=0", "points"),
    ("teacher.ema_horizon=1", "boxes teacher.ema_start=1", "boxes"),
    ("teacher.burn_in=0.95", "boxes", f"boxes {DENSE}"),
    ("teacher.weight=2", f"boxes {DENSE} teacher.burn_in=1", f"boxes {DENSE}"),
    ("teacher.filter=cpf", "boxes", f"boxes {DENSE}"),
    ("teacher.em_rounds=1", "boxes", f"boxes {DENSE} teacher.em_tolerance=0"),
    ("teacher.em_tolerance=0", "boxes", f"boxes {DENSE}"),
    ("teacher.min_score=1", "boxes", f"boxes {DENSE}"),
    ("teacher.centerness=9", f"complete {DENSE}", f"boxes {DENSE}"),
    ("teacher.box=9", f"boxes {DENSE} teacher.weight=0", f"boxes {DENSE}"),
    ("schedule.backbone_interval=7", "boxes schedule.muon_rate=0", "boxes"),
    ("schedule.head_interval=7", "boxes schedule.muon_rate=0", "boxes"),
    ("schedule.decay_at=[]", "boxes", "boxes schedule.decay=steps"),
]


@pytest.fixture(scope="module")
def datasets(synthetic_dataset):
    boxes = read_dataset(synthetic_dataset).select_images(np.arange(30) < 2)
    boxes = replace(boxes, is_complete=~boxes.is_labeled)
    return {
        "boxes": boxes,
        "points": weaken_labels(boxes, (0, 0, 1)),
        "complete": replace(boxes, is_complete=boxes.is_labeled),
        "one-class": replace(boxes, objects=boxes.objects[boxes.objects.class_index == 1]),
    }


@pytest.fixture(scope="module")
def compute_step(datasets):
    """Return the config, and the gradients and teacher weights after one late training step."""
    results = {}

    def compute(labels, *settings):
        config = apply_user_settings(SMALL_PRESET, None, [*BASE_SETTINGS.split(), *settings])
        if (labels, config) not in results:
            torch.manual_seed(0)
            student = Detector(config.model, 4).to_device(torch.device("cpu"))
            student.class_tower.set_bias(0)
            student.class_tower.output.weight.data *= 30  # spreads the scores for the filter
            teacher_student = TeacherStudent(student, config)
            batch = BatchDataset(
                prepare_training_set(datasets[labels], config.data), config
            ).build_batch(0)
            teacher_student.train_step([batch], 103, 0.9)  # both Muon intervals are due
            values = [student.class_tower.output.weight.grad, student.box_tower.output.weight.grad]
            values += teacher_student.teacher.parameters()
            results[labels, config] = hash(b"".join(value.numpy().tobytes() for value in values))
        return config, results[labels, config]

    return compute


@pytest.mark.parametrize(("setting", "inactive", "active"), CASES)
@pytest.mark.usefixtures("float32_layers")
def test_check_settings_have_effect_agrees_with_training_step(
    datasets, compute_step, setting, inactive, active
):
    key = setting.partition("=")[0]
    config, result = compute_step(*inactive.split(), setting)
    assert result == compute_step(*inactive.split())[1]
    with pytest.raises(SpwoodError, match=f"{key} has no effect without"):
        check_settings_have_effect([key], config, datasets[inactive.split()[0]])
    config, result = compute_step(*active.split(), setting)
    assert result != compute_step(*active.split())[1]
    check_settings_have_effect([key], config, datasets[active.split()[0]])


def test_conditions_refer_to_existing_settings():
    assert CONDITIONS.keys() <= flatten_config(Config()).keys()


@pytest.mark.parametrize(
    ("labels", "settings", "arguments", "expected"),
    [
        ("boxes", "teacher.filter=cpf teacher.verified_boxes=0", {}, "data.unlabelled_tiles"),
        ("boxes", "model.max_blocks=2", {}, "more blocks"),
        ("boxes", "model.max_blocks=1 model.backbone=convnext_tiny", {}, "one of resnet18"),
        ("boxes", "loss.angle=0", {}, "data.two_views=true"),
        ("boxes", "schedule.decay_at=[0.5]", {}, "schedule.decay=steps"),
        ("boxes", "data.segmented_points=9", {}, "point labels"),
        ("boxes", "teacher.mine_at=[] teacher.mining_effort=2", {}, "teacher.mine_at"),
        ("complete", "teacher.verified_boxes=9", {}, "--sparse"),
        ("boxes", "data.scale=1", {"data.object_size": 9}, "data.scale=null"),
        ("boxes", "schedule.minutes=5", {"schedule.steps": 9, "schedule.minutes": None}, "`steps`"),
    ],
)
def test_resolve_config_names_unmet_condition(datasets, labels, settings, arguments, expected):
    with pytest.raises(SpwoodError, match=f"has no effect.*{expected}"):
        resolve_config(SMALL_PRESET, None, settings.split(), arguments, datasets[labels])


def test_resolve_config_accepts_filter_that_acts_only_in_mining(datasets):
    config = resolve_config(SMALL_PRESET, None, ["teacher.filter=cpf"], {}, datasets["boxes"])
    assert (config.teacher.filter, config.data.unlabelled_tiles) == ("cpf", 0)


def test_resolve_config_accepts_preset_values_and_disabled_stages(datasets):
    settings = ["teacher.filter=mpf", "data.segmented_points=0", "teacher.mine_at=[]"]
    resolve_config(SMALL_PRESET, None, settings, {}, datasets["complete"])


def test_resolve_config_accepts_run_config_but_not_edits_without_effect(
    datasets, trained_run, tmp_path
):
    paper = load_preset("paper")
    resolve_config(paper, trained_run / "config.yaml", [], {}, datasets["complete"])
    with pytest.raises(SpwoodError, match=r"loss\.overlap has no effect"):
        resolve_config(
            paper, trained_run / "config.yaml", ["loss.overlap=1"], {}, datasets["boxes"]
        )
    copy = Path(shutil.copy(trained_run / "config.yaml", tmp_path))
    resolve_config(paper, copy, [], {}, datasets["boxes"])
    copy.write_text(copy.read_text().replace("angle: 0.2", "angle: 0.5"))
    with pytest.raises(SpwoodError, match=r"loss\.angle has no effect"):
        resolve_config(paper, copy, [], {}, datasets["boxes"])


def test_resolve_config_accepts_example_and_benchmark_ablations(datasets):
    resolve_config(load_preset("paper"), ROOT / "examples/cpf.yaml", [], {}, datasets["boxes"])
    ablations = runpy.run_path(str(ROOT / "benchmarks/accuracy.py"))["ABLATIONS"]
    base = ablations["two-views"]
    for settings in ablations.values():
        resolve_config(SMALL_PRESET, None, base + settings, {}, datasets["points"])


def test_train_refuses_config_file_without_effect_and_writes_nothing(dataset_directory):
    (config := dataset_directory / "angle.yaml").write_text("loss: {angle: 0.5}")
    with pytest.raises(SpwoodError, match=r"loss\.angle has no effect"):
        train(dataset_directory, preset="small", config=config, steps=1, device="cpu")
    assert not (dataset_directory / "runs").exists()
