"""Writing the pixels of tiles losslessly."""

import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from spwood_data.concurrency import ProgressCallback, map_in_threads
from spwood_data.images.codecs import PNG_COLOR_TYPES, encode_png
from spwood_data.images.image_files import ignore_georeferencing_warning
from spwood_data.images.normalization import IMAGENET_MEAN
from spwood_data.images.reader import Bands, ImageReader
from spwood_data.structures.dataset import Dataset
from spwood_data.tiling.tile_labels import TileSet

_PADDING = tuple(map(round, IMAGENET_MEAN))  # as in mmrotate
_MAX_REGION_BYTES = 128 << 20  # decoded at a time per scene, unless one tile is larger


def write_tile_set_images(
    scenes: Dataset,
    tiles: TileSet,
    image_directories: Sequence[Path],
    on_scene: ProgressCallback | None,
) -> None:
    """Save each tile as PNG, or as TIFF if PNG cannot hold its bands or mark its missing data.

    Args:
        scenes: The dataset that was tiled. Tiles of a scene without a file are skipped.
        tiles: The result of `tile_dataset`.
        image_directories: The output directory of each tile.
        on_scene: Called after each scene.
    """
    for directory in set(image_directories):
        directory.mkdir(exist_ok=True)
    windows = tiles.windows
    with ThreadPoolExecutor(os.process_cpu_count()) as encoders:

        def write_region(reader: ImageReader, tile_indices: list[int]) -> None:
            offsets, sizes = windows[tile_indices, :2], windows[tile_indices, 2:]
            (left, top), (right, bottom) = offsets.min(0), (offsets + sizes).max(0)
            region = reader.read_bands((slice(top, bottom), slice(left, right)))

            def write_tile(index: int) -> None:
                x, y, size = (windows[index] - (left, top, 0)).tolist()
                bands = _pad_bands(region.crop((slice(y, y + size), slice(x, x + size))), size)
                _write_bands(image_directories[index] / tiles.dataset.names[index], bands)

            list(encoders.map(write_tile, tile_indices))

        def write_scene(index: int) -> None:
            if path := scenes.paths[index]:
                reader = ImageReader(path)
                tile_indices = range(*np.searchsorted(tiles.scene_index, [index, index + 1]))
                for group in _group_tiles(reader, tile_indices, windows):
                    write_region(reader, group)

        map_in_threads(write_scene, range(len(scenes.paths)), on_scene)


def _group_tiles(reader: ImageReader, indices: range, windows: np.ndarray) -> Iterator[list[int]]:
    """Yield the tiles to read together: all those of a small scene, else neighbors in one row."""
    pixel_budget = _MAX_REGION_BYTES // reader.pixel_bytes
    if reader.is_in_memory or reader.shape[0] * reader.shape[1] <= pixel_budget:
        yield list(indices)
        return
    for (_, size), row in itertools.groupby(indices, lambda index: windows[index, 1:].tolist()):
        yield from map(list, itertools.batched(row, max(1, pixel_budget // size**2), strict=False))


def _pad_bands(bands: Bands, size: int) -> Bands:
    height, width, band_count = bands.values.shape
    if (height, width) == (size, size):
        return bands
    dtype = bands.values.dtype
    fill = _PADDING if (dtype, band_count) == (np.uint8, 3) else bands.no_data or 0
    # Repeating a row is many times faster than broadcasting one pixel.
    values = np.full((1, size, band_count), fill, dtype).repeat(size, 0)
    values[:height, :width] = bands.values
    padding = (0, size - height), (0, size - width)
    mask = None if bands.mask is None else np.pad(bands.mask, padding)
    return bands._replace(values=values, mask=mask)


def _write_bands(stem: Path, bands: Bands) -> None:
    values = bands.values
    fits_png = values.dtype in (np.uint8, np.uint16) and values.shape[2] in PNG_COLOR_TYPES
    if fits_png and bands.no_data is None and bands.mask is None and not bands.has_alpha:
        Path(f"{stem}.png").write_bytes(encode_png(values))
    else:
        Path(f"{stem}.tif").write_bytes(_encode_tiff(bands))


def _encode_tiff(bands: Bands) -> bytes:
    """Encode in memory, because on a full disk GDAL would only log a warning."""
    import rasterio
    from rasterio.enums import ColorInterp

    height, width, band_count = bands.values.shape
    profile = {"width": width, "height": height, "count": band_count, "dtype": bands.values.dtype}
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.MemoryFile() as memory:
        with ignore_georeferencing_warning():
            file = memory.open(driver="GTiff", nodata=bands.no_data, compress="deflate", **profile)
        with file:
            if bands.has_alpha:
                file.colorinterp = [*file.colorinterp[:-1], ColorInterp.alpha]
            file.write(bands.values.transpose(2, 0, 1))
            if bands.mask is not None:
                file.write_mask(bands.mask)
        return bytes(memory.read())
