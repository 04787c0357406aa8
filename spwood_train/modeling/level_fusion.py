"""Adding the finest pyramid level to the backbone's first stage, at that stage's stride."""

from typing import Any

from torch import Tensor, nn

from spwood_train.modeling.norm_folding import compute_norm_affine


def fuse_level_into_stage(
    stage: Tensor, level: Tensor, from_stage: Any, from_level: Any, norm: Any
) -> Tensor:
    """Compute `norm(from_stage(stage) + from_level(level))`.

    In eval mode, `norm` is folded into the weights, and the pixel shuffle moves whole
    channels-last pixels. ONNX Runtime then keeps the maps in int8 and in one layout.

    Args:
        stage: (B, C, H, W) output of the first stage.
        level: The finest pyramid level.
        from_stage: A 1 x 1 `Conv2d`.
        from_level: A `Sequential` of a 1 x 1 `Conv2d` and a `PixelShuffle`.
        norm: A `BatchNorm2d`.
    """
    if norm.training:
        return norm(from_stage(stage) + from_level(level))
    scale, shift = compute_norm_affine(norm)
    convolution, factor = from_level[0], from_level[1].upscale_factor
    weight, bias = (
        (values.view(len(scale), factor**2, -1) * scale[:, None, None])
        .transpose(0, 1)
        .flatten(0, 1)
        for values in (convolution.weight, convolution.bias)
    )
    blocks = nn.functional.conv2d(level, weight[..., None, None], bias[:, 0]).permute(0, 2, 3, 1)
    rows = blocks.unflatten(3, (factor, -1)).transpose(2, 3)
    upsampled = rows.reshape(stage.shape[0], *stage.shape[2:], len(scale)).permute(0, 3, 1, 2)
    weight, bias = from_stage.weight * scale.view(-1, 1, 1, 1), from_stage.bias * scale + shift
    return nn.functional.conv2d(stage, weight, bias) + upsampled
