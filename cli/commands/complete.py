"""`spwood complete`."""

from dataclasses import asdict
from typing import Annotated

from .. import options
from ..next_steps import suggest_writing
from ..options import build_option
from .export import Int8


def run_complete(
    run: options.Run = None,
    score: Annotated[
        float | None, build_option("S", "Score threshold. By default set per class.", ge=0, le=1)
    ] = None,
    tta: options.Tta = False,
    skip_empty: options.SkipEmpty = False,
    int8: Int8 = None,
    device: options.Device = None,
    out: options.Out = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Turn a run's few labels into rotated boxes for every object."""
    from ..console import start_output

    run = run or options.find_newest_run()
    output = start_output(as_json, "Completing the labels of", run)
    import spwood_train
    from spwood_data.loading.completion_sources import COMPLETION_LAYER_FILE
    from spwood_data.visualization.tables import build_completion_table
    from spwood_train.runtime.device import retain_freed_memory

    retain_freed_memory()
    with output.track_images() as on_progress:
        result = spwood_train.complete(
            run,
            score=score,
            tta=tta,
            skip_empty=skip_empty,
            int8=int8,
            device=device,
            out=out,
            force=force,
            on_progress=on_progress,
        )
    output.print_table(*build_completion_table(result.completion))
    if any((estimates := result.completion.count_estimates).values()):
        output.print_line("An estimated total includes missed objects, if your labels are typical.")
    output.print_line(f"To review them, most uncertain first, open {result.folder / 'review'}")
    if (layer := result.folder / COMPLETION_LAYER_FILE).is_file():
        output.print_line(f"In a GIS, edit {layer}. Then train on {result.folder} again.")
    output.print_written(result.folder)
    counts, thresholds = result.completion.origin_counts(), result.completion.score_thresholds
    totals = {name: value and asdict(value) for name, value in estimates.items()}
    output.print_json(
        {"path": str(result.folder), "objects": counts, "cuts": thresholds, "estimates": totals}
    )
    output.print_next_command(suggest_writing("show", result.folder))
