"""Run by benchmarks/gpu.py, and by pytest wherever a CUDA device is present."""

import copy
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from spwood_data import read_dataset, split, weaken
from spwood_data.geometry.boxes import compute_corners
from spwood_data.geometry.iou import compute_iou
from spwood_data.sampling.weak_labels import weaken_labels
from spwood_train import Run, evaluate_run, train
from spwood_train.checkpoint.run_directory import CHECKPOINT_FILE
from spwood_train.config.loader import apply_overrides, load_preset
from spwood_train.data.batch_dataset import BatchDataset
from spwood_train.engine.teacher_student import TeacherStudent
from spwood_train.modeling.detector import Detector
from spwood_train.preprocessing.prepare import prepare_training_set
from spwood_train.runtime.cuda_graph import CudaGraphRunner
from spwood_train.runtime.torch_device import create_autocast, prepare_device

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
CUDA = torch.device("cuda")


def test_compute_iou_on_gpu_matches_numpy():
    corners = compute_corners(np.random.default_rng(0).uniform(1, 50, (2, 5000, 5)))
    on_gpu = compute_iou(*torch.tensor(corners, dtype=torch.float32, device=CUDA), torch)
    assert on_gpu.cpu().numpy() == pytest.approx(compute_iou(*corners), abs=1e-4)


@pytest.fixture(params=["paper", "small", "large"])
def training_inputs(request, synthetic_dataset):
    """A model, its config and a `BatchDataset`."""
    overrides = {
        "data": {"tile": 256, "labelled_tiles": 2, "segmented_points": 0},
        "schedule": {"backbone_interval": 2},
    }
    config = apply_overrides(load_preset(request.param), overrides)
    dataset = weaken_labels(read_dataset(synthetic_dataset), (1, 1, 1))
    torch.manual_seed(0)
    model = Detector(config.model, len(dataset.classes))
    return model, config, BatchDataset(prepare_training_set(dataset, config.data), config)


def test_train_step_matches_cpu_and_never_synchronizes(training_inputs):
    model, config, batch_dataset = training_inputs
    batch = batch_dataset.build_batch(0)
    teacher_student, on_gpu = (
        TeacherStudent(copy.deepcopy(model).to_device(CUDA), config),
        batch.to(CUDA),
    )
    expected = TeacherStudent(model, config).train_step([batch], 90, 0.9)["loss"]
    assert teacher_student.train_step([on_gpu], 90, 0.9)["loss"].item() == pytest.approx(
        expected.item(), rel=0.1
    )
    for step in range(91, 94):  # capturing a graph does synchronize
        teacher_student.train_step([on_gpu], step, 0.91)
    torch.cuda.set_sync_debug_mode("error")
    try:
        teacher_student.train_step([on_gpu], 94, 0.91)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_train_step_with_cuda_graphs_matches_eager_execution(training_inputs, monkeypatch):
    """Through the end of burn-in, a crowded batch, a non-finite one, and a pause for mining."""
    model, config, batch_dataset = training_inputs
    steps = [[batch_dataset.build_batch(2 * n + k).to(CUDA) for k in (0, 1)] for n in range(16)]
    steps[8][0] = steps[8][0]._replace(targets=steps[8][0].targets.pad_slots(300))
    steps[11][1].color_matrices[:] = torch.nan

    replayed, eager = (
        TeacherStudent(copy.deepcopy(model).to_device(CUDA), config) for _ in range(2)
    )

    def flatten_weights(teacher_student):
        return torch.cat([p.detach().flatten() for p in teacher_student.parameters.values()])

    def run_step(teacher_student, step):
        before = flatten_weights(teacher_student)
        metrics = {
            k: v.item() for k, v in teacher_student.train_step(steps[step], step, step / 50).items()
        }
        return metrics, flatten_weights(teacher_student) - before

    for step in range(len(steps)):
        eager.load_state_dict(replayed.state_dict())  # or rounding errors would accumulate
        metrics, update = run_step(replayed, step)
        with monkeypatch.context() as patch:
            patch.setattr(CudaGraphRunner, "__call__", lambda self, *a, **k: self.function(*a, **k))
            eager_metrics, expected = run_step(eager, step)
        assert metrics == pytest.approx(eager_metrics, rel=0.01, abs=1e-4, nan_ok=True)
        assert metrics["skipped"] == (step == 11)
        assert (update - expected).norm() <= 0.1 * expected.norm()
        if step == 12:
            replayed.release_graph_memory()


def test_backbone_with_fused_layers_matches_unfused(training_inputs):
    backbone = training_inputs[0].to_device(CUDA).backbone.eval()
    for module in backbone.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.2)
    images = torch.randn(2, 192, 256, 3, device=CUDA).permute(0, 3, 1, 2)
    with torch.no_grad():
        expected = backbone(images)
        with create_autocast(CUDA):
            fused = backbone(images)
    for actual, reference in zip(fused, expected, strict=True):
        assert (actual - reference).norm() < 0.03 * reference.norm()


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGINT"])
def test_train_saves_checkpoint_when_process_group_is_signaled(
    dataset_directory, train_options, signal_name
):
    """With the loader workers and the pinning thread that a CUDA device enables."""
    options = [*map(str, train_options), "--device=cuda", "--steps=1000000", "--out=run"]
    command = [sys.executable, "-m", "spwood_cli", "train", str(dataset_directory), *options]
    metrics = dataset_directory / "run/metrics.jsonl"
    with subprocess.Popen(command, start_new_session=True) as trainer:
        try:
            deadline = time.monotonic() + 180
            while not (metrics.exists() and metrics.stat().st_size):
                assert trainer.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            os.killpg(trainer.pid, signal.Signals[signal_name])
            assert trainer.wait(60) == 130
        finally:
            trainer.kill()
    assert Run.open("run").load_tensors(CHECKPOINT_FILE)[1]["step"] > 0


def test_prepare_device_accepts_working_gpu():
    assert prepare_device("cuda").type == "cuda"


def test_evaluate_run_opens_gpu_run_on_either_device(dataset_directory, train_kwargs):
    labels = weaken(split(dataset_directory, sparse=50).folder, mix=(1, 1, 1)).folder
    run = train(labels, **train_kwargs | {"device": "cuda"}).run
    for device in ("cuda", "cpu"):
        assert evaluate_run(run.folder, device=device).evaluation.image_count == 6
