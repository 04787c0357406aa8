"""Eq. 1: focal loss that down-weights negatives which may be unlabeled objects."""

from torch import Tensor
from torch.nn.functional import softplus

_ALPHA, _GAMMA = 0.25, 2


def sparse_focal_loss(
    logits: Tensor, targets: Tensor, incomplete_mask: Tensor, score_threshold: float, omega: float
) -> Tensor:
    """Return the focal loss of each logit, without reduction.

    Args:
        logits: (..., classes) class logits.
        targets: Boolean, with the shape of `logits`.
        incomplete_mask: Broadcasts to `logits`; true where an unlabeled object may be.
        score_threshold: Under the mask, negatives with a higher probability are down-weighted.
        omega: The weight of those negatives.
    """
    error_logits = logits * (1 - 2 * targets.float())  # the logit of the incorrect outcome
    errors = error_logits.sigmoid()
    weights = (1 - _ALPHA) * (1 + (omega - 1) * (incomplete_mask & (errors > score_threshold)))
    return softplus(error_logits) * errors**_GAMMA * weights.masked_fill_(targets, _ALPHA)
