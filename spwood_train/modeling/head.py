"""The convolutional branches of the detection head."""

from torch import Tensor, nn

from spwood_train.config.schema import ModelConfig
from spwood_train.runtime.torch_device import create_autocast


class GroupNorm(nn.GroupNorm):
    """Group norm in the input's dtype. CUDA autocast would copy each map to float32 and back."""

    def forward(self, features: Tensor) -> Tensor:
        with create_autocast(features.device, enabled=False):
            weight, bias = self.weight.to(features.dtype), self.bias.to(features.dtype)
            return nn.functional.group_norm(features, self.num_groups, weight, bias, self.eps)


class HeadBranch(nn.Module):
    """Convolutions shared by all pyramid levels.

    Group norms are shared too. Batch norms are not, because their statistics differ by level.
    """

    def __init__(self, config: ModelConfig, level_count: int, out_channels: int) -> None:
        super().__init__()
        channels, depth = config.channels, config.tower_depth
        self.convolutions = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(depth)
        )
        self.norms = nn.ModuleList(
            [GroupNorm(32, channels) for _ in range(depth)]
            if config.norm == "group"
            else [nn.BatchNorm2d(channels) for _ in range(level_count * depth)]
        )
        self.output = nn.Conv2d(channels, out_channels, 3, padding=1)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.normal_(module.weight, std=0.01)
        self.set_bias(0)

    def set_bias(self, value: float) -> None:
        """Set the bias of every output channel."""
        assert self.output.bias is not None
        nn.init.constant_(self.output.bias, value)

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        """Map each (B, channels, H, W) level to (B, H * W, out_channels) in float32."""
        outputs, depth = [], len(self.convolutions)
        for level_index, features in enumerate(levels):
            for layer_index, convolution in enumerate(self.convolutions):
                norm = self.norms[(level_index * depth + layer_index) % len(self.norms)]
                features = norm(convolution(features)).relu_()
            outputs.append(self.output(features).permute(0, 2, 3, 1).flatten(1, 2).float())
        return outputs
