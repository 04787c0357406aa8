"""A detection level at the stride of the backbone's first stage, for objects of a few pixels."""

from torch import Tensor, nn

from spwood_train.modeling.base_backbone import Backbone
from spwood_train.modeling.level_fusion import fuse_level_into_stage


class FineHead(nn.Module):
    """One narrow branch for boxes and classes, as the level has most of the model's locations.

    Args:
        backbone: Gives the channel count and the stride of the first stage.
        channels: Channel count of the pyramid.
        out_channels: Number of values predicted at each location.
    """

    def __init__(self, backbone: Backbone, channels: int, out_channels: int) -> None:
        super().__init__()
        width, factor = channels // 2, backbone.strides[1] // backbone.strides[0]
        self.from_stage = nn.Conv2d(backbone.channels[0], width, 1)
        self.from_level = nn.Sequential(
            nn.Conv2d(channels, factor**2 * width, 1), nn.PixelShuffle(factor)
        )
        self.tower = nn.Sequential(
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
        )
        self.output = nn.Conv2d(width, out_channels, 3, padding=1)
        nn.init.normal_(self.output.weight, std=0.01)

    def set_bias(self, values: list[float]) -> None:
        """Set the bias of each output channel."""
        assert self.output.bias is not None
        self.output.bias.detach().copy_(self.output.bias.new_tensor(values))

    def forward(self, stage: Tensor, level: Tensor) -> Tensor:
        """Map the first stage and the finest pyramid level to (B, H * W, out_channels) float32."""
        norm, *layers = self.tower
        features = fuse_level_into_stage(stage, level, self.from_stage, self.from_level, norm)
        for layer in layers:
            features = layer(features)
        return self.output(features).permute(0, 2, 3, 1).flatten(1, 2).float()
