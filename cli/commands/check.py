"""`spwood check`."""

from pathlib import Path

import typer

from spwood_data.formatting import format_count

from .. import options
from ..messages import translate_parameters
from ..next_steps import suggest_stats


def run_check(
    data: options.Data = Path(),
    subset: options.Subset = None,
    labels: options.LabelSource = None,
    class_field: options.ClassField = None,
    crs: options.Crs = None,
    as_json: options.Json = False,
) -> None:
    """List label and image errors by file and line. Exits 1 on any error."""
    import spwood_data

    from ..console import start_output

    output = start_output(as_json, "Checking", data)
    with output.track_images() as on_progress:
        result = spwood_data.check(
            data,
            subset=options.parse_names(subset),
            labels=labels,
            class_field=class_field,
            crs=crs,
            on_progress=on_progress,
        )
    unused = {str(path): translate_parameters(reason) for path, reason in result.unused.items()}
    for path, reason in unused.items():
        output.print_line(f"not used: {path}: {reason}", "dim")
    for is_error, level, style in ((False, "warning", "yellow"), (True, "error", "red")):
        if lines := [f"{level}: {issue}" for issue in result.issues if issue.is_error == is_error]:
            output.print_line(translate_parameters("\n".join(lines)), style)
    output.print_line(
        f"Checked {format_count(result.image_count, 'image')} and "
        f"{format_count(result.object_count, 'object')}. "
        f"Errors: {result.error_count:,}. Warnings: {len(result.issues) - result.error_count:,}."
    )
    issues = [
        {
            "file": issue.file and str(issue.file),
            "place": issue.location,
            "cause": translate_parameters(issue.message),
            "is_error": issue.is_error,
        }
        for issue in result.issues
    ]
    counts = {"images": result.image_count, "objects": result.object_count}
    unused_files = [{"path": path, "reason": reason} for path, reason in unused.items()]
    output.print_json(
        {**counts, "errors": result.error_count, "problems": issues, "unused": unused_files}
    )
    if result.error_count:
        raise typer.Exit(1)
    output.print_next_command(suggest_stats(data, subset, labels, class_field=class_field, crs=crs))
