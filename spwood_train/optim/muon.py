"""Muon (Jordan et al., 2024): momentum, orthogonalized so that no direction dominates a layer."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from spwood_train.runtime.torch_device import select_compute_dtype

_MOMENTUM = 0.9
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ITERATIONS = 4
_ADAM_UPDATE_RMS = 0.2  # so that a learning rate has about the same effect as in AdamW


class Muon(torch.optim.Optimizer):
    """Muon for convolution weights. `torch.optim.Muon` takes only matrices, and needs bfloat16.

    A group with an "interval" of n accumulates momentum in every step, but updates its weights
    only in every nth, with n times the learning rate. The caller sets both attributes before
    each step.

    Attributes:
        found_inf: A scalar, 1 to skip the step and otherwise 0, as in torch's fused optimizers.
        step_index: The zero-based index of the step.
    """

    found_inf: Tensor
    step_index: int

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Accumulate momentum and update the groups that are due. Overwrites the gradients."""
        fraction = (1 - _MOMENTUM) * (1 - self.found_inf)
        for group in self.param_groups:
            weights_by_shape = defaultdict(list)
            for weight in group["params"]:
                weights_by_shape[weight.shape].append(weight)
                if "momentum" not in self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                self.state[weight]["momentum"].lerp_(weight.grad.nan_to_num_(0, 0, 0), fraction)
            if (self.step_index + 1) % group["interval"] == 0:
                learning_rate = group["lr"] * group["interval"] * (1 - self.found_inf)
                for weights in weights_by_shape.values():
                    self._update_weights(weights, learning_rate, group["weight_decay"])

    def _update_weights(self, weights: list[Any], learning_rate: Tensor, decay: float) -> None:
        # Nesterov momentum, channels-last to match the weights' memory layout.
        directions = torch.stack(
            [w.grad.lerp_(self.state[w]["momentum"], _MOMENTUM).movedim(1, -1) for w in weights]
        )
        dtype = select_compute_dtype(learning_rate.device)
        updates = orthogonalize_matrices(directions.flatten(2).to(dtype))
        step_size = -learning_rate * _ADAM_UPDATE_RMS * max(updates.shape[1:]) ** 0.5
        for weight, update in zip(weights, updates.reshape_as(directions), strict=True):
            weight.mul_(1 - learning_rate * decay).addcmul_(update.movedim(-1, 1), step_size)


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return (B, m, n) matrices with the same singular vectors, and singular values near 1.

    The Newton-Schulz iteration runs on the smaller Gram matrix, so few products involve the long
    dimension. Rounding errors grow twelvefold per iteration, so in bfloat16 the Gram matrix is
    recomputed halfway.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    gram = matrices @ matrices.mT
    norm = gram.float().norm(dim=(1, 2), keepdim=True) + 1e-20
    gram, scale = (gram / norm).to(gram.dtype), norm.rsqrt().to(gram.dtype)
    if matrices.dtype == torch.float32:
        return (_compute_whitening(gram, _ITERATIONS) * scale) @ matrices
    matrices = (_compute_whitening(gram, _ITERATIONS // 2) * scale) @ matrices
    return _compute_whitening(matrices @ matrices.mT, _ITERATIONS // 2) @ matrices


def _compute_whitening(gram: Tensor, iterations: int) -> Tensor:
    """Return the factor that Newton-Schulz iterations apply to a matrix with this Gram matrix."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(0, 1, 2).add_(a)
    if iterations == 1:
        return factor
    return _compute_whitening(factor @ gram @ factor, iterations - 1) @ factor
