"""A user's own loss term, which is added to eq. 9."""

from typing import Protocol

from torch import Tensor, nn

from spwood_data.errors import SpwoodError
from spwood_train.data.batch import Targets
from spwood_train.losses.target_assignment import Assignment
from spwood_train.modeling.box_coder import DensePredictions


class ExtraLoss(Protocol):
    """A loss term of the student's predictions for the labeled tiles of a batch."""

    def __call__(
        self, predictions: DensePredictions, targets: Targets, assignment: Assignment, /
    ) -> Tensor:
        """Return a scalar tensor that includes the term's weight."""
        ...


def compute_extra_loss(
    loss: ExtraLoss, predictions: DensePredictions, targets: Targets, assignment: Assignment
) -> Tensor:
    """Call `loss`, and raise if it could not train the student as its author expects."""
    if isinstance(loss, nn.Module) and any(p.requires_grad for p in loss.parameters()):
        raise SpwoodError(
            "loss.extra has parameters, which would be neither trained nor saved. Remove them, or "
            "freeze them with requires_grad_(False)."
        )
    term = loss(predictions, targets, assignment)
    if not isinstance(term, Tensor) or term.dim():
        result = f"shape {tuple(term.shape)}" if isinstance(term, Tensor) else type(term).__name__
        raise SpwoodError(f"loss.extra must return a scalar tensor, not {result}.")
    if not term.requires_grad and predictions.logits.requires_grad:
        raise SpwoodError(
            "loss.extra returned a tensor without a gradient, which has no effect. Compute it from "
            "the predictions, also for an empty selection: its sum() is 0."
        )
    return term
