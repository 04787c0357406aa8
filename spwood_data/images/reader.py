"""Reading images of any format, whole or by window. Decoders are imported on first use."""

import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formatting import format_count
from spwood_data.images import codecs
from spwood_data.images.image_files import is_gdal_raster, open_gdal_raster
from spwood_data.images.normalization import (
    ValueRange,
    ValueStatistics,
    compute_statistics,
    expand_to_three_bands,
    select_image_range,
    stretch_to_bytes,
)
from spwood_data.limits import MAX_PIXELS, MAX_TIFF_PIXELS

type PixelWindow = tuple[slice, slice]  # rows, then columns
type Block = tuple[int, int, int, int]  # left, top, right and bottom, in pixels
FULL_WINDOW: PixelWindow = slice(None), slice(None)

_MAX_SAMPLES = 1 << 24  # pixels that give an image's statistics
_MAX_READ_BYTES = 32 << 20  # decoded per GDAL read, unless one block of the file is larger
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # EXIF
_ALPHA_SAMPLE_COUNT, _ALPHA_SAMPLE_SIZE = 3, 32  # windows along each axis, and their side
_MIN_BINARY_FRACTION = 0.75  # of an 8-bit alpha band is 0 or 255; a feathered edge is neither


class Bands(NamedTuple):
    """Pixels with all their bands, at the stored bit depth."""

    values: np.ndarray  # (H, W, C): red, green and blue first, and an alpha band last
    no_data: float | None  # the value that marks missing data
    mask: np.ndarray | None = None  # (H, W): False where a mask or an alpha band marks it
    has_alpha: bool = False

    def crop(self, window: PixelWindow) -> Bands:
        """Return a view of `window`."""
        mask = None if self.mask is None else self.mask[window]
        return self._replace(values=self.values[window], mask=mask)


