"""Eq. 6 and 7: a mixture of two Gaussians over scores, and the threshold that it implies."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_VARIANCE_EPSILON = 1e-6


class GaussianMixture(NamedTuple):
    """Two Gaussians for each of G groups. Each field is (2, G, 1)."""

    weights: Tensor
    means: Tensor
    variances: Tensor

    def compute_log_densities(self, scores: Tensor) -> Tensor:
        """Return the (2, G, n) log density of each weighted component at (G, n) scores."""
        constant = self.weights.log() - (math.tau * self.variances).log() / 2
        return constant - (scores - self.means) ** 2 / (2 * self.variances)


def fit_mixture(
    scores: Tensor, is_valid: Tensor, iterations: int, tolerance: float
) -> GaussianMixture:
    """Fit one mixture per row by expectation-maximization, all rows at once.

    Args:
        scores: (G, n) samples.
        is_valid: (G, n) false for padding.
        iterations: Always run in full, because testing for convergence would stall a GPU.
        tolerance: A row stops changing once its mean log-likelihood changes by less than this.
    """
    minimum = scores.masked_fill(~is_valid, torch.inf).amin(1, keepdim=True)
    maximum = scores.masked_fill(~is_valid, -torch.inf).amax(1, keepdim=True)
    means = torch.stack([minimum, maximum])
    mixture = GaussianMixture(torch.full_like(means, 0.5), means, torch.ones_like(means))
    sample_weights = is_valid / is_valid.sum(1, keepdim=True).to(scores.dtype)
    previous = torch.full_like(minimum, -torch.inf)
    is_active = torch.ones_like(minimum, dtype=torch.bool)
    for _ in range(iterations):
        log_densities = mixture.compute_log_densities(scores)
        log_total = torch.logaddexp(*log_densities)
        responsibilities = (log_densities - log_total).exp() * sample_weights
        weights = responsibilities.sum(2, keepdim=True) + 1e-12
        means = (responsibilities * scores).sum(2, keepdim=True) / weights
        variances = (responsibilities * (scores - means) ** 2).sum(2, keepdim=True) / weights
        fields = zip((weights, means, variances + _VARIANCE_EPSILON), mixture, strict=True)
        mixture = GaussianMixture(*(torch.where(is_active, new, old) for new, old in fields))
        log_likelihood = (log_total * sample_weights).sum(1, keepdim=True)
        is_active = is_active & ((log_likelihood - previous).abs() >= tolerance)
        previous = log_likelihood
    return mixture


def compute_mixture_thresholds(
    scores: Tensor, is_valid: Tensor, mixture: GaussianMixture
) -> Tensor:
    """Return (G,) thresholds for the `scores` and `is_valid` that `fit_mixture` was given.

    Of the scores assigned to the component with the higher mean, the threshold is the one with
    the highest density. It is 1 if that component has no scores.
    """
    peak, index = _compute_upper_densities(scores, is_valid, mixture).max(1, keepdim=True)
    return torch.where(peak.isfinite(), scores.gather(1, index), 1)[:, 0]


def compute_mixture_boundaries(
    scores: Tensor, is_valid: Tensor, mixture: GaussianMixture
) -> Tensor:
    """Return the (G,) lowest scores of the component with the higher mean, or infinity if none.

    Scores below both means do not count, though a wide upper component is the denser one there.
    """
    is_upper = _compute_upper_densities(scores, is_valid, mixture).isfinite()
    is_upper &= scores >= mixture.means.amin(0)
    return scores.masked_fill(~is_upper, torch.inf).amin(1)


def _compute_upper_densities(scores: Tensor, is_valid: Tensor, mixture: GaussianMixture) -> Tensor:
    """Return the log density of the component with the higher mean, or -inf if not the denser."""
    densities = mixture.compute_log_densities(scores)
    lower, upper = torch.where(mixture.means[1] >= mixture.means[0], densities, densities.flip(0))
    return upper.masked_fill(~is_valid | (upper < lower), -torch.inf)
