"""`spwood results`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from spwood_data.formatting import format_count

from .. import options, protocol_options
from ..next_steps import format_options
from ..options import build_argument, build_option
from .evaluate import prepare_inference

if TYPE_CHECKING:
    from spwood_data.analysis.run_comparison import ResultCell

    from ..console import CommandOutput

_DEFAULT_FILE = Path("results.tex")
_REPEATED_OPTIONS = ("data", "labels", "class_field", "crs", "published")


def run_results(
    context: typer.Context,
    runs: Annotated[
        list[Path] | None, build_argument("RUN", "Runs, or their parents. By default runs/.")
    ] = None,
    format: Annotated[
        Literal["markdown", "csv", "latex"] | None,
        typer.Option(description="By default that of the suffix of --out, else markdown."),
    ] = None,
    published: Annotated[
        str | None, build_option("LIST", "Add the SPWOOD paper's figures in tables such as 1,8,9.")
    ] = None,
    data: protocol_options.GroundTruth = None,
    protocol: protocol_options.Protocol = "dota",
    iou: protocol_options.Iou = 0.5,
    metric: protocol_options.Metric = None,
    difficult: protocol_options.Difficult = None,
    task: protocol_options.Task = 1,
    labels: options.LabelSource = None,
    class_field: options.ClassField = None,
    crs: options.Crs = None,
    device: options.Device = None,
    out: Annotated[Path | None, build_option("FILE", "Write the tables to a file.")] = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Lay out the scores of runs like the paper's tables.

    Runs that differ only in their seeds are averaged. A run without stored scores is evaluated.
    """
    from spwood_data.visualization.result_tables import format_results, select_table_format
    from spwood_train.commands.results import check_results_file, write_results

    from ..console import start_output

    rules = protocol_options.build_protocol(context)
    table_numbers = options.parse_values(published, int, "--published") if published else []
    if out:
        check_results_file(out, format, force)
    paths = runs or [Path("runs")]
    # Without --out, stdout holds only the tables, so that it can be redirected.
    output = start_output(as_json or not out, "Comparing", *paths)
    cells = collect_with_progress(
        output,
        paths,
        data=data,
        protocol=rules,
        published=table_numbers,
        labels=labels,
        class_field=class_field,
        crs=crs,
        device=device,
    )
    if out:
        write_results(cells, out, format=format, force=force)
        output.print_line(f"{format_count(sum(len(cell.runs) for cell in cells), 'run')}.")
        output.print_written(out)
    else:
        text = format_results(cells, select_table_format(format, None), is_file=False)
        stream = sys.stderr if as_json else sys.stdout
        stream.buffer.write(text.encode("utf-8", "replace"))
        stream.flush()
    if as_json:
        output.print_json({"results": [cell.to_json() for cell in cells]})
    if not (out or format or _DEFAULT_FILE.exists()):
        arguments = format_options(**{name: context.params[name] for name in _REPEATED_OPTIONS})
        arguments += protocol_options.format_protocol(context)
        output.print_next_command(["results", *(runs or ()), *arguments, "--out", _DEFAULT_FILE])


def collect_with_progress(
    output: CommandOutput, runs: list[Path], **arguments: Any
) -> list[ResultCell]:
    """Call `collect_results`, showing the progress of each run that needs inference."""
    from spwood_train.commands.results import collect_results

    def start_inference(run: Path) -> None:
        output.print_line(f"Evaluating: {run}")
        prepare_inference()

    with output.track_images() as on_image:
        return collect_results(runs, on_inference=start_inference, on_image=on_image, **arguments)
