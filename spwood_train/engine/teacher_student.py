"""The student, its EMA teacher and the optimizers, and the training step that updates them."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from spwood_train.config.schema import Config
from spwood_train.data.batch import Batch
from spwood_train.data.transforms.color import apply_color_matrices, apply_gaussian_blur
from spwood_train.losses.extra import ExtraLoss, compute_extra_loss
from spwood_train.losses.supervised import compute_supervised_losses
from spwood_train.losses.target_assignment import assign_targets
from spwood_train.losses.unsupervised import compute_unsupervised_losses
from spwood_train.modeling.detector import Detector
from spwood_train.optim import schedules
from spwood_train.optim.factory import build_optimizers
from spwood_train.pseudo_labels.filters import (
    PseudoLabelFilter,
    apply_filter,
    build_pseudo_label_filter,
)
from spwood_train.runtime import distributed
from spwood_train.runtime.cuda_graph import CudaGraphRunner

type NamedTensors = dict[str, Tensor]


class TeacherStudent:
    """Trains a student detector, and keeps a teacher as its exponential moving average (EMA).

    Args:
        student: The model to train, already on its device. The teacher starts as a copy.
        config: The run's settings.
        pseudo_label_filter: Selects the teacher's dense pseudo-labels. By default, the filter
            that `config.teacher` describes.
        extra_loss: The term that `config.loss.extra` names, if any.

    Attributes:
        parameters: The student's trainable parameters by name.
    """

    def __init__(
        self,
        student: Detector,
        config: Config,
        pseudo_label_filter: PseudoLabelFilter | None = None,
        extra_loss: ExtraLoss | None = None,
    ) -> None:
        if config.loss.extra and extra_loss is None:
            raise ValueError(f"loss.extra={config.loss.extra} needs its object as extra_loss.")
        self.config, self.extra_loss = config, extra_loss
        self.student = student.train()
        self.teacher = copy.deepcopy(student).requires_grad_(False).eval()
        if pseudo_label_filter is None:
            pseudo_label_filter = build_pseudo_label_filter(config.teacher)
        else:  # a faulty filter fails now, not after the burn-in
            tile_shape = (1, config.data.tile, config.data.tile, student.in_channels)
            blank_tile = torch.zeros(tile_shape, device=student.device)
            apply_filter(pseudo_label_filter, self.teacher(blank_tile))
        self.pseudo_label_filter = pseudo_label_filter
        self.parameters = {name: p for name, p in student.named_parameters() if p.requires_grad}
        self.optimizers = build_optimizers(student, config.schedule)
        self._models = nn.ModuleDict({"student": self.student, "teacher": self.teacher})
        # A replay runs no Python code, so the user's code must declare that it needs none.
        extensions = [value for value in (pseudo_label_filter, extra_loss) if value is not None]
        is_static = all(getattr(extension, "is_static", False) for extension in extensions)
        self._gradient_runner = CudaGraphRunner(self._compute_gradients, enabled=is_static)
        self._update_runner = CudaGraphRunner(self._update_student)
        self._slot_count = 0
        statistics = _get_running_statistics(student)
        self._statistics = list(statistics.values())
        ema_names = {*self.parameters, *statistics}
        self._teacher_values, self._student_values = [
            [value for name, value in model.state_dict().items() if name in ema_names]
            for model in (self.teacher, self.student)
        ]

    def train_step(self, batches: Sequence[Batch], step: int, progress: float) -> NamedTensors:
        """Update the student from the mean loss of `batches`, then update the teacher.

        A step whose gradient is not finite leaves the student unchanged.

        Args:
            batches: This process's batches for gradient accumulation, on the model's device.
            step: Zero-based index of the step.
            progress: Completed fraction of the run.

        Returns:
            Scalar metrics on the device, each a mean over the batches.
        """
        config, device = self.config, self.student.device
        weight = schedules.compute_unsupervised_weight(config.teacher, progress)
        learning_rate = schedules.compute_learning_rate(config.schedule, progress)
        previous_statistics = torch.cat(self._statistics) if self._statistics else None
        if device.type == "cuda":  # a graph has fixed shapes; doubling keeps recaptures rare
            slot_count = max(batch.targets.slot_count for batch in batches)
            self._slot_count = max(self._slot_count, _round_up_to_power_of_two(slot_count))
        metrics = self._gradient_runner(
            [_prepare_batch(batch, self._slot_count, weight > 0) for batch in batches],
            torch.full((), weight, device=device),
        )
        distributed.average_tensors([parameter.grad for parameter in self.parameters.values()])
        period = math.lcm(config.schedule.backbone_interval, config.schedule.head_interval)
        is_skipped = self._update_runner(
            torch.full((), learning_rate, device=device), step_index=step % period
        )
        if previous_statistics is not None:
            distributed.average_tensors(self._statistics)
            values = torch.cat(self._statistics)
            values = torch.where(is_skipped | ~values.isfinite(), previous_statistics, values)
            torch._foreach_copy_(self._statistics, values.split(list(map(len, self._statistics))))
        update_rate = schedules.compute_teacher_update_rate(config.teacher, progress, step)
        torch._foreach_lerp_(self._teacher_values, self._student_values, update_rate)
        return metrics | {"skipped": is_skipped.float()}

    def release_graph_memory(self) -> None:
        """Free the GPU memory that the captured forward and backward pass holds between steps."""
        self._gradient_runner.clear_graphs()

    def compute_losses(self, batch: Batch, weight: Tensor) -> tuple[NamedTensors, NamedTensors]:
        """Return the terms of eq. 9, with eq. 8 scaled by `weight`, and the batch's metrics."""
        images, unlabeled = batch.labeled_images, batch.unlabeled_images
        labeled_count = len(images)
        if len(unlabeled):
            images = torch.cat([images, apply_gaussian_blur(unlabeled, batch.blur_sigmas)])
        images = apply_color_matrices(images, batch.color_matrices[: len(images)])
        predictions = self.student(images)
        self._grid = grid = predictions.grid  # a CUDA graph reads it even after cache eviction
        labeled_predictions = predictions[:labeled_count]
        assignment = assign_targets(labeled_predictions, batch.targets, self.config)
        losses = compute_supervised_losses(
            labeled_predictions, batch.targets, batch.incomplete_mask, assignment, self.config
        )
        if self.extra_loss is not None:
            losses["extra"] = compute_extra_loss(
                self.extra_loss, labeled_predictions, batch.targets, assignment
            )
        metrics = {"positives": assignment.is_positive.sum()}
        if not len(unlabeled):
            return losses, metrics

        with torch.no_grad():
            pseudo_labels = self.teacher(unlabeled)
            is_selected, thresholds = apply_filter(self.pseudo_label_filter, pseudo_labels)
        min_count = (metrics["positives"] * len(unlabeled) / labeled_count).clamp(min=1)
        terms = compute_unsupervised_losses(
            predictions[labeled_count:], pseudo_labels, is_selected, min_count, self.config.teacher
        )
        metrics["pseudo_labels"] = is_selected.sum()
        for index, level_mask in enumerate(is_selected.split(grid.level_sizes, 1)):
            level_name = f"P{grid.strides[index].bit_length() - 1}"  # P3 has stride 2^3
            metrics[f"pseudo_labels/{level_name}"] = level_mask.sum()
            metrics[f"threshold/{level_name}"] = thresholds[:, index].mean()
        return losses | {name: weight * term for name, term in terms.items()}, metrics

    def state_dict(self) -> NamedTensors:
        """Return both models and the optimizer state, under their checkpoint keys."""
        tensors = dict(self._models.state_dict())
        for name, parameter in self.parameters.items():
            for key, value in self._get_optimizer_state(parameter).items():
                tensors[f"optimizer.{key}.{name}"] = value
        return tensors

    def load_state_dict(self, tensors: NamedTensors) -> None:
        """Restore the result of `state_dict`, from any device."""
        models = {key: value for key, value in tensors.items() if not key.startswith("optimizer.")}
        self._models.load_state_dict(models)
        for full_key in tensors.keys() - models.keys():
            _, key, name = full_key.split(".", 2)
            parameter, value = self.parameters[name], tensors[full_key]
            # The fused kernel ignores strides, so moments need their parameter's memory layout.
            template = parameter if value.dim() else value.to(parameter.device)
            self._get_optimizer_state(parameter)[key] = torch.empty_like(template).copy_(value)

    def _compute_gradients(self, batches: Sequence[Batch], weight: Tensor) -> NamedTensors:
        # The captured update reads the gradients at fixed addresses.
        self.student.zero_grad(set_to_none=not weight.is_cuda)
        records = []
        for batch in batches:
            losses, metrics = self.compute_losses(batch, weight)
            total = torch.stack(list(losses.values())).sum()
            (total / len(batches)).backward()
            terms = {f"loss/{name}": term for name, term in losses.items()}
            records.append({"loss": total} | terms | metrics)
        return {
            name: torch.stack([record[name].detach() for record in records]).float().mean()
            for name in records[0]
        }

    def _update_student(self, learning_rate: Tensor, step_index: int) -> Tensor:
        """Clip the gradients and step the optimizers. Return whether the step was skipped."""
        norm = torch.nn.utils.clip_grad_norm_(
            self.parameters.values(), self.config.schedule.gradient_norm, foreach=True
        )
        is_skipped = ~norm.isfinite()
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["lr_scale"] * learning_rate
                group["capturable"] = norm.is_cuda and torch.cuda.is_current_stream_capturing()
            # Fused AdamW skips the step if `found_inf` is 1, as it does for a GradScaler.
            optimizer.found_inf, optimizer.step_index = is_skipped.float(), step_index  # type: ignore[attr-defined]
            optimizer.step()
        return is_skipped

    def _get_optimizer_state(self, parameter: Tensor) -> NamedTensors:
        return next(
            optimizer.state[parameter]
            for optimizer in self.optimizers
            for group in optimizer.param_groups
            if any(parameter is member for member in group["params"])
        )


def _round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def _prepare_batch(batch: Batch, slot_count: int, uses_unlabeled: bool) -> Batch:
    """Pad the targets to at least `slot_count` slots, and empty the tensors that are not read."""
    return batch._replace(
        targets=batch.targets.pad_slots(slot_count),
        unlabeled_images=batch.unlabeled_images if uses_unlabeled else batch.unlabeled_images[:0],
        image_indices=batch.image_indices[:0],
    )


def _get_running_statistics(model: nn.Module) -> NamedTensors:
    """Return the running means and variances of the batch norms that are not frozen."""
    return {
        name: values
        for prefix, module in model.named_modules()
        if isinstance(module, _BatchNorm) and module.training
        for name, values in module.named_buffers(prefix)
        if values.is_floating_point()
    }
