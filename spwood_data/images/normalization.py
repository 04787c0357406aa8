"""Mapping band values of any bit depth to the RGB bytes used by the model and for display."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from spwood_data.formatting import format_count

# How images that are not 8-bit become bytes; 8-bit values never change.
#   (low, high): these two values become 0 and 255 in every image.
#   "image" or None: each image is stretched between its own percentiles.
#   "legacy": as "image", but color tags, masks and untagged fill values are ignored, and only the
#       first of two bands is used. The weights of runs stored by 0.3.0 depend on that input.
type ValueRange = tuple[float, float] | Literal["image", "legacy"] | None

IMAGENET_MEAN = (123.675, 116.28, 103.53)  # RGB, from 0 to 255
IMAGENET_STD = (58.395, 57.12, 57.375)

_PERCENTILES = (0.1, 50, 99.9)
_FILL_VALUES = (-999, -9999, -32767, -32768, -99999, -999999, -(2**31), 65535, 2**32 - 1)
_MIN_FLOAT_FILL = 1e30  # float32's extremes and netCDF's 9.97e36 have a larger magnitude
_OUTLIER_FRACTION = 0.05  # of the images, at each end, may reach beyond the shared range
_MIN_GRAY_LEVELS = 32  # an image that spans fewer has low contrast
_MAX_LOW_CONTRAST_FRACTION = 0.1  # of the labeled images
_MIN_RELATIVE_MAGNITUDE = 1e-3
_MAX_REFLECTANCE = 2
_MAX_DISTANCE = 2  # from the range, in widths of the range


class ValueStatistics(NamedTuple):
    """The valid values of an image's visible bands. `low` and `high` exclude 0.1% each."""

    minimum: float
    low: float
    median: float
    high: float
    maximum: float

    def has_other_scale(self, low: float, high: float) -> bool:
        """Return whether the range would leave the image black or white, as with another unit."""
        width, magnitude = high - low, max(abs(self.minimum), abs(self.maximum))
        # Open water is dark too, but reaches the range and is not a fraction among integers.
        is_tiny = magnitude < _MIN_RELATIVE_MAGNITUDE * width and (
            self.maximum < low or magnitude <= _MAX_REFLECTANCE
        )
        # Zero padding can pull the median down, so only the maximum tells that values are lower.
        distance = max(low - self.maximum, self.median - high)
        return self.minimum < self.maximum and (is_tiny or distance > _MAX_DISTANCE * width)

    def has_low_contrast(self, low: float, high: float) -> bool:
        """Return whether the range maps the image to few gray levels."""
        width = min(self.maximum, high) - max(self.minimum, low)
        return self.minimum < self.maximum and 255 * width < _MIN_GRAY_LEVELS * (high - low)


def compute_statistics(samples: Sequence[np.ndarray], *, detect_fill: bool) -> ValueStatistics:
    """Summarize 1-D arrays of finite values.

    Args:
        samples: Values that no tag or mask marks as missing.
        detect_fill: Also leave out the usual fill values, such as -9999, if others vary.
    """
    if detect_fill:
        filtered = [values[~_is_fill_value(values)] for values in samples]
        if sum(map(len, filtered)) < sum(map(len, samples)):
            statistics = compute_statistics(filtered, detect_fill=False)
            if statistics.minimum < statistics.maximum:
                return statistics
        del filtered
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.concatenate(samples, dtype=np.float32)
        if not values.size:
            return ValueStatistics(0, 0, 0, 0, 0)
        minimum, maximum = float(values.min()), float(values.max())
        low, median, high = np.percentile(values, _PERCENTILES, overwrite_input=True).tolist()
    return ValueStatistics(minimum, low, median, high, maximum)


def select_image_range(statistics: ValueStatistics, value_range: ValueRange) -> tuple[float, float]:
    """Return the values that become 0 and 255: `value_range` if it suits, else percentiles."""
    if isinstance(value_range, tuple) and not statistics.has_other_scale(*value_range):
        return value_range
    return statistics.low, statistics.high


