"""Building the backbone that `model.backbone` names."""

from spwood_train.config.schema import RESNETS, ModelConfig
from spwood_train.modeling.base_backbone import Backbone
from spwood_train.modeling.resnet import ResNetBackbone
from spwood_train.modeling.timm_backbone import TimmBackbone


def build_backbone(config: ModelConfig, in_channels: int) -> Backbone:
    """Build the first `config.stages` stages of `config.backbone`, with random weights.

    Args:
        config: The model's settings.
        in_channels: Number of bands in the input images.
    """
    return (ResNetBackbone if config.backbone in RESNETS else TimmBackbone)(config, in_channels)
