"""`train`: from a split or a dataset directory to a finished run."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from spwood_data.completion.class_estimates import ClassEstimate
from spwood_data.concurrency import ProgressCallback
from spwood_data.errors import SpwoodError
from spwood_data.loading.reader import BoxTypeName
from spwood_data.storage.manifest import Manifest
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import AnnotationType
from spwood_train.checkpoint.fine_tuning import LENGTH_DIVISOR, ParentRun
from spwood_train.checkpoint.run_description import describe_labels, find_requested_settings
from spwood_train.checkpoint.run_directory import Run
from spwood_train.commands.run_selection import lock_resumed_run, reserve_run_directory
from spwood_train.commands.training_request import TrainingRequest, read_training_data
from spwood_train.config.extensions import check_sources_are_unchanged
from spwood_train.config.loader import flatten_config, override_setting
from spwood_train.config.schema import Config, Preset
from spwood_train.data.holdout import DEFAULT_HOLDOUT_FRACTION
from spwood_train.deployment.model_cache import store_cpu_model
from spwood_train.engine.hooks import build_hooks
from spwood_train.engine.teacher_student import TeacherStudent
from spwood_train.engine.trainer import Trainer, TrainingProgress
from spwood_train.engine.validation import has_validation_set, select_validation_set
from spwood_train.inference.score_thresholds import describe_score_thresholds
from spwood_train.losses.extra import ExtraLoss
from spwood_train.modeling.detector import Detector
from spwood_train.modeling.pretrained import download_weights
from spwood_train.preprocessing.hbox_fitting import select_hboxes
from spwood_train.preprocessing.prepare import prepare_training_set
from spwood_train.preprocessing.segmenter import fetch_segmenter
from spwood_train.pseudo_labels.crop_encoder import fetch_crop_encoder
from spwood_train.pseudo_labels.filters import PseudoLabelFilter
from spwood_train.runtime import distributed
from spwood_train.runtime.distributed import run_on_main_process
from spwood_train.runtime.torch_device import describe_device, explain_out_of_memory, prepare_device

# Estimating the score thresholds may search this fraction of the labeled pixels of all steps.
_CALIBRATION_FRACTION, _MAX_CALIBRATION_PIXELS = 0.15, 500e6
_MIN_STEPS_FOR_EXPORT = 300  # beside which the half minute of an export is little


@dataclass(frozen=True)
class TrainingPlan:
    """What a run will do, including every default and inferred setting."""

    run: Run
    dataset: Dataset
    config: Config
    hardware: str
    degenerate_count: int  # labels that are skipped because they have no area


@dataclass(frozen=True)
class TrainResult:
    """A finished run, with its total steps and training time."""

    run: Run
    steps: int
    seconds: float
    is_stop_requested: bool  # by a signal during the last step
    estimates: dict[str, ClassEstimate]  # by class name; empty unless labels were held out


def train(
    data: Path | str,
    *,
    preset: Preset | None = None,
    config: Path | str | None = None,
    settings: Sequence[str] = (),
    steps: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    object_size: float | None = None,
    validations: int | None = None,
    weights: Path | str | None = None,
    pseudo_label_filter: PseudoLabelFilter | None = None,
    extra_loss: ExtraLoss | None = None,
    init: Path | str | None = None,
    bands: Sequence[int] | None = None,
    device: str | None = None,
    complete_labels: bool = False,
    labels: str | None = None,
    class_field: str | None = None,
    crs: str | None = None,
    kind: BoxTypeName | None = None,
    resume: bool = False,
    out: Path | str | None = None,
    force: bool = False,
    on_point: ProgressCallback | None = None,
    on_plan: Callable[[TrainingPlan], None] = lambda plan: None,
    on_progress: Callable[[TrainingProgress], None] = lambda progress: None,
) -> TrainResult:
    """Train a detector on a split, or on a dataset's training subset.

    Settings come from `preset`, `config`, `settings` and the named arguments, each overriding the
    previous ones. A setting that would have no effect is an error.

    Args:
        preset: By default `small`, or the preset of the resumed run.
        config: A YAML file of settings.
        settings: Assignments such as `"loss.omega=0.4"`.
        steps: The length of the schedule. With `minutes`, the run ends at the earlier limit.
        object_size: The typical side of an object in pixels. By default it is inferred.
        validations: How many times to evaluate the teacher and the student during the run.
        weights: A safetensors file of backbone weights, instead of the download.
        pseudo_label_filter: Replaces `teacher.filter`. See docs/extending.md.
        extra_loss: A term that is added to the loss, as `loss.extra` is.
        init: A finished run to continue from, with more labels or other classes. Its settings
            replace the preset, and the default schedule is a third as long.
        bands: The bands to read, numbered from 1; by default red, green and blue.
        complete_labels: Declare that every object in a labelled image has a label.
        labels: The label source, if `data` has several.
        class_field: The field of a GIS layer that holds the class.
        crs: The CRS of a GIS layer that states none, such as a CSV table.
        kind: The box type of the labels, if their format is ambiguous.
        resume: Continue the run in `out`, or else the newest run on `data`.
        out: The run directory, by default `runs/<name of data>`.
        force: Replace an earlier run once the new one has finished. Without `out`, only a run on
            the same data is replaced.
        on_point: Receives the progress of estimating the regions of point labels.
        on_plan: Is called once, before the first step.
        on_progress: Is called every few seconds, and during mining.

    Raises:
        KeyboardInterrupt: SIGINT or SIGTERM arrived, and a checkpoint has been saved.
    """
    path = Path(data)
    request = TrainingRequest(
        preset=preset,
        config=config,
        settings=settings,
        steps=steps,
        minutes=minutes,
        seed=seed,
        object_size=object_size,
        validations=validations,
        weights=weights,
        pseudo_label_filter=pseudo_label_filter,
        extra_loss=extra_loss,
        init=init,
        bands=bands,
        complete_labels=complete_labels,
        labels=labels,
        class_field=class_field,
        crs=crs,
        kind=kind,
    )
    with contextlib.ExitStack() as stack:
        target = stack.enter_context(distributed.join_process_group(prepare_device(device)))
        run = None
        if resume:
            run = run_on_main_process(lambda: lock_resumed_run(stack, path, out))
        options = request.resolve_options(path, run)
        dataset = read_training_data(path, options, run)
        if not run:
            directory = run_on_main_process(
                lambda: reserve_run_directory(stack, path, dataset, out, force)
            )
        requested = request.resolve_config(dataset, run)
        extensions = request.load_extensions(requested)
        student = build_model(requested, len(dataset.classes))
        if parent := request.open_parent(run):
            parent.load_weights(student, dataset.classes)
        elif not (run and run.is_started):  # a checkpoint holds the backbone too
            student.backbone.load_pretrained(options["weights"] and Path(options["weights"]))
        training_set = prepare_training_set(dataset, requested.data, target, on_point)
        resolved = replace(requested, data=training_set.resolve_config(requested.data))
        if run:
            _check_run_is_unchanged(run, dataset, resolved)
            check_sources_are_unchanged(extensions, run.manifest)
        else:
            options["revisions"] = _get_revisions(
                resolved, dataset.select_given_labels(), weights or init
            )
            resolved, revisions = run_on_main_process(lambda: _fetch_verifier(resolved, dataset))
            options["revisions"] |= revisions
            options["training_labels"] = describe_labels(path, dataset)
            options["requested"] = find_requested_settings(
                request.describe_settings(requested), resolved
            )
            run = run_on_main_process(
                lambda: create_run(directory, path, dataset, options, resolved, parent)
            )

        if not (rank := distributed.get_rank()):
            run.mark_in_progress()
            stack.callback(run.suspend)
        stack.enter_context(explain_out_of_memory(resolved))
        models = TeacherStudent(
            student.to_device(target),
            resolved,
            extensions.pseudo_label_filter,
            extensions.extra_loss,
        )
        trainer = Trainer(run, models, training_set)
        hooks = build_hooks(trainer, on_progress)
        degenerate_count = int(dataset.objects.is_degenerate.sum())
        on_plan(TrainingPlan(run, dataset, resolved, describe_device(target), degenerate_count))
        trainer.train(hooks)
        finished_run = run_on_main_process(lambda: _finish_run(trainer, dataset))
        is_stop_requested = any(distributed.gather_objects(trainer.stop_request.is_set()))
    equivalent_steps = trainer.step * (LENGTH_DIVISOR if "init" in run.manifest else 1)
    if equivalent_steps >= _MIN_STEPS_FOR_EXPORT and not (is_stop_requested or rank):
        store_cpu_model(finished_run)
    estimates = dict(zip(dataset.classes, trainer.estimates, strict=False))
    return TrainResult(finished_run, trainer.step, trainer.seconds, is_stop_requested, estimates)


def build_model(config: Config, class_count: int) -> Detector:
    """Return the student, initialized from `config.seed` without changing torch's random state."""
    with torch.random.fork_rng([]):
        torch.manual_seed(config.seed)
        return Detector(config.model, class_count, config.data.channel_count)


