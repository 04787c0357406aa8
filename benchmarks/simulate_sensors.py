"""Derive datasets that simulate other sensors and object sizes from vhr10 and hrsc.

    python benchmarks/simulate_sensors.py DATA OUT

They are input for accuracy.py, and no substitute for real radar or thermal images.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from spwood_data import read_dataset
from spwood_data.formats.dota import write_dota
from spwood_data.images.reader import read_image
from spwood_data.images.resizing import resize_image

RNG = np.random.default_rng(0)


def convert_to_gray(pixels):
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)


def add_speckle(pixels):
    """Return the amplitude of a single-look radar image, in 16 bits."""
    return (40 * RNG.rayleigh(size=pixels.shape[:2]) * convert_to_gray(pixels)).astype(np.uint16)


# Source dataset, scale, pixel function and file suffix.
SIMULATIONS = {
    "radar": ("hrsc", 1, add_speckle, ".png"),
    "thermal": ("vhr10", 0.25, lambda pixels: 255 - convert_to_gray(pixels), ".png"),
    "huge": ("hrsc", 4, lambda pixels: pixels[..., ::-1], ".jpg"),
}


def write_simulated_dataset(dataset, output_directory, scale, transform, suffix):
    objects = replace(dataset.objects, corners=dataset.objects.corners * scale)
    (output_directory / "images").mkdir(parents=True)
    write_dota(replace(dataset, objects=objects), output_directory / "labelTxt")
    for name, path in zip(dataset.names, dataset.paths, strict=True):
        cv2.imwrite(
            output_directory / "images" / (name + suffix),
            transform(resize_image(read_image(path), scale)),
        )
    sides = np.linalg.norm(np.diff(objects.corners[:, :3], axis=1), axis=-1)
    print(f"{output_directory}: the median object is {np.median(sides.max(1)):.0f} px long")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    for name, (source, *parameters) in SIMULATIONS.items():
        for subset in ("train", "val"):
            write_simulated_dataset(
                read_dataset(arguments.data / source / subset),
                arguments.out / name / subset,
                *parameters,
            )
