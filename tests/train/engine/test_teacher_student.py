import copy
import functools

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from spwood_data import read_dataset
from spwood_data.sampling.weak_labels import weaken_labels
from spwood_train.config.loader import apply_overrides, load_preset
from spwood_train.config.schema import Config
from spwood_train.data.batch import Targets
from spwood_train.data.batch_dataset import BatchDataset
from spwood_train.engine.teacher_student import TeacherStudent
from spwood_train.losses.supervised import compute_supervised_losses
from spwood_train.losses.target_assignment import assign_targets
from spwood_train.modeling.detector import Detector
from spwood_train.preprocessing.prepare import prepare_training_set

CPU, META = torch.device("cpu"), torch.device("meta")
SMALL = apply_overrides(
    load_preset("small"), {"data": {"segmented_points": 0, "unlabelled_tiles": 1, "tile": 128}}
)
NARROW_PAPER = apply_overrides(
    Config(),
    {
        "model": {"backbone": "resnet18", "channels": 64, "tower_depth": 1},
        "data": {"tile": 256, "labelled_tiles": 1},
    },
)


@pytest.fixture(scope="module")
def build_batch(synthetic_dataset):
    """A function that returns a config's first batch. Tests must not modify the batch."""
    dataset = read_dataset(synthetic_dataset).select_images(np.arange(30) < 3)
    dataset = weaken_labels(dataset, (1, 1, 1))

    @functools.cache
    def build(config):
        return BatchDataset(prepare_training_set(dataset, config.data), config).build_batch(0)

    return build


@pytest.mark.parametrize(
    ("config", "zero_terms"),
    [(NARROW_PAPER, {"loss/axis"}), (SMALL, set())],
    ids=["paper", "small"],
)
def test_train_step_uses_every_weighted_term_and_updates_teacher(build_batch, config, zero_terms):
    overrides = {
        "data": {"two_views": True, "tile": 256, "sampling": "labels"},  # this batch has points
        "teacher": {"min_score": 0},
        "loss": {"point_views": 1},
    }
    config = apply_overrides(config, overrides)
    torch.manual_seed(0)
    student = Detector(config.model, 4).to_device(CPU)
    student.class_tower.set_bias(0)
    models = TeacherStudent(student, config)
    before = copy.deepcopy(models.state_dict())
    metrics = models.train_step([build_batch(config)], step=900, progress=0.9)
    terms = {name: value for name, value in metrics.items() if name.startswith("loss/")}
    assert {name for name, value in terms.items() if not value > 0} == zero_terms
    assert len(terms) == 11
    after = models.state_dict()
    changes = {key: after[key] - before[key] for key in before if "output" in key}
    assert torch.equal(student.backbone.conv1.weight, before["student.backbone.conv1.weight"])
    student_change = changes["student.box_tower.output.weight"]
    assert student_change.abs().max() > 0
    expected = student_change / 1000 / config.teacher.ema_horizon
    assert torch.allclose(changes["teacher.box_tower.output.weight"], expected, atol=1e-8)


def test_compute_losses_uses_given_pseudo_label_filter(build_batch):
    def select_first_five(predictions):
        is_selected = torch.arange(predictions.quality.shape[1])[None] < 5
        return is_selected, torch.tensor([[0.25, 0.5, 0.75, 1]])

    models = TeacherStudent(Detector(SMALL.model, 4), SMALL, select_first_five)
    _, metrics = models.compute_losses(build_batch(SMALL), weight=1)
    assert [metrics[f"pseudo_labels/P{level}"] for level in (2, 3, 4, 5)] == [5, 0, 0, 0]
    assert [metrics[f"threshold/P{level}"] for level in (2, 3, 4, 5)] == [0.25, 0.5, 0.75, 1]


@pytest.mark.parametrize("config", [NARROW_PAPER, SMALL], ids=["paper", "small"])
def test_compute_losses_has_no_shape_or_branch_that_depends_on_values(build_batch, config):
    # Meta tensors have no values, so reading one raises.
    models = TeacherStudent(Detector(config.model, 4).to_device(META), config)
    losses, _ = models.compute_losses(build_batch(config).to(META), weight=1)
    sum(losses.values()).backward()
    assert all(parameter.grad is not None for parameter in models.parameters.values())


def test_compute_supervised_losses_bounds_memory_with_4096_targets_per_tile(build_batch):
    class AllocationTracker(TorchDispatchMode):
        max_bytes = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.max_bytes = max(self.max_bytes, result.numel() * result.element_size())
            return result

    config = apply_overrides(NARROW_PAPER, {"data": {"tile": 1024}})
    batch = build_batch(config).to(META)
    targets = Targets(*(column.new_empty(2, 4096, *column.shape[2:]) for column in batch.targets))
    predictions = Detector(config.model, 15).to_device(META)(batch.labeled_images)
    with AllocationTracker() as tracker:
        assignment = assign_targets(predictions, targets, config)
        compute_supervised_losses(predictions, targets, batch.incomplete_mask, assignment, config)
    assert 0 < tracker.max_bytes <= 128 << 20  # targets times locations would be 715 MB


@pytest.mark.parametrize("norm", ["group", "batch"])
def test_train_step_keeps_geometry_in_float32_under_mixed_precision(build_batch, monkeypatch, norm):
    monkeypatch.setattr(
        "spwood_train.runtime.torch_device.select_compute_dtype", lambda device: torch.bfloat16
    )
    config = apply_overrides(SMALL, {"model": {"norm": norm}, "data": {"tile": 64}})
    model, batch, dtypes = Detector(config.model, 4).to_device(CPU), build_batch(config), set()
    model.box_tower.output.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    metrics = TeacherStudent(model, config).train_step([batch], 9, 0.9)
    assert (metrics["skipped"], "loss/pseudo_class" in metrics) == (0, True)
    predictions = model(batch.labeled_images)
    assert dtypes == {torch.bfloat16}
    assert predictions.boxes.dtype == predictions.logits.dtype == torch.float32


def test_train_step_averages_gradients_over_batches(build_batch):
    config = apply_overrides(SMALL, {"schedule": {"gradient_norm": 1e9}})
    model, batch, gradients = Detector(config.model, 4), build_batch(SMALL), []
    flipped = batch._replace(labeled_images=batch.labeled_images.flip(1))
    for batches in ([batch], [flipped], [batch, flipped]):
        student = copy.deepcopy(model)
        TeacherStudent(student, config).train_step(batches, 0, 0.1)
        gradients.append(student.class_tower.output.weight.grad)
    assert torch.allclose(gradients[2], (gradients[0] + gradients[1]) / 2, atol=1e-6)


@pytest.mark.parametrize("source", ["targets", "pixels"])
def test_train_step_with_nan_changes_no_weight_statistic_or_moment(build_batch, source):
    models = TeacherStudent(Detector(SMALL.model, 4), SMALL)
    batch = copy.deepcopy(build_batch(SMALL))
    models.train_step([batch], 0, 0)
    before = copy.deepcopy(models.state_dict())
    (batch.targets.boxes if source == "targets" else batch.color_matrices)[..., -1] = torch.nan
    step = SMALL.schedule.backbone_interval - 1  # all of Muon's groups are due
    assert models.train_step([batch], step, 0.1)["skipped"] == 1
    after = models.state_dict()
    changed_keys = [key for key in before if not torch.equal(before[key], after[key])]
    assert all(key.endswith("num_batches_tracked") for key in changed_keys)
