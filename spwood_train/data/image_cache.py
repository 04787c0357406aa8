"""Scenes, decoded once into a memory-mapped cache, so that a crop reads only its own pixels."""

import functools
import logging
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from spwood_data.concurrency import map_in_threads
from spwood_data.images.codecs import has_alpha_band
from spwood_data.images.image_files import is_gdal_raster, list_vrt_sources
from spwood_data.images.normalization import ValueRange, ValueStatistics
from spwood_data.images.raster import (
    Raster,
    compute_resized_shape,
    read_resized_window,
    resample_raster,
)
from spwood_data.images.reader import Block, ImageReader, PixelWindow, is_8_bit, read_image_size
from spwood_data.images.resizing import resize_image
from spwood_data.images.resolution import NO_RESAMPLING, Factors, Resolution
from spwood_data.structures.instances import Instances
from spwood_train.data.chunked_scene import CHUNK_SIZE, ChunkedScene
from spwood_train.data.resampling import scale_instances
from spwood_train.inference.missing_data import find_boxes_on_missing_data
from spwood_train.runtime import array_cache
from spwood_train.runtime.array_cache import get_file_version, load_or_compute

_MAX_WHOLE_PIXELS = 1 << 26  # a larger scene, before or after resizing, is cached in chunks
_MAX_OPEN_SCENES = 96  # each holds a file descriptor, of which macOS allows 256
_MAX_OPEN_BYTES = 512 << 20  # mapped pages count as resident memory


class _SceneKey(NamedTuple):
    path: Path
    file_versions: tuple[object, ...]
    value_range: ValueRange
    scale: float
    blur_sigma: float
    bands: tuple[int, ...] | None
    factors: Factors
    excluded_blocks: tuple[Block, ...]


_open_scenes: dict[_SceneKey, Raster] = {}  # the least recently used first
_open_scenes_lock = threading.Lock()


@dataclass(frozen=True)
class ImageCache:
    """(H, W, C) uint8 images by index: arrays, or for a very large scene a `ChunkedScene`.

    Attributes:
        paths: The image files.
        scale: The factor by which each image is resized, after it is resampled by `factors`.
        blur_sigma: The sigma of a Gaussian that is applied after resizing, in pixels.
        value_range: How values that are not 8-bit are mapped to uint8.
        bands: The band numbers to read; by default red, green and blue.
        resolution: The ground resolution of the resampled images.
        factors: For each image, what resamples it to `resolution`. Empty to resample none.
        excluded_blocks: For each image, the rectangles of the file that are read as missing data.
    """

    paths: Sequence[Path]
    scale: float = 1.0
    blur_sigma: float = 0.0
    value_range: ValueRange = None
    bands: tuple[int, ...] | None = None
    resolution: Resolution = None
    factors: Sequence[Factors] = ()
    excluded_blocks: Sequence[tuple[Block, ...]] = ()

    def __getitem__(self, index: int) -> Raster:
        return _open_scene(self._build_key(index))

    def select_rgb_bands(self) -> ImageCache:
        """Return the images with their first three bands only, for code that needs RGB."""
        return replace(self, bands=self.bands and self.bands[:3])

    def load_statistics(self, index: int) -> ValueStatistics | None:
        """Return the cached value statistics of an image, or None if it is 8-bit."""
        return _load_statistics(self._build_key(index))

    def find_boxes_on_missing_data(self, boxes: Instances) -> np.ndarray:
        """Return the mask of the `boxes`, in resized pixels, on no-data or in excluded blocks."""

        def open_image(index: int) -> ImageReader | None:
            key = self._build_key(index)
            return _open_reader(key) if key.excluded_blocks or _may_lack_data(key) else None

        factors = self.scale * np.array(self.factors or [NO_RESAMPLING] * len(self.paths))
        return find_boxes_on_missing_data(scale_instances(boxes, 1 / factors), open_image)

    def decode_all(self) -> None:
        """Fill the cache, which also detects any unreadable image before training starts."""
        array_cache.trim_cache()
        map_in_threads(lambda index: self[index].shape, range(len(self.paths)))

    def _build_key(self, index: int) -> _SceneKey:
        path = self.paths[index].absolute()
        return _SceneKey(
            path,
            _get_file_versions(path),
            self.value_range,
            float(self.scale),
            float(self.blur_sigma),
            self.bands,
            self.factors[index] if self.factors else NO_RESAMPLING,
            self.excluded_blocks[index] if self.excluded_blocks else (),
        )


def _get_file_versions(path: Path) -> tuple[object, ...]:
    """Return the size and modification time of each file that holds the image's pixels."""
    version = get_file_version(path)
    dependencies = _list_dependencies(version) if is_gdal_raster(path) else []
    return version, *map(get_file_version, dependencies)


@functools.lru_cache(maxsize=1024)
def _list_dependencies(version: tuple[Path, int, int]) -> list[Path]:
    sidecars = (Path(f"{version[0]}{suffix}") for suffix in (".msk", ".aux.xml"))
    return [*list_vrt_sources(version[0]), *filter(Path.is_file, sidecars)]


