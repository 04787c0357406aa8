"""What all backbones share: their description, frozen batch norms and pretrained weights."""

import re
from pathlib import Path
from typing import Self

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from spwood_data.errors import SpwoodError
from spwood_data.images.normalization import IMAGENET_MEAN, IMAGENET_STD
from spwood_train.config.schema import ModelConfig
from spwood_train.modeling.pretrained import WEIGHTS_FILE, download_weights, find_repository

STAGE_STRIDES = (4, 8, 16, 32)


class Backbone(nn.Module):
    """Maps normalized (B, C, H, W) images to a list with one channels-first map per stage.

    Attributes:
        channels: Channel count of each stage's feature map, finest first.
        strides: Input pixels per cell of each stage's feature map.
        origins: The x (= y) in input pixels of the center of each map's first receptive field.
        mean: The RGB mean that the pretrained weights expect, from 0 to 255.
        std: Their standard deviation, likewise.
    """

    channels: list[int]
    origins: list[float]
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD

    def __init__(self, config: ModelConfig, in_channels: int) -> None:
        super().__init__()
        self.config, self.strides = config, list(STAGE_STRIDES[: config.stages])
        self.in_channels = in_channels
        self.frozen_modules: list[nn.Module] = []

    def finish_freezing(self) -> None:
        """Apply the rules for batch norms and extra bands, once the frozen stages are marked.

        Batch norms have fixed statistics in frozen stages or, with `norm="group"`, whose batches
        are too small for statistics, in all. Their scale and shift then follow `train_norms`.
        """
        if self.in_channels > len(self.mean):  # repeated RGB filters cannot tell the bands apart
            next(m for m in self.modules() if isinstance(m, nn.Conv2d)).requires_grad_(True)
        is_group = self.config.norm == "group"
        for norm in (module for module in self.modules() if isinstance(module, _BatchNorm)):
            if is_group and not self.config.train_norms:
                norm.requires_grad_(False)
            if is_group or not (norm.affine and norm.weight.requires_grad):
                self.frozen_modules.append(norm)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Set the training mode of all but the frozen modules, which stay in eval mode."""
        super().train(mode)
        for module in self.frozen_modules:
            module.eval()
        return self

    def load_pretrained(self, weights: Path | None) -> None:
        """Load a safetensors file with timm's keys, or for None the weights on the Hub.

        A model that has none keeps its random weights, provided that no stage is frozen.
        """
        name = self.config.backbone
        if not (path := weights or download_weights(name)):
            if self.config.frozen_stages:
                raise SpwoodError(
                    f"model.backbone={name} has no pretrained weights on the Hub. Pass `weights`, "
                    "or set model.frozen_stages=0 to train all of it from random weights."
                )
            return
        try:
            self._load_tensors(load_file(path))
        except (OSError, SafetensorError, KeyError, RuntimeError) as error:
            repository = find_repository(name)
            advice = f" Use {WEIGHTS_FILE} from huggingface.co/{repository}." if repository else ""
            raise SpwoodError(
                f"{path} is not a safetensors file of {name} weights.{advice}"
            ) from error

    def _load_tensors(self, tensors: dict[str, Tensor]) -> None:
        """Load the state dict of the whole timm model. timm itself would ignore missing keys."""
        from timm.models import adapt_input_conv

        stored = {_normalize_key(key): value for key, value in tensors.items()}
        # Older files lack the batch counters, which have no effect here.
        keys = [key for key in self.state_dict() if not key.endswith("num_batches_tracked")]
        state = {key: stored[_normalize_key(key)] for key in keys}
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Conv2d) and layer.in_channels == self.in_channels != 3:
                weight = state[key := f"{name}.weight"]
                is_rgb = weight.shape[1] == 3
                state[key] = adapt_input_conv(self.in_channels, weight) if is_rgb else weight
        self.load_state_dict(state, strict=False)


def _normalize_key(key: str) -> str:
    """Return a key that is equal in a timm model and in its flattened feature extractor."""
    return re.sub(r"^(network[._])?((model|body)[._])*", "", key).replace(".", "_")