class ImageReader:
    """Reads windows of an image in bounded memory. A format other than GDAL's is decoded once.

    Slicing by rows and columns gives bytes, as for the array that `read_image` returns.

    Args:
        image: The image file, or (H, W, C) values with an optional NumPy mask.
        value_range: How values that are not 8-bit become bytes.
        bands: The band numbers to read, from 1 in the file's order. By default, those that are
            tagged red, green and blue, or else the first three.
        excluded_blocks: Rectangles that are read as missing data.

    Raises:
        SpwoodError: The image cannot be decoded, or lacks one of `bands`.
    """

    shape: tuple[int, int, int]  # height, width and at least 3 channels

    def __init__(
        self,
        image: Path | np.ndarray,
        value_range: ValueRange = None,
        bands: Sequence[int] | None = None,
        excluded_blocks: Sequence[Block] = (),
    ) -> None:
        self.path = path = Path("The array") if isinstance(image, np.ndarray) else image
        self.value_range, self.bands, self.excluded_blocks = value_range, bands, excluded_blocks
        self._is_legacy = value_range == "legacy"
        self._decoded: Bands | None = None
        if isinstance(image, np.ndarray):
            self._store_array(image)
        elif is_gdal_raster(path):
            with open_gdal_raster(path) as dataset:
                self._read_layout(dataset)
            _check_pixel_count(path, self.shape[1], self.shape[0], MAX_TIFF_PIXELS)
        else:
            read_image_size(path)  # enforces the pixel limit before decoding
            self._store_values(*codecs.decode_image(path, read_alpha=not self._is_legacy))

    def __getitem__(self, window: PixelWindow) -> np.ndarray:
        window = clip_window(window, self.shape)
        if self._decoded and self.dtype == np.uint8:
            return self._convert_to_bytes(self._read_block(window))
        pixels = np.empty((*_get_window_shape(window), self.shape[2]), np.uint8)
        for source, target in self._split_window(window):
            pixels[target] = self._convert_to_bytes(self._read_block(source))
        return pixels

    @property
    def may_lack_data(self) -> bool:
        """Whether `find_missing_points` can be true anywhere."""
        is_marked = self._has_mask or self._has_alpha_mask or self._no_data is not None
        return not self._is_legacy and (is_marked or self.dtype.kind in "fc")

    @property
    def is_in_memory(self) -> bool:
        return self._decoded is not None

    @property
    def pixel_bytes(self) -> int:
        """The size of one pixel, over all bands."""
        return self.band_count * self.dtype.itemsize

    @functools.cached_property
    def statistics(self) -> ValueStatistics | None:
        """Statistics of the valid values on a regular pixel grid. None for an 8-bit image."""
        if self.dtype == np.uint8:
            return None
        step = math.ceil(math.sqrt(self.shape[0] * self.shape[1] / _MAX_SAMPLES))
        samples = []
        for (rows, columns), _ in self._split_window(clip_window(FULL_WINDOW, self.shape)):
            grid = slice(-rows.start % step, None, step), slice(-columns.start % step, None, step)
            bands = self._read_block((rows, columns)).crop(grid)
            values = self.select_visible_bands(bands)
            samples.append(values[np.isfinite(values) & ~_find_missing(values, bands)])
        return compute_statistics(samples, detect_fill=not self._is_legacy)

    def load(self) -> None:
        """Decode the whole image now, so that later reads need no file access."""
        _check_pixel_count(self.path, self.shape[1], self.shape[0], MAX_PIXELS)
        self._decoded = self.read_bands()

    def read_bands(self, window: PixelWindow = FULL_WINDOW) -> Bands:
        """All bands of a window, which is clipped to the image."""
        window = clip_window(window, self.shape)
        blocks = self._split_window(window)
        if self._decoded or len(blocks) <= 1:
            return self._read_block(window)
        shape = _get_window_shape(window)
        values = np.empty((*shape, self.band_count), self.dtype)
        has_mask = self._has_mask or self._has_alpha_mask or self.excluded_blocks
        mask = np.empty(shape, bool) if has_mask else None
        for source, target in blocks:
            bands = self._read_block(source)
            values[target] = bands.values
            if mask is not None:
                mask[target] = bands.mask
        return bands._replace(values=values, mask=mask)

    def find_missing_points(self, points: np.ndarray) -> np.ndarray:
        """Return which of (N, 2) points are masked, or are NaN or no-data in every visible band.

        A point outside the image counts as the nearest pixel.
        """
        x, y = np.clip(points, 0, np.array(self.shape[1::-1]) - 1).astype(int).T
        is_missing = np.zeros(len(points), bool)
        for (rows, columns), _ in self._split_window(clip_window(FULL_WINDOW, self.shape)):
            is_inside = (y >= rows.start) & (y < rows.stop)
            is_inside &= (x >= columns.start) & (x < columns.stop)
            if is_inside.any():
                indices: Any = y[None, is_inside] - rows.start, x[None, is_inside] - columns.start
                bands = self._read_block((rows, columns)).crop(indices)
                values = self.select_visible_bands(bands)
                is_missing[is_inside] = (_find_missing(values, bands) | np.isnan(values)).all(2)[0]
        return is_missing

    def select_visible_bands(self, bands: Bands) -> np.ndarray:
        """Return the chosen or the first three bands, without alpha; complex ones as amplitudes."""
        count = min(self.shape[2], bands.values.shape[2] - bands.has_alpha)
        values = bands.values[..., : 1 if count == 2 and self._is_legacy else count]
        if values.dtype.kind != "c":
            return values
        return values.real if self._is_legacy else np.abs(values)

    def _store_array(self, array: np.ndarray) -> None:
        """Keep the pixels of an array. Its fourth of four 8-bit bands may be an alpha band."""
        values = np.ma.getdata(array)
        mask = ~np.ma.getmaskarray(array).all(2) if np.ma.is_masked(array) else None
        if values.shape[2] == 4 and values.dtype == np.uint8:
            self._store_values(values[..., :3], values[..., 3], mask)
        else:
            self._store_values(values, None, mask)

    def _store_values(
        self, values: np.ndarray, alpha: np.ndarray | None, mask: np.ndarray | None = None
    ) -> None:
        """Keep decoded (H, W, C) values. `alpha` is band C + 1, and a mask unless it is chosen."""
        if alpha is not None and values.shape[2] + 1 in (self.bands or ()):
            values = np.dstack([values, alpha])
        elif alpha is not None and alpha.any() and not alpha.all() and _is_transparency(alpha):
            mask = alpha > 0 if mask is None else mask & (alpha > 0)
        if self.bands:
            self._check_bands(values.shape[2])
            values = values[..., np.subtract(self.bands, 1)]
        self._decoded = Bands(values, None, mask)
        self._has_mask, self._has_alpha_mask, self._no_data = mask is not None, False, None
        height, width, self.band_count = values.shape
        self.shape = height, width, max(3, len(self.bands or ()))
        self.dtype, self.block_shape = values.dtype, (1, width)

    def _check_bands(self, band_count: int) -> None:
        if self.bands and max(self.bands) > band_count:
            raise SpwoodError(
                f"{self.path} has {format_count(band_count, 'band')}, so it lacks band "
                f"{max(self.bands)} of the bands {','.join(map(str, self.bands))} that the model "
                "reads. Use an image with that band, or train with other `bands`."
            )

    def _read_layout(self, dataset: Any) -> None:
        if not dataset.count:
            raise codecs.create_decoding_error(self.path)
        self.shape = dataset.height, dataset.width, max(3, len(self.bands or ()))
        # A VRT's sources may be striped, whatever block size it reports.
        is_vrt = dataset.driver == "VRT"
        self.block_shape = (1, dataset.width) if is_vrt else dataset.block_shapes[0]
        colors = [color.name for color in dataset.colorinterp]
        self._palette, self._no_data = None, dataset.nodata
        self._check_bands(3 if colors[0] == "palette" else dataset.count)
        self._indexes, self._has_alpha = list(dataset.indexes), False
        if colors[0] == "palette":
            palette = np.array(list(dataset.colormap(1).values()), np.uint8)
            columns = [band - 1 for band in self.bands or (1, 2, 3)]
            self._palette = palette[:, columns]
        elif self.bands or not self._is_legacy:
            self._indexes, self._has_alpha = _order_bands(colors, self.bands)
        dtypes = ["complex64" if name == "complex_int16" else name for name in dataset.dtypes]
        read_dtype = np.result_type(*(dtypes[index - 1] for index in self._indexes))
        self.dtype = read_dtype if self._palette is None else np.dtype(np.uint8)
        self._has_mixed_dtypes = len(set(dtypes)) > 1
        self.band_count = len(self._indexes if self._palette is None else self._palette[0])
        flags = set() if self._is_legacy else {flag.name for flag in dataset.mask_flag_enums[0]}
        self._has_mask = flags == {"per_dataset"} or (
            self._palette is not None and "nodata" in flags
        )
        self._has_alpha_mask = self._has_alpha and (
            self.dtype != np.uint8 or _is_transparency(_sample_band(dataset, self._indexes[-1]))
        )

    def _split_window(self, window: PixelWindow) -> list[tuple[PixelWindow, PixelWindow]]:
        """Split at the file's block edges. Return each block in image and in window coordinates."""
        block_height, block_width = self.block_shape
        block_budget = max(1, _MAX_READ_BYTES // (block_height * block_width * self.pixel_bytes))
        spanned = (window[1].stop - 1) // block_width - window[1].start // block_width + 1
        column_count = min(max(1, spanned), block_budget)
        steps = block_height * (block_budget // column_count), block_width * column_count
        axes = []
        for span, block, step in zip(window, self.block_shape, steps, strict=True):
            inner = range(span.start // block * block + step, span.stop, step)
            edges = itertools.pairwise([span.start, *inner, span.stop])
            axes.append([(slice(a, b), slice(a - span.start, b - span.start)) for a, b in edges])
        return [((y[0], x[0]), (y[1], x[1])) for y, x in itertools.product(*axes)]

    def _read_block(self, window: PixelWindow) -> Bands:
        bands = self._decoded.crop(window) if self._decoded else self._decode_block(window)
        if not self.excluded_blocks:
            return bands
        mask = np.ones(bands.values.shape[:2], bool) if bands.mask is None else bands.mask.copy()
        offsets = np.subtract(self.excluded_blocks, [window[1].start, window[0].start] * 2)
        for left, top, right, bottom in offsets.clip(0).tolist():
            mask[top:bottom, left:right] = False
        return bands._replace(mask=mask)

    def _decode_block(self, window: PixelWindow) -> Bands:
        bounds = tuple((span.start, span.stop) for span in window)
        # Opened for each read, since GDAL would otherwise cache a twentieth of the machine's RAM.
        with open_gdal_raster(self.path) as dataset:
            mask = dataset.read_masks(1, window=bounds) > 0 if self._has_mask else None
            if self._palette is not None:
                return Bands(self._palette[dataset.read(1, window=bounds)], None, mask)
            if self._has_mixed_dtypes:
                planes = np.stack([dataset.read(index, window=bounds) for index in self._indexes])
            else:
                planes = dataset.read(self._indexes, window=bounds)
        if self._has_alpha_mask:
            mask = planes[-1] != 0 if mask is None else mask & (planes[-1] != 0)
        return Bands(planes.transpose(1, 2, 0), self._no_data, mask, self._has_alpha)

    def _convert_to_bytes(self, bands: Bands) -> np.ndarray:
        values = self.select_visible_bands(bands)
        if self.statistics:
            is_missing = _find_missing(values, bands)
            low, high = select_image_range(self.statistics, self.value_range)
            values = stretch_to_bytes(values, low, high)
            values[is_missing] = 0
        elif bands.mask is not None:  # an 8-bit no-data value stays: it is also black or white
            values = values * bands.mask[..., None]
        return expand_to_three_bands(values)


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the width and height of `read_image`'s result, from the file's header alone."""
    if is_gdal_raster(path):
        with open_gdal_raster(path) as dataset:
            width, height = dataset.width, dataset.height
    else:
        (width, height), orientation = codecs.read_header(path)
        if orientation in _TRANSPOSING_ORIENTATIONS:
            width, height = height, width
    _check_pixel_count(path, width, height, MAX_TIFF_PIXELS if is_gdal_raster(path) else MAX_PIXELS)
    return width, height


def read_exif_orientation(path: Path) -> int:
    """Return the EXIF orientation, 1 to 8, that `read_image` applies, from the header alone."""
    return 1 if is_gdal_raster(path) else codecs.read_header(path)[1]


def is_8_bit(path: Path, bands: Sequence[int] | None = None) -> bool:
    """Return whether the image's values are used unchanged, from its header if possible."""
    if not is_gdal_raster(path) and (bit_depth := codecs.read_bit_depth(path)) is not None:
        return bit_depth <= 8
    return ImageReader(path, bands=bands).dtype == np.uint8


def read_image(path: Path, value_range: ValueRange = None) -> np.ndarray:
    """Decode a whole image as (H, W, 3) RGB bytes. Bands after the third are left out.

    Args:
        path: The image file.
        value_range: The values that become 0 and 255 unless the image is 8-bit; by default its
            own 0.1th and 99.9th percentiles. Missing data becomes 0.
    """
    reader = ImageReader(path, value_range)
    reader.load()
    return reader[FULL_WINDOW]


def clip_window(window: PixelWindow, shape: tuple[int, ...]) -> PixelWindow:
    """Return the pixels that NumPy would select, as slices with explicit bounds inside `shape`."""
    top, bottom, _ = window[0].indices(shape[0])
    left, right, _ = window[1].indices(shape[1])
    return slice(top, max(top, bottom)), slice(left, max(left, right))


def _get_window_shape(window: PixelWindow) -> tuple[int, int]:
    return window[0].stop - window[0].start, window[1].stop - window[1].start


def _check_pixel_count(path: Path, width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise SpwoodError(
            f"{path} has {width:,} x {height:,} pixels, over the limit of {limit:,}. "
            "Split it into smaller images."
        )


def _order_bands(colors: list[str], bands: Sequence[int] | None) -> tuple[list[int], bool]:
    """Return the band numbers to read, and whether the last is an alpha band that was not chosen.

    Without `bands`, they are all the file's bands, with red, green and blue first.
    """
    rgb = ["red", "green", "blue"]
    first = [colors.index(color) + 1 for color in rgb] if set(rgb) <= set(colors) else []
    last = [colors.index("alpha") + 1] if "alpha" in colors and len(colors) > 1 else []
    if bands:
        last = [band for band in last if band not in bands]
        return [*bands, *last], bool(last)
    others = [band for band in range(1, len(colors) + 1) if band not in first + last]
    return first + others + last, bool(last)


def _sample_band(dataset: Any, band: int) -> np.ndarray:
    """Return the values in a few small windows that are spread over a rasterio dataset."""
    fractions = (np.arange(_ALPHA_SAMPLE_COUNT) + 0.5) / _ALPHA_SAMPLE_COUNT
    rows, columns = (
        [(start, min(side, start + _ALPHA_SAMPLE_SIZE)) for start in (fractions * side).astype(int)]
        for side in dataset.shape
    )
    windows = itertools.product(rows, columns)
    return np.concatenate([dataset.read(band, window=window).ravel() for window in windows])


def _is_transparency(alpha: np.ndarray) -> bool:
    """Return whether a band tagged as alpha is a mask. GDAL tags any fourth 8-bit band as alpha."""
    binary_count = int(np.count_nonzero((alpha == 0) | (alpha == 255)))
    return alpha.dtype != np.uint8 or binary_count >= _MIN_BINARY_FRACTION * alpha.size


def _find_missing(values: np.ndarray, bands: Bands) -> np.ndarray:
    """Return where the visible `values` of `bands` equal the no-data value, or are masked."""
    is_missing = np.zeros(values.shape, bool)
    if bands.no_data is not None:
        with np.errstate(over="ignore"):
            is_missing |= bands.values[..., : values.shape[2]] == bands.no_data
    if bands.mask is not None:
        is_missing |= ~bands.mask[..., None]
    return is_missing
