"""The feature pyramid network (FPN; Lin et al., 2017)."""

import torch
from torch import Tensor, nn


class FeaturePyramid(nn.Module):
    """torchvision's FPN, extended past the backbone's coarsest map by stride-2 convolutions.

    Args:
        in_channels: Channel count of each input map, finest first.
        channels: Channel count of every output level.
        level_count: Number of output levels, at least `len(in_channels)`.
    """

    def __init__(self, in_channels: list[int], channels: int, level_count: int) -> None:
        from torchvision.ops import FeaturePyramidNetwork

        super().__init__()
        # Initialized here, so that a seed's weights do not depend on torchvision's order of draws.
        with torch.random.fork_rng([]):
            self.top_down = FeaturePyramidNetwork(in_channels, channels)
        for (convolution,) in (*self.top_down.inner_blocks, *self.top_down.layer_blocks):
            convolution.reset_parameters()
            nn.init.kaiming_uniform_(convolution.weight, a=1)
            nn.init.zeros_(convolution.bias)
        self.coarser = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, stride=2, padding=1)
            for _ in range(len(in_channels), level_count)
        )

    def forward(self, feature_maps: list[Tensor]) -> list[Tensor]:
        """Map the backbone's feature maps to (B, channels, H, W) levels, both finest first."""
        levels = list(self.top_down(dict(enumerate(feature_maps))).values())
        for index, convolution in enumerate(self.coarser):
            levels.append(convolution(levels[-1].relu() if index else levels[-1]))
        return levels
