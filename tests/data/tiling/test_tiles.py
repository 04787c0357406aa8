from pathlib import Path

import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image

from spwood_data import Instances, SpwoodError, evaluate_files, merge, read_dataset, split, tile
from spwood_data.formats.dota_results import read_detections, write_detections
from spwood_data.geometry.boxes import compute_corners
from spwood_data.images.codecs import encode_image
from spwood_data.images.reader import ImageReader
from spwood_data.structures.instances import AnnotationType
from spwood_data.tiling.tile_labels import assign_instances_to_windows
from spwood_data.tiling.windows import compute_windows


def create_noise(*shape, dtype="u1"):
    return (
        np.random.default_rng(0).integers(256 if dtype == "u1" else 4096, size=shape).astype(dtype)
    )


def test_assign_instances_to_windows_requires_70_percent_of_area():
    boxes = np.random.default_rng(0).uniform([0, 0, 5, 5, -2], [500, 300, 60, 30, 2], (300, 5))
    windows = compute_windows(500, 300, 200, 60)
    assigned = assign_instances_to_windows(
        Instances.from_arrays(0, range(300), compute_corners(boxes)), windows
    )
    polygons = shapely.polygons(compute_corners(boxes))[:, None]
    fractions = shapely.area(
        shapely.intersection(polygons, shapely.box(*windows.T))
    ) / shapely.area(polygons)
    is_assigned = np.zeros(fractions.shape, bool)
    is_assigned[assigned.class_index, assigned.image_index] = True
    fits_no_window = (fractions < 0.7).all(1)
    assert np.array_equal(is_assigned[~fits_no_window], fractions[~fits_no_window] >= 0.7)
    assert fits_no_window.any()
    assert fractions[fits_no_window][is_assigned[fits_no_window]] == pytest.approx(
        fractions[fits_no_window].max(1)
    )
    assert np.array_equal(
        assigned.difficult == 2, fractions[assigned.class_index, assigned.image_index] < 1 - 1e-9
    )
    assert assigned.corners + windows[assigned.image_index, None, :2] == pytest.approx(
        compute_corners(boxes)[assigned.class_index]
    )


def test_assign_instances_to_windows_puts_box_outside_scene_in_nearest_window():
    corners, windows = (
        compute_corners(np.array([[710, 10, 20, 10, 0.1]])),
        compute_windows(600, 300, 200, 50),
    )
    assigned = assign_instances_to_windows(Instances.from_arrays(0, 0, corners), windows)
    assert windows[assigned.image_index].tolist() == [[400, 0, 600, 200]]
    assert assigned.corners + np.array([400, 0]) == pytest.approx(corners)


@pytest.mark.parametrize("scales", [(1,), (0.5, 1, 1.5)])
def test_merge_restores_tiled_labels_with_perfect_ap(write_files, tmp_path, scales):
    rng = np.random.default_rng(1)
    grid = [
        (x, y, 30, 12, rng.uniform(-2, 2)) for x in range(20, 600, 45) for y in range(20, 300, 45)
    ]
    rows = [f"{' '.join(map(str, c.ravel()))} car" for c in compute_corners(np.array(grid))]
    rows += ["20 100 580 110 580 120 20 110 bridge"]
    files = {"d/labelTxt/big.txt": "\n".join(rows) + "\n", "d/labelTxt/small.txt": rows[0] + "\n"}
    files |= {
        f"d/images/{n}.png": encode_image(create_noise(*s, 3), ".png")
        for n, s in (("big", (300, 600)), ("small", (50, 60)))
    }
    source = write_files(files) / "d"
    tiles = tile(source, size=200, gap=50, scales=scales, out=tmp_path / "tiles").folder
    (tmp_path / "detections").mkdir()
    write_detections(read_dataset(tiles), tmp_path / "detections")
    merged = merge(tmp_path / "detections", out=tmp_path / "merged")
    assert merged.object_count == len(rows) + 1
    assert evaluate_files(merged.folder, source).compute_mean("ap50_95") == 1
    assert {name.split("__")[1] for name in read_dataset(tiles).names} == {
        str(int(200 / s)) for s in scales
    }


@pytest.mark.parametrize(
    ("band_count", "dtype", "suffix"),
    [
        (3, "u1", ".png"),
        (1, "u1", ".png"),
        (1, "u2", ".png"),
        (3, "u2", ".png"),
        (4, "u2", ".tif"),
        (1, "f4", ".tif"),
    ],
)
def test_tile_writes_lossless_padded_images(tmp_path, band_count, dtype, suffix):
    pixels = create_noise(40, 100, band_count, dtype=dtype)
    (tmp_path / "d").mkdir()
    tifffile.imwrite(
        tmp_path / "d/a.b.tif", pixels.squeeze(), photometric="rgb" if band_count > 1 else None
    )
    directory = tile(tmp_path / "d", size=64, gap=16, out=tmp_path / "out").folder
    assert sorted(p.name for p in (directory / "images").iterdir()) == [
        f"a.b__64__{x}___0{suffix}" for x in (0, 36)
    ]
    values = ImageReader(directory / f"images/a.b__64__36___0{suffix}").read_bands()[0]
    assert (values.shape, values.dtype) == ((64, 64, band_count), pixels.dtype)
    assert np.array_equal(values[:40], pixels[:, 36:])
    if suffix == ".png":
        Image.open(directory / "images/a.b__64__0___0.png").verify()


def test_merge_reads_devkit_scales_and_task_2(write_files, tmp_path):
    rows = (
        "P__0.5__100___50 0.9 0 0 10 5\nP__1__200___100 0.8 0 0 20 10\nP__1024__0___0 0.7 1 2 3 4\n"
    )
    merged = merge(write_files({"in/Task2_car.txt": rows}) / "in", out=tmp_path / "out").folder
    assert (
        merged / "Task2_car.txt"
    ).read_text() == "P 0.9 200.0 100.0 220.0 110.0\nP 0.7 1.0 2.0 3.0 4.0\n"
    with pytest.raises(SpwoodError, match="`task=2`"):
        read_detections(merged)


def test_tile_leaves_no_output_after_decoding_error(dataset_directory):
    path = Path("train/images/train-020.jpg")
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(SpwoodError, match=r"train-020\.jpg: the file is truncated"):
        tile(dataset_directory, size=96, gap=32)
    assert sorted(path.name for path in dataset_directory.iterdir()) == ["train", "val"]


def test_tile_keeps_sparse_split_sparse_and_partly_unlabeled(dataset_directory, tmp_path):
    tiles = tile(split(dataset_directory, partial=20, sparse=50).folder, size=96, gap=32).folder
    assert read_dataset(tiles).is_labeled.sum() == 6 * 4
    write_detections(read_dataset(tiles), tmp_path)
    with pytest.raises(SpwoodError, match="sparse or weak"):
        evaluate_files(tmp_path, tiles)


def test_assign_instances_to_windows_matches_brute_force_for_points():
    points = np.random.default_rng(0).uniform(0, [700, 500], (300, 2))
    windows = compute_windows(700, 500, 128, 40)
    objects = Instances.from_arrays(0, np.arange(300), points.repeat(4, 0), AnnotationType.POINT)
    assigned = assign_instances_to_windows(objects, windows)
    is_inside = ((points >= windows[:, None, :2]) & (points <= windows[:, None, 2:])).all(-1)
    assert np.array_equal([assigned.image_index, assigned.class_index], np.nonzero(is_inside))
