"""A run maps every image that is not 8-bit to bytes with one range, from its training images."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import yaml

from spwood_data import Dataset, Instances
from spwood_data.images.reader import read_image
from spwood_train import Run, predict, train
from spwood_train.data.image_cache import ImageCache
from spwood_train.data.value_range import resolve_value_range
from spwood_train.inference.predictor import Predictor, load_predictor


def create_scene():
    """Dark water in the top half, and bright land below."""
    rng = np.random.default_rng(0)
    return np.vstack([rng.integers(5, 40, (64, 128)), rng.integers(9000, 50000, (64, 128))])


def save_images(directory, **images):
    directory.mkdir(parents=True, exist_ok=True)
    for name, values in images.items():
        tifffile.imwrite(directory / f"{name}.tif", values)
    return [directory / f"{name}.tif" for name in images]


def test_predict_applies_value_range_of_training(tmp_path, train_kwargs, monkeypatch):
    scene = create_scene().astype("u2")
    (scene_path,) = save_images(tmp_path / "data/images", scene=scene)
    (tmp_path / "data/labelTxt").mkdir()
    (tmp_path / "data/labelTxt/scene.txt").write_text("20 70 60 100 54 108 14 78 ship 0\n")
    run = train(tmp_path / "data", **train_kwargs | {"steps": 1}, out=tmp_path / "run").run
    value_range = run.config.data.value_range
    assert value_range == pytest.approx(np.percentile(scene, (0.1, 99.9)))

    inputs, iterate_windows = [], Predictor.iterate_windows

    def record_input(self, image_index, pixels, *arguments):
        inputs.append(pixels)
        return iterate_windows(self, image_index, pixels, *arguments)

    monkeypatch.setattr(Predictor, "iterate_windows", record_input)
    (water_path,) = save_images(tmp_path / "new", water=scene[:64])
    predict(run.folder, water_path, formats=["pictures"], device="cpu", out=tmp_path / "out")
    assert np.array_equal(inputs[0], ImageCache([scene_path], value_range=value_range)[0][:64, :])
    assert inputs[0].max() <= 1
    assert np.median(read_image(tmp_path / "out/pictures/water.jpg")) < 30

    # A run stored by 0.3.0 lacks the setting.
    tensors, metadata = run.load_tensors("weights.safetensors")
    del metadata["config"]["data"]["value_range"]
    run.save_tensors("weights.safetensors", tensors, **metadata)
    (run.folder / "config.yaml").write_text(
        yaml.safe_dump(json.loads(json.dumps(metadata["config"])))
    )
    assert Run.open(run.folder).config.data.value_range == "legacy"
    predict(run.folder, water_path, device="cpu", out=tmp_path / "legacy")
    assert inputs[1].mean() == pytest.approx(127, abs=5)


def test_resolve_value_range_ignores_8_bit_images_and_open_water(tmp_path, caplog):
    scene = create_scene().astype("u2")
    paths = save_images(tmp_path, photo=scene.astype("u1"), scene=scene, water=scene[:64])
    assert resolve_value_range(ImageCache(paths[:1]), np.array([True])) is None
    value_range = resolve_value_range(ImageCache(paths), np.array([True, True, False]))
    assert value_range == pytest.approx(np.percentile(scene, (0.1, 99.9)))
    assert np.array_equal(read_image(paths[0], value_range)[..., 0], scene.astype("u1"))
    assert resolve_value_range(
        ImageCache(paths[1:2], value_range=(0, 60000)), np.array([True])
    ) == (0, 60000)
    assert not caplog.text


@pytest.mark.parametrize(
    ("divisor", "dtype", "is_labeled"), [(16, "u2", True), (50000, "f4", False)]
)
def test_resolve_value_range_stretches_per_image_for_different_gains(
    tmp_path, caplog, divisor, dtype, is_labeled
):
    scene = create_scene()
    paths = save_images(tmp_path, a=scene.astype("u2"), dark=(scene / divisor).astype(dtype))
    assert resolve_value_range(ImageCache(paths), np.array([True, is_labeled])) == "image"
    assert "dark.tif spans" in caplog.text


def test_read_image_keeps_shared_range_for_padded_tile(tmp_path):
    padded = np.pad(np.full((8, 8), 8000, "u2"), (0, 24))
    assert read_image(*save_images(tmp_path, a=padded), (7000, 9550))[0, 0, 0] == 100


@pytest.mark.parametrize(
    ("value_range", "dtype", "divisor", "message", "is_stretched"),
    [
        (None, "u2", 1, "bit depth is not 8", True),
        ((0, 50000), "u1", 256, "8-bit values are used unchanged", False),
        ((0, 50000), "f4", 50000, "far outside data.value_range [0, 50000]", True),
        ((0, 1), "u2", 1, "far outside", True),
        ((0, 50000), "u2", 16, "fewer than 32 gray levels", False),
    ],
)
def test_detect_dataset_reports_images_that_do_not_suit_value_range(
    trained_run, tmp_path, caplog, value_range, dtype, divisor, message, is_stretched
):
    (path,) = save_images(tmp_path, a=(create_scene() / divisor).astype(dtype))
    dataset = replace(Dataset.from_instances(["a"], (), Instances.concatenate([])), paths=(path,))
    predictor = replace(load_predictor(Run.open(trained_run), "cpu"), value_range=value_range)
    predictor.detect_dataset(dataset)
    assert message in caplog.text
    assert (read_image(path, value_range).max() == 255) == is_stretched
