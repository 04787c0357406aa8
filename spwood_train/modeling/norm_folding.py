"""Forward passes for timm's ResNet layers with batch norm folded into the convolutions.

A batch norm in eval mode is an affine map. Folding it saves a pass over each feature map, and the
memory for it. The weights are folded in every call, because the optimizer and the EMA change them.
"""

from typing import Any

import torch
from torch import Tensor, nn


class FoldedBlock(nn.Module):
    """Runs the layers of a timm `BasicBlock` or `Bottleneck`, under the same state dict keys."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        for name, module in block.named_children():
            if isinstance(module, nn.Conv2d | nn.BatchNorm2d):
                self.add_module(name, module)
        layers = list(self.children())
        self.conv_norm_pairs = list(zip(layers[::2], layers[1::2], strict=True))
        self.downsample = block.downsample

    def forward(self, features: Tensor) -> Tensor:
        shortcut = features
        if self.downsample:
            convolution, norm = self.downsample
            shortcut = apply_conv_norm(convolution, norm, features, relu=False)
        for pair in self.conv_norm_pairs[:-1]:
            features = apply_conv_norm(*pair, features)
        return apply_conv_norm(*self.conv_norm_pairs[-1], features, shortcut)


def compute_norm_affine(norm: Any) -> tuple[Tensor, Tensor]:
    """Return the scale and the shift that a `BatchNorm2d` applies to each channel in eval mode."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale


def apply_conv_norm(
    convolution: Any, norm: Any, features: Tensor, shortcut: Tensor | None = None, relu: bool = True
) -> Tensor:
    """Compute `relu(norm(convolution(features)) + shortcut)`, folding `norm` in eval mode.

    Args:
        convolution: A `Conv2d` without bias.
        norm: The `BatchNorm2d` that follows it.
        features: (B, C, H, W) input.
        shortcut: Residual input with the shape of the result, if any.
        relu: Whether to apply the final ReLU.
    """
    if norm.training:
        features = norm(convolution(features))
    else:
        scale, bias = compute_norm_affine(norm)
        weight = convolution.weight * scale.view(-1, 1, 1, 1)
        options = convolution.stride, convolution.padding, convolution.dilation, convolution.groups
        needs_gradient = features.requires_grad or weight.requires_grad
        if relu and not needs_gradient and torch.is_autocast_enabled("cuda") and features.is_cuda:
            # cuDNN's fused kernels have no backward pass, and autocast does not cast their inputs.
            features, weight, bias = features.bfloat16(), weight.bfloat16(), bias.bfloat16()
            if shortcut is None:
                return torch.cudnn_convolution_relu(features, weight, bias, *options)
            return torch.cudnn_convolution_add_relu(features, weight, shortcut, 1, bias, *options)
        features = nn.functional.conv2d(features, weight, bias, *options)
    features = features if shortcut is None else features.add_(shortcut)
    return features.relu_() if relu else features
