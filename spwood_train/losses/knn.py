"""Approximate k-nearest neighbors with static shapes, without comparing all pairs."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from spwood_train.losses.reduction import gather_slots

_NEIGHBOR_COUNT = 8
_MIN_WINDOW_RADIUS = 64
_SWEEP_SLOPE = 0.38  # so that an axis-aligned row of objects is not parallel to the sweep line


def find_nearest_neighbors(centers: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Find each object's nearest neighbors within its group.

    Each group is sorted along a sweep direction, and an object is compared with a window of its
    predecessors and successors. Among N uniformly distributed objects, the eight nearest are
    within about 2 sqrt(N) indices, so the window rarely misses one.

    Args:
        centers: (B, N, 2) coordinates.
        groups: (B, N) integer group of each object.

    Returns:
        (B, N, K) slot indices in no particular order, for K = min(8, N), and a mask of the same
        shape that is false where the group has too few objects.
    """
    count = groups.shape[1]
    radius = min(count, max(_MIN_WINDOW_RADIUS, 3 * math.isqrt(count)))
    order = (centers[..., 0] + _SWEEP_SLOPE * centers[..., 1]).argsort(dim=1, stable=True)
    order = order.gather(1, groups.gather(1, order).argsort(dim=1, stable=True))
    columns = torch.stack([*centers.unbind(-1), groups]).gather(2, order.expand(3, -1, -1))
    x, y, group = pad(columns, (radius, radius), value=torch.inf).unfold(2, 2 * radius + 1, 1)
    distances = (x - x[..., radius, None]).square_().add_((y - y[..., radius, None]).square_())
    distances.masked_fill_(group != group[..., radius, None], torch.inf)[..., radius] = torch.inf
    distances, offsets = distances.topk(min(_NEIGHBOR_COUNT, count), largest=False, sorted=False)
    ranks = offsets - radius + torch.arange(count, device=offsets.device)[:, None]
    neighbors, inverse_order = gather_slots(order, ranks.clamp(0, count - 1)), order.argsort(1)
    return gather_slots(neighbors, inverse_order), gather_slots(distances.isfinite(), inverse_order)
