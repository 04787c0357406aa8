"""The detector, a rotated FCOS: one box and one score per class at every location."""

import math

import torch
from torch import Tensor, nn

from spwood_train.config.schema import RESNETS, ModelConfig
from spwood_train.modeling.backbone import build_backbone
from spwood_train.modeling.box_coder import (
    DensePredictions,
    build_location_grid,
    decode_axis_angles,
    decode_phases,
    decode_side_distances,
)
from spwood_train.modeling.fine_head import FineHead
from spwood_train.modeling.fpn import FeaturePyramid
from spwood_train.modeling.head import HeadBranch
from spwood_train.modeling.refiner import BoxRefiner
from spwood_train.runtime.torch_device import create_autocast

_CLASS_BIAS = math.log(0.01 / (1 - 0.01))  # the logit of the initial class probability
_REGRESSION_COUNT = 4 + 3 + 1  # box, phases, centerness
# One in this many locations is refined, without and with a fine level. The others are background.
_REFINED_DIVISOR, _FINE_REFINED_DIVISOR = 4, 12
_MAX_LOG_LENGTH = 7.0  # of a length in strides; keeps exp() finite and sizes above zero
_INITIAL_BOX_SIZE = 3.0  # in strides, for the `offsets` coding


class Detector(nn.Module):
    """Backbone, feature pyramid, head and optional refiner. Submodule names are checkpoint keys.

    Attributes:
        strides: Input pixels per cell on each level, finest first.
        mixed_precision: Whether the layers run in bfloat16 on devices that support it.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, config: ModelConfig, class_count: int, in_channels: int = 3) -> None:
        super().__init__()
        self.config, self.in_channels, self.mixed_precision = config, in_channels, True
        self.backbone = backbone = build_backbone(config, in_channels)
        # The pyramid starts at the second stage. The fine head and the refiner read the first.
        level_count, fine_count = len(config.level_limits) + 1, int(bool(config.fine_limit))
        strides = [backbone.strides[1] << level for level in range(level_count)]
        self.strides = (*backbone.strides[:fine_count], *strides)
        # The pyramid's own stride-2 convolutions keep the origin of the backbone's last stage.
        origins = backbone.origins[1 - fine_count :] + backbone.origins[-1:] * level_count
        self.origins = tuple(origins[: len(self.strides)]) if config.aligned else None
        self.pyramid = FeaturePyramid(backbone.channels[1:], config.channels, level_count)
        self.class_tower = HeadBranch(config, level_count, class_count)
        self.class_tower.set_bias(_CLASS_BIAS)
        self.box_tower = HeadBranch(config, level_count, _REGRESSION_COUNT)
        self.refiner = BoxRefiner(backbone, config.channels, class_count) if config.refine else None
        self.fine_head: FineHead | None = None
        if config.fine_limit:
            self.fine_head = FineHead(backbone, config.channels, _REGRESSION_COUNT + class_count)
            self.fine_head.set_bias([0.0] * _REGRESSION_COUNT + [_CLASS_BIAS] * class_count)
        self.level_scales = nn.Parameter(torch.ones(len(self.strides)))
        # A later timm may give a name without a tag other weights, with another normalization.
        is_stored = config.backbone not in RESNETS
        for name, values in (("mean", backbone.mean), ("std", backbone.std)):
            repeated = [values[index % len(values)] for index in range(in_channels)]
            self.register_buffer(name, torch.tensor(repeated), persistent=is_stored)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def output_layers(self) -> list[nn.Conv2d]:
        """The layers whose outputs are predictions rather than features."""
        heads = self.class_tower, self.box_tower, self.refiner, self.fine_head
        return [head.output for head in heads if head]

    def to_device(self, device: torch.device) -> Detector:
        """Move the model to `device`, with channels-last weights."""
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, pixels: Tensor) -> DensePredictions:
        """Predict at every location, in the pixel coordinates of the input.

        Args:
            pixels: (B, H, W, C) values from 0 to 255. H and W are multiples of `strides[-1]`.
        """
        # By whole rows, since ONNX Runtime broadcasts along a short last axis ten times as slowly.
        mean, std = (values.repeat(pixels.shape[2]) for values in (self.mean, self.std))
        images = ((pixels.flatten(2) - mean) / std).view(pixels.shape).permute(0, 3, 1, 2)
        with create_autocast(pixels.device, self.mixed_precision):
            first_stage, *feature_maps = self.backbone(images)
            levels = self.pyramid(feature_maps)
            logits, regressions = self.class_tower(levels), self.box_tower(levels)
            if self.fine_head:
                outputs = self.fine_head(first_stage, levels[0])
                regressions.insert(0, outputs[..., :_REGRESSION_COUNT])
                logits.insert(0, outputs[..., _REGRESSION_COUNT:])

        shapes = tuple((m.shape[2], m.shape[3]) for m in [first_stage, *levels][-len(logits) :])
        grid = build_location_grid(self.strides, shapes, pixels.device, self.origins)
        per_level = zip(regressions, self.level_scales, strict=True)
        encoded = torch.cat([values[..., :4] * scale for values, scale in per_level], 1)
        phases, quality = torch.cat(regressions, 1)[..., 4:].split([3, 1], -1)
        axes = decode_phases(phases)
        angles, stride = decode_axis_angles(axes), grid.stride[:, None]
        lengths = encoded.clamp(-_MAX_LOG_LENGTH, _MAX_LOG_LENGTH).exp() * stride
        if self.config.box_coding == "distances":
            boxes = decode_side_distances(grid.xy, lengths, angles)
        else:
            centers = grid.xy + encoded[..., :2] * stride
            sizes = lengths[..., 2:] * _INITIAL_BOX_SIZE
            boxes = torch.cat([centers, sizes, angles[..., None]], -1)
        predictions = DensePredictions(grid, torch.cat(logits, 1), quality[..., 0], boxes, axes)
        if not self.refiner:
            return predictions
        with create_autocast(pixels.device, self.mixed_precision):
            divisor = _FINE_REFINED_DIVISOR if self.fine_head else _REFINED_DIVISOR
            min_probability = None if self.training else self.config.min_probability
            return self.refiner(first_stage, levels[0], predictions, divisor, min_probability)
