"""Bands, ground resolution, missing data and spatial blocks, from training to prediction."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import rasterio
import torch
from PIL import Image
from rasterio import Affine, warp

from spwood_data import Dataset, Instances, SpwoodError, convert, read_dataset, split
from spwood_data.geometry.boxes import compute_corners, compute_enclosing_boxes, compute_hboxes
from spwood_data.images.codecs import write_image
from spwood_data.loading.default_split import find_default_split
from spwood_train import Run, evaluate_run, train
from spwood_train.config.loader import apply_overrides
from spwood_train.inference.predictor import load_predictor
from spwood_train.preprocessing.prepare import prepare_training_set
from spwood_train.pseudo_labels.mining import mine_pseudo_labels

from data_helpers import write_geotiff
from train_helpers import SMALL_CONFIG, BlobDetector, build_blob_predictor

BARS = [(20 + 100 * column, 40 + 100 * row) for row in range(3) for column in range(6)]  # 60 x 20


def draw_bars(band_count=3):
    planes = np.random.default_rng(0).integers(20, 60, (band_count, 300, 600), np.uint8)
    for x, y in BARS:
        planes[:, y : y + 20, x : x + 60] = 250
    return planes


def write_scene(directory, planes, name="a", metres=0.3, bars=BARS, **options):
    """Write a GeoTIFF and its labels, with `planes` enlarged from 0.3 to `metres` per pixel."""
    factor = round(0.3 / metres)
    directory.mkdir(exist_ok=True)
    boxes = np.array([(x + 30, y + 10, 60, 20, 0.01) for x, y in bars]).reshape(-1, 5)
    rows = [" ".join(map(str, c.ravel())) + " bar\n" for c in compute_corners(boxes) * factor]
    (directory / f"{name}.txt").write_text("".join(rows))
    options = {"transform": Affine(metres, 0, 5e5, 0, -metres, 4e6)} | options
    enlarged = planes.repeat(factor, 1).repeat(factor, 2)
    return write_geotiff(directory / f"{name}.tif", enlarged, **options)


def detect_file(predictor, path):
    dataset = Dataset.from_instances(["a"], (), Instances.concatenate([]))
    return predictor.detect_dataset(replace(dataset, paths=(path,))).objects


def list_origins(detections):
    return sorted(map(tuple, compute_hboxes(detections.corners)[:, :2].round().tolist()))


def test_detect_dataset_resamples_to_resolution_of_run(trained_run, tmp_path, caplog):
    predictor = replace(load_predictor(Run.open(trained_run), "cpu"), resolution=0.3)
    expected = detect_file(predictor, write_scene(tmp_path, draw_bars()))
    assert len(expected) > 10
    assert not caplog.messages
    path = write_scene(tmp_path, draw_bars(), "fine", 0.1)
    assert detect_file(predictor, path).corners / 3 == pytest.approx(expected.corners)
    assert caplog.messages == ["Resampling fine.tif from 0.1 m to the run's 0.3 m per pixel."]
    with pytest.raises(SpwoodError, match=r"a\.tif has 0\.3 m per pixel"):
        detect_file(replace(predictor, resolution=0.01), tmp_path / "a.tif")


@pytest.mark.parametrize("resolution", [None, 0.3, "native"])
def test_detect_dataset_gives_ground_rectangles_in_geographic_raster(tmp_path, resolution):
    class RotatedBlobDetector(BlobDetector):
        def __call__(self, pixels):
            predictions = super().__call__(pixels)
            predictions.boxes[..., 4] = 0.7
            return predictions

    transform = Affine(3e-6, 0, 15, 0, -3e-6, 60)
    path = write_scene(tmp_path, draw_bars(), crs="EPSG:4326", transform=transform)
    predictor = replace(build_blob_predictor(), model=RotatedBlobDetector(), resolution=resolution)
    corners = detect_file(predictor, path).corners
    assert sorted(map(tuple, (corners.mean(1) - (30, 10)).round(-1).tolist())) == sorted(BARS)
    degrees = transform @ corners.reshape(-1, 2).T
    east, north = np.reshape(warp.transform("EPSG:4326", "EPSG:32633", *degrees), (2, -1, 4))
    sides = np.diff(east + 1j * north)
    error = np.abs(np.abs(np.angle(sides[:, 1] / sides[:, 0], deg=True)) - 90).max()
    assert error > 20 if resolution == "native" else error < 0.01


@pytest.mark.parametrize("marker", ["no-data", "mask", "alpha", "png", "infrared"])
def test_detection_and_mining_leave_out_missing_data(tmp_path, marker):
    planes, is_valid = draw_bars(4), np.broadcast_to(np.arange(600) < 400, (300, 600))
    planes[:3, 45:47, 48:52] = 255  # one saturated spot is no reason to drop an object
    if marker == "no-data":
        planes[:3][(planes[:3] == 250) & ~is_valid] = 255
    elif marker != "infrared":
        planes[3] = 255 * is_valid
    has_fourth_band = marker in ("alpha", "infrared")  # GDAL tags either as alpha
    nodata = 255 if marker == "no-data" else None
    path = write_scene(tmp_path, planes[: 3 + has_fourth_band], bars=BARS[:2], nodata=nodata)
    if marker == "mask":
        with rasterio.open(path, "r+") as file:
            file.write_mask(is_valid)
    if marker == "png":
        path.unlink()
        Image.fromarray(planes.transpose(1, 2, 0)).save(path := path.with_suffix(".png"))
    expected = [bar for bar in BARS if bar[0] < 400 or marker == "infrared"]
    assert list_origins(detect_file(build_blob_predictor(), path)) == sorted(expected)
    training_set = prepare_training_set(read_dataset(tmp_path), SMALL_CONFIG.data)
    mined, _ = mine_pseudo_labels(build_blob_predictor(), training_set, 1e5, [0])
    assert list_origins(mined.pseudo_labels) == sorted(expected[2:])


def test_prepare_training_set_brings_rasters_to_one_resolution(tmp_path):
    write_scene(tmp_path, draw_bars(), bars=BARS[:3])
    write_scene(tmp_path, draw_bars(), "fine", 0.1, bars=BARS[:2])
    write_image(tmp_path / "plain.png", np.zeros((50, 70, 3), np.uint8))
    config = apply_overrides(SMALL_CONFIG, {"data": {"scale": 0.5}}).data
    training_set = prepare_training_set(read_dataset(tmp_path), config)
    assert training_set.resolve_config(config).resolution == 0.3
    images = training_set.image_cache
    assert np.array_equal(images[0], images[1])
    assert images[2].shape == (25, 35, 3)
    assert training_set.boxes[3:] == pytest.approx(training_set.boxes[:2])


def test_train_reads_more_than_three_bands(tmp_path, train_kwargs, caplog):
    planes = draw_bars(8).astype("u2") * np.arange(1, 9, dtype="u2")[:, None, None]
    path = write_scene(tmp_path / "data", planes, bars=BARS[:3])
    (tmp_path / "data/a.txt").write_text("50 50 bar\n150 50 bar\n")
    write_scene(path.parent, planes[:, :100, :100], "fine", 0.1, bars=[])
    bands = (8, 3, 2, 5, 7)
    run = train(path.parent, **train_kwargs, bands=bands, out=tmp_path / "run").run
    assert (run.config.data.bands, run.config.data.resolution) == (bands, 0.3)
    assert sum("Resampling 1 of 2 images, such as fine.tif" in m for m in caplog.messages) == 1
    train(path.parent, **train_kwargs, resume=True, out=run.folder)
    predictor = replace(load_predictor(run, "cpu"), scale=0.7)
    predictor.model.class_tower.output.bias.data += 3
    expected = detect_file(predictor, path)
    assert len(expected)
    result = predictor.predict_image(planes.transpose(1, 2, 0), score=0)
    assert result.boxes == pytest.approx(compute_enclosing_boxes(expected.corners))
    with pytest.raises(SpwoodError, match=r"b\.tif has 7 bands, so it lacks band 8"):
        detect_file(predictor, write_scene(tmp_path, planes[:7], "b"))


def test_train_never_sees_held_out_blocks(tmp_path, train_kwargs):
    planes = draw_bars().astype("u2")
    write_scene(tmp_path / "data", planes)
    result = split(tmp_path / "data", sparse=50, val=20, complete_labels=True)
    ((left, top, right, bottom),) = result.manifest["held_out_blocks"]["a"]
    held_out = [(x, y) for x, y in BARS if left <= x < right and top <= y < bottom]
    assert len(held_out) == 9
    assert not set(list_origins(read_dataset(result.folder).objects)) & set(held_out)

    shutil.copytree(tmp_path / "data", tmp_path / "changed")
    planes[:, top:bottom, left:right] *= 7
    write_scene(tmp_path / "changed", planes)
    runs = [
        train(
            tmp_path / name / "splits" / result.folder.name, **train_kwargs, out=tmp_path / out
        ).run
        for name, out in (("data", "first"), ("changed", "second"))
    ]
    (tensors, metadata), (other, _) = (run.load_tensors("weights.safetensors") for run in runs)
    assert all(torch.equal(tensors[key], other[key]) for key in tensors)

    tensors["class_tower.output.bias"] += 3
    runs[0].save_tensors("weights.safetensors", tensors, **metadata)
    evaluation = evaluate_run(runs[0].folder, device="cpu")
    assert evaluation.evaluation.to_json()["classes"]["bar"]["objects"] == 9
    x = evaluation.detections.objects.corners.mean(1)[:, 0]
    assert left <= x.min() < x.max() < right
    with pytest.raises(SpwoodError, match="was trained on every labelled image"):
        evaluate_run(runs[0].folder, tmp_path / "data")

    # A run that continues from this one can be scored only where neither has trained.
    arguments = {"init": runs[0].folder, "steps": 1, "device": "cpu"}
    same = train(result.folder, **arguments, out=tmp_path / "same").run
    assert same.manifest["held_out_blocks"] == result.manifest["held_out_blocks"]
    splits = (split(tmp_path / "data", val=20, seed=s, complete_labels=True) for s in range(1, 9))
    moved = next(s for s in splits if s.manifest["held_out_blocks"]["a"][0][0] != left)
    with pytest.raises(SpwoodError, match="no labelled val or test scene"):
        evaluate_run(train(moved.folder, **arguments, out=tmp_path / "moved").run.folder)


def test_split_excludes_held_out_ground_from_overlapping_raster(tmp_path):
    write_scene(tmp_path, draw_bars())
    write_scene(tmp_path, draw_bars(), "fine", 0.1)
    (tmp_path / "fine.txt").unlink()
    result = split(tmp_path, val=20)
    blocks = read_dataset(result.folder).excluded_blocks
    assert list(result.manifest["held_out_blocks"]) == ["a"]
    assert np.array_equal(blocks["fine"], 3 * np.array(blocks["a"]))
    with pytest.raises(SpwoodError, match="holds out blocks"):
        convert(result.folder, "dota", out=tmp_path / "converted")


def test_split_takes_one_raster_as_dataset(tmp_path):
    path = write_scene(tmp_path, draw_bars())
    write_scene(tmp_path, draw_bars(), "other", bars=BARS[:1])
    result = split(path, val=20)
    assert result.folder == tmp_path / "splits/a-single-100-100-val20"
    assert find_default_split(tmp_path, include_weakened=False) == result.folder
    dataset = read_dataset(result.folder)
    assert (dataset.paths, len(dataset.objects)) == ((path,), 9)


def test_split_excludes_ground_of_held_out_scene_from_overlapping_one(tmp_path):
    write_scene(tmp_path, draw_bars())
    write_scene(tmp_path, draw_bars() + 1, "b", transform=Affine(0.3, 0, 5e5 + 120, 0, -0.3, 4e6))
    dataset = read_dataset(split(tmp_path, val=50).folder)
    expected = {"a": ((400, 0, 600, 300),)}, {"b": ((0, 0, 200, 300),)}
    assert dataset.excluded_blocks in expected
    assert len(dataset.objects) == 12
    write_scene(tmp_path, draw_bars()[::-1], "b")
    with pytest.raises(SpwoodError, match="Every label lies on the ground"):
        split(tmp_path, val=50, force=True)
