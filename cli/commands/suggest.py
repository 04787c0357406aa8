"""`spwood suggest`."""

from typing import Annotated

from .. import options
from ..next_steps import format_options
from ..options import build_option


def run_suggest(
    run: options.Run = None,
    count: Annotated[int, build_option("N", "Number of suggestions.")] = 50,
    device: options.Device = None,
    out: options.Out = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """List the locations at which a label helps a run most."""
    from ..console import start_output

    run = run or options.find_newest_run()
    output = start_output(as_json, "Suggesting labels for", run)
    import spwood_train
    from spwood_data.formats.suggestion_record import PICTURE_DIRECTORY, SUGGESTION_LAYER_FILE
    from spwood_data.visualization.tables import build_suggestion_table
    from spwood_train.runtime.device import retain_freed_memory

    retain_freed_memory()
    with output.track_images() as on_progress:
        result = spwood_train.suggest(
            run, count=count, device=device, out=out, force=force, on_progress=on_progress
        )
    output.print_table(*build_suggestion_table(result.suggestions))
    if (layer := result.folder / SUGGESTION_LAYER_FILE).is_file():
        output.print_line(
            f"In a GIS, edit {layer}: correct a box, or set review to confirmed or rejected."
        )
    output.print_line(
        f"In X-AnyLabeling, open {result.folder / PICTURE_DIRECTORY}: correct a box, mark its "
        "picture as checked to confirm it, or delete it to reject it."
    )
    output.print_written(result.folder)
    records = [suggestion.to_json() for suggestion in result.suggestions]
    output.print_json({"path": str(result.folder), "suggestions": records})
    output.print_next_command(["train", result.folder, *format_options(init=run, device=device)])
