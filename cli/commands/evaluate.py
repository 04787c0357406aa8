"""`spwood eval`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spwood_data.errors import SpwoodError
from spwood_data.formatting import format_count

from .. import options, protocol_options
from ..next_steps import format_options, suggest_writing
from ..options import build_argument, build_option
from .export import Int8

if TYPE_CHECKING:
    from spwood_data import EvaluationProtocol
    from spwood_train import RunEvaluation

    from ..console import CommandOutput

_DEFAULT_REPORT = Path("evaluation.html")


def run_eval(
    context: typer.Context,
    runs: Annotated[
        list[Path] | None, build_argument("RUN", "Runs to compare. By default the newest.")
    ] = None,
    data: protocol_options.GroundTruth = None,
    detections: Annotated[
        list[Path] | None,
        build_option(
            "PATH", "DOTA Task files, YOLO rows with scores, or JSON results. Repeatable."
        ),
    ] = None,
    protocol: protocol_options.Protocol = "dota",
    iou: protocol_options.Iou = 0.5,
    metric: protocol_options.Metric = None,
    difficult: protocol_options.Difficult = None,
    task: protocol_options.Task = 1,
    report: options.Report = None,
    labels: options.LabelSource = None,
    class_field: options.ClassField = None,
    crs: options.Crs = None,
    int8: Int8 = None,
    skip_empty: options.SkipEmpty = False,
    device: options.Device = None,
    out: Annotated[
        Path | None, build_option("DIR", "Save the metrics and a run's detections.")
    ] = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Measure rotated mAP, by default on whole scenes by DOTA's protocol."""
    from spwood_data.commands.evaluate import evaluate_files, write_evaluation
    from spwood_data.storage.output_directory import reserve_output
    from spwood_data.storage.output_file import HTML_SIGNATURE, check_output_file
    from spwood_data.visualization.tables import build_evaluation_table, describe_evaluations

    from ..console import start_output

    rules = protocol_options.build_protocol(context)
    directories = detections or []
    runs = runs or ([] if directories else [options.find_newest_run()])
    inputs = [*runs, *directories]
    if out and len(inputs) > 1:
        raise SpwoodError("--out saves one result. To keep several, use --json or --report.")
    if int8 is not None and not runs:
        raise SpwoodError(f"`int8={int8}` has no effect on --detections. Omit it.")
    if skip_empty and not runs:
        raise SpwoodError("`skip_empty=True` has no effect on --detections. Omit it.")
    if out:
        paths = [path for path in (data, *inputs) if path]
        context.with_resource(reserve_output(out, "evaluation", force, paths))
    if report:
        check_output_file(report, HTML_SIGNATURE, force)

    output = start_output(as_json, "Evaluating", *inputs)
    results, run_detections = {}, None
    label_options = {"labels": labels, "class_field": class_field, "crs": crs}
    model_options = {"device": device, "int8": int8, "skip_empty": skip_empty}
    for run, result in _evaluate_runs(output, runs, data, rules, label_options, model_options):
        results[str(run)], run_detections = result.evaluation, result.detections
    for directory in directories:
        results[str(directory)] = evaluate_files(directory, data or Path(), rules, **label_options)
    output.print_table(*build_evaluation_table(results))
    output.print_line("\n".join(describe_evaluations(results)))

    if report:
        from spwood_data.visualization.reports.evaluation_report import write_evaluation_report

        write_evaluation_report(results, report, force=force)
        output.print_written(report)
    if out:
        write_evaluation(out, results[str(inputs[0])], run_detections)
        output.print_written(out)
    records = {name: evaluation.to_json() for name, evaluation in results.items()}
    output.print_json({"results": records} if len(inputs) > 1 else records[str(inputs[0])])
    if runs:
        best_run = max(runs, key=lambda run: results[str(run)].mean_ap)
        output.print_next_command(suggest_writing("complete", best_run, device))
    elif not (report or _DEFAULT_REPORT.exists()):
        arguments = [token for path in directories for token in format_options(detections=path)]
        arguments += format_options(data=data, **label_options)
        arguments += protocol_options.format_protocol(context)
        output.print_next_command(["eval", *arguments, "--report", _DEFAULT_REPORT])


def _evaluate_runs(
    output: CommandOutput,
    runs: list[Path],
    data: Path | None,
    protocol: EvaluationProtocol,
    label_options: dict,
    model_options: dict,
) -> Iterator[tuple[Path, RunEvaluation]]:
    if not runs:
        return
    from spwood_train.checkpoint.run_directory import Run
    from spwood_train.commands.evaluate import RunEvaluator
    from spwood_train.engine.validation import GroundTruthCache

    cache = GroundTruthCache()
    for run in runs:
        with output.track_images() as on_image:
            evaluator = RunEvaluator(
                cache,
                on_image=on_image,
                on_inference=lambda _: prepare_inference(),
                **model_options,
            )
            result = evaluator.evaluate(Run.open(run), data, protocol, label_options)
        subset = f", {result.subset}" if result.subset else ""
        output.print_line(f"Ground truth: {result.data}{subset}")
        if result.training_image_count:
            images = format_count(result.training_image_count, "image")
            output.print_warning(f"Excluded {images} that the run trained on.")
        yield run, result


def prepare_inference() -> None:
    """Tune this process for inference."""
    from spwood_train.runtime.device import retain_freed_memory

    retain_freed_memory()