def create_run(
    directory: Path,
    data: Path,
    dataset: Dataset,
    options: Manifest,
    config: Config,
    parent: ParentRun | None,
) -> Run:
    """Write the manifest and the config of a new run into the reserved `directory`."""
    run = Run.from_dataset(directory, data, dataset, options)
    run = parent.record_in(run) if parent else run
    if config.schedule.validations:
        select_validation_set(run)  # raises before anything is written
    fraction = config.data.holdout
    if fraction is None and not dataset.is_complete[dataset.has_objects].all():
        fraction = 0 if has_validation_set(run) else DEFAULT_HOLDOUT_FRACTION
    if fraction:
        run = replace(run, manifest=run.manifest | {"holdout": fraction})
    return run.create(config)


def _finish_run(trainer: Trainer, dataset: Dataset) -> Run:
    """Save the teacher with its config, its classes and their score thresholds."""
    run, teacher = trainer.run, trainer.teacher_student.teacher
    metadata: dict[str, Any] = {"config": asdict(trainer.config), "classes": dataset.classes}
    predictor = trainer.build_predictor(teacher)
    budget = min(_CALIBRATION_FRACTION * trainer.trained_pixel_count, _MAX_CALIBRATION_PIXELS)
    thresholds = {} if run.is_finished else describe_score_thresholds(predictor, dataset, budget)
    return run.finish(teacher.state_dict(), **metadata, score_thresholds=thresholds)


