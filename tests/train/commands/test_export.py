import importlib
import json
import logging
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import shapely
import torch

from spwood_data import SpwoodError, read_dataset
from spwood_data.images.codecs import write_image
from spwood_data.images.reader import read_image
from spwood_data.storage.checksums import compute_checksum, read_checksums
from spwood_train import Predictor, Run, evaluate_run, export, predict
from spwood_train.checkpoint.run_directory import WEIGHTS_FILE
from spwood_train.deployment import model_cache
from spwood_train.deployment.calibration_tiles import sample_calibration_tiles
from spwood_train.deployment.weight_rounding import round_weights
from spwood_train.inference.model_loading import (
    INT8_MODEL_FILE,
    get_cached_model_path,
    load_detector,
)
from spwood_train.inference.onnx_network import OnnxNetwork
from spwood_train.inference.predictor import load_predictor

from train_helpers import build_blob_predictor, create_box_dataset


@pytest.fixture(scope="module")
def exported_run(trained_run, tmp_path_factory):
    """A run that has been exported to `<run>.onnx`. An export takes seconds, so tests share it."""
    root = shutil.copytree(trained_run.parents[1], tmp_path_factory.mktemp("exported") / "data")
    run = Run.open(root / "runs/run")
    tensors, metadata = run.load_tensors(WEIGHTS_FILE)
    metadata["config"]["data"] |= {"value_range": [100, 9000], "round_classes": ["storage-tank"]}
    # An untrained head gives nearly equal scores, whose order would depend on rounding.
    tensors["class_tower.output.weight"] *= 30
    tensors["class_tower.output.bias"] -= 3
    tensors["box_tower.output.bias"][2] += 0.7  # lengths at which two pyramid levels have weight
    thresholds = {name: 0.05 + index / 100 for index, name in enumerate(metadata["classes"])}
    run.save_tensors(WEIGHTS_FILE, tensors, **metadata, score_thresholds=thresholds)
    export(run.folder, out=run.folder.with_suffix(".onnx"))
    return run


@pytest.fixture
def onnx_path(exported_run):
    return exported_run.folder.with_suffix(".onnx")


@pytest.fixture
def pixels(synthetic_dataset):
    return read_image(synthetic_dataset / "val/images/val-000.jpg")


def load_torch_predictor(run):
    return replace(Predictor.from_run(run.folder, device="cpu"), model=load_detector(run, "cpu"))


