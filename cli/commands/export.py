"""`spwood export`."""

from pathlib import Path
from typing import Annotated

import typer

from .. import options
from ..next_steps import suggest_writing
from ..options import build_option

_INT8_HELP = "int8 is faster on a CPU, with slightly different boxes. By default as the run stores."
Int8 = Annotated[bool | None, typer.Option("--int8/--no-int8", description=_INT8_HELP)]


def run_export(
    run: options.Run = None,
    size: Annotated[
        int | None, build_option("PX", "Fix the input to this square. By default any size.")
    ] = None,
    int8: Int8 = None,
    out: Annotated[Path | None, build_option("FILE.onnx", "Output file.")] = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Write a run's network as an ONNX file that works without the run."""
    from ..console import start_output

    run = run or options.find_newest_run()
    output = start_output(as_json, "Exporting", run)
    import spwood_train

    result = spwood_train.export(run, size=size, int8=int8, out=out, force=force)
    output.print_line(
        f"ONNX Runtime agrees with PyTorch: scores to within {result.score_error:.1g}, "
        f"boxes to an IoU of {result.min_iou:.4f}."
    )
    summary = {
        "path": str(result.path),
        "score_error": result.score_error,
        "least_iou": result.min_iou,
    }
    if result.int8_agreement is not None:
        summary["int8_agreement"] = result.int8_agreement
        output.print_line(
            f"The file is in int8, and gives {result.int8_agreement:.0%} of the same top boxes on "
            "training tiles."
        )
    output.print_written(result.path)
    output.print_json(summary)
    output.print_next_command(suggest_writing("show", run))
