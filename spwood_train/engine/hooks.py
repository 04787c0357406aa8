"""The hooks of the training loop: signals, checkpoints, logging, validation, holdout and mining."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from spwood_data.completion.class_estimates import estimate_classes
from spwood_data.errors import SpwoodError
from spwood_data.evaluation.evaluator import evaluate
from spwood_data.formatting import format_count, format_list
from spwood_data.geometry.boxes import compute_corners
from spwood_data.structures.instances import Instances
from spwood_train.checkpoint.run_directory import POINT_SHEET_FILE
from spwood_train.data.holdout import HOLDOUT_END
from spwood_train.data.training_set import TrainingSet
from spwood_train.engine.metric_logger import MetricLogger
from spwood_train.engine.summary_images import draw_crop_grid, draw_dense_labels, draw_point_regions
from spwood_train.engine.trainer import Hook, Trainer, TrainingProgress
from spwood_train.engine.validation import select_validation_set
from spwood_train.inference.sharding import detect_dataset_sharded
from spwood_train.pseudo_labels.crop_encoder import CropEncoder
from spwood_train.pseudo_labels.mining import mine_pseudo_labels
from spwood_train.pseudo_labels.scene_search import search_scenes
from spwood_train.pseudo_labels.verification import BoxVerifier
from spwood_train.pseudo_labels.verifier import Verifier
from spwood_train.runtime import distributed
from spwood_train.runtime.signals import capture_stop_requests

_LOG_INTERVAL_SECONDS = 2
_CHECKPOINT_INTERVAL_SECONDS = 60
_MAX_CHECKPOINT_TIME_FRACTION = 0.01
_MAX_CONSECUTIVE_SKIPPED_STEPS = 20
_SPEED_SAMPLE_COUNT = 16  # reports over which the speed is averaged
# Estimating each class's recall may search this fraction of the labeled pixels of the steps so far.
_ESTIMATE_FRACTION, _MAX_ESTIMATE_PIXELS = 0.25, 500e6
_PIXELS_PER_VERIFIED_BOX = 14_000  # of the mining budget; verifying takes less time than searching
_MIN_VERIFIER_SAMPLES, _MAX_VERIFIER_SAMPLES = 400, 1500
_CLUTTER_DIVISOR = 5  # one in this many of the verifier's samples is a weak detection
_MIN_EXTRAPOLATED_FRACTION = 0.05  # of a mining round, whose first windows include warm-up


def build_hooks(trainer: Trainer, on_progress: Callable[[TrainingProgress], None]) -> list[Hook]:
    """Return the hooks of a run. After a step they validate, log, save and stop, in that order."""
    logger = LoggingHook(trainer, on_progress)
    validation = [ValidationHook(trainer, logger)] if trainer.config.schedule.validations else []
    holdout = [HoldoutHook(logger)] if "holdout" in trainer.run.manifest else []
    checkpoint = CheckpointHook(trainer, logger)
    return [SignalHook(), checkpoint, logger, *validation, *holdout, MiningHook(logger)]


class SignalHook(Hook):
    """Raise KeyboardInterrupt after the step in which SIGINT or SIGTERM arrived has been saved."""

    def before_train(self, trainer: Trainer, stack: contextlib.ExitStack) -> None:
        trainer.stop_request = stack.enter_context(capture_stop_requests())

    def after_step(self, trainer: Trainer) -> None:
        if trainer.is_stopping:
            raise trainer.create_interrupt()


class LoggingHook(Hook):
    """Log metrics and report progress periodically, and raise if the loss stays non-finite."""

    def __init__(self, trainer: Trainer, on_progress: Callable[[TrainingProgress], None]) -> None:
        self.on_progress = on_progress
        self.mining_seconds = 0.0  # since the run was started or resumed
        self._flush_seconds, self._skipped_count = trainer.seconds, 0
        # Pairs of step and seconds without mining, from which the speed is computed.
        self._samples = deque([(trainer.step, trainer.seconds)], _SPEED_SAMPLE_COUNT)
        self.last_report = self._build_report(trainer, {})

    def before_train(self, trainer: Trainer, stack: contextlib.ExitStack) -> None:
        directory = None if distributed.get_rank() else trainer.run.file_directory
        trainer.metric_logger = MetricLogger(directory, trainer.step)
        stack.callback(trainer.metric_logger.close)
        distributed.run_on_main_process(trainer.run.mark_in_progress)  # with the new event file
        if not trainer.step:
            image = draw_point_regions(trainer.full_set)
            trainer.metric_logger.add_image("point regions", image, 0)
            if directory and image is not None:
                trainer.run.save_image(POINT_SHEET_FILE, image)

    def after_step(self, trainer: Trainer) -> None:
        if trainer.seconds >= self._flush_seconds + _LOG_INTERVAL_SECONDS:
            self.flush(trainer)

    def flush(self, trainer: Trainer) -> None:
        """Log and report the current step, unless that has been done."""
        if not (step_count := trainer.step - self.last_report.step):
            return
        metrics = trainer.metric_logger.flush(trainer.step, trainer.seconds)
        self._skipped_count = self._skipped_count + step_count if metrics["skipped"] == 1 else 0
        max_steps = trainer.config.schedule.steps or math.inf
        if self._skipped_count >= min(_MAX_CONSECUTIVE_SKIPPED_STEPS, max_steps):
            indices = np.unique(torch.cat([batch.image_indices for batch in trainer.batches]).cpu())
            names = [trainer.training_set.dataset.names[index] for index in indices]
            raise SpwoodError(
                f"The loss was not finite in the {format_count(self._skipped_count, 'step')} up to "
                f"step {trainer.step}, the last on {format_list(names)}. Run spwood check, or "
                "train with a lower schedule.learning_rate."
            )
        self._samples.append((trainer.step, trainer.seconds - self.mining_seconds))
        self._flush_seconds = trainer.seconds
        self.last_report = self._build_report(trainer, metrics)
        self.on_progress(self.last_report)

    def _build_report(self, trainer: Trainer, metrics: dict[str, float]) -> TrainingProgress:
        (first_step, first_seconds), (step, seconds) = self._samples[0], self._samples[-1]
        if seconds > first_seconds:  # until then, a resumed run uses its mean speed so far
            step, seconds = step - first_step, seconds - first_seconds
        speed = step / seconds if seconds else 0
        can_self_train = trainer.config.teacher.mine_at or trainer.config.data.unlabelled_tiles
        is_semi_supervised = can_self_train and not trainer.full_set.dataset.is_complete.all()
        stage = "burn-in" if is_semi_supervised else "supervised"
        has_mined = is_semi_supervised and trainer.mining_rounds
        if has_mined or trainer.pseudo_label_count or "pseudo_labels" in metrics:
            stage = "self-training"
        count = round(metrics.get("pseudo_labels", trainer.pseudo_label_count))
        steps_left = (trainer.config.schedule.steps or math.inf) - trainer.step
        seconds_left = _clip_to_time_limit(trainer, steps_left / speed if speed else 0)
        return TrainingProgress(
            stage, trainer.step, trainer.progress, seconds_left, speed, count, metrics
        )


class CheckpointHook(Hook):
    """Save periodically, at the end, when stopping, and before mining, which can be interrupted."""

    def __init__(self, trainer: Trainer, logger: LoggingHook) -> None:
        self._logger, self._due_seconds = logger, trainer.seconds + _CHECKPOINT_INTERVAL_SECONDS

    def after_step(self, trainer: Trainer) -> None:
        is_due = trainer.seconds >= self._due_seconds or trainer.progress == 1
        if not (is_due or trainer.is_stopping or trainer.mining_rounds_due > trainer.mining_rounds):
            return
        self._logger.flush(trainer)
        if "pseudo_labels" in self._logger.last_report.metrics:
            image = draw_dense_labels(
                trainer.teacher_student, trainer.batches[0], trainer.training_set
            )
            trainer.metric_logger.add_image("pseudo-labels", image, trainer.step)
        distributed.run_on_main_process(trainer.save_checkpoint)
        min_interval = trainer.gather_seconds_since_step() / _MAX_CHECKPOINT_TIME_FRACTION
        self._due_seconds = trainer.seconds + max(_CHECKPOINT_INTERVAL_SECONDS, min_interval)


class ValidationHook(Hook):
    """Log both models' mAP `schedule.validations` times. This is not counted as training time."""

    def __init__(self, trainer: Trainer, logger: LoggingHook) -> None:
        self._logger, self._ground_truth = logger, select_validation_set(trainer.run)
        self._validation_count = self._count_validations_due(trainer)

    def after_step(self, trainer: Trainer) -> None:
        if self._count_validations_due(trainer) == self._validation_count:
            return
        self._validation_count = self._count_validations_due(trainer)
        self._logger.on_progress(replace(self._logger.last_report, stage="validating", metrics={}))
        teacher, student = trainer.teacher_student.teacher, trainer.teacher_student.student
        for name, model in (("teacher", teacher), ("student", student.eval())):
            detections = detect_dataset_sharded(trainer.build_predictor(model), self._ground_truth)
            mean_ap = evaluate(detections, self._ground_truth).mean_ap
            trainer.metric_logger.add_metrics({f"val_AP50/{name}": torch.tensor(mean_ap)})
        student.train()
        trainer.resume_clock()
        self._logger.flush(trainer)

    def _count_validations_due(self, trainer: Trainer) -> int:
        return int(trainer.progress * trainer.config.schedule.validations)


