"""Sampling tiles of a run's training images, on which int8 quantization is calibrated."""

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.images.georeferencing import read_georeference
from spwood_data.images.raster import read_resized_window, resample_raster
from spwood_data.images.reader import ImageReader
from spwood_data.images.resolution import compute_resampling_factors
from spwood_data.structures.dataset import Dataset, require_image_paths
from spwood_train.inference.predictor import Predictor

_TILE_SIZE, _PIXEL_BUDGET = 256, 1 << 22  # network pixels


def sample_calibration_tiles(
    predictor: Predictor, dataset: Dataset, size: int | None = None
) -> list[np.ndarray]:
    """Return (H, W, C) tiles as the network sees them, each around a random label.

    The classes are drawn equally often. Blocks that are held out are read as missing data.
    With `size`, the tiles are squares of that side, and a smaller image is repeated to fill one.
    """
    objects, paths, rng = dataset.objects, require_image_paths(dataset), np.random.default_rng(0)
    if not len(objects):
        raise SpwoodError("The run's training data has no label to calibrate int8 on.")
    side = size or _TILE_SIZE
    count = max(2, _PIXEL_BUDGET // side**2)
    weights = 1 / np.bincount(objects.class_index)[objects.class_index]
    rows = rng.choice(len(objects), min(count, len(objects)), False, weights / weights.sum())
    tiles = []
    for image_index in np.unique(objects.image_index[rows]).tolist():
        path, excluded = paths[image_index], dataset.excluded_blocks.get(dataset.names[image_index])
        georeference = None if predictor.resolution == "native" else read_georeference(path)
        factors = compute_resampling_factors(path, georeference, predictor.resolution)
        reader = ImageReader(path, predictor.value_range, predictor.bands, excluded or ())
        scene = resample_raster(reader, factors)
        is_in_image = objects.image_index[rows] == image_index
        centers = objects.corners[rows[is_in_image]].mean(1)
        limits = np.array(scene.shape[1::-1]) * predictor.scale - side
        starts = np.minimum(centers * factors * predictor.scale - side / 2, limits).clip(0)
        for left, top in starts.astype(int).tolist():
            window = slice(top, top + side), slice(left, left + side)
            tile = read_resized_window(scene, predictor.scale, window)
            widths = [(0, size - length if size else 0) for length in tile.shape[:2]]
            tiles.append(np.pad(tile, [*widths, (0, 0)], "symmetric"))
    return tiles
