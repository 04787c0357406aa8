"""Scenes of any size, which are sliced and resized window by window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from spwood_data.images.normalization import ValueRange
from spwood_data.images.reader import FULL_WINDOW, ImageReader, PixelWindow, clip_window
from spwood_data.images.resizing import map_channel_groups, resize_image

_MAX_LOADED_PIXELS = 1 << 25  # up to here, decoding once is faster than reading each window
_STRIP_PIXELS = 1 << 24  # read at a time
_MAX_LOADED_BYTES = 256 << 20  # over all bands
_RESAMPLED_SPAN = 32  # rows per matrix product; a longer span has mostly zero weights


class Raster(Protocol):
    """(H, W, C) bytes, usually RGB, that can be sliced by rows and columns, like an array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, window: PixelWindow, /) -> np.ndarray: ...


@dataclass(frozen=True)
class ResampledRaster:
    """A view of `source` in which x and y are multiplied by `factors`. A slice is a copy.

    A pixel's value does not depend on the window that it is read in.
    """

    source: Raster
    factors: tuple[float, float]

    @property
    def shape(self) -> tuple[int, ...]:
        return compute_resized_shape(self.source.shape, self.factors)

    def __getitem__(self, window: PixelWindow) -> np.ndarray:
        rows, columns = spans = clip_window(window, self.shape)
        pixels = np.empty([span.stop - span.start for span in spans] + [self.shape[2]], np.uint8)
        (x_factor, y_factor), (height, width) = self.factors, self.source.shape[:2]
        source_columns = _find_source_span(columns, width, x_factor)
        source_width = max(1, source_columns.stop - source_columns.start)
        step = max(1, int(_STRIP_PIXELS / source_width * min(y_factor, 0.25)))
        for strip in _split_span(rows, step) if pixels.size else ():
            source = self.source[_find_source_span(strip, height, y_factor), source_columns]
            transposed = _resample_rows(source, strip, height, y_factor).swapaxes(0, 1)
            resampled = _resample_rows(transposed, columns, width, x_factor).swapaxes(0, 1)
            pixels[strip.start - rows.start : strip.stop - rows.start] = resampled + 0.5
        return pixels


def resample_raster(scene: Raster, factors: tuple[float, float]) -> Raster:
    """Return `scene` with x and y multiplied by `factors`, computed as it is read."""
    return scene if factors == (1, 1) else ResampledRaster(scene, factors)


def open_raster(
    path: Path, value_range: ValueRange = None, bands: Sequence[int] | None = None
) -> Raster:
    """Open RGB pixels for display. Only a large TIFF, JPEG 2000 or VRT stays on disk.

    Args:
        path: The image file.
        value_range: How values that are not 8-bit become bytes.
        bands: The first three of these band numbers become red, green and blue.
    """
    return load_if_small(ImageReader(path, value_range, bands and bands[:3]))


def load_if_small(reader: ImageReader) -> Raster:
    """Return the image as an array if it is small or already decoded, or else `reader`."""
    pixel_count = reader.shape[0] * reader.shape[1]
    is_small = pixel_count <= min(_MAX_LOADED_PIXELS, _MAX_LOADED_BYTES // reader.pixel_bytes)
    if not (is_small or reader.is_in_memory):
        return reader
    reader.load()
    return reader[FULL_WINDOW]


def read_overview(scene: Raster, scale: float, window: PixelWindow = FULL_WINDOW) -> np.ndarray:
    """Resize `window` of the scene by `scale`, reading a large scene strip by strip."""
    import cv2

    rows, columns = clip_window(window, scene.shape)
    height, width = rows.stop - rows.start, columns.stop - columns.start
    if isinstance(scene, np.ndarray) or scale >= 1:
        return resize_image(scene[rows, columns], scale)
    overview = np.empty(compute_resized_shape((height, width, scene.shape[2]), scale), np.uint8)
    step = max(1, int(_STRIP_PIXELS / width * scale))
    for top in range(0, len(overview), step):
        strip = overview[top : top + step]
        start, stop = (rows.start + min(height, round(y / scale)) for y in (top, top + len(strip)))
        source = scene[min(start, stop - 1) : stop, columns]
        resize = partial(cv2.resize, dsize=strip.shape[1::-1], interpolation=cv2.INTER_AREA)
        strip[:] = map_channel_groups(resize, source)
    return overview


def compute_resized_shape(
    shape: tuple[int, ...], scale: float | tuple[float, float]
) -> tuple[int, ...]:
    """Return the shape of an image after resizing by one factor, or by one for x and one for y."""
    x_factor, y_factor = scale if isinstance(scale, tuple) else (scale, scale)
    return max(1, round(shape[0] * y_factor)), max(1, round(shape[1] * x_factor)), *shape[2:]


def read_resized_window(scene: Raster, scale: float, window: PixelWindow) -> np.ndarray:
    """Return `resize_image(scene, scale)[window]` to within one gray level, reading only its area.

    `cv2.resize` cannot start at a fractional offset, so separately resized blocks would misalign.
    The cost is cubic in the window's side, which should be a few hundred pixels.
    """
    if scale == 1:
        return scene[window]
    rows, columns = clip_window(window, compute_resized_shape(scene.shape, scale))
    source_rows, row_weights = _compute_resize_weights(rows, scene.shape[0], scale)
    source_columns, column_weights = _compute_resize_weights(columns, scene.shape[1], scale)
    planes = np.ascontiguousarray(scene[source_rows, source_columns].transpose(2, 0, 1), np.float32)
    resized = row_weights @ planes @ column_weights.T + 0.5
    return resized.astype(np.uint8).transpose(1, 2, 0).copy()


def _resample_rows(values: np.ndarray, span: slice, size: int, scale: float) -> np.ndarray:
    """Return the resized rows in `span` as floats. `values` holds its `_find_source_span`."""
    offset, blocks = _find_source_span(span, size, scale).start, []
    for block in _split_span(span, _RESAMPLED_SPAN):
        source, weights = _compute_resize_weights(block, size, scale)
        rows = values[source.start - offset : source.stop - offset]
        blocks.append(np.tensordot(weights, rows.astype(np.float32, order="C"), 1))
    return np.concatenate(blocks)


def _split_span(span: slice, step: int) -> list[slice]:
    return [slice(i, min(i + step, span.stop)) for i in range(span.start, span.stop, step)]


def _find_source_span(span: slice, size: int, scale: float) -> slice:
    """Return the source pixels, of `size` in all, that the resized pixels in `span` depend on."""
    start = max(0, math.floor(span.start / scale) - 1)
    return slice(start, min(size, math.ceil(span.stop / scale) + 1))


def _compute_resize_weights(span: slice, size: int, scale: float) -> tuple[slice, np.ndarray]:
    """Return the source pixels that `span` needs along one axis, and (output, source) weights."""
    source_span = _find_source_span(span, size, scale)
    output, source = np.r_[span][:, None], np.r_[source_span]
    if scale < 1:  # the covered area
        weights = np.minimum((output + 1) / scale, source + 1) - np.maximum(output / scale, source)
    else:  # linear interpolation between pixel centers
        weights = 1 - np.abs((output + 0.5) / scale - 0.5 - source)
    weights = weights.clip(0)
    return source_span, (weights / weights.sum(1, keepdims=True)).astype(np.float32)
