"""Dense pseudo-label filters, which select the locations where the teacher supervises."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from spwood_data.errors import SpwoodError
from spwood_train.config.schema import TeacherConfig
from spwood_train.modeling.box_coder import DensePredictions
from spwood_train.pseudo_labels.gaussian_mixture import compute_mixture_thresholds, fit_mixture


class PseudoLabelFilter(Protocol):
    """Selects dense pseudo-labels from the teacher's predictions. See docs/extending.md."""

    def __call__(self, predictions: DensePredictions, /) -> tuple[Tensor, Tensor]:
        """Return the (B, L) boolean mask of selected locations and the (B, levels) thresholds."""
        ...


@dataclass(frozen=True)
class GaussianMixtureFilter:
    """Thresholds each location's top class probability by a two-component Gaussian mixture.

    The multi-level filter (MPF) fits each level of each image, and the class-agnostic filter (CPF)
    each whole image. Each further fit is to the scores that passed the one before. The scores of a
    level without objects still split into two components, so one whose highest score is below
    `config.min_peak` selects nothing.
    """

    config: TeacherConfig
    is_static = True

    def __call__(self, predictions: DensePredictions, /) -> tuple[Tensor, Tensor]:
        config, level_sizes = self.config, predictions.grid.level_sizes
        scores = predictions.logits.amax(-1).sigmoid()
        group_sizes = level_sizes if config.filter == "mpf" else [sum(level_sizes)]
        groups = [group for row in scores for group in row.split(group_sizes)]
        padded = pad_sequence(groups, batch_first=True, padding_value=-1)
        thresholds = self._fit_thresholds(padded).view(len(scores), -1)
        thresholds = thresholds.clamp(min=config.min_score).expand(-1, len(level_sizes))
        levels, limits = scores.split(level_sizes, 1), list(thresholds.split(1, 1))
        for index, fraction in enumerate(config.max_fractions[: len(levels)]):
            top_scores = levels[index].topk(max(1, int(fraction * level_sizes[index]))).values
            limits[index] = torch.maximum(limits[index], top_scores[:, -1:])
        masks = [level >= limit for level, limit in zip(levels, limits, strict=True)]
        return torch.cat(masks, 1), torch.cat(limits, 1)

    def _fit_thresholds(self, scores: Tensor) -> Tensor:
        """Return (G,) thresholds for (G, n) scores that are padded with -1. 1 selects nothing."""
        config, peaks = self.config, scores.amax(1)
        thresholds = torch.zeros_like(peaks)
        for fit_index in range(config.em_fits):
            is_valid = scores >= torch.minimum(thresholds, peaks)[:, None]
            mixture = fit_mixture(scores, is_valid, config.em_rounds, config.em_tolerance)
            fitted = compute_mixture_thresholds(scores, is_valid, mixture)
            # If the survivors form a single component, they all stay.
            thresholds = torch.where(fitted <= peaks, fitted, thresholds) if fit_index else fitted
        return torch.where(peaks >= config.min_peak, thresholds, 1)


def build_pseudo_label_filter(config: TeacherConfig) -> PseudoLabelFilter:
    """Build the filter that `config.filter` names, which must be one of spwood's own."""
    if config.filter not in ("mpf", "cpf"):
        raise ValueError(f"teacher.filter={config.filter} needs its object from load_extensions.")
    return GaussianMixtureFilter(config)


def apply_filter(
    pseudo_label_filter: PseudoLabelFilter, predictions: DensePredictions
) -> tuple[Tensor, Tensor]:
    """Call a filter, and raise unless its result has the shapes that `PseudoLabelFilter` states."""
    result = pseudo_label_filter(predictions)
    shape, level_count = tuple(predictions.quality.shape), len(predictions.grid.strides)
    values = result if isinstance(result, tuple) else (result,)
    shapes = [tuple(v.shape) if isinstance(v, Tensor) else type(v).__name__ for v in values]
    if shapes != [shape, (shape[0], level_count)] or result[0].dtype != torch.bool:
        raise SpwoodError(
            f"teacher.filter must return a boolean mask of shape {shape} (images, locations) and "
            f"thresholds of shape {(shape[0], level_count)} (images, levels), not {shapes}."
        )
    return result