def test_export_keeps_documented_inputs_outputs_and_metadata(
    exported_run, pixels, tmp_path, run_cli
):
    path = tmp_path / "model.onnx"
    result = run_cli("export", exported_run.folder, "--out", path, "--json")
    assert result.json.keys() == {"least_iou", "path", "score_error"}
    onnx.checker.check_model(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert [value.name for value in session.get_inputs()] == ["pixels"]
    assert [value.name for value in session.get_outputs()] == ["boxes", "scores"]
    batch = np.stack([pixels, pixels[::-1], pixels[:, ::-1]])
    with torch.no_grad():
        expected = load_detector(exported_run, "cpu")(torch.from_numpy(batch))
    boxes, scores = session.run(None, {"pixels": batch})
    best, expected_best = scores.max(2).argmax(1), expected.scores.amax(2).argmax(1)
    assert scores[range(3), best].max(1) == pytest.approx(expected.scores.amax((1, 2)), abs=1e-4)
    assert boxes[range(3), best] == pytest.approx(
        expected.boxes[range(3), expected_best].numpy(), abs=0.05
    )

    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    classes = exported_run.manifest["classes"]
    assert metadata.pop("config").keys() >= {"data", "detection"}
    assert metadata == {
        "classes": classes,
        "nms_iou": 0.3,
        "voting": True,
        "round": [name == "storage-tank" for name in classes],
        "score_thresholds": pytest.approx([0.05, 0.06, 0.07, 0.08]),
        "scale": exported_run.config.data.scale,
        "level_scales": pytest.approx(exported_run.config.data.scale * np.array([1, 0.4, 0.16])),
        "pyramid_blur": 0.6,
        "value_range": [100, 9000],
        "bands": None,
        "resolution": None,
        "score_error": result.json["score_error"],
        "min_iou": result.json["least_iou"],
    }
    assert b"site-packages" not in path.read_bytes()


def test_export_replaces_only_its_own_file(exported_run, onnx_path, synthetic_dataset):
    with pytest.raises(SpwoodError, match="force"):
        export(exported_run.folder, out=onnx_path)
    with pytest.raises(SpwoodError, match="did not write it"):
        export(exported_run.folder, out=synthetic_dataset / "val/images/val-000.jpg", force=True)
    assert export(exported_run.folder, out=onnx_path, force=True).path == onnx_path


def test_export_rejects_size_that_is_not_a_multiple_of_stride(trained_run, tmp_path):
    with pytest.raises(SpwoodError, match="multiple of 32, from 64 to 4096, not 100"):
        export(trained_run, size=100, out=tmp_path / "model.onnx")


@pytest.mark.parametrize(("height", "width"), [(5, 9), (64, 96), (131, 77), (150, 1400)])
def test_from_onnx_gives_boxes_of_pytorch_at_any_size(
    exported_run, onnx_path, pixels, height, width
):
    noise = np.random.default_rng(0).integers(-9, 9, (height, width, 3))
    image = (np.tile(pixels, (1, 9, 1))[:height, :width] + noise).clip(0, 255).astype(np.uint8)
    expected = load_torch_predictor(exported_run).predict_image(image)
    detections = Predictor.from_onnx(onnx_path).predict_image(image)
    assert len(expected) or height == 5
    assert sorted(detections.class_names) == sorted(expected.class_names)
    assert detections.scores == pytest.approx(expected.scores, abs=1e-4)
    distances = np.abs(detections.corners[:, None] - expected.corners).max((2, 3))
    assert distances.min(1, initial=np.inf).max(initial=0) < 0.05


def test_predict_with_cached_or_exported_model_is_equal_and_imports_no_torch(
    exported_run, onnx_path, pixels, tmp_path
):
    write_image(tmp_path / "a.png", pixels)
    code = f"""
import sys, spwood_train
for index, model in enumerate({[str(exported_run.folder), str(onnx_path)]}):
    spwood_train.predict(model, "a.png", formats="csv", device="cpu", out=str(index))
sys.exit("torch" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    rows = (tmp_path / "0/detections.csv").read_text()
    assert rows.count("\n") > 1
    assert rows == (tmp_path / "1/detections.csv").read_text()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: model.Clear(), "damaged or is not ONNX"),
        (lambda model: model.ClearField("producer_name"), "not written by spwood export"),
        (lambda model: model.ClearField("metadata_props"), "has lost its metadata"),
        (
            lambda model: setattr(
                model.graph.input[0].type.tensor_type.shape.dim[1], "dim_value", 64
            ),
            "takes only images of 64 px",
        ),
    ],
)
def test_predict_explains_unusable_onnx_file(onnx_path, synthetic_dataset, tmp_path, edit, message):
    edit(model := onnx.load(onnx_path))
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(SpwoodError, match=message):
        predict(tmp_path / "model.onnx", synthetic_dataset / "val", out=tmp_path / "out")


def test_load_predictor_ignores_cached_model_of_other_weights_or_damaged(
    int8_run, tmp_path, caplog
):
    run = Run.open(shutil.copytree(int8_run.folder, tmp_path / "run"))
    assert isinstance(load_predictor(run, "cpu").model, OnnxNetwork)
    tensors, metadata = run.load_tensors(WEIGHTS_FILE)
    tensors["class_tower.output.bias"] += 1
    run.save_tensors(WEIGHTS_FILE, tensors, **metadata)
    assert isinstance(load_predictor(run, "cpu").model, torch.nn.Module)
    assert "does not match the run's weights" in caplog.text
    get_cached_model_path(run).write_bytes(b"truncated")
    assert isinstance(load_predictor(run, "cpu").model, torch.nn.Module)


@pytest.mark.parametrize(("pixel_factor", "expected"), [(1.01, []), (0.99, ["exported"])])
def test_prepare_predictor_exports_only_for_large_job(
    trained_run, monkeypatch, pixel_factor, expected
):
    run, calls = Run.open(trained_run), []
    images = read_dataset(trained_run.parents[1])
    pixel_count = len(images.names) * (160 * run.config.data.scale) ** 2
    monkeypatch.setattr(model_cache, "_MIN_EXPORT_PIXELS", pixel_factor * pixel_count)
    monkeypatch.setattr(model_cache, "load_or_export_network", lambda run: calls.append("exported"))
    model_cache.prepare_predictor(run, images, "cpu")
    assert calls == expected


@pytest.fixture(scope="module")
def int8_run(exported_run, tmp_path_factory):
    """A copy of `exported_run` with the int8 model that a longer run stores."""
    root = shutil.copytree(exported_run.folder.parents[1], tmp_path_factory.mktemp("int8") / "data")
    run, handlers = Run.open(root / "runs/run"), list(logging.getLogger().handlers)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("spwood_train.deployment.calibration_tiles._PIXEL_BUDGET", 4 * 256**2)
        patch.setattr(model_cache, "_MIN_INT8_AGREEMENT", 0.5)
        model_cache.store_cpu_model(run)
    assert logging.getLogger().handlers == handlers
    return run


def test_export_gives_precision_of_run_unless_int8_is_given(int8_run, onnx_path, pixels, tmp_path):
    write_image(image := tmp_path / "a.png", pixels)

    def predict_scores(model, **options):
        result = predict(model, image, **options, device="cpu", out=tmp_path / "out", force=True)
        return result.detections.objects.score.tolist()

    result = export(int8_run.folder, out=tmp_path / "int8.onnx")
    assert 0.5 < result.int8_agreement <= 1
    assert result.path.stat().st_size < 0.6 * onnx_path.stat().st_size
    scores, float_scores = predict_scores(result.path), predict_scores(onnx_path)
    assert scores == predict_scores(int8_run.folder) != float_scores
    assert scores[:10] == pytest.approx(float_scores[:10], abs=0.03)
    assert predict_scores(int8_run.folder, int8=False) == float_scores
    assert export(int8_run.folder, int8=False, out=tmp_path / "a.onnx").int8_agreement is None


def test_evaluate_run_stores_only_default_precision(int8_run):
    scores = [
        evaluate_run(int8_run.folder, int8=int8, device="cpu").detections.objects.score.tolist()
        for int8 in (False, None, False, None)
    ]
    assert scores[0] == scores[2] != scores[1] == scores[3]


def test_store_cpu_model_records_file_and_skips_disagreeing_model(
    int8_run, tmp_path, monkeypatch, caplog
):
    path = int8_run.folder / INT8_MODEL_FILE
    assert read_checksums(int8_run.folder)[path.name] == compute_checksum(path)
    run = Run.open(shutil.copytree(int8_run.folder, tmp_path / "run"))
    (run.folder / path.name).unlink()
    monkeypatch.setattr(model_cache, "_export_int8", lambda *_: OnnxNetwork.from_file(path))
    monkeypatch.setattr(model_cache, "_MIN_INT8_AGREEMENT", 1.01)
    model_cache.store_cpu_model(run)
    assert not (run.folder / path.name).exists()
    export(run.folder, int8=True, out=tmp_path / "a.onnx")
    assert "Expect a loss of accuracy" in caplog.text


def test_train_stores_cpu_model_only_after_enough_steps(
    dataset_directory, train_kwargs, monkeypatch
):
    module, runs = importlib.import_module("spwood_train.commands.train"), []
    monkeypatch.setattr(module, "_MIN_STEPS_FOR_EXPORT", 2)
    monkeypatch.setattr(module, "store_cpu_model", lambda run: runs.append(run.is_finished))
    for steps in (1, 2):
        module.train(dataset_directory, **train_kwargs | {"steps": steps}, out=f"run{steps}")
    assert runs == [True]
    module.train(dataset_directory, init="run2", steps=1, device="cpu", out="continued")
    assert runs == [True, True]


def test_round_weights_has_less_output_error_than_nearest_levels():
    rng = np.random.default_rng(0)
    weights = rng.uniform(-64, 64, (8, 50))
    inputs = rng.normal(size=(4000, 50)).cumsum(1)  # correlated, like neighboring pixels
    levels = round_weights(weights, inputs[:2000])
    errors = [(inputs[2000:] @ (weights - w).T).std() for w in (levels, weights.round())]
    assert np.abs(levels).max() <= 64
    assert errors[0] < 0.5 * errors[1]


def test_sample_calibration_tiles_reads_no_held_out_pixel(tmp_path):
    dataset = create_box_dataset(tmp_path, [(100, 100, 40, 20, 0), (180, 100, 40, 20, 0)])
    dataset = replace(dataset, objects=dataset.objects[:1])
    held_out = replace(dataset, excluded_blocks={"a": ((150, 0, 300, 300),)})
    tiles = [sample_calibration_tiles(build_blob_predictor(), d)[0] for d in (dataset, held_out)]
    assert [(tile[..., 0] == 255).sum() for tile in tiles] == [1600, 800]


@pytest.mark.parametrize("scale", [0.7, 1.5])
def test_onnx_tile_example_gives_boxes_of_predict_image(
    onnx_path, pixels, tmp_path, scale, monkeypatch, capsys
):
    example = Path(__file__).parents[3] / "examples/onnx_tile.py"
    lines = [line.strip() for line in example.read_text().splitlines()]
    assert sum(bool(line) and not line.startswith("#") for line in lines) < 40
    assert "import spwood" not in example.read_text() and "from spwood" not in example.read_text()
    model = onnx.load(onnx_path)
    entry = next(entry for entry in model.metadata_props if entry.key == "level_scales")
    entry.value = json.dumps([scale * 0.4**level for level in range(3)])
    onnx.save(model, tmp_path / "model.onnx")
    write_image(tmp_path / "a.png", tile := pixels[:110, :120])
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "model.onnx"), str(tmp_path / "a.png")])
    runpy.run_path(example)
    rows = np.array([line.split() for line in capsys.readouterr().out.splitlines()])

    expected = replace(Predictor.from_onnx(onnx_path), scale=scale).predict_image(tile)
    assert len(rows) == len(expected) > 3
    outlines = shapely.polygons(rows[:, 2:].astype(float).reshape(-1, 4, 2))
    distances = shapely.hausdorff_distance(outlines[:, None], shapely.polygons(expected.corners))
    assert distances.min(1).max() < 0.01
    assert rows[:, 0].tolist() == expected.class_names[distances.argmin(1)].tolist()
    assert rows[:, 1].astype(float) == pytest.approx(expected.scores)