def choose_shared_range(
    statistics: Sequence[ValueStatistics], is_labeled: Sequence[bool]
) -> tuple[float, float] | None:
    """Return one range that covers the images' ranges, or None if no single range suits them all.

    Args:
        statistics: One entry per image that is not 8-bit.
        is_labeled: Whether each has an object. Only then is low contrast evidence of a different
            gain, since an image without one may show open water.
    """
    varying = [image for image in statistics if image.minimum < image.maximum]
    if not varying:
        return None
    low = float(np.quantile([s.low for s in varying], _OUTLIER_FRACTION, method="lower"))
    high = float(np.quantile([s.high for s in varying], 1 - _OUTLIER_FRACTION, method="higher"))
    if low == high:  # all objects together cover under 0.1% of a constant background
        low, high = min(s.minimum for s in varying), max(s.maximum for s in varying)
    labeled = list(itertools.compress(statistics, is_labeled))
    low_contrast_count = sum(image.has_low_contrast(low, high) for image in labeled)
    if low_contrast_count > _MAX_LOW_CONTRAST_FRACTION * len(labeled):
        return None
    return None if any(image.has_other_scale(low, high) for image in varying) else (low, high)


def log_range_mismatches(
    statistics: Mapping[Any, ValueStatistics | None], value_range: ValueRange
) -> None:
    """Warn about images, by name, that do not suit `value_range`. None marks an 8-bit image."""
    high_depth = {path: image for path, image in statistics.items() if image}

    def log_images(paths: Sequence[Path], message: str) -> None:
        if paths:
            subject = f"{len(paths):,} of {format_count(len(statistics), 'image')}, such as "
            subject = subject if len(statistics) > 1 else ""
            logging.getLogger("spwood").warning(f"{subject}{paths[0]}: {message}")

    if value_range is None:
        log_images(
            list(high_depth),
            "the bit depth is not 8, as it was in training, so each is stretched between its own "
            "percentiles, which amplifies noise in a featureless image. Convert them to 8 bits as "
            "the training images were, or train on images of this depth.",
        )
    if not isinstance(value_range, tuple):
        return
    setting = "data.value_range [{:g}, {:g}]".format(*value_range)
    if not high_depth:
        log_images([*statistics], f"8-bit values are used unchanged, and {setting} does not apply.")
    other_scale = [p for p, image in high_depth.items() if image.has_other_scale(*value_range)]
    log_images(
        other_scale,
        f"the values lie far outside {setting}, so each is stretched between its own percentiles. "
        "Rescale them to the unit of the training images.",
    )
    low_contrast = [
        path
        for path, image in high_depth.items()
        if image.has_low_contrast(*value_range) and not image.has_other_scale(*value_range)
    ]
    if 2 * len(low_contrast) > len(high_depth):
        log_images(
            low_contrast,
            f"{setting} leaves fewer than {_MIN_GRAY_LEVELS} gray levels. Unless they are "
            "featureless, rescale them to the gain of the training images, or train with "
            "data.value_range=image.",
        )


def stretch_to_bytes(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `low` to 0 and `high` to 255, linearly and with clipping. NaN becomes 0."""
    with np.errstate(over="ignore", invalid="ignore"):
        stretched = values.astype(np.float32)
        stretched -= low
        stretched *= 255 / (high - low or 1)
    np.fmax(stretched, 0, out=stretched)  # unlike `clip`, it also replaces NaN
    return np.minimum(stretched, 255, out=stretched).round(out=stretched).astype(np.uint8)


def expand_to_three_bands(values: np.ndarray) -> np.ndarray:
    """Expand (H, W, C) values to contiguous (H, W, 3 or more). Gray repeats; two add their mean."""
    if values.shape[2] == 2:
        mean = (values[..., :1] / 2 + values[..., 1:] / 2).astype(values.dtype)
        values = np.concatenate([values, mean], 2)
    if values.shape[2] >= 3 and values.strides[2] == values.itemsize:
        return np.ascontiguousarray(values)
    # Copying plane by plane is several times faster than a transposing copy.
    pixels = np.empty((*values.shape[:2], max(3, values.shape[2])), values.dtype)
    for channel in range(pixels.shape[2]):
        pixels[..., channel] = values[..., channel % values.shape[2]]
    return pixels


def _is_fill_value(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "u" and values.itemsize == 2:
        return values == np.iinfo(np.uint16).max
    return np.isin(values, _FILL_VALUES) | (np.abs(values) > np.float64(_MIN_FLOAT_FILL))
