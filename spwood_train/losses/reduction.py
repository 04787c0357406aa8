"""Masked means and batched gathering. Boolean indexing would make shapes depend on values."""

import torch
from torch import Tensor


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the scalar mean under float or boolean `weights`, or 0 if all weights are 0."""
    weights = weights.to(values.dtype)
    return (values * weights).sum() / weights.sum().clamp(min=1e-6)


def compute_trimmed_mean(values: Tensor, mask: Tensor, trim_fraction: float) -> Tensor:
    """Return the scalar mean of the values under `mask`, without the largest `trim_fraction`."""
    ascending = torch.where(mask, values, torch.inf).flatten().sort().values
    count, ranks = mask.sum(), torch.arange(len(ascending), device=values.device)
    is_kept = ranks < count - (count * trim_fraction).floor()
    return compute_weighted_mean(torch.where(is_kept, ascending, 0), is_kept)


def gather_slots(values: Tensor, indices: Tensor) -> Tensor:
    """Index dimension 1 of (B, N, *D) values per image with (B, *I) indices, giving (B, *I, *D)."""
    image_indices = torch.arange(len(indices), device=indices.device)
    # `index_select` is faster than advanced indexing on a CPU.
    rows = indices + values.shape[1] * image_indices.view(-1, *[1] * (indices.dim() - 1))
    return values.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, indices.shape)
