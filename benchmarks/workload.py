"""Generated inputs for benchmarks/toolkit.py. They are for timing, never for accuracy."""

from dataclasses import replace

import numpy as np

from spwood_data import Dataset, Instances
from spwood_data.formats.dota import write_dota
from spwood_data.formats.dota_results import read_detections, write_detections
from spwood_data.formats.voc import write_voc
from spwood_data.geometry.boxes import compute_corners
from spwood_data.images.codecs import write_image
from spwood_data.images.reader import read_image
from spwood_data.synthetic import generate_dataset
from spwood_data.tiling.tile_labels import assign_instances_to_windows
from spwood_data.tiling.windows import compute_windows

CLASSES = [f"class-{letter}" for letter in "abcdefghijklmno"]


def generate_labels_and_detections(image_count, object_count, detection_count, side):
    """Return random labels in square scenes, and detections that are noisy copies of them."""
    rng = np.random.default_rng(0)
    boxes = rng.uniform([0, 0, 20, 8, -2], [side, side, 60, 20, 2], (object_count, 5))
    image_index = rng.integers(image_count, size=object_count)
    class_index = rng.geometric(0.3, object_count).clip(1, 15) - 1
    source_rows = rng.integers(object_count, size=detection_count)
    predicted_boxes = boxes[source_rows] + rng.normal(0, [3, 3, 2, 1, 0.1], (detection_count, 5))
    truth = Instances.from_arrays(image_index, class_index, compute_corners(boxes).round(1))
    detections = Instances.from_arrays(
        image_index[source_rows],
        class_index[source_rows],
        compute_corners(predicted_boxes).round(1),
        score=rng.random(detection_count),
    )
    names = [f"P{index:05}" for index in range(image_count)]
    return Dataset.from_instances(names, CLASSES, truth), Dataset.from_instances(
        names, CLASSES, detections
    )


def write_evaluation_set(directory, *counts):
    truth, detections = generate_labels_and_detections(*counts)
    write_dota(truth, directory / "labels/labelTxt")
    (directory / "detections").mkdir()
    write_detections(detections, directory / "detections")


def write_scenes(directory):
    """Write eight 4000 px scenes, as PNG because the devkit reads nothing else."""
    truth, _ = generate_labels_and_detections(8, 16_000, 1, 4000)
    write_dota(truth, directory / "labelTxt")
    generate_dataset(directory / ".generated", train=1, val=0, size=1000)
    pixels = np.tile(read_image(next(directory.glob(".generated/train/images/*"))), (4, 4, 1))
    (directory / "images").mkdir()
    for name in truth.names:
        write_image(directory / "images" / f"{name}.png", pixels)


def write_dior(directory):
    """Write as many files and objects as DIOR has."""
    truth, _ = generate_labels_and_detections(23_463, 192_472, 1, 800)
    write_voc(truth, directory / "Annotations/Oriented Bounding Boxes")


def write_tile_detections(detections, directory):
    """Write the detections of each overlapping tile, under the devkit's tile names."""
    scenes, names, tile_groups = read_detections(detections), [], []
    for scene, rows in zip(scenes.names, scenes.group_rows_by_image(), strict=True):
        objects = scenes.objects[rows]
        windows = compute_windows(
            *objects.corners.max((0, 1)).astype(int).clip(1).tolist(), 1024, 200
        )
        tile_instances = assign_instances_to_windows(objects, windows)
        tile_groups.append(
            replace(tile_instances, image_index=tile_instances.image_index + len(names))
        )
        names += [f"{scene}__1__{x}___{y}" for x, y, *_ in windows.tolist()]
    directory.mkdir()
    write_detections(
        Dataset.from_instances(names, scenes.classes, Instances.concatenate(tile_groups)), directory
    )