def _load_statistics(key: _SceneKey) -> ValueStatistics | None:
    if is_8_bit(key.path, key.bands):
        return None

    def compute_statistics() -> np.ndarray:
        return np.array(ImageReader(key.path, None, key.bands, key.excluded_blocks).statistics)

    inputs = "statistics", key.file_versions, key.bands, key.excluded_blocks
    return ValueStatistics(*load_or_compute(inputs, compute_statistics).tolist())


def _may_lack_data(key: _SceneKey) -> bool:
    """Return `ImageReader.may_lack_data`, without decoding an image that cannot hold a mask."""
    can_hold_mask = is_gdal_raster(key.path) or has_alpha_band(key.path)
    return can_hold_mask and _open_reader(key).may_lack_data


def _open_scene(key: _SceneKey) -> Raster:
    """Return the scene from an LRU cache that is bounded in both entries and bytes."""
    with _open_scenes_lock:
        if key in _open_scenes:
            return _open_scenes.setdefault(key, _open_scenes.pop(key))  # moves it to the end
    scene = _load_scene(key)
    with _open_scenes_lock:
        _open_scenes[key] = scene
        total = sum(getattr(other, "nbytes", 0) for other in _open_scenes.values())
        for oldest in list(_open_scenes)[:-1]:
            if total <= _MAX_OPEN_BYTES and len(_open_scenes) <= _MAX_OPEN_SCENES:
                break
            total -= getattr(_open_scenes.pop(oldest), "nbytes", 0)
    return scene


def _load_scene(key: _SceneKey) -> Raster:
    """Load the scene whole, or in chunks if the source or the result is too large for that."""
    width, height = _read_image_size(key.path, key.file_versions)
    height, width = compute_resized_shape((height, width), key.factors)
    shape = compute_resized_shape((height, width, max(3, len(key.bands or ()))), key.scale)
    is_windowed, whole_pixels = is_gdal_raster(key.path), 3 * _MAX_WHOLE_PIXELS // shape[2]
    is_source_chunked = (is_windowed or max(key.factors) > 1) and width * height > whole_pixels
    max_pixels = max(whole_pixels, 0 if is_source_chunked else width * height)
    is_result_large = shape[0] * shape[1] > max_pixels
    if not is_source_chunked and not is_result_large:
        return load_or_compute(key, lambda: _decode_scene(key))
    source_key = key._replace(scale=1.0, blur_sigma=0.0)
    if key == source_key:
        return _open_chunked_source(key)

    def compute_window(window: PixelWindow) -> np.ndarray:
        return _transform_window(_open_scene(source_key), window, key)

    _open_scene(source_key)  # decodes it now, before any loader process is forked
    # A chunk reads at most four times as many source pixels as a chunk of the source has.
    chunk_size = max(1, round(CHUNK_SIZE * min(1, 2 * key.scale)))
    scene = ChunkedScene(key, shape, chunk_size, compute_window)
    return scene if is_result_large else load_or_compute(key, scene.compute_pixels)


def _transform_window(source: Raster, window: PixelWindow, key: _SceneKey) -> np.ndarray:
    """Return a window, in resized pixels, of the resized and blurred `source`."""
    # The margin covers OpenCV's Gaussian kernel for 8-bit input.
    margin = math.ceil(3 * key.blur_sigma + 1) if key.blur_sigma else 0
    rows, columns = (slice(max(0, span.start - margin), span.stop + margin) for span in window)
    pixels = _blur_pixels(read_resized_window(source, key.scale, (rows, columns)), key.blur_sigma)
    inner = [slice(min(s.start, margin), min(s.start, margin) + s.stop - s.start) for s in window]
    return np.ascontiguousarray(pixels[*inner])


@functools.lru_cache(maxsize=1 << 16)
def _read_image_size(path: Path, file_versions: tuple[object, ...]) -> tuple[int, int]:
    """`file_versions` only invalidates the cache."""
    return read_image_size(path)


def _open_reader(key: _SceneKey) -> ImageReader:
    reader = ImageReader(key.path, key.value_range, key.bands, key.excluded_blocks)
    if isinstance(key.value_range, tuple):  # `resolve_value_range` has already cached them
        reader.statistics = _load_statistics(key)
    return reader


def _decode_scene(key: _SceneKey) -> np.ndarray:
    pixels = resample_raster(_open_reader(key), key.factors)[:, :]
    return _blur_pixels(resize_image(pixels, key.scale), key.blur_sigma)


def _open_chunked_source(key: _SceneKey) -> ChunkedScene:
    source = resample_raster(_open_reader(key), key.factors)
    scene = ChunkedScene(key, source.shape, CHUNK_SIZE, source.__getitem__)
    if not scene.fill_cache():
        logging.getLogger("spwood").warning(
            f"The cache {array_cache.get_cache_directory()} cannot hold {key.path} "
            f"({math.prod(scene.shape) / 1e9:.1f} GB), so training reads the image again for each "
            "crop, which is slow. Set SPWOOD_CACHE to a writable directory with enough space."
        )
    return scene


def _blur_pixels(pixels: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(pixels, (0, 0), sigma) if sigma else pixels
