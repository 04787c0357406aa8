import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from spwood_cli.app import main
from spwood_data import EvaluationProtocol, evaluate_files, read_dataset
from spwood_data.synthetic import generate_dataset

# A network and tiles so small that a step takes milliseconds.
TINY_SETTINGS = [
    "model.stages=2",
    "model.channels=32",
    "model.tower_depth=1",
    "data.tile=64",
    "data.labelled_tiles=1",
    "data.unlabelled_tiles=1",
    "data.segmented_points=0",
    "schedule.accumulation=2",
    "teacher.min_peak=0",
    "teacher.verified_boxes=0",
]


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPWOOD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def float32_layers(monkeypatch):
    """Turn off the bfloat16 of some CPUs, for a test that compares nearly tied scores."""
    import torch

    monkeypatch.setattr(
        "spwood_train.runtime.torch_device.select_compute_dtype", lambda device: torch.float32
    )


@pytest.fixture(scope="session")
def synthetic_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("synthetic")
    generate_dataset(directory, train=30, val=6, size=160)
    return directory


@pytest.fixture
def dataset_directory(synthetic_dataset, tmp_path, monkeypatch):
    """A copy of the synthetic dataset, as the working directory."""
    directory = Path(shutil.copytree(synthetic_dataset, tmp_path / "data"))
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture(scope="session")
def backbone_weights(tmp_path_factory):
    """Untrained ResNet-18 weights, so that no test needs a network connection."""
    import torch
    import torchvision
    from safetensors.torch import save_file

    path = tmp_path_factory.mktemp("weights") / "resnet18.safetensors"
    torch.manual_seed(0)
    save_file(torchvision.models.resnet18().state_dict(), path)
    return path


@pytest.fixture
def train_kwargs(backbone_weights):
    """Arguments of `train` for a run of about one second."""
    return {
        "preset": "small",
        "settings": TINY_SETTINGS,
        "weights": backbone_weights,
        "device": "cpu",
        "steps": 6,
    }


@pytest.fixture
def train_options(backbone_weights):
    """The command-line options that correspond to `train_kwargs`."""
    settings = [f"--set={setting}" for setting in TINY_SETTINGS]
    return ["--steps", 6, "--weights", backbone_weights, "--device", "cpu", *settings]


@pytest.fixture(scope="session")
def trained_run(synthetic_dataset, backbone_weights, tmp_path_factory):
    """A run on a mixed, sparse split. Its class bias is raised so that it has detections."""
    import torch

    from spwood_data import split, weaken
    from spwood_train import train

    root = Path(shutil.copytree(synthetic_dataset, tmp_path_factory.mktemp("trained") / "data"))
    labels = weaken(split(root, partial=50, sparse=50).folder, mix=(1, 1, 1)).folder
    options = {
        "preset": "small",
        "settings": TINY_SETTINGS,
        "weights": backbone_weights,
        "device": "cpu",
    }
    with pytest.MonkeyPatch.context() as patch:  # the same weights on a CPU that has bfloat16
        for module in ("runtime.torch_device", "optim.muon"):
            patch.setattr(f"spwood_train.{module}.select_compute_dtype", lambda _: torch.float32)
        run = train(labels, **options, steps=6, out=root / "runs/run").run
    tensors, metadata = run.load_tensors("weights.safetensors")
    tensors["class_tower.output.bias"] += 3
    del metadata["score_thresholds"]  # which no longer fit, and which a run of 0.3.0 lacks too
    run.save_tensors("weights.safetensors", tensors, **metadata)
    return run.folder


@pytest.fixture
def run_cli(capsys):
    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command


@pytest.fixture
def write_files(tmp_path):
    """Write files, given as {path: text or bytes}, and return the directory that holds them."""

    def write_all(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path

    return write_all


@pytest.fixture
def real_data_directory():
    directory = os.environ.get("SPWOOD_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("SPWOOD_TEST_DATA does not name a directory of real datasets")
    return Path(directory)


@pytest.fixture
def evaluate_rows(write_files):
    def evaluate(labels, detections, protocol=None, **extra_files):
        files = {"truth/labelTxt/a.txt": "\n".join(labels) + "\n"}
        files["detections/Task1_ship.txt"] = "\n".join(detections)
        directory = write_files(
            files | {f"detections/Task1_{name}.txt": text for name, text in extra_files.items()}
        )
        return evaluate_files(
            directory / "detections", directory / "truth", EvaluationProtocol(**protocol or {})
        )

    return evaluate


@pytest.fixture
def read_rows(write_files):
    return lambda text, **extra_files: read_dataset(
        write_files({"labelTxt/a.txt": text, **extra_files})
    )