class HoldoutHook(Hook):
    """Score the teacher on the held-out labels, then release them. It takes no training time."""

    def __init__(self, logger: LoggingHook) -> None:
        self._logger = logger

    def before_step(self, trainer: Trainer) -> None:
        if trainer.estimates or trainer.progress < HOLDOUT_END:
            return
        self._logger.on_progress(replace(self._logger.last_report, stage="validating", metrics={}))
        training_set, dataset = trainer.full_set, trainer.full_set.dataset
        budget = min(_ESTIMATE_FRACTION * trainer.trained_pixel_count, _MAX_ESTIMATE_PIXELS)
        teacher = trainer.build_predictor(trainer.teacher_student.teacher)
        search = search_scenes(teacher, training_set, budget, [trainer.config.seed])
        trainer.estimates = estimate_classes(
            search.detections,
            search.labels[search.is_searched],
            trainer.is_held_out[search.is_searched],
            compute_corners(training_set.boxes[search.is_searched]),
            np.bincount(dataset.objects.class_index, minlength=len(dataset.classes)).tolist(),
        )
        trainer.restart_loader()
        trainer.resume_clock()


class MiningHook(Hook):
    """Replace the mined labels at each milestone of `teacher.mine_at`."""

    def __init__(self, logger: LoggingHook) -> None:
        self._logger = logger
        self._verifiers: dict[tuple[bytes, int], Verifier] = {}  # by boxes and sample count

    def before_step(self, trainer: Trainer) -> None:
        config, rounds = trainer.config, trainer.mining_rounds_due
        if rounds <= trainer.mining_rounds:
            return
        self._start_time = time.monotonic()
        # The budget depends on steps, not on time, so that a run is reproducible.
        pixel_count = trainer.trained_pixel_count / rounds
        if "init" in trainer.run.manifest:  # it mines at once, so the whole run sets the budget
            pixel_count = trainer.trained_pixel_count / trainer.progress
        pixel_budget = config.teacher.mining_effort * pixel_count
        trainer.mined_labels, metrics = mine_pseudo_labels(
            trainer.build_predictor(trainer.teacher_student.teacher),
            trainer.training_set,
            pixel_budget,
            [config.seed, rounds],
            lambda done, total: self._report_progress(trainer, done / max(1, total)),
            self._select_verifier(trainer, pixel_budget),
            () if config.teacher.filter == "cpf" else config.model.all_level_limits,
        )
        trainer.mining_rounds = rounds
        image = draw_crop_grid(trainer.training_set, trainer.mined_labels.pseudo_labels)
        trainer.metric_logger.add_image("pseudo-labels", image, trainer.step)
        trainer.metric_logger.add_metrics({name: torch.tensor(v) for name, v in metrics.items()})
        trainer.restart_loader()
        self._logger.mining_seconds += trainer.gather_seconds_since_step()

    def _select_verifier(self, trainer: Trainer, pixel_budget: float) -> BoxVerifier | None:
        """Return None if it is off or not needed, or if the budget has too few crops to fit it."""
        config, training_set = trainer.config, trainer.training_set
        count = int(pixel_budget / _PIXELS_PER_VERIFIED_BOX)
        can_fit = count >= _MIN_VERIFIER_SAMPLES and training_set.boxes[:, 2].any()
        sample_count = min(count, _MAX_VERIFIER_SAMPLES)
        clutter_count = sample_count // _CLUTTER_DIVISOR

        def verify(examples: TrainingSet, detections: Instances, clutter: Instances) -> np.ndarray:
            key = examples.boxes.tobytes(), sample_count - clutter_count
            if key not in self._verifiers:
                device = trainer.teacher_student.teacher.device
                encoder = CropEncoder(training_set.image_cache, device)
                self._verifiers = {key: Verifier(encoder, examples, key[1], config.seed)}
            candidates = detections[: min(count, config.teacher.verified_boxes)]
            return self._verifiers[key].compute_probabilities(candidates, clutter[:clutter_count])

        is_needed = config.teacher.verified_boxes and not training_set.dataset.is_complete.all()
        return verify if is_needed and can_fit else None

    def _report_progress(self, trainer: Trainer, fraction: float) -> None:
        report, elapsed = self._logger.last_report, time.monotonic() - self._start_time
        remaining = elapsed * (1 / fraction - 1) if fraction >= _MIN_EXTRAPOLATED_FRACTION else 0
        seconds_left = _clip_to_time_limit(trainer, report.seconds_left + remaining, elapsed)
        report = replace(report, stage="mining", stage_fraction=fraction, metrics={})
        self._logger.on_progress(replace(report, seconds_left=seconds_left))
        # Under torchrun, the other processes would wait for this one forever.
        if trainer.stop_request.is_set() and distributed.get_world_size() == 1:
            raise trainer.create_interrupt()


def _clip_to_time_limit(trainer: Trainer, seconds_left: float, since_step: float = 0) -> float:
    """Limit `seconds_left` to the rest of `schedule.minutes`, `since_step` seconds after a step."""
    limit = 60 * (trainer.config.schedule.minutes or math.inf)
    return max(0, min(seconds_left, limit - trainer.seconds - since_step))
