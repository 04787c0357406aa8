"""The three ResNets, which run with their batch norms folded."""

from typing import Any

import torch
from torch import Tensor, nn

from spwood_train.config.schema import ModelConfig
from spwood_train.modeling.base_backbone import Backbone
from spwood_train.modeling.norm_folding import FoldedBlock, apply_conv_norm


class ResNetBackbone(Backbone):
    """The layers of a timm ResNet feature extractor, under timm's state dict keys."""

    def __init__(self, config: ModelConfig, in_channels: int) -> None:
        import timm

        super().__init__(config, in_channels)
        # The meta device skips timm's initialization, which includes the unused layers.
        stages = tuple(range(1, config.stages + 1))  # index 0 is the stem
        with torch.device("meta"):
            network: Any = timm.create_model(
                config.backbone, features_only=True, in_chans=in_channels, out_indices=stages
            )
        for module in network.to_empty(device=torch.get_default_device()).modules():
            if isinstance(module, nn.Conv2d | nn.BatchNorm2d):
                module.reset_parameters()
        self.channels, self.origins = network.feature_info.channels(), [0.5] * config.stages
        self.conv1, self.bn1, self.maxpool = network.conv1, network.bn1, network.maxpool
        self.stages = []
        for name in network.feature_info.module_name():
            blocks = network[name][: config.max_blocks]
            self.stages.append(nn.Sequential(*map(FoldedBlock, blocks)))
            self.add_module(name, self.stages[-1])
        if config.frozen_stages:
            for module in (self.conv1, self.bn1, *self.stages[: config.frozen_stages]):
                module.requires_grad_(False)
        self.finish_freezing()

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map normalized (B, C, H, W) images to one channels-first feature map per stage."""
        features = self.maxpool(apply_conv_norm(self.conv1, self.bn1, images))
        return [features := stage(features) for stage in self.stages]
