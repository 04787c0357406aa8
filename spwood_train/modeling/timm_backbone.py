"""Any timm model that gives feature maps, as a backbone with strides 4, 8, 16 and 32."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from spwood_data.errors import SpwoodError
from spwood_train.config.schema import ModelConfig
from spwood_train.modeling.base_backbone import STAGE_STRIDES, Backbone
from spwood_train.modeling.pretrained import get_timm_name

_PROBE_SHAPE = (64, 96)  # pixels; not square, like most prediction windows
# Each family of models that are built for one input size has its own argument to lift that limit.
_ANY_SIZE_ARGUMENTS: tuple[dict[str, bool], ...] = (
    {"dynamic_img_size": True},
    {"strict_img_size": False},
)


class TimmBackbone(Backbone):
    """timm's feature extractor, without the layers after stage `config.stages`.

    A model with a single stride, such as a ViT, has one stage per quarter of its blocks, and each
    stage's map is resampled. Dropout is disabled, because a checkpoint holds no random state.
    """

    def __init__(self, config: ModelConfig, in_channels: int) -> None:
        import timm
        from timm.layers import DropPath

        super().__init__(config, in_channels)
        self.name = get_timm_name(config.backbone)
        arguments = _select_arguments(self.name, self.strides, in_channels)
        self.network: Any = timm.create_model(self.name, **arguments)
        if "mean" in (pretrained := getattr(self.network, "pretrained_cfg", {})):
            self.mean, self.std = (tuple(255 * v for v in pretrained[k]) for k in ("mean", "std"))
        self.channels = self.network.feature_info.channels()
        reductions = self.network.feature_info.reduction()
        self._patch_size = None if reductions == self.strides else reductions[0]
        feature_maps, self.origins = self._probe_network(in_channels)

        frozen = _find_parameters(feature_maps[: config.frozen_stages])
        trained = _find_parameters(feature_maps) - frozen  # without those that no output uses
        for parameter in self.parameters():
            parameter.requires_grad_(parameter in trained)
        self.frozen_modules += [m for m in self.modules() if isinstance(m, nn.Dropout | DropPath)]
        self.finish_freezing()

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map normalized (B, C, H, W) images to one channels-first feature map per stage."""
        height, width = images.shape[2:]
        if self._patch_size and 32 % self._patch_size:  # one patch for every 16 input pixels
            size = [side // 16 * self._patch_size for side in (height, width)]
            images = interpolate(images, size, mode="bilinear")
        feature_maps = self.network(images)
        if getattr(self.network, "output_fmt", None) == "NHWC":
            feature_maps = [features.permute(0, 3, 1, 2) for features in feature_maps]
        if not self._patch_size:
            return feature_maps
        return [
            interpolate(features, (height // stride, width // stride), mode="bilinear")
            for features, stride in zip(feature_maps, self.strides, strict=True)
        ]

    def _probe_network(self, in_channels: int) -> tuple[list[Tensor], list[float]]:
        """Return the feature maps of a blank image, with their autograd graph, and `origins`."""
        shifts: dict[int, float] = {}  # by input stride: from the cell's center, in input pixels

        def record_shift(layer: Any, inputs: tuple[Tensor, ...]) -> None:
            values = (layer.kernel_size, layer.stride, layer.padding)
            kernel, stride, padding = (v if isinstance(v, int) else v[0] for v in values)
            if stride > 1 and not self._patch_size:
                input_stride = round(_PROBE_SHAPE[0] / inputs[0].shape[2])
                center = min((kernel - 1) / 2 - padding, stride / 2)  # the limit is "same" padding
                shifts.setdefault(input_stride, input_stride * (center - (stride - 1) / 2))

        layers = [m for m in self.modules() if isinstance(m, nn.Conv2d | nn.MaxPool2d)]
        hooks = [layer.register_forward_pre_hook(record_shift) for layer in layers]
        self.network.eval()
        try:
            with torch.enable_grad():
                feature_maps = self(torch.zeros(1, in_channels, *_PROBE_SHAPE))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise _create_error(self.name, f"does not take every input size ({error})") from error
        for hook in hooks:
            hook.remove()
        for features, channels, stride in zip(
            feature_maps, self.channels, self.strides, strict=True
        ):
            expected = (channels, *(side // stride for side in _PROBE_SHAPE))
            if (shape := tuple(features.shape[1:])) != expected:
                cause = f"gives a map of shape {shape} at stride {stride}, not {expected}"
                raise _create_error(self.name, cause)
        origins = [
            stride / 2 + sum(shift for start, shift in shifts.items() if start < stride)
            for stride in self.strides
        ]
        return feature_maps, origins


def _select_arguments(name: str, strides: list[int], in_channels: int) -> dict[str, Any]:
    """Return the arguments of `timm.create_model` for one feature map at each of `strides`."""
    import timm

    has_fixed_size = getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
    for options in (*(_ANY_SIZE_ARGUMENTS if has_fixed_size else ()), {}):
        arguments: dict[str, Any] = {"features_only": True, "in_chans": in_channels, **options}
        try:
            with torch.device("meta"):
                network: Any = timm.create_model(name, **arguments)
            reductions = [entry["reduction"] for entry in network.feature_info.info]
            break
        except (TypeError, RuntimeError, AssertionError, AttributeError) as error:
            if not options:
                raise _create_error(name, f"gives no feature maps ({error})") from error
    index_by_stride = {stride: index for index, stride in enumerate(reductions)}  # the deepest
    if len(index_by_stride) == 1 and len(reductions) >= len(STAGE_STRIDES):
        indices = [len(reductions) * stage // 4 - 1 for stage in range(1, len(strides) + 1)]
    elif missing := [stride for stride in strides if stride not in index_by_stride]:
        cause = f"has feature maps at strides {list(index_by_stride)}, but model.stages="
        raise _create_error(name, f"{cause}{len(strides)} needs one at stride {missing[0]}")
    else:
        indices = [index_by_stride[stride] for stride in strides]
    return arguments | {"out_indices": tuple(indices)}


def _find_parameters(outputs: list[Tensor]) -> set[Tensor]:
    """Return the parameters in the autograd graph of `outputs`."""
    nodes: set[Any] = set()
    pending: list[Any] = [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) and node not in nodes:
            nodes.add(node)
            pending += [source for source, _ in node.next_functions]
    return {node.variable for node in nodes if hasattr(node, "variable")}


def _create_error(name: str, cause: str) -> SpwoodError:
    return SpwoodError(
        f"model.backbone={name} {cause}. Choose another timm model, such as convnext_tiny, "
        "hgnetv2_b0 or swin_tiny_patch4_window7_224."
    )
