"""Synthetic aerial scenes of a coast, for the demo and for tests."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from spwood_data.formats.dota import write_dota
from spwood_data.geometry.boxes import compute_corners, rotate_into_frame
from spwood_data.images.codecs import write_image
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Instances

_SUPERSAMPLING = 2  # scenes are rendered at this scale and downsampled, for antialiasing
_SHADOW_OFFSET = np.array([1.5, 1.5])  # in pixels

# A shape is layers of (polygon, color). Coordinates run from -1 to 1 along and across the box.
_Layers = list[tuple[np.ndarray, np.ndarray]]


def _build_rectangle(x0: float, x1: float, half_width: float) -> np.ndarray:
    return np.array([[x0, -half_width], [x1, -half_width], [x1, half_width], [x0, half_width]])


def _build_disk(radius: float) -> np.ndarray:
    angles = np.linspace(0, math.tau, 32, endpoint=False)
    return radius * np.column_stack([np.cos(angles), np.sin(angles)])


def _build_ship(rng: np.random.Generator) -> _Layers:
    polygon = np.array(
        [[-1, -0.8], [-0.8, -1], [0.55, -1], [1, 0], [0.55, 1], [-0.8, 1], [-1, 0.8]]
    )
    color = rng.uniform(170, 235) + rng.uniform(-15, 15, 3)
    return [(polygon, color), (_build_rectangle(-0.75, -0.45, 0.6), color * 0.75)]


def _build_truck(rng: np.random.Generator) -> _Layers:
    color = rng.choice(np.array([[215, 70, 55], [235, 170, 40], [225, 225, 220]]))
    return [(_build_rectangle(-1, 1, 1), color), (_build_rectangle(0.6, 0.75, 0.8), color * 0.5)]


def _build_tank(rng: np.random.Generator) -> _Layers:
    color = np.full(3, rng.uniform(200, 245))
    return [(_build_disk(1), color), (_build_disk(0.7), color * 0.94)]


def _build_pool(rng: np.random.Generator) -> _Layers:
    water = np.array([60, 175, 220]) + rng.uniform(-20, 20, 3)
    return [
        (_build_rectangle(-1, 1, 1), water * 1.08),
        (_build_rectangle(-0.85, 0.85, 0.75), water),
    ]


class _ClassSpec(NamedTuple):
    build_layers: Callable[[np.random.Generator], _Layers]
    length_range: tuple[float, float]
    aspect_ratio: float
    is_on_water: bool = False


_CLASS_SPECS = {
    "pool": _ClassSpec(_build_pool, (26, 40), 1.7),
    "ship": _ClassSpec(_build_ship, (36, 60), 3.6, is_on_water=True),
    "storage-tank": _ClassSpec(_build_tank, (18, 30), 1.0),
    "truck": _ClassSpec(_build_truck, (26, 36), 2.6),
}


def generate_dataset(
    directory: Path, train: int = 240, val: int = 30, size: int = 256, seed: int = 0
) -> None:
    """Write `train` and `val` scenes of `size` pixels a side, fully labeled in DOTA's layout."""
    rng = np.random.default_rng(seed)
    for subset, count in (("train", train), ("val", val)):
        (directory / subset / "images").mkdir(parents=True)
        names = tuple(f"{subset}-{index:03}" for index in range(count))
        objects = []
        for index, name in enumerate(names):
            pixels, class_indices, boxes = _render_scene(size, rng)
            write_image(directory / subset / "images" / f"{name}.jpg", pixels)
            objects.append(
                Instances.from_arrays(index, class_indices, compute_corners(boxes).round(1))
            )
        dataset = Dataset.from_instances(names, list(_CLASS_SPECS), Instances.concatenate(objects))
        write_dota(dataset, directory / subset / "labelTxt")


def _render_scene(size: int, rng: np.random.Generator) -> tuple[np.ndarray, list[int], np.ndarray]:
    """Return the RGB image, the class indices, and (N, 5) boxes in pixels and radians."""
    canvas, water = _render_terrain(size * _SUPERSAMPLING, rng)
    class_indices, boxes = [], np.zeros((0, 5))
    for class_index in rng.integers(len(_CLASS_SPECS), size=size * size // 1000):
        spec = list(_CLASS_SPECS.values())[class_index]
        length = rng.uniform(*spec.length_range)
        angle = rng.uniform(-math.pi, math.pi) if spec.aspect_ratio > 1 else 0
        center = rng.uniform(length / 2 + 2, size - length / 2 - 2, 2)
        box = np.array([*center, length, length / spec.aspect_ratio, angle])
        x, y = (compute_corners(box) * _SUPERSAMPLING).astype(int).clip(0, len(water) - 1).T
        is_too_close = np.hypot(*(boxes[:, :2] - center).T) < (boxes[:, 2] + length) / 2 + 3
        if is_too_close.any() or (water[y, x] != spec.is_on_water).any():
            continue
        layers = spec.build_layers(rng)
        _fill_polygon(
            canvas, layers[0][0], box + np.pad(_SHADOW_OFFSET, (0, 3)), np.array([28, 38, 42])
        )
        for polygon, color in layers:
            _fill_polygon(canvas, polygon, box, color)
        class_indices.append(int(class_index))
        boxes = np.vstack([boxes, box])
    pixels = cv2.resize(canvas, (size, size), interpolation=cv2.INTER_AREA) * rng.uniform(0.85, 1.1)
    return (
        (pixels + rng.normal(0, 3, pixels.shape)).clip(0, 255).astype(np.uint8),
        class_indices,
        boxes,
    )


def _render_terrain(size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return an RGB image of fields, roads and trees beside a sea, and the mask of the sea."""

    def sample_noise(grid_size: int) -> np.ndarray:
        coarse = rng.standard_normal((grid_size, grid_size), np.float32)
        return cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC)

    dryness = (0.5 + 0.3 * sample_noise(5) + 0.08 * sample_noise(40)).clip(0, 1)[..., None]
    canvas = (np.array([70, 100, 58]) + dryness * np.array([75, 35, 42])).astype(np.uint8)
    for _ in range(2):
        start, end = rng.integers(size, size=2).tolist()
        ends = [(0, start), (size, end)] if rng.random() < 0.5 else [(start, 0), (end, size)]
        cv2.line(canvas, ends[0], ends[1], (105, 105, 108), 7 * _SUPERSAMPLING)
    for x, y in rng.integers(size, size=(size // 8, 2)).tolist():
        cv2.circle(
            canvas, (x, y), int(rng.integers(2, 5)) * _SUPERSAMPLING, (42, 72, 40), cv2.FILLED
        )
    across = np.linspace(-1, 1, size, dtype=np.float32)
    slope = rotate_into_frame(across, across[:, None], rng.uniform(0, math.tau))[0]
    depth = slope + 0.15 * sample_noise(4) - 0.15
    canvas[depth > -0.04] = 176, 164, 128
    water = depth > 0
    canvas[water] = np.array([42, 88, 108]) - depth[water, None].clip(0, 0.6) * [30, 50, 35]
    return canvas, water


def _fill_polygon(
    canvas: np.ndarray, polygon: np.ndarray, box: np.ndarray, color: np.ndarray
) -> None:
    along, across = (polygon * box[2:4] / 2).T
    points = (
        np.column_stack(rotate_into_frame(along, across, -box[4])) + box[:2]
    ) * _SUPERSAMPLING - 0.5
    cv2.fillPoly(canvas, [np.round(points * 16).astype(np.int32)], color.tolist(), shift=4)
