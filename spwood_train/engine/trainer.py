"""The training loop and its state. Everything but the step itself is a hook in `hooks.py`."""

import contextlib
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import islice

import torch

from spwood_data.completion.class_estimates import ClassEstimate
from spwood_train.checkpoint.run_directory import CHECKPOINT_FILE, Run
from spwood_train.data.batch import Batch
from spwood_train.data.batch_dataset import BatchDataset
from spwood_train.data.holdout import select_held_out_labels
from spwood_train.data.loader import load_batches
from spwood_train.data.training_set import MinedLabels, TrainingSet
from spwood_train.engine.metric_logger import MetricLogger
from spwood_train.engine.teacher_student import TeacherStudent
from spwood_train.inference.predictor import Predictor
from spwood_train.modeling.detector import Detector
from spwood_train.optim.schedules import compute_progress
from spwood_train.runtime import distributed

_MINED_KEYS = ("mined.objects", "mined.false_alarms")  # in the order of `MinedLabels.to_arrays`


@dataclass(frozen=True)
class TrainingProgress:
    """A report to the caller of `train`."""

    stage: str  # burn-in, mining, self-training, validating; or supervised, with nothing to mine
    step: int
    fraction_done: float  # of the run
    seconds_left: float  # without mining rounds that have not started, and without validation
    steps_per_second: float  # recently, without the time spent on mining
    pseudo_label_count: int  # mined boxes, or else the locations selected in a batch
    metrics: dict[str, float]  # means since the last report
    stage_fraction: float | None = None  # of the mining round, if `stage` is "mining"


class Hook:
    """A callback of the training loop.

    Hooks nest like context managers: `after_step` is called in the reverse of their order.
    """

    def before_train(self, trainer: Trainer, stack: contextlib.ExitStack) -> None:
        """Acquire resources, and register their release with `stack`."""

    def before_step(self, trainer: Trainer) -> None:
        """Act before the step's batches are loaded."""

    def after_step(self, trainer: Trainer) -> None:
        """Act after `trainer.step` and `trainer.seconds` have advanced."""