def _get_revisions(config: Config, dataset: Dataset, weights: Path | str | None) -> dict[str, str]:
    """Return the Hugging Face revision of each model that was downloaded for training."""
    path = None if weights else download_weights(config.model.backbone)
    revisions = {"backbone": path.parent.name} if path else {}
    is_segmented = dataset.objects.annotation_type == AnnotationType.POINT
    if config.data.fit_hboxes:
        is_round = np.isin(dataset.classes, config.data.round_classes or ())
        is_segmented[select_hboxes(dataset.objects, is_round, config.data.segmented_points)] = True
    if is_segmented.any() and config.data.segmented_points:
        revisions["segmenter"] = fetch_segmenter().name
    return revisions


def _fetch_verifier(config: Config, dataset: Dataset) -> tuple[Config, dict[str, str]]:
    """Return `config`, without the verifier if that cannot be downloaded, and its revision."""
    if not (config.teacher.verified_boxes and config.teacher.mine_at) or dataset.is_complete.all():
        return config, {}
    try:
        return config, {"verifier": fetch_crop_encoder().name}
    except SpwoodError as error:
        logging.getLogger("spwood").warning(
            f"{error} This run has teacher.verified_boxes=0, which is usually less accurate."
        )
        return override_setting(config, "teacher.verified_boxes", 0), {}


def _check_run_is_unchanged(run: Run, dataset: Dataset, config: Config) -> None:
    if dataset.compute_digest() != run.manifest["data_hash"]:
        raise SpwoodError(
            f"The images or labels differ from those that {run.folder} started with. "
            "Restore them, or start a new run."
        )
    stored_values = flatten_config(run.config)
    for key, value in flatten_config(config).items():
        if value != stored_values[key]:
            raise SpwoodError(
                f"{run.folder} started with {key}={stored_values[key]}, not {value}. "
                "Resume without that change, or start a new run."
            )
