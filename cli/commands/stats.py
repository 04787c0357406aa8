"""`spwood stats`."""

from pathlib import Path
from typing import Annotated

from .. import options
from ..next_steps import suggest_after_stats
from ..options import build_argument, build_option


def run_stats(
    paths: Annotated[
        list[Path] | None,
        build_argument("PATH", "Datasets and splits. By default . and its splits."),
    ] = None,
    csv: Annotated[Path | None, build_option("FILE.csv", "Also write the table.")] = None,
    report: options.Report = None,
    subset: options.Subset = None,
    labels: options.LabelSource = None,
    class_field: options.ClassField = None,
    crs: options.Crs = None,
    kind: options.BoxType = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Count each class in a dataset and its splits, side by side."""
    from spwood_data.analysis.statistics import pair_sampling_methods
    from spwood_data.commands.stats import stats, write_statistics_csv
    from spwood_data.storage.output_file import CSV_SIGNATURE, HTML_SIGNATURE, check_output_file
    from spwood_data.visualization.statistics_tables import (
        build_statistics_legend,
        build_statistics_tables,
        describe_inputs,
    )

    from ..console import start_output

    paths = paths or [Path()]
    output = start_output(as_json, "Counting", *paths)
    for path, signature in ((csv, CSV_SIGNATURE), (report, HTML_SIGNATURE)):
        if path:
            check_output_file(path, signature, force)
    summaries = stats(
        paths,
        subset=options.parse_names(subset),
        labels=labels,
        class_field=class_field,
        crs=crs,
        kind=kind,
    )
    for line in describe_inputs(summaries):
        output.print_line(line)
    for index, (title, table) in enumerate(build_statistics_tables(summaries).items()):
        if index:
            output.print_line(title, "bold")
        output.print_table(*table)
    for line in build_statistics_legend(summaries):
        output.print_line(line, "dim")
    if report:
        from spwood_data.visualization.reports.dataset_report import write_dataset_report

        write_dataset_report(summaries, report, force=force)
        output.print_written(report)
    if csv:
        write_statistics_csv(summaries, csv, force=force)
        output.print_written(csv)
    pairs = [{"single": a.path, "overall": b.path} for a, b in pair_sampling_methods(summaries)]
    output.print_json({"inputs": [summary.to_json() for summary in summaries], "pairs": pairs})
    output.print_next_command(
        suggest_after_stats(summaries[-1], kind, class_field=class_field, crs=crs)
    )
