"""Box refinement from features sampled in each predicted box's frame.

A convolution's window is axis-aligned and of fixed size, so it covers the ends of a long, rotated
object poorly. In the box's frame, the ends and sides are always at the same sampling points.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from spwood_data.geometry.boxes import rotate_into_frame
from spwood_train.modeling.base_backbone import Backbone
from spwood_train.modeling.box_coder import DensePredictions
from spwood_train.modeling.level_fusion import fuse_level_into_stage

_BACKGROUND_LOGIT = -3.0
_FADE_LOGITS = 0.25  # above that of `min_probability`, over which the deltas fade in
_SAMPLE_COUNTS = (9, 3)  # along w and along h
_SAMPLE_EXTENT = 0.68  # from the center, as a fraction of the side: slightly outside the box
_REFERENCE_SIZE = 24  # pixels
_DELTA_SCALES = (0.25, 0.5, 0.5, 0.5, 0.1)  # shift / w, shift / h, log w, log h, radians
_MAX_DELTA = 4  # before scaling


class PointwiseConv(nn.Conv2d):
    """A 1 x 1 convolution of (B, C, L) as a matrix product, which need not reorder its input."""

    bias: Tensor

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        weight = self.weight.flatten(1).expand(features.shape[0], -1, -1)
        return torch.baddbmm(self.bias[:, None], weight, features)


class BoxRefiner(nn.Module):
    """Corrects the boxes, quality and class logits of the highest-scoring locations.

    Args:
        backbone: Gives the channel count, stride and origin of the first stage, which is sampled.
        channels: Channel count of the pyramid.
        class_count: Number of classes.
    """

    sample_offsets: Tensor
    delta_scales: Tensor

    def __init__(self, backbone: Backbone, channels: int, class_count: int) -> None:
        super().__init__()
        self.stride, factor = backbone.strides[0], backbone.strides[1] // backbone.strides[0]
        self.origin = backbone.origins[0]
        width, hidden_width = channels // 4, channels * 3 // 2
        steps = (torch.linspace(-_SAMPLE_EXTENT, _SAMPLE_EXTENT, count) for count in _SAMPLE_COUNTS)
        self.register_buffer("sample_offsets", torch.cartesian_prod(*steps), persistent=False)
        self.register_buffer("delta_scales", torch.tensor(_DELTA_SCALES), persistent=False)
        self.early = nn.Conv2d(backbone.channels[0], width, 1)
        self.finer = nn.Sequential(
            nn.Conv2d(channels, factor**2 * width, 1), nn.PixelShuffle(factor)
        )
        self.norm = nn.BatchNorm2d(width)
        self.from_features = PointwiseConv(len(self.sample_offsets) * width, hidden_width)
        self.from_size = PointwiseConv(2, hidden_width)
        self.hidden = PointwiseConv(hidden_width, hidden_width)
        self.output = PointwiseConv(hidden_width, 5 + 1 + class_count)  # box, quality, classes
        for parameter in (*self.from_size.parameters(), *self.output.parameters()):
            nn.init.zeros_(parameter)

    def forward(
        self,
        stage: Tensor,
        level: Tensor,
        initial: DensePredictions,
        divisor: int,
        min_probability: float | None = None,
    ) -> DensePredictions:
        """Refine the head's predictions. The refined boxes pass no gradient to the initial ones.

        Args:
            stage: (B, C, H / stride, W / stride) output of the backbone's first stage.
            level: The finest pyramid level, at the stride of the second stage.
            initial: The head's predictions.
            divisor: At most one in this many locations is refined.
            min_probability: If given, a location with no higher class probability is not refined.
        """
        features = fuse_level_into_stage(stage, level, self.early, self.finer, self.norm)
        boxes, logits = initial.boxes.detach(), initial.logits.detach().amax(-1)
        indices, weights = _select_locations(logits, logits.shape[1] // divisor, min_probability)
        top_boxes = boxes.gather(1, indices[..., None].expand(-1, -1, 5))
        deltas = self._predict_deltas(features.float().contiguous(), top_boxes) * weights[..., None]

        box_deltas = deltas[..., :5].clamp(-_MAX_DELTA, _MAX_DELTA) * self.delta_scales
        along, across, *log_factors, rotation = box_deltas.unbind(-1)
        x, y = _transform_offsets_to_pixels(along, across, top_boxes)
        w, h = (top_boxes[..., 2 + axis] * log_factors[axis].exp() for axis in (0, 1))
        refined = torch.stack([x, y, w, h, top_boxes[..., 4] + rotation], -1)
        rows, class_deltas = indices[..., None], deltas[..., 6:]
        return replace(
            initial,
            logits=initial.logits.scatter_add(1, rows.expand_as(class_deltas), class_deltas),
            quality=initial.quality.scatter_add(1, indices, deltas[..., 5]),
            boxes=boxes.scatter(1, rows.expand_as(refined), refined),
            initial_boxes=initial.boxes,
        )

    def _predict_deltas(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Map (B, C, H, W) features and (B, K, 5) boxes to (B, K, 5 + 1 + classes) deltas."""
        # The long axis is last, since ONNX Runtime is slow to broadcast along a short one.
        along, across = self.sample_offsets.T[..., None]
        points = _transform_offsets_to_pixels(along, across, boxes[:, None])
        cells = ((values - self.origin) / self.stride + 0.5 for values in points)
        sizes = features.shape[3], features.shape[2]
        grid = torch.stack([2 * c / size - 1 for c, size in zip(cells, sizes, strict=True)], -1)
        samples = nn.functional.grid_sample(features, grid, align_corners=False).flatten(1, 2)
        log_sizes = (boxes[..., 2:4] / _REFERENCE_SIZE).log().mT
        hidden = (self.from_features(samples) + self.from_size(log_sizes)).relu_()
        return self.output(self.hidden(hidden).relu_()).mT.float()


def _select_locations(
    logits: Tensor, count: int, min_probability: float | None
) -> tuple[Tensor, Tensor]:
    """Return the indices of at most `count` of the highest (B, L) `logits`, and their weights.

    Weights fade to zero at `min_probability`, or else at the last selected location, so that ties
    there have no effect. At least one location is returned.
    """
    logits, indices = logits.topk(count)
    if min_probability is None:
        min_logits = logits.amin(1, keepdim=True).clamp(max=_BACKGROUND_LOGIT)
        return indices, (logits - min_logits).clamp(max=1)
    min_logit = math.log(min_probability / (1 - min_probability))
    weights = ((logits - min_logit) / _FADE_LOGITS).clamp(0, 1)
    if not logits.is_cpu:  # a size that depends on the data would synchronize a GPU
        return indices, weights
    is_needed = (weights.amax(0) > 0) | (torch.arange(count) == 0)
    (columns,) = is_needed.nonzero(as_tuple=True)
    torch._check(columns.shape[0] > 0)
    return indices[:, columns], weights[:, columns]


def _transform_offsets_to_pixels(
    along: Tensor, across: Tensor, boxes: Tensor
) -> tuple[Tensor, Tensor]:
    """Convert offsets from the centers of (..., 5) boxes, in units of w and h, to x and y."""
    x, y, w, h, angle = boxes.unbind(-1)
    shift_x, shift_y = rotate_into_frame(along * w, across * h, -angle, torch)
    return x + shift_x, y + shift_y
