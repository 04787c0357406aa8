"""Time `spwood predict` on a CPU and a large GeoTIFF, against the network on its windows.

    python benchmarks/scene.py RUN IMAGES [--side 20000]

The scene is a mosaic of the images in IMAGES, which should show what the run detects. The
network alone is timed on a sample of windows, before and after.
"""

import argparse
import itertools
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio

from spwood_data.images.image_files import IMAGE_SUFFIXES
from spwood_data.images.reader import read_image
from spwood_data.storage.file_tree import find_files_by_stem
from spwood_train import Run
from spwood_train.deployment.model_cache import load_or_export_network
from spwood_train.inference.predictor import load_predictor
from spwood_train.inference.sliding_window import WINDOW_LAYOUTS
from spwood_train.runtime.device import retain_freed_memory

PATCH_SIZE, SAMPLE_COUNT = 256, 20


def write_scene(path, images, side):
    patches = [
        read_image(p)[:PATCH_SIZE, :PATCH_SIZE]
        for p in find_files_by_stem([images], IMAGE_SUFFIXES).values()
    ]
    patch_iterator = itertools.cycle(
        patch for patch in patches if patch.shape[:2] == (PATCH_SIZE, PATCH_SIZE)
    )
    georeferencing = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 5e5, 0, -0.5, 4e6)}
    layout = {"width": side, "height": side, "count": 3, "dtype": "uint8", "tiled": True}
    with (
        rasterio.Env(GDAL_CACHEMAX=64),
        rasterio.open(path, "w", "GTiff", **layout, **georeferencing) as file,
    ):
        for top in range(0, side, PATCH_SIZE):
            row = np.hstack([next(patch_iterator) for _ in range(0, side, PATCH_SIZE)])
            strip = row[: side - top, :side]
            file.write(strip.transpose(2, 0, 1), window=((top, top + len(strip)), (0, side)))


def time_network_per_window(network, size):
    pixels = np.random.default_rng(0).integers(256, size=(size, size, 3), dtype=np.uint8)
    for count in (2, SAMPLE_COUNT):
        start = time.perf_counter()
        for get_result in [network.submit_batch([pixels]) for _ in range(count)]:
            get_result()
    return (time.perf_counter() - start) / SAMPLE_COUNT


def main(run, images, side):
    load_or_export_network(Run.open(run))  # for a run that has no ONNX model yet
    predictor = load_predictor(Run.open(run), "cpu")
    network, layout = predictor.model, WINDOW_LAYOUTS[predictor.config.windows]
    bounds = layout.compute_windows(np.empty((side, side, 0)), predictor.scale)
    windows, size = len(bounds), math.ceil(bounds[0, 2] * predictor.scale)
    with tempfile.TemporaryDirectory() as directory:
        write_scene(scene := Path(directory, "scene.tif"), images, side)
        command = [
            "predict",
            run,
            scene,
            "--format=geojson",
            "--device=cpu",
            "--out",
            Path(directory, "out"),
        ]
        before, start = time_network_per_window(network, size), time.perf_counter()
        child = subprocess.Popen([sys.executable, "-m", "spwood_cli", *map(str, command)])
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
    network_seconds = windows * (before + time_network_per_window(network, size)) / 2
    print(
        f"{windows} windows in {seconds:.0f} s ({windows / seconds:.1f} a second), "
        f"{seconds / network_seconds:.2f} times the network alone; "
        f"peak {usage.ru_maxrss * 1024 / 1e9:.2f} GB"
    )
    sys.exit(bool(status))


if __name__ == "__main__":
    retain_freed_memory()  # as the CLI does
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--side", type=int, default=20_000)
    main(**vars(parser.parse_args()))
