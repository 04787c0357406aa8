"""Affine views of a scene: flipped, rotated and scaled about one of its points."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import cv2
import numpy as np

from spwood_data.images.normalization import IMAGENET_MEAN
from spwood_data.images.raster import Raster
from spwood_data.images.resizing import map_channel_groups, resize_image
from spwood_train.config.schema import DataConfig

_ROTATION_PROBABILITY, _FLIP_PROBABILITY = 0.68, 0.07  # for a second view; otherwise it is scaled
_MIN_SHRINK_FACTOR = 0.5  # relative to the lower bound of `data.zoom`
_MAX_ALIASED_SCALE = 0.7  # below it, bilinear sampling skips pixels
_MAX_SUPERSAMPLING = 4
_TEXTURE_STRIDE = 3  # view pixels between samples
_MAX_TEXTURE = 60  # of one sample, so that the edge of missing data counts little


@dataclass(frozen=True)
class AffineTransform:
    """A map from scene pixels to view pixels: a flip, then a rotation, then a scaling."""

    anchor: np.ndarray  # (x, y) in the scene
    position: np.ndarray  # (x, y) of the anchor in the view
    rotation: float = 0.0  # in radians, clockwise on the screen
    flip_sign: int = 1  # -1 flips vertically
    scale: float = 1.0  # view pixels per scene pixel

    @cached_property
    def matrix(self) -> np.ndarray:
        cos, sin = math.cos(self.rotation), math.sin(self.rotation)
        return self.scale * np.array([[cos, -sin * self.flip_sign], [sin, cos * self.flip_sign]])

    @cached_property
    def translation(self) -> np.ndarray:
        """The offset for which a scene point p maps to `matrix @ p + translation`."""
        return self.position - self.matrix @ self.anchor

    def warp_image(
        self, scene: Raster, width: int, height: int, border_mode: int = cv2.BORDER_CONSTANT
    ) -> np.ndarray:
        """Return the (height, width, C) view. The constant border is the ImageNet mean."""
        # OpenCV rejects a source over 32,767 px, so it gets only a window that contains the view.
        center, radius = self.anchor, math.hypot(width, height) / self.scale + 2
        if not isinstance(scene, np.ndarray):  # slicing copies here, so the window is kept small
            center = np.linalg.solve(self.matrix, np.array([width, height]) / 2 - self.translation)
            radius = radius / 2 + 2
        (left, right), (top, bottom) = (
            [int(min(max(coordinate + offset, 0), size - 1)) for offset in (-radius, radius)]
            for coordinate, size in zip(center.tolist(), scene.shape[1::-1], strict=True)
        )
        # In OpenCV, integer coordinates are pixel centers, not pixel corners.
        translation = self.matrix @ (left + 0.5, top + 0.5) + self.translation - 0.5
        warp = partial(
            cv2.warpAffine,
            M=np.column_stack([self.matrix, translation]),
            dsize=(width, height),
            borderMode=border_mode,
            borderValue=IMAGENET_MEAN,
        )
        return map_channel_groups(warp, scene[top : bottom + 1, left : right + 1])

    def warp_antialiased(self, scene: Raster, width: int, height: int) -> np.ndarray:
        """Return `warp_image`, supersampled if the view is much smaller than the scene."""
        if self.scale >= _MAX_ALIASED_SCALE:
            return self.warp_image(scene, width, height)
        factor = min(math.ceil(_MAX_ALIASED_SCALE / self.scale), _MAX_SUPERSAMPLING)
        enlarged = replace(self, position=factor * self.position, scale=factor * self.scale)
        pixels = enlarged.warp_image(scene, factor * width, factor * height)
        return resize_image(pixels, 1 / factor)

    def measure_texture(self, scene: Raster, width: int, height: int) -> float:
        """Return the mean absolute Laplacian of a subsampled view."""
        stride = _TEXTURE_STRIDE
        reduced = replace(self, position=self.position / stride, scale=self.scale / stride)
        pixels = reduced.warp_image(scene, width // stride, height // stride)
        return float(np.abs(cv2.Laplacian(pixels, cv2.CV_16S)).clip(0, _MAX_TEXTURE).mean())


def extract_patch(scene: Raster, center: np.ndarray, pixel_size: float, size: int) -> np.ndarray:
    """Return a (size, size, C) patch around (x, y), with `pixel_size` scene pixels per pixel."""
    factor = max(1, round(pixel_size))  # supersampling preserves thin lines
    transform = AffineTransform(center, np.full(2, size * factor / 2), scale=factor / pixel_size)
    patch = transform.warp_image(scene, size * factor, size * factor, cv2.BORDER_REPLICATE)
    return cv2.resize(patch, (size, size), interpolation=cv2.INTER_AREA)


def sample_transform(
    config: DataConfig, rng: np.random.Generator, object_length: float = 0, is_sparse: bool = False
) -> AffineTransform:
    """Sample a weak augmentation. The caller sets its anchor and position.

    Args:
        config: Supplies `rotate`, `zoom`, and the settings of the zoom.
        rng: The random generator.
        object_length: In pixels. If not 0, the scale range narrows toward `zoomed_length`.
        is_sparse: Whether the scale range extends down toward `shrunk_to`.
    """
    rotation = rng.uniform(-math.pi, math.pi) if config.rotate else math.pi * rng.integers(2)
    low, high = sorted(config.zoom)
    if config.shrunk_to and object_length and is_sparse:
        low = min(low, max(config.shrunk_to / object_length, _MIN_SHRINK_FACTOR * low))
    if config.zoomed_length and object_length:
        min_scale, max_scale = (length / object_length for length in sorted(config.zoomed_length))
        # The range of a longer object shifts down with its upper bound, to an octave or more.
        high, low = min(high, max_scale), min(low * min(1, max_scale), max_scale / 2)
        low = min(max(low, min_scale), high)
    if config.zoom_sampling == "uniform":
        scale = rng.uniform(low, high)
    else:
        scale = math.exp(rng.uniform(math.log(low), math.log(high)))
    return AffineTransform(np.zeros(2), np.zeros(2), rotation, 1 - 2 * int(rng.integers(2)), scale)


def sample_paired_transform(first: AffineTransform, rng: np.random.Generator) -> AffineTransform:
    """Sample the view that eq. 2 compares with `first`. The anchor keeps its position."""
    if (sample := rng.random()) < _ROTATION_PROBABILITY:
        return replace(first, rotation=first.rotation + math.radians(rng.uniform(45, 135)))
    if sample < _ROTATION_PROBABILITY + _FLIP_PROBABILITY:
        return replace(first, rotation=-first.rotation, flip_sign=-first.flip_sign)
    return replace(first, scale=first.scale * rng.uniform(0.5, 0.9))
