"""The network's per-location outputs, and the encoding of angles and boxes in them."""

import functools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spwood_data.geometry.boxes import rotate_into_frame

# The gradient of an angle is 1 / length of its axis vector, which starts near zero.
_MIN_SQUARED_AXIS_LENGTH = 0.1


@dataclass(frozen=True)
class LocationGrid:
    """The L locations of all pyramid levels, flattened: finest level first, each row-major."""

    strides: tuple[int, ...]  # pixels per cell on each level
    shapes: tuple[tuple[int, int], ...]  # rows and columns of each level
    levels: Tensor  # (levels, 5) stride, first location's x (= y), rows, columns, start index
    xy: Tensor  # (L, 2) input pixels
    stride: Tensor  # (L,) of each location's level

    @property
    def level_sizes(self) -> list[int]:
        """The number of locations on each level."""
        return [rows * columns for rows, columns in self.shapes]


@dataclass(frozen=True)
class DensePredictions:
    """The predictions at every location of B images, always in float32."""

    grid: LocationGrid
    logits: Tensor  # (B, L, classes)
    quality: Tensor  # (B, L) logits of centerness or, for refined boxes, of their IoU
    boxes: Tensor  # (B, L, 5) input pixels and radians
    axes: Tensor  # (B, L, 2) parallel to (cos 2a, sin 2a) for the box's angle a
    initial_boxes: Tensor | None = None  # (B, L, 5) before refinement; None without a refiner

    @property
    def scores(self) -> Tensor:
        """(B, L, classes) detection scores: class probability times quality."""
        return self.logits.sigmoid() * self.quality[..., None].sigmoid()

    def __getitem__(self, index: slice | tuple[Tensor, Tensor]) -> DensePredictions:
        """Select images, or (image, location) pairs, which `grid` then no longer describes."""
        return replace(
            self,
            logits=self.logits[index],
            quality=self.quality[index],
            boxes=self.boxes[index],
            axes=self.axes[index],
            initial_boxes=None if self.initial_boxes is None else self.initial_boxes[index],
        )


def build_location_grid(
    strides: tuple[int, ...],
    shapes: tuple[tuple[int, int], ...],
    device: torch.device,
    origins: tuple[float, ...] | None = None,
) -> LocationGrid:
    """Build the locations of a pyramid. The result is cached, so it must not be modified.

    Args:
        strides: Pixels per cell on each level.
        shapes: Rows and columns of each level.
        device: The device of the grid's tensors.
        origins: The x (= y) of each level's first location in pixels, such as the center of its
            receptive field. By default it is the cell's center, as in FCOS.
    """
    origins = origins or tuple(stride / 2 for stride in strides)
    # An export's shapes are symbolic, and cannot be keys of the cache.
    build = _build_grid.__wrapped__ if torch.compiler.is_exporting() else _build_grid
    return build(strides, shapes, device, origins)


@functools.lru_cache(maxsize=32)
def _build_grid(
    strides: tuple[int, ...],
    shapes: tuple[tuple[int, int], ...],
    device: torch.device,
    origins: tuple[float, ...],
) -> LocationGrid:
    locations, levels, start = [], [], 0
    for stride, origin, (height, width) in zip(strides, origins, shapes, strict=True):
        levels.append([stride, origin, height, width, start])
        axes = (torch.arange(count) * float(stride) + origin for count in (height, width))
        y, x = torch.meshgrid(*axes, indexing="ij")
        locations.append(torch.stack([x, y, torch.full_like(x, stride)], -1).flatten(0, 1))
        start = start + height * width
    table = torch.cat(locations).to(device)
    return LocationGrid(strides, shapes, torch.tensor(levels).to(device), table[:, :2], table[:, 2])


def decode_phases(phases: Tensor) -> Tensor:
    """Convert (..., 3) phases cos(2a + 2 pi k / 3) to (..., 2) axis vectors (cos 2a, sin 2a)."""
    first, second, third = phases.unbind(-1)
    return torch.stack([(2 * first - second - third) / 3, (third - second) / math.sqrt(3)], -1)


def decode_axis_angles(axes: Tensor) -> Tensor:
    """Convert (..., 2) axis vectors to angles in [-pi / 2, pi / 2], with a bounded gradient."""
    x, y = axes.unbind(-1)
    x0, y0 = x.detach(), y.detach()
    # The value is zero. The gradient equals atan2's wherever the vector is long enough.
    surrogate = (x0 * y - y0 * x) / (x0 * x0 + y0 * y0).clamp(min=_MIN_SQUARED_AXIS_LENGTH)
    return (torch.atan2(y0, x0) + surrogate) / 2


def decode_side_distances(xy: Tensor, distances: Tensor, angles: Tensor) -> Tensor:
    """Build (..., 5) boxes from the distances between locations and the boxes' sides.

    Args:
        xy: (..., 2) locations in pixels.
        distances: (..., 4) pixels to the left, top, right and bottom side, in the box's frame.
        angles: (...) box angles in radians. The centers pass no gradient to them.
    """
    left_top, right_bottom = distances[..., :2], distances[..., 2:]
    along, across = ((right_bottom - left_top) / 2).unbind(-1)
    offsets = torch.stack(rotate_into_frame(along, across, -angles.detach(), torch), -1)
    return torch.cat([xy + offsets, left_top + right_bottom, angles[..., None]], -1)


def encode_side_distances(xy: Tensor, boxes: Tensor) -> Tensor:
    """Invert `decode_side_distances`. A location outside its box has a negative distance."""
    x, y = (xy - boxes[..., :2]).unbind(-1)
    offsets = torch.stack(rotate_into_frame(x, y, boxes[..., 4], torch), -1)
    return torch.cat([boxes[..., 2:4] / 2 + offsets, boxes[..., 2:4] / 2 - offsets], -1)


def replace_angles(boxes: Tensor, angles: Tensor) -> Tensor:
    """Return (..., 5) boxes with (...) `angles` instead of their angles."""
    return torch.cat([boxes[..., :4], angles[..., None]], -1)
