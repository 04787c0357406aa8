"""The exact keys of everything that spwood prints as JSON or stores, listed in stored_keys/.

Users' scripts and stored runs depend on them, and several are derived from identifiers. Most tests
use only the command line. Add a line for a new key; never remove or change one. The keys of
`export`, which is slow, are pinned by its own test in tests/train/commands/test_export.py.
"""

import csv
import json
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
import torchvision
import yaml
from safetensors import safe_open
from safetensors.torch import save_file

from spwood_train.config.loader import load_preset
from spwood_train.modeling.detector import Detector

EXPECTED_KEYS = Path(__file__).parent / "stored_keys"
# Keys that are the user's data, each with its placeholder.
PLACEHOLDERS = {
    "<class>": r"pool|ship|storage-tank|truck",
    "<image>": r"(rank\d+_)?(train|val)-\d{3}",
}


def collect_keys(value, prefix=""):
    """Return the dotted path of every leaf of a JSON value. `[]` stands for a list's items."""
    if isinstance(value, dict) and value:
        children = [(f"{prefix}.{key}".lstrip("."), child) for key, child in value.items()]
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        children = [(f"{prefix}[]", item) for item in value]
    else:
        for placeholder, pattern in PLACEHOLDERS.items():
            prefix = re.sub(pattern, placeholder, prefix)
        return {prefix}
    return {key for path, child in children for key in collect_keys(child, path)}


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def read_csv_header(path):
    """Return the header as one key, since the order of the columns is part of the format."""
    with Path(path).open(encoding="utf-8-sig") as file:
        return {",".join(next(csv.reader(file))): None}


def read_tensor_file(path):
    """Return the shape of each tensor by name, and the file's metadata."""
    with safe_open(path, "np") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in list(file.keys())}
        return shapes, {key: json.loads(text) for key, text in file.metadata().items()}


def format_keys(documents):
    return {f"{name}: {key}" for name, value in documents.items() for key in collect_keys(value)}


def assert_lines_equal(name, lines):
    assert sorted(lines) == (EXPECTED_KEYS / f"{name}.txt").read_text("utf-8").splitlines()


@pytest.fixture
def run_command(run_cli):
    """Run a command, and return its `--json` output with the manifest in `--out`, if any."""

    def run(line, *arguments):
        result = run_cli(*line.split(), *arguments, "--json")
        assert result.stdout, result.stderr
        documents = {"json": result.json}
        if match := re.search(r"--out (\w+)( |$)", line):
            documents["manifest"] = read_json(Path(match[1], "spwood.json"))
        return documents

    return run


def test_data_commands_keep_stored_keys(dataset_directory, run_command):
    documents = {
        "split": run_command("split --partial 50 --sparse 50 --val 20 --out sparse"),
        "split grid": {"json": dict.fromkeys(run_command("split --seed 1,2")["json"])},
        "weaken": run_command("weaken sparse --mix 1:1:1 --out weak"),
        "stats": run_command("stats . sparse weak --csv counts.csv"),
        "show": run_command("show sparse --limit 1 --out shown"),
        "convert": run_command("convert --to coco --no-images --out converted"),
        "tile": run_command("tile --subset val --size 128 --gap 32 --out tiles"),
    }
    documents["stats"]["csv"] = read_csv_header("counts.csv")
    Path("detections").mkdir()
    Path("detections/Task1_ship.txt").write_text("val-000__128__0___0 0.9 1 1 9 1 9 5 1 5\n")
    documents["merge"] = run_command("merge detections --out merged")
    documents["eval"] = run_command("eval --detections merged --out scores")
    multiple = run_command("eval --detections merged --detections scores/../merged")
    documents["eval several"] = {"json": dict.fromkeys(multiple["json"])}
    Path("val/labelTxt/val-000.txt").write_text("1 2 3\n")
    documents["check"] = run_command("check --subset val")
    assert_lines_equal("data_commands", format_keys(documents))


def test_run_commands_keep_stored_keys(dataset_directory, train_options, run_command):
    run_command("split val --sparse 50 --out sparse")
    run_command("train sparse --out run", *train_options)
    documents = {
        "eval": run_command("eval run --data train --out scores"),
        "show": run_command("show run --limit 1 --out shown"),
        "complete": run_command("complete run --score 0.5 --out completed"),
    }
    documents["complete"]["csv"] = read_csv_header("completed/objects.csv")
    documents["complete"]["review"] = list(map(read_json, Path("completed/review").glob("*.json")))
    assert_lines_equal("run_commands", format_keys(documents))


def test_predict_keeps_stored_keys(trained_run, tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    profile = {"width": 32, "height": 32, "count": 3, "dtype": "uint8", "crs": "EPSG:32633"}
    transform = rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 4_000_000)
    with rasterio.open("scene.tif", "w", transform=transform, **profile) as file:
        file.write(np.random.default_rng(0).integers(256, size=(3, 32, 32), dtype=np.uint8))
    documents = run_command(
        "predict --format dota,geojson,coco --score 0 --out predicted", trained_run, "scene.tif"
    )
    documents["coco"] = read_json("predicted/detections.json")
    documents["geojson"] = read_json("predicted/detections.geojson")
    assert_lines_equal("predict", format_keys({"predict": documents}))


@pytest.mark.parametrize(
    ("preset", "backbone", "settings"),
    [
        ("small", "resnet18", ["data.tile=64", "data.segmented_points=0", "model.fine_limit=null"]),
        ("paper", "resnet50", ["data.tile=256", "model.channels=32", "schedule.accumulation=1"]),
    ],
)
def test_train_keeps_stored_keys(dataset_directory, run_command, preset, backbone, settings):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = torchvision.models.get_model(backbone, zero_init_residual=True)
    save_file(network.state_dict(), "backbone.safetensors")
    run_command("split val --partial 50 --sparse 50 --val 20 --out sparse")
    run_command("weaken sparse --mix 1:1:1 --out weak")
    documents = run_command(
        f"train weak --preset {preset} --steps 2 --weights backbone.safetensors --out run",
        *["--device=cpu", "--set=data.labelled_tiles=1"],
        *[f"--set={setting}" for setting in [*settings, "teacher.verified_boxes=0"]],
        *(["--validate=1"] if preset == "small" else []),
    )
    documents["config"] = yaml.safe_load(Path("run/config.yaml").read_text("utf-8"))
    documents["metrics"] = list(map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()))
    weight_shapes, documents["weights"] = read_tensor_file("run/weights.safetensors")
    checkpoint_shapes, documents["checkpoint"] = read_tensor_file("run/checkpoint.safetensors")
    assert_lines_equal(f"train_{preset}", format_keys({"train": documents}))

    # One line for each weight: its name, its shape, and its prefixes in the checkpoint.
    prefixes = defaultdict(list)
    for key in sorted(checkpoint_shapes):
        match = re.fullmatch(r"(student|teacher|optimizer\.\w+)\.(.+)", key)
        prefixes[match[2] if match else key].append(match[1] if match else "unprefixed")
    lines = [
        " ".join([name, "x".join(map(str, weight_shapes.get(name, []))) or "-", *prefixes[name]])
        for name in {*weight_shapes, *prefixes}
    ]
    assert_lines_equal(f"tensors_{preset}", lines)


def test_fine_head_keeps_stored_keys():
    state = Detector(load_preset("small").model, 4).state_dict()
    lines = [
        f"{name} {'x'.join(map(str, tensor.shape)) or '-'}"
        for name, tensor in state.items()
        if name.startswith(("fine_head.", "level_scales"))
    ]
    assert_lines_equal("fine_head", sorted(lines))
