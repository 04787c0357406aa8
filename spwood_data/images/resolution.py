"""Bringing georeferenced images to one ground resolution, with square pixels."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from spwood_data.errors import SpwoodError
from spwood_data.formatting import format_count
from spwood_data.images.georeferencing import Georeference

# The ground resolution to which georeferenced images are resampled. Others never are.
#   A number: metres per pixel.
#   None: each image keeps its pixel area, and its pixels become square on the ground.
#   "native": no image is resampled, as in runs that were stored without a resolution.
type Resolution = float | Literal["native"] | None
type Factors = tuple[float, float]  # resampled pixels per source pixel, along x and y

NO_RESAMPLING: Factors = (1.0, 1.0)

# Within this of n or 1 / n, a factor is rounded to it: the scale of a projection varies by place.
_FACTOR_TOLERANCE = 0.01
_MAX_FACTOR = 10


def compute_resampling_factors(
    path: Path, georeference: Georeference | None, resolution: Resolution
) -> Factors:
    """Return the factors that bring the image at `path` to `resolution`.

    Raises:
        SpwoodError: The image is too coarse to show the objects.
    """
    if resolution == "native" or not (georeference and georeference.resolution):
        return NO_RESAMPLING
    return compute_factors(path, georeference.resolution, resolution)


def compute_factors(name: object, source: tuple[float, float], target: float | None) -> Factors:
    """Return the factors from `source` to `target` metres per pixel, for the image `name`."""
    target = target or math.sqrt(math.prod(source))
    if min(source) > _MAX_FACTOR * target:
        raise SpwoodError(
            f"{name} has {_format_resolution(source)} per pixel, over {_MAX_FACTOR} times the "
            f"{target:g} m of the run. Use a finer image, correct its georeferencing, or train "
            "with data.resolution=native."
        )
    return _round_factor(source[0] / target), _round_factor(source[1] / target)


def log_resampling(factors: Mapping[Path, Factors], resolution: Resolution) -> None:
    """Say in one line which images were resampled, if any."""
    paths = [path for path, values in factors.items() if values != NO_RESAMPLING]
    if not paths:
        return
    subject = f"{len(paths):,} of {format_count(len(factors), 'image')}, such as "
    subject = f"{subject}{paths[0].name}," if len(factors) > 1 else paths[0].name
    if isinstance(resolution, float | int):
        x, y = factors[paths[0]]
        source = _format_resolution((x * resolution, y * resolution))
        change = f"from {source} to the run's {resolution:g} m per pixel"
    else:
        change = "to pixels that are square on the ground"
    logging.getLogger("spwood").warning(f"Resampling {subject} {change}.")


def _round_factor(factor: float) -> float:
    rounded = float(round(factor)) if factor >= 1 else 1 / round(1 / factor)
    return rounded if math.isclose(factor, rounded, rel_tol=_FACTOR_TOLERANCE) else factor


def _format_resolution(resolution: tuple[float, float]) -> str:
    return " x ".join(dict.fromkeys(f"{metres:.3g}" for metres in resolution)) + " m"
