"""`spwood train`."""

import contextlib
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from spwood_data.formatting import format_count, format_duration

from .. import options
from ..next_steps import Command, suggest_after_training
from ..options import build_argument, build_option
from .results import collect_with_progress

if TYPE_CHECKING:
    from spwood_train.commands.train import TrainingPlan
    from spwood_train.config.schema import DataConfig
    from spwood_train.engine.trainer import TrainingProgress

    from ..console import CommandOutput

_INTERRUPTED_EXIT_CODE = 130
_GRID_ACTIONS = {"train": "training", "resume": "resuming", "skip": "finished earlier"}


def run_train(
    splits: Annotated[
        list[Path] | None,
        build_argument(
            "DATA", "Splits or datasets. By default the newest split, else this directory."
        ),
    ] = None,
    preset: Annotated[
        Literal["small", "large", "paper"] | None,
        typer.Option(description="By default small, which trains for ten minutes."),
    ] = None,
    config: Annotated[Path | None, build_option("FILE", "YAML file of settings.")] = None,
    settings: options.Settings = None,
    steps: Annotated[int | None, build_option("N", "Length in steps.")] = None,
    minutes: Annotated[float | None, build_option("M", "Length in minutes.")] = None,
    weights: Annotated[
        Path | None, build_option("FILE", "Backbone weights (safetensors), instead of a download.")
    ] = None,
    init: Annotated[
        Path | None, build_option("RUN", "Continue from this run, with more labels or classes.")
    ] = None,
    bands: Annotated[
        str | None, build_option("4,3,2", "Bands to read, from 1. By default red, green and blue.")
    ] = None,
    device: options.Device = None,
    seed: Annotated[str | None, build_option("N", "Random seed, or a list such as 0,1,2.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", description="Continue a stopped run.")
    ] = False,
    complete_labels: options.CompleteLabels = False,
    object_size: Annotated[
        float | None, build_option("PX", "Typical side of an object; else inferred.")
    ] = None,
    validations: Annotated[
        int | None, build_option("N", "Evaluate on the validation set N times.", "--validate")
    ] = None,
    table: Annotated[
        Path | None, build_option("FILE", "Evaluate the runs, and write a .tex, .csv or .md table.")
    ] = None,
    labels: options.LabelSource = None,
    class_field: options.ClassField = None,
    crs: options.Crs = None,
    kind: options.BoxType = None,
    out: options.Out = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Train a detector on boxes, points or any mix of them.

    With several splits or seeds, or with --table, every split is trained with every seed. The same
    command then skips the runs that have finished, and resumes the others.
    """
    from spwood_data.loading.default_split import select_training_directory
    from spwood_train.commands.run_selection import find_run
    from spwood_train.runtime.device import retain_freed_memory

    from ..console import start_output

    seeds = options.parse_values(seed, int, "--seed") if seed is not None else []
    is_grid = len(splits or ()) > 1 or len(seeds) > 1 or table is not None
    if not splits and resume and not is_grid:
        splits = [find_run(None, out).resolve_path("data")]
    splits = splits or [select_training_directory(Path())]
    output = start_output(as_json, "Training on", *splits)
    arguments: dict[str, Any] = {
        "preset": preset,
        "config": config,
        "settings": settings or (),
        "steps": steps,
        "minutes": minutes,
        "object_size": object_size,
        "validations": validations,
        "weights": weights,
        "init": init,
        "bands": None if bands is None else options.parse_values(bands, int, "--bands"),
        "device": device,
        "complete_labels": complete_labels,
        "labels": labels,
        "class_field": class_field,
        "crs": crs,
        "kind": kind,
        "out": out,
    }
    retain_freed_memory()
    if is_grid:
        _run_grid(output, splits, seeds, table, arguments | {"force": force and not resume})
    else:
        arguments |= {"seed": seeds[0] if seeds else None, "resume": resume, "force": force}
        _run_single(output, splits[0], arguments)


def _run_single(output: CommandOutput, split: Path, arguments: dict[str, Any]) -> None:
    from spwood_data.formats.suggestion_record import SUGGESTIONS_DIRECTORY, find_unused_answers
    from spwood_data.visualization.tables import build_estimate_table, describe_estimates
    from spwood_train.checkpoint.run_directory import POINT_SHEET_FILE
    from spwood_train.commands.train import train

    for path in find_unused_answers(SUGGESTIONS_DIRECTORY, split):
        output.print_warning(f"The answers in {path} are left out. To use them, train on {path}.")
    with _track_training(output) as callbacks:
        result = train(split, **arguments, **callbacks)
    steps_text, run = format_count(result.steps, "step"), result.run
    output.print_line(f"Took {steps_text} in {format_duration(result.seconds)}.")
    if (sheet := run.folder / POINT_SHEET_FILE).is_file():
        output.print_line(f"The box that was inferred for each point: {sheet}")
    record = {"path": str(run.folder), "steps": result.steps, "seconds": result.seconds}
    if result.estimates:
        output.print_line("Estimated from labels that were held out, in the training images:")
        output.print_table(*build_estimate_table(result.estimates))
        for sentence in describe_estimates(result.estimates):
            output.print_line(sentence)
        record["estimates"] = {name: value.to_json() for name, value in result.estimates.items()}
    output.print_written(run.folder)
    output.print_json(record)
    if output.suggests_commands:  # the suggestion reads the validation set
        output.print_next_command(suggest_after_training(run, arguments["device"]))


def _run_grid(
    output: CommandOutput,
    splits: list[Path],
    seeds: list[int],
    table: Path | None,
    arguments: dict[str, Any],
) -> None:
    from spwood_train.checkpoint.run_directory import Run
    from spwood_train.commands.results import check_results_file, write_results
    from spwood_train.commands.train_grid import GridRun, train_grid
    from spwood_train.engine.validation import select_held_out_set

    def print_run(run: GridRun, number: int, count: int) -> None:
        output.print_line(f"[{number}/{count}] {run.folder}: {_GRID_ACTIONS[run.action]}", "bold")

    def start_run(plan: TrainingPlan) -> None:
        """Fail before hours of training if there is nothing to evaluate on."""
        if table and not started_runs:
            select_held_out_set(plan.run, None)
        started_runs.append(plan.run.folder)
        _print_plan(output, plan)

    started_runs: list[Path] = []
    # The table is derived from the runs, so repeating the command replaces it unless it was edited.
    if table:
        check_results_file(table, None, force=True)
    with _track_training(output) as callbacks:
        callbacks["on_plan"] = start_run
        runs = train_grid(splits, seeds, on_run=print_run, **arguments, **callbacks)
    directories = [run.folder for run in runs]
    output.print_line(f"Trained {len(started_runs):,} of {format_count(len(runs), 'run')}.")
    if table and output.is_main_process:
        cells = collect_with_progress(output, directories, device=arguments["device"])
        write_results(cells, table, force=True)
    output.print_written(table or directories[0].parent)
    records = [
        {"path": str(run.folder), "data": str(run.data), "seed": run.seed, "action": run.action}
        for run in runs
    ]
    output.print_json({"runs": records, "table": table and str(table)})
    if output.suggests_commands:
        command = suggest_after_training(Run.open(directories[0]), arguments["device"])
        is_scored = command[:1] == ["eval"]
        comparison: Command = ["results", directories[0].parent, *command[2:]]
        output.print_next_command(comparison if is_scored else command)


@contextlib.contextmanager
def _track_training(output: CommandOutput) -> Generator[dict[str, Any]]:
    """Yield the callbacks of `train`, and turn an interrupt into a message and an exit status."""

    def report_progress(progress: TrainingProgress) -> None:
        _print_validation_ap(output, progress)
        update_progress(progress.fraction_done, format_status(progress))

    try:
        with output.track_progress() as update_progress:
            yield {
                "on_point": lambda count, total: update_progress(
                    count / total, f"estimating boxes for {format_count(total, 'label')}"
                ),
                "on_plan": lambda plan: _print_plan(output, plan),
                "on_progress": report_progress,
            }
    except KeyboardInterrupt as interrupt:
        output.print_warning(f"Stopped. {interrupt}".strip())
        raise typer.Exit(_INTERRUPTED_EXIT_CODE) from None


def _print_plan(output: CommandOutput, plan: TrainingPlan) -> None:
    from spwood_data.visualization.tables import format_annotation_counts

    dataset, config = plan.dataset.select_given_labels(), plan.config
    is_complete = dataset.is_complete[dataset.is_labeled].all()
    limits = [format_count(config.schedule.steps, "step")] if config.schedule.steps else []
    limits += [format_duration(60 * config.schedule.minutes)] if config.schedule.minutes else []
    lines = {
        "Labels": f"{format_annotation_counts(dataset.count_annotation_types())} in "
        f"{dataset.is_labeled.sum():,} of {format_count(len(dataset.names), 'image')}, "
        + ("complete" if is_complete else "possibly incomplete"),
        "Preset": f"{plan.run.manifest['preset']} ({config.model.backbone}, "
        f"{config.data.tile} px tiles) on {plan.hardware}",
        "Length": " or ".join(limits),
    }
    if "init" in plan.run.manifest:
        lines["Start"] = f"the weights of {plan.run.resolve_path('init').name}"
    if inputs := _describe_inputs(config.data):
        lines["Images"] = inputs
    if config.data.round_classes:
        lines["Angles"] = f"always 0 for circular objects: {', '.join(config.data.round_classes)}"
    for title, line in lines.items():
        output.print_line(f"  {title:<7} {line}")
    if count := len(plan.dataset.objects) - len(dataset.objects):
        output.print_warning(
            f"Pseudo-labels: {format_count(count, 'unreviewed model-labelled box')}. Add "
            "--complete-labels if you have reviewed every image."
        )
    if plan.degenerate_count:
        output.print_warning(f"Skipping {format_count(plan.degenerate_count, 'box')} without area.")


def _describe_inputs(data: DataConfig) -> str:
    parts = [f"bands {','.join(map(str, data.bands))}"] if data.bands else []
    if isinstance(data.resolution, float):
        parts.append(f"{data.resolution:g} m per pixel")
    if data.scale != 1:
        parts.append(f"resized by a factor of {data.scale:.3g} for the network")
    return ", ".join(parts)


def format_status(progress: TrainingProgress) -> str:
    """Return the text beside the progress bar. A stage that takes no steps shows no step rate."""
    stage = progress.stage
    if progress.stage_fraction is not None:
        stage = f"mining {progress.stage_fraction:.0%}"
    # The time left comes early, because a narrow terminal truncates the line.
    fields = [stage, f"{format_duration(progress.seconds_left)} left", f"step {progress.step:,}"]
    if loss := progress.metrics.get("loss"):
        fields.append(f"loss {loss:.2f}")
    if progress.stage == "self-training":
        fields.append(format_count(progress.pseudo_label_count, "pseudo-label"))
    if progress.stage not in ("mining", "validating"):
        fields.append(f"{progress.steps_per_second:.3g} steps/s")
    return ", ".join(fields)


def _print_validation_ap(output: CommandOutput, progress: TrainingProgress) -> None:
    if "val_AP50/teacher" in progress.metrics:
        teacher, student = (100 * progress.metrics[f"val_AP50/{m}"] for m in ("teacher", "student"))
        output.print_line(
            f"Step {progress.step:,}: validation AP50 {teacher:.1f} (student: {student:.1f})"
        )