class Trainer:
    """Train a run from its checkpoint, or from the start if it has none."""

    def __init__(
        self, run: Run, teacher_student: TeacherStudent, training_set: TrainingSet
    ) -> None:
        self.run, self.teacher_student, self.full_set = run, teacher_student, training_set
        self.config = teacher_student.config
        fraction = run.manifest.get("holdout", 0)
        self.is_held_out = select_held_out_labels(training_set.dataset, fraction, self.config.seed)
        self.estimates: list[ClassEstimate] = []  # once they exist, no label is withheld
        self.step, self.seconds = 0, 0.0  # equal in all processes
        self.mining_rounds, self.mined_labels = 0, MinedLabels.from_arrays()
        self.pseudo_label_count = 0  # mined, or model-labelled in the data itself
        self.stop_request, self.is_stopping = threading.Event(), False
        self.batches: list[Batch] = []  # of the last step
        self.metric_logger = MetricLogger(None, 0)  # writes nothing, unless a hook replaces it
        self._loader_stack = contextlib.ExitStack()
        if run.is_started:
            self._load_checkpoint()

    @property
    def training_set(self) -> TrainingSet:
        """The given labels that may be learned now."""
        is_withholding = self.is_held_out.any() and not self.estimates
        return self.full_set.select_labels(~self.is_held_out) if is_withholding else self.full_set

    @property
    def progress(self) -> float:
        """The completed fraction of the run."""
        return compute_progress(self.config.schedule, self.step, self.seconds)

    @property
    def trained_pixel_count(self) -> int:
        """The pixels of the labeled tiles of all steps so far."""
        data, batch_count = self.config.data, self.step * self.config.schedule.accumulation
        return batch_count * 2 * data.labelled_tiles * data.tile**2

    @property
    def mining_rounds_due(self) -> int:
        """The number of `teacher.mine_at` milestones that have been reached."""
        milestones = self.config.teacher.mine_at if self.step else ()
        return sum(self.progress >= start for start in milestones)

    def train(self, hooks: Sequence[Hook]) -> None:
        """Run the remaining steps."""
        self.resume_clock()
        with contextlib.ExitStack() as stack, self._loader_stack:
            self.restart_loader()
            for hook in hooks:
                hook.before_train(self, stack)
            while self.progress < 1:
                for hook in hooks:
                    hook.before_step(self)
                self._run_step()
                for hook in reversed(hooks):
                    hook.after_step(self)

    def _run_step(self) -> None:
        batch_count = self.config.schedule.accumulation // distributed.get_world_size()
        self.batches = list(islice(self._loader, batch_count))
        metrics = self.teacher_student.train_step(self.batches, self.step, self.progress)
        self.metric_logger.add_metrics(metrics)
        # All processes use the clock of rank 0, and stop if any of them received a signal.
        state = (time.monotonic() - self._clock_origin, self.stop_request.is_set())
        clocks, stop_requests = zip(*distributed.gather_objects(state), strict=True)
        self.step, self.seconds = self.step + 1, clocks[0]
        self.is_stopping = any(stop_requests) and self.progress < 1

    def resume_clock(self) -> None:
        """Exclude the time since the last step from the run's duration."""
        self._clock_origin = time.monotonic() - self.seconds

    def gather_seconds_since_step(self) -> float:
        """Return the time since the last step on rank 0. Every process must call this."""
        return distributed.gather_objects(time.monotonic() - self._clock_origin - self.seconds)[0]

    def restart_loader(self) -> None:
        """Load batches from the current step on, with the current mined labels."""
        self._loader_stack.close()
        training_set = self.training_set.add_mined_labels(self.mined_labels)
        given_count = len(self.training_set.dataset.objects)
        self.pseudo_label_count = len(training_set.dataset.objects) - given_count
        self._loader = load_batches(
            BatchDataset(training_set, self.config),
            self.step * self.config.schedule.accumulation,
            self.teacher_student.student.device,
        )
        self._loader_stack.callback(self._loader.close)

    def build_predictor(self, model: Detector) -> Predictor:
        """Return a predictor for the teacher or the student, and free GPU memory for it."""
        self.teacher_student.release_graph_memory()
        return Predictor.from_config(model, self.training_set.dataset.classes, self.config)

    def create_interrupt(self) -> KeyboardInterrupt:
        """Return the exception that ends a stopped run, once the current step is saved."""
        message = f"Saved {self.run.folder} at step {self.step}. Continue with `resume=True`."
        if self.run.is_replacement:
            message += " Other commands use the earlier run until this one has finished."
        return KeyboardInterrupt(message)

    def save_checkpoint(self) -> None:
        """Save all the state that resuming needs."""
        tensors = self.teacher_student.state_dict()
        if self.mining_rounds:
            mined_tensors = map(torch.tensor, self.mined_labels.to_arrays())
            tensors |= dict(zip(_MINED_KEYS, mined_tensors, strict=True))
        metadata = {"step": self.step, "seconds": self.seconds, "rounds": self.mining_rounds}
        estimates = {"estimates": [*map(asdict, self.estimates)]} if self.estimates else {}
        self.run.save_tensors(CHECKPOINT_FILE, tensors, **metadata, **estimates)

    def _load_checkpoint(self) -> None:
        tensors, metadata = self.run.load_tensors(CHECKPOINT_FILE)
        self.step, self.seconds = metadata["step"], metadata["seconds"]
        self.mining_rounds = metadata.get("rounds", 0)
        self.estimates = [ClassEstimate(**values) for values in metadata.get("estimates", ())]
        if self.mining_rounds:
            arrays = [tensors.pop(key).numpy() for key in _MINED_KEYS]
            self.mined_labels = MinedLabels.from_arrays(*arrays)
        self.teacher_student.load_state_dict(tensors)
